"""The real clients, offline and on a local store."""

import json
import threading

import pytest
from tiny import TINY, flags, losses, metrics

from gapsum.cli import main


@pytest.fixture
def train(small_shards, tmp_path, monkeypatch):
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in (variables | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("gapsum.training.reporting.trackers._LAST_WAIT_SECONDS", 200)
    monkeypatch.chdir(tmp_path)
    settings = flags(**TINY, out=tmp_path / "run", processes=1, validation_examples=2)
    return lambda *more: main(["pretrain", str(small_shards), *settings, *more])


def test_mlflow_has_one_run_with_the_losses_of_all_starts(train, tmp_path):
    import mlflow

    assert train("--tracker=mlflow", "--steps=2") == train("--tracker=mlflow", "--steps=4") == 0
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("gapsum").experiment_id])
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((it.step, it.value) for it in history) == metrics(tmp_path / "run")
    assert (run.info.status, run.data.tags["steps"]) == ("FINISHED", "4")


def test_wandb_has_one_id_for_all_starts_and_no_text(train, tmp_path):
    assert train("--tracker=wandb", "--steps=2") == train("--tracker=wandb", "--steps=4") == 0
    id = json.loads((tmp_path / "run/tracker.json").read_text())["wandb"]
    files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{id}.wandb"}
    assert repr(losses(tmp_path / "run")[-1]).encode() in files[-1].read_bytes()
    assert losses(tmp_path / "run", "samples")[-1][0]["input"][:20].encode() not in files[-1].read_bytes()


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_tracker_never_stops_training(train, tmp_path, monkeypatch, capsys, fault):
    if fault == "hangs":
        monkeypatch.setattr("gapsum.training.reporting.trackers._Mlflow.__init__", lambda *_: threading.Event().wait())
        monkeypatch.setattr("gapsum.training.reporting.trackers._LAST_WAIT_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown-scheme://store")
    assert train("--tracker=mlflow", "--steps=3") == 0
    assert len(losses(tmp_path / "run")) == 3
    assert sum(line.startswith("Warning") and "mlflow" in line for line in capsys.readouterr().err.splitlines()) == 1


def test_a_missing_client_is_named_before_the_start(train, monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert train("--tracker=wandb") == 2
    assert "pip install '.[wandb]'" in capsys.readouterr().err
