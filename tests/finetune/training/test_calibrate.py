import json
import shutil
import signal

import pytest
from labelled import QUICK, rows
from prose import documents, write_jsonl
from ranks import run_on_ranks
from small_models import rows_in
from tiny import assert_same_weights, flags, losses

from cluster.jobs.status import folder_progress
from finetune import CalibrateSettings, Summarizer, calibrate
from finetune.training import parts
from finetune.training.tasks import calibration
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.text.rouge import rouge_f1

SMALL = QUICK | {"candidates": 4, "target_tokens": 8, "input_tokens": 64, "dropout": 0, "learning_rate": 1e-3}
SMALL |= {"optimizer": "adamw", "schedule": "inverse-sqrt"}  # A run of another length then begins with the same steps.


@pytest.fixture
def run(data, starts, tmp_path):
    def calibrated(name="run", start="pegasus", **settings):
        calibrate(
            CalibrateSettings(**{"dataset": data, "init": starts / start, "out": tmp_path / name} | SMALL | settings)
        )
        return tmp_path / name

    return calibrated


@pytest.fixture
def written(monkeypatch):
    """The documents for which candidates were written."""
    documents, original = [], calibration.generate_summaries

    def write(model, codec, decoding, texts, **options):
        documents.extend(texts := list(texts))
        return original(model, codec, decoding, texts, **options)

    monkeypatch.setattr(calibration, "generate_summaries", write)
    return documents


def stored_candidates(folder):
    files = sorted((folder / "candidates").glob("*/*.json"), key=lambda path: int(path.stem))
    return [document for path in files for document in json.loads(path.read_text())]


def test_it_learns_the_order_and_ends_like_finetune(run, tune, capsys):
    start = tune("start", steps=30, batch_size=12, dropout=0, input_tokens=64, validation_examples=0, beams=2)
    folder = run(init=start, steps=12, batch_size=12, reference_weight=0, validation_examples=0, temperature=1.0)
    assert losses(folder)[-1] < 0.5 * losses(folder)[0]
    references = [row["summary"] for row in rows(12, 0)]
    for candidates in stored_candidates(folder):
        texts, qualities = zip(*candidates, strict=True)
        assert len(set(texts)) == len(texts) and list(qualities) == sorted(qualities, reverse=True)
        by_reference = [[rouge_f1(text, [it]) for text in texts] for it in references]
        means = [[(it["rouge1"] + it["rouge2"] + it["rougeLsum"]) / 3 for it in each] for each in by_reference]
        assert pytest.approx(qualities, abs=1e-3) in [tuple(each) for each in means]
    tested = rows_in(folder / "eval/test/predictions.jsonl")
    assert [row["prediction"] for row in tested] == Summarizer(folder)([row["document"] for row in tested])
    assert json.loads((folder / "model/decoding.json").read_text())["beams"] == 2
    assert "`gapsum calibrate` trained it" in (folder / "model/README.md").read_text()
    assert main(["report", str(folder)]) == main(["status", str(folder)]) == 0


def test_candidates_are_written_once_through_a_stop_an_extension_and_another_run(run, written, monkeypatch, tmp_path):
    monkeypatch.setitem(parts._ITEMS_PER_RANK, "cpu", 3)
    with monkeypatch.context() as patched:
        write = calibration.generate_summaries
        patched.setattr(
            calibration, "generate_summaries", lambda *a, **k: signal.raise_signal(signal.SIGTERM) or write(*a, **k)
        )
        with pytest.raises(GapsumError, match="Stopped after 3 documents"):
            run(steps=2, warmup_steps=0, validation_examples=0)
        saved = folder_progress(str(tmp_path / "run")).saved_work
        with pytest.raises(GapsumError, match="Stopped after 6 documents"):
            run(steps=2, warmup_steps=0, validation_examples=0)
        # Or a scheduler would give the job up.
        assert folder_progress(str(tmp_path / "run")).saved_work != saved
    run(steps=2, warmup_steps=0, validation_examples=0)
    assert len(written) == 8
    folder = run(warmup_steps=0, validation_examples=0)
    other = run("other", warmup_steps=0, validation_examples=0, candidates_dir=folder / "candidates")
    assert sorted(written) == sorted(row["document"] for row in rows(12, 0))
    assert_same_weights(folder, other)
    assert stored_candidates(run("whole")) == stored_candidates(folder)
    run("unlike", steps=1, diversity=5, candidates_dir=folder / "candidates")
    assert len(written) == 12 + 12 + 4


def test_more_candidates_are_not_written_by_another_model(run, starts, tmp_path):
    run(init=shutil.copytree(starts / "pegasus", start := tmp_path / "start"), steps=1)
    shutil.copy(tmp_path / "run/model/model.safetensors", start)
    config = tmp_path / "run/config.json"  # An unfinished run may go on from its own weights.
    config.write_text(json.dumps(json.loads(config.read_text()) | {"finished_steps": None}))
    with pytest.raises(GapsumError, match="has changed"):
        run(init=start, steps=2)


@pytest.mark.parametrize(("start", "more"), [("t5", {"lora": 2, "rank_by": "both"}), ("bart", {"rank_by": "support"})])
def test_other_families_adapters_and_measures(run, start, more):
    folder = run(start=start, checker="words", chunk_tokens=32, support=True, **more)
    assert (folder / "adapter").exists() == ("lora" in more)
    assert all(0 <= row["support"] <= 1 for row in rows_in(folder / "eval/test/predictions.jsonl"))
    assert len(losses(folder, "loss_reference")) == 4


def test_what_cannot_be_calibrated_is_refused(data, tmp_path, capsys):
    for line, cause in {
        "--folds 2 --init m": "Unrecognized",
        "": "--init must be given",
        "--init m --candidates 1": "at least 2",
        "--init m --checker words": "nothing asks for",
    }.items():
        assert main(["calibrate", str(data), "--out", str(tmp_path / "no"), *line.split()]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.cluster
def test_ranks_equal_one_process(run, starts, tmp_path):
    # Some of a random model's words are in so long a reference.
    data = write_jsonl(tmp_path / "rows.jsonl", [row | {"summary": " ".join(documents(60))} for row in rows(14, 0)])
    same = SMALL | {"temperature": 1.0, "checker": "words", "rank_by": "both", "batch_size": 3, "micro_batch_tokens": 1}
    same |= {"optimizer": "adafactor", "clean_references": True, "min_support": 0}
    layouts = [("pegasus", 3, {}), ("t5", 3, {}), ("bart", 2, {"lora": 2, "optimizer": "adamw"})]
    commands = [
        ["calibrate", data, *flags(init=starts / start, out=tmp_path / f"ranks-{n}", zero_stage=stage, **same | more)]
        for n, (start, stage, more) in enumerate(layouts)
    ]
    run_on_ranks(2, commands)
    for n, (start, _, more) in enumerate(layouts):
        lone, ranks = run(f"lone-{n}", start, dataset=data, **same | more), tmp_path / f"ranks-{n}"
        assert stored_candidates(ranks) == stored_candidates(lone)
        assert max(losses(lone, "loss_ranking")) > 0
        for key in ("loss_ranking", "loss_reference", "gradient_norm"):
            assert losses(ranks, key) == pytest.approx(losses(lone, key), rel=1e-3, abs=1e-6)
