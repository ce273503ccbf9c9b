import json
import re
import shlex

import pytest
from labelled import QUICK, rows
from prose import write_jsonl
from rouge_score.rouge_scorer import RougeScorer
from tiny import flags, losses, metrics
from transformers import AutoTokenizer

from cluster.jobs.stage import Stage, expand_stages
from finetune import Summarizer, SweepSettings, sweep
from finetune.training.splits import Splits
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.commands.settings import FROM_PRESET

ROWS = rows(20, 5)


@pytest.fixture
def table(tmp_path):
    return write_jsonl(tmp_path / "table.jsonl", ROWS)


def read(run, name="config.json"):
    return json.loads((run / name).read_text())


def predicted(run):
    return [json.loads(line) for line in (run / "eval/test/predictions.jsonl").read_text().splitlines()]


def test_folds_score_each_row_once_by_a_model_that_never_saw_it(tune, tmp_path, monkeypatch):
    given, seen, batch = [*ROWS, ROWS[0] | {"id": "copy"}], {}, Splits.batch

    def noted(splits, step, share):
        examples = batch(splits, step, share)
        seen.setdefault(splits._settings.fold, set()).update(example.id for example in examples)
        return examples

    monkeypatch.setattr(Splits, "batch", noted)
    run = tune(dataset=given, folds=3, epochs=1, steps=FROM_PRESET)
    ids, pooled = [row["id"] for row in given], predicted(run)
    assert [row["id"] for row in pooled] == ids
    assert seen[0] == set(ids)
    for fold in (1, 2, 3):
        tested = predicted(run / "folds" / str(fold))
        assert {row["id"] for row in tested} == set(ids) - seen[fold]
        assert all(row in pooled for row in tested)
        assert ("copy" in seen[fold]) == (ids[0] in seen[fold])
    scorer = RougeScorer(["rouge1"], use_stemmer=True)
    each = [scorer.score(row["reference"], row["prediction"])["rouge1"].fmeasure for row in pooled]
    assert read(run, "eval/test/scores.json")["rouge1"] == pytest.approx(100 * sum(each) / len(each))
    assert Summarizer(run)("Ba do ki.") is not None
    with pytest.raises(GapsumError, match="steps"):
        tune(dataset=given, folds=3, steps=50)


def test_folds_as_a_schedulers_jobs_give_the_same(tune, table, starts, tmp_path):
    same = QUICK | {"folds": 2, "dropout": 0, "steps": 2}
    line = ["finetune", str(table), f"--init={starts / 'pegasus'}", f"--out={tmp_path / 'jobs'}", *flags(**same)]
    stages = expand_stages([Stage.of(line)], record=False)
    assert [(it.name, it.after) for it in stages] == [
        ("fold-1", ()),
        ("fold-2", ()),
        ("all-rows", ("fold-1", "fold-2")),
    ]
    assert main(stages[-1].arguments) == 2
    assert [main(stage.arguments) for stage in stages[:2]] == [0, 0]
    write_jsonl(table, ROWS[1:])
    assert main(stages[2].arguments) == 2
    write_jsonl(table, ROWS)
    assert main(stages[2].arguments) == 0
    assert Stage.of(line).is_finished()
    lone = tune(dataset=table, **same)
    assert predicted(tmp_path / "jobs") == predicted(lone)
    assert losses(tmp_path / "jobs") == losses(lone)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"test_size": 0.25}, (13, 2, 5)),
        ({"test_size": 6, "validation_size": 0}, (14, 0, 6)),
        ({"test_size": 0, "validation_size": 0, "examples": 20}, (20, 0, 0)),
        ({"examples": 20}, (16, 2, 2)),
    ],
)
def test_split_sizes(tune, table, settings, sizes):
    cut = read(tune(dataset=table, steps=1, target_tokens=2, **settings))["derived"]["cut"]
    assert tuple(split["of"] for split in cut.values()) == sizes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_size": 20}, "leaves none of the 20 rows"),
        ({"folds": 21}, "only 20 different documents"),
        ({"folds": 2, "test_size": 3}, "--test-size does not go with --folds"),
        ({"folds": 2, "dataset": "xsum"}, "mix the splits of xsum"),
        ({"fold": 1}, "needs --folds"),
        ({"preset": "few-shot", "start": None}, "--init"),
    ],
)
def test_what_cannot_be_divided_is_refused(tune, table, settings, message):
    with pytest.raises(GapsumError, match=message):
        tune(**{"dataset": table} | settings)


def test_a_sets_own_split_is_not_resized(tune):
    with pytest.raises(GapsumError, match="this has one"):
        tune(test_size=2)


