import json

import pytest

from gapsum import GapsumError
from gapsum.training.resume import is_up_to_date, record_start, require_continuable
from gapsum.training.run import DatasetInfo, RunFolder

DATASET = {"name": "mail", "known": None, "train_examples": 12, "lead_sentences": 2}


def write_run(folder, **config):
    header = {"format": "gapsum-run", "format_version": 1, "command": "finetune", "finished_steps": None}
    (folder / "config.json").write_text(json.dumps(header | config))
    return RunFolder(str(folder))


def test_a_folder_without_a_run_reads_as_empty(tmp_path):
    run = RunFolder(str(tmp_path / "new"))
    assert not any([run.exists, run.has_begun, run.is_finished, run.has_diverged, run.restarts])
    assert (run.command, run.dataset, run.best_step) == (None, None, None)
    assert run.settings == run.test_scores == run.baseline_scores == {}
    assert run.logged_metrics == run.read_predictions() == []


def test_test_results_count_only_while_the_run_is_finished(tmp_path):
    (results := tmp_path / "eval/test").mkdir(parents=True)
    for name, score in {"scores": 30, "lead": 20, "oracle": 40}.items():
        (results / f"{name}.json").write_text(json.dumps({"rouge1": score}))
    (results / "predictions.jsonl").write_text('{"id": "a"}\n{"id": "b"}\n')
    run = write_run(tmp_path, derived={"dataset": DATASET})
    assert run.dataset == DatasetInfo(name="mail", catalog_name=None, train_examples=12, lead_sentences=2)
    assert (run.test_scores, run.baseline_scores, run.read_predictions()) == ({}, {}, [])
    assert run.read_scores("scores") == {"rouge1": 30}

    RunFolder(run.path).save(finished_steps=9, best={"step": 6, "criterion": 1.5})
    run.reload()
    assert (run.finished_steps, run.best_step, run.best_criterion) == (9, 6, 1.5)
    assert run.test_scores == {"rouge1": 30}
    assert run.baseline_scores == {"LEAD-2": {"rouge1": 20}, "Oracle": {"rouge1": 40}}
    assert run.read_predictions(1) == [{"id": "a"}]

    run.save(finished_steps=None)
    assert run.test_scores == run.baseline_scores == {}


def test_a_run_of_the_first_release_gets_the_later_keys_but_no_more_settings(tmp_path):
    run = write_run(tmp_path, starts=3, identity={"seed": 0, "lora": 4}, settings={"seed": 0, "dataset": "aeslc"})
    assert (run.restarts, run.identity["schedule"], run.identity["lora"]) == (2, "inverse-sqrt", 4)
    assert run.stored_settings("finetune") == {"seed": 0, "dataset": "aeslc"}
    require_continuable(run, "finetune", {"seed": 0, "schedule": "inverse-sqrt", "split_rules": 1})
    with pytest.raises(GapsumError, match="schedule: inverse-sqrt there, cosine now"):
        require_continuable(run, "finetune", {"seed": 0, "schedule": "cosine"})


def test_stored_paths_are_resolved_in_the_folder_where_they_were_given(tmp_path):
    (tmp_path / "its-data").mkdir()
    settings = {"dataset": "xsum=its-data", "shards": ["its-data"], "init": "owner/model", "tokenizer": None}
    run = write_run(tmp_path, starts=1, working_folder=str(tmp_path), settings=settings)
    data = str(tmp_path / "its-data")
    assert run.stored_settings("finetune") == {"dataset": f"xsum={data}", "shards": [data], "init": "owner/model"}
    assert run.stored_settings("pretrain") == {}


def test_extending_a_finished_run_is_a_start_but_no_restart(tmp_path):
    run = RunFolder(str(tmp_path))
    for _ in range(2):
        record_start(run, "pretrain", {"seed": 0}, {"steps": 9})
    run.save(finished_steps=9, validations_since_best=2, exported=False)
    assert is_up_to_date(run, 9) and is_up_to_date(run, 20, patience=2)
    assert not is_up_to_date(run, 20) and not is_up_to_date(run, 20, patience=3)
    record_start(run, "pretrain", {"seed": 0}, {"steps": 20})
    assert (run.starts, run.restarts, run.is_finished) == (3, 1, False)
