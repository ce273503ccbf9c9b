"""A sweep's folder with scores of the test's choosing, and no training."""

import json

import numpy as np
from prose import documents, write_jsonl

from finetune.evaluation.command import score_rows
from finetune.reports.sweeps.sweep_folder import Cell, SweepFolder

ROW = {"id": "7", "document": "One two. Three four.", "prediction": "One two.", "reference": "One three."}


def add_cell(path, score, *, criterion=1.0, dataset="mail", model="m", examples=10, seed=0, grid=None, row=ROW, **more):
    """A score of None is a cell that has not finished."""
    sweep = SweepFolder(str(path))
    labels = sweep.label(sweep.datasets, dataset, dataset), sweep.label(sweep.models, model, model)
    cell = Cell(*labels, examples, seed, grid or {}, {})
    sweep.cells[cell.name] = cell
    sweep.record_outcome(cell.name, more.get("failure"))
    run = path / cell.name
    (run / "eval/test").mkdir(parents=True)
    described = {"name": dataset, "known": more.get("known"), "lead_sentences": 1, "train_examples": examples}
    config = {
        "format": "gapsum-run",
        "format_version": 1,
        "command": "finetune",
        "settings": {"steps": 9, "init": model, "select_by": "loss"},
        "finished_steps": None if score is None else 9,
        "derived": {"dataset": described},
        "best": criterion and {"step": 2, "criterion": criterion},
    }
    (run / "config.json").write_text(json.dumps(config))
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 3}\n{"step": 2, "validation_loss": 2}\n{"step": 3, "lo')
    if score is not None:
        scores = score_rows([row])
        (run / "eval/test/lead.json").write_text(json.dumps(scores))
        scores |= dict.fromkeys(("rouge1", "rouge2", "rougeL", "rougeLsum"), score)
        (run / "eval/test/scores.json").write_text(json.dumps(scores))
        (run / "eval/test/predictions.jsonl").write_text(json.dumps(row) + "\n")
    return run


def add_validation(run, by_document, **settings):
    """Give a cell of `add_cell` these validation scores, and these further settings."""
    (run / "eval/validation").mkdir(exist_ok=True)
    np.save(run / "eval/validation/rouge.npy", np.repeat(np.array(by_document, float)[:, None], 4, axis=1))
    scores = dict.fromkeys(("rouge1", "rouge2", "rougeL"), float(np.mean(by_document)))
    (run / "eval/validation/scores.json").write_text(json.dumps(scores | {"count": len(by_document), "signature": ""}))
    config = json.loads((run / "config.json").read_text())
    config["settings"] |= {"seed": 0, "cap_validation": False} | settings
    (run / "config.json").write_text(json.dumps(config))
    return run


# On `write_easy_data`, a tiny model learns the summary at the second rate, and nothing at the first.
EASY_GRID = ("--steps=8", "--optimizer=adamw", "--beams=1", "--grid=learning-rate=1e-09,0.03")


def write_easy_data(folder):
    """A data set whose documents all have the same summary."""
    folder.mkdir()
    for seed, (split, count) in enumerate({"train": 12, "validation": 6, "test": 3}.items()):
        records = ({"document": text, "summary": "dive dive dive dive"} for text in documents(count, seed, 4))
        write_jsonl(folder / f"{split}.jsonl", records)
    return folder