def test_epochs_count_passes_and_more_extend_a_run(tune):
    assert metrics(tune(epochs=2, steps=FROM_PRESET), "epoch")[-1] == (6, 2)
    assert metrics(tune(epochs=3, steps=FROM_PRESET), "epoch")[-1] == (9, 3)


def test_few_shot_suits_the_data_and_prints_intervals(table, starts, tmp_path, capsys):
    line = shlex.split(f"finetune {table} --init {starts / 't5'} --preset few-shot --out {tmp_path / 'run'}")
    assert main(line) == 0
    config, scores = read(tmp_path / "run"), read(tmp_path / "run", "eval/test/scores.json")
    assert (config["finished_steps"], config["settings"]["batch_size"]) == (16, 8)
    longest = max(map(len, AutoTokenizer.from_pretrained(starts / "t5")([row["summary"] for row in ROWS]).input_ids))
    assert abs(config["derived"]["start"]["decoding"]["target_tokens"] - longest) <= 8
    shown = re.search(r"ROUGE-1 .*\nThis run +\S+ \((\S+) to (\S+)\)", capsys.readouterr().out).groups()
    assert list(map(float, shown)) == pytest.approx(scores["intervals"]["rouge1"], abs=0.005)
    assert main(line) == 0
    assert "is finished" in capsys.readouterr().err


def test_a_sweep_of_rows_in_memory_shows_outside_predictions(starts, tmp_path, capsys):
    perfect = [{"document": f" {row['document']}", "prediction": row["summary"]} for row in reversed(ROWS)]
    by_id = [{"id": row["id"], "prediction": ""} for row in ROWS]
    files = {"llm": perfect, "mute": by_id, "few": perfect[:1]}
    given = [f"{name}={write_jsonl(tmp_path / f'{name}.jsonl', it)}" for name, it in files.items()]
    settings = {"examples": [4], "seeds": [0], "epochs": 1, "target_tokens": 4, "folds": 2, "predictions": given}
    result = sweep(SweepSettings(datasets=ROWS, init=str(starts / "pegasus"), out=tmp_path / "sweep", **settings))
    scores = {row["model"]: row["rouge1"] for row in result.scores}
    assert list(scores) == ["LEAD-1", "llm", "mute", "pegasus"]
    assert (scores["llm"], scores["mute"]) == (100, 0)
    assert "lacks test documents: 19 of the 20" in capsys.readouterr().err
    assert "100.00 to 100.00" in result.table
    assert main(["report", str(tmp_path / "sweep"), "--predictions", given[0].replace("llm=", "<b>=")]) == 0
    assert "&lt;b&gt;" in (tmp_path / "sweep/report.html").read_text()


def test_lora_keeps_a_small_adapter_that_summarizes_as_the_merged_model(tune):
    for start in ("pegasus", "t5"):
        run = tune(start, start, lora=2, learning_rate=0.05)
        documents, expected = zip(*((row["document"], row["prediction"]) for row in predicted(run)), strict=True)
        assert Summarizer(run / "adapter")(documents) == Summarizer(run / "model")(documents) == list(expected)
    # transformers gives an adapter its base model's search settings, unless the card's program loads its own.
    program = (run / "adapter/README.md").read_text().split("```python")[1].split("```")[0]
    exec(program.replace('"."', repr(str(run / "adapter"))), names := {})
    assert names["model"].generation_config.max_length == 25
    bare = tune("bare", "t5", lora=2, learning_rate=0.05, keep_weights="none")
    assert not (bare / "model").exists()
    assert Summarizer(bare)(documents) == list(expected)


def test_an_adapter_is_refused_once_its_base_has_changed(tune):
    adapted = tune("adapted", init=tune("base", steps=1, validation_examples=0), steps=1, lora=2, keep_weights="none")
    tune("base", steps=2, validation_examples=0)
    with pytest.raises(GapsumError, match="has changed since"):
        Summarizer(adapted)


def test_a_chunked_model_reads_long_documents_and_is_cut_to_a_chunk_in_transformers(tune):
    run = tune(start="bart", chunk_tokens=32, steps=1)
    assert read(run, "model/decoding.json")["input_tokens"] == 16_384
    assert AutoTokenizer.from_pretrained(run / "model").model_max_length == 32
    assert Summarizer(run)([row["document"] for row in predicted(run)]) == [row["prediction"] for row in predicted(run)]


def test_a_cool_down_of_adapters_is_refused_once_their_base_has_changed(tune):
    quick = {"validation_examples": 0, "test_examples": 0}
    base = tune("base", steps=1, **quick)
    stable = tune("stable", init=base, steps=1, lora=2, **quick)
    tune("base", steps=2, **quick)
    with pytest.raises(GapsumError, match="has changed since"):
        tune("cooled", init=base, lora=2, cool_down_from=stable / "checkpoints/step-1", **quick)
