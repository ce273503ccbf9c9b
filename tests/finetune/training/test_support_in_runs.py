import csv
import json

import pytest
from labelled import QUICK, rows
from prose import write_jsonl
from seq2seq_folders import random_seq2seq, save_with_letters
from small_models import rows_in
from tiny import assert_same_weights, flags

from finetune import EvaluateSettings, evaluate
from gapsum import GapsumError
from gapsum.cli import main


def test_clean_references_trains_as_if_the_others_were_not_there(tune, tmp_path, capsys):
    invented = rows(9, 0)
    true = [row | {"summary": row["document"].split("\n")[0]} for row in invented[::2]]
    mixed = [true[number // 2] if number % 2 == 0 else row for number, row in enumerate(invented)]
    for name, train in {"mixed": mixed, "true": true, "invented": invented}.items():
        (tmp_path / name).mkdir()
        for split, examples in {"train": train, "validation": rows(2, 1), "test": rows(3, 2)}.items():
            write_jsonl(tmp_path / name / f"{split}.jsonl", examples)
    cleaned = tune("cleaned", dataset=tmp_path / "mixed", clean_references=True, checker="words")
    assert "4 of 9 training references have a support under 0.5" in capsys.readouterr().err
    assert json.loads((cleaned / "left_out_ids.json").read_text()) == [row["id"] for row in invented[1::2]]
    assert len(rows_in(cleaned / "eval/test/predictions.jsonl")) == 3
    assert "5 labelled examples" in (cleaned / "model/README.md").read_text()
    assert_same_weights(cleaned, tune("plain", dataset=tmp_path / "true"))
    with pytest.raises(GapsumError, match="No training reference is left"):
        tune("none", dataset=tmp_path / "invented", clean_references=True, checker="words")


def test_unreadable_references_stay_and_an_unreadable_set_is_refused(tune, tmp_path, capsys):
    checker = save_with_letters(random_seq2seq("t5"), tmp_path / "flan")
    chinese = [row | {"summary": "利润上升了。"} for row in rows(4, 3)]
    for name, train in {"some": [*rows(3, 0), chinese[3]], "all": chinese}.items():
        (tmp_path / name).mkdir()
        for split, examples in {"train": train, "validation": rows(2, 1), "test": rows(1, 2)}.items():
            write_jsonl(tmp_path / name / f"{split}.jsonl", examples)
    run = tune("cleaned", dataset=tmp_path / "some", clean_references=True, min_support=1.0, checker=checker)
    assert "1 training references stay unchecked" in capsys.readouterr().err
    assert json.loads((run / "left_out_ids.json").read_text()) == [row["id"] for row in rows(3, 0)]
    for flag in ("support", "clean_references"):
        with pytest.raises(GapsumError, match="cannot read 4 of 4"):
            tune("refused", dataset=tmp_path / "all", checker=checker, **{flag: True})
        assert not (tmp_path / "refused/checkpoints").exists()


def test_a_run_keeps_the_default_checker_that_it_began_with(tune, monkeypatch, tmp_path):
    monkeypatch.setattr("finetune.training.command.checker_kind", lambda _: None)
    monkeypatch.setattr("finetune.training.command.fetch_checker", lambda _: None)
    monkeypatch.setattr("finetune.training.plan.DEFAULT_CHECKER", "words")
    run = tune(support=True, steps=1)
    monkeypatch.setattr("finetune.training.plan.DEFAULT_CHECKER", str(tmp_path / "another"))
    tune(support=True, steps=2)
    config = json.loads((run / "config.json").read_text())
    assert config["derived"].pop("checker") == "words"
    (run / "config.json").write_text(json.dumps(config))  # As a run of the release has it.
    monkeypatch.setattr("gapsum.io.migrations.UNRECORDED_CHECKER", "words")
    assert evaluate(EvaluateSettings(file=tune(support=True, steps=3)))["support"] >= 0


def test_a_wrong_checker_is_refused_before_training(tune, starts, tmp_path):
    with pytest.raises(GapsumError, match="is no checker"):
        tune(support=True, checker=starts / "bart")
    assert not (tmp_path / "run").exists()


def test_a_sweep_reports_the_support_that_evaluate_finds(data, starts, tmp_path, capsys):
    given = flags(init=starts / "pegasus", out=tmp_path / "sweep", examples="0,4", seeds=0, checker="words", **QUICK)
    assert main(["sweep", str(data), *given, "--support"]) == 0
    assert "Support" in capsys.readouterr().out
    cells = list(csv.DictReader((tmp_path / "sweep/results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert len(cells) == 2
    for cell in cells:
        again = evaluate(EvaluateSettings(file=tmp_path / "sweep" / cell["run"], support=True, checker="words"))
        assert float(cell["support"]) == pytest.approx(again["support"])
    assert '<mark class="word">' in (tmp_path / "sweep/report.html").read_text().partition("Least supported")[2]


def test_a_sweep_can_compare_cleaning_with_none(data, starts, tmp_path, capsys):
    given = flags(init=starts / "pegasus", out=tmp_path, examples="0,4", seeds=0, checker="words", min_support=0.1)
    assert main(["sweep", str(data), *given, "--grid=clean-references=true,false", "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert (printed.count("gapsum finetune"), printed.count("--checker"), printed.count("--min-support")) == (3, 1, 1)
