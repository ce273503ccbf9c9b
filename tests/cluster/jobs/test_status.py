import json

import pytest

from gapsum.cli import main


@pytest.mark.parametrize(("logged", "cell"), [({"share_of_peak": 0.4321}, "43.2%"), ({}, "")])
def test_the_share_of_peak_is_shown_where_the_run_has_logged_it(tmp_path, capsys, logged, cell):
    config = {"format": "gapsum-run", "format_version": 1, "finished_steps": None, "settings": {"steps": 20}}
    line = {"step": 10, "loss": 5.0, "seconds_per_step": 1.0, "tokens_per_second": 100.0} | logged
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert main(["status", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["share_of_peak"] == logged.get("share_of_peak")
    assert main(["status", str(tmp_path)]) == 0
    heading, row = capsys.readouterr().out.splitlines()
    assert row[heading.index("of peak") : heading.index("time left")].strip() == cell
