"""A sweep's folder whose cells have scores by document, costs and validation scores of the test's choosing."""

import functools
import json

import numpy as np
from sweeps import ROW, add_cell

from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.sweep_folder import SweepFolder
from gapsum.io import formats
from gapsum.io.models.model_source import WINNER_FILE
from gapsum.text.rouge import ROUGE_TYPES

DOCUMENTS = 40
# LEAD-1 has a ROUGE-1 of 50 on each of these.
ROWS = [ROW | {"id": str(number), "document": f"One two. Three {number}."} for number in range(DOCUMENTS)]


def results_of(path, *predictions):
    return SweepScores(SweepFolder(str(path)), predictions)


@functools.cache
def noise(*key):
    """Scores by document with a mean of 0, which differ for each key."""
    values = np.random.default_rng(list(repr(key).encode())).normal(0, 2, DOCUMENTS)
    return values - values.mean()


def add_scored_cell(path, score, *, cost=None, seconds=None, validation=None, settings=None, **cell):
    """`cost` is (parameters, documents per second, device). All kinds of ROUGE get the same scores."""
    run = add_cell(path, score, **cell)
    test = run / "eval/test"
    by_document = score + noise(*(cell.get(key) for key in ("model", "examples", "seed")))
    np.save(test / "rouge.npy", np.repeat(by_document[:, None], 4, axis=1))
    (test / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    scores = json.loads((test / "scores.json").read_text()) | {"count": DOCUMENTS}
    (test / "scores.json").write_text(json.dumps(scores))
    config = json.loads((run / "config.json").read_text())
    config["settings"] |= {"seed": cell.get("seed") or 0, "cap_validation": False} | (settings or {})
    if config["derived"]["dataset"]["train_examples"] is None:
        config["derived"]["dataset"]["train_examples"] = 2500
    (run / "config.json").write_text(json.dumps(config))
    if cost:
        record = dict(zip(("parameters", "documents_per_second", "device"), cost, strict=True))
        (test / "cost.json").write_text(json.dumps(formats.INFERENCE_COST.header | record))
    if seconds:
        (run / "metrics.jsonl").write_text(json.dumps({"step": 2, "loss": 1, "seconds_per_step": seconds / 2}) + "\n")
    if validation is not None:
        (run / "eval/validation").mkdir()
        (run / "eval/validation/scores.json").write_text(json.dumps(scores | dict.fromkeys(ROUGE_TYPES, validation)))
    return run


def add_curve(path, model, scores_by_size, **more):
    """A size has one score for each seed. Zero examples have one score and no seed."""
    for examples, scores in scores_by_size.items():
        for seed, score in enumerate(scores):
            add_scored_cell(path, score, model=model, examples=examples, seed=None if examples == 0 else seed, **more)


def keep_as_winner(path, cell):
    best = path / cell.partition("/")[0] / "best"
    best.mkdir(exist_ok=True)
    (best / WINNER_FILE).write_text(json.dumps(formats.WINNER.header | {"cell": cell, "score": 1, "basis": ""}))
