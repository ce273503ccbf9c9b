import json
import subprocess
import sys

import pytest

from gapsum.cli import main
from gapsum.commands.table import COMMANDS, COMMANDS_WITH_PROGRESS, load


@pytest.mark.parametrize(("logged", "cell"), [({"share_of_peak": 0.4321}, "43.2%"), ({}, "")])
def test_the_mfu_is_shown_where_the_run_has_logged_it(tmp_path, capsys, logged, cell):
    config = {
        "format": "gapsum-run",
        "format_version": 1,
        "finished_steps": None,
        "settings": {"steps": 20},
    }
    line = {"step": 10, "loss": 5.0, "seconds_per_step": 1.0, "tokens_per_second": 100.0} | logged
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert main(["status", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["share_of_peak"] == logged.get("share_of_peak")
    assert main(["status", str(tmp_path)]) == 0
    heading, row = capsys.readouterr().out.splitlines()
    assert row[heading.index("MFU") : heading.index("time left")].strip() == cell


def test_status_asks_every_progress_hook():
    hooks = {load(name).progress for name in COMMANDS} - {None}
    assert hooks == {load(name).progress for name in COMMANDS_WITH_PROGRESS}


def test_a_folder_that_no_command_knows_is_refused_without_loading_torch_or_ray(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    program = "import sys, gapsum.cli as c; print(c.main(), {'ray', 'torch'} & sys.modules.keys())"
    result = subprocess.run([sys.executable, "-P", "-c", program, "status", tmp_path], capture_output=True, text=True)
    assert result.stdout == "2 set()\n" and "No gapsum job has worked" in result.stderr


def test_a_cross_validation_that_stopped_in_its_folds_is_stopped(tmp_path, capsys):
    (fold := tmp_path / "folds/1").mkdir(parents=True)
    (fold / "config.json").write_text(json.dumps({"format": "gapsum-run", "format_version": 1, "finished_steps": None}))
    assert main(["status", str(tmp_path), "--json"]) == 0
    assert [stage["state"] for stage in json.loads(capsys.readouterr().out)] == ["stopped"]
