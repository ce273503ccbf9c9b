"""The restart policy of all executors."""

import contextlib
import json
import types

import pytest

from cluster.jobs.restarts import Setback, Tally, saved_work, verdict
from cluster.jobs.stage import Stage
from gapsum.io.folder import owned

TIME, PREEMPTION = "time limit", "preemption"


@pytest.mark.parametrize(
    ("facts", "code", "stopped_by", "before", "state", "after", "words"),
    [
        ("", 1, None, (0, 0), "waiting", (1, 0), "Restart 1 of 2"),
        ("", None, None, (1, 1), "waiting", (2, 1), "Restart 2 of 2"),
        ("", -9, None, (2, 0), "failed", (3, 0), "no restart left"),
        ("saved", 1, None, (0, 2), "waiting", (1, 0), "Restart 1"),
        ("", 75, PREEMPTION, (2, 2), "waiting", (2, 2), "queued to continue"),
        ("plain", 75, PREEMPTION, (0, 0), "waiting", (0, 0), "queued to continue"),
        ("", 75, TIME, (2, 0), "waiting", (2, 1), "queued to continue"),
        ("", -9, TIME, (2, 0), "waiting", (2, 1), "queued to continue"),
        ("", 75, TIME, (0, 2), "failed", (0, 3), "3 starts saved nothing new"),
        ("saved", 75, TIME, (0, 2), "waiting", (0, 0), "queued to continue"),
        ("plain", 75, TIME, (0, 0), "failed", (0, 0), "cannot continue"),
        ("plain", 75, "signal", (0, 0), "waiting", (0, 1), "queued to continue"),
        ("", 2, None, (0, 0), "failed", (0, 0), "the same way"),
        ("", 2, TIME, (0, 0), "failed", (0, 0), "the same way"),
        ("owned", 2, None, (0, 0), "failed", (0, 0), "the same way"),
        ("again", 2, None, (1, 0), "failed", (1, 0), "the same way"),
        ("owned again", 2, None, (1, 0), "waiting", (2, 0), "Restart 2"),
        ("diverged", 1, None, (0, 0), "failed", (0, 0), "the same way"),
        ("diverged", 75, TIME, (0, 0), "failed", (0, 0), "the same way"),
        ("check", 1, None, (0, 0), "failed", (0, 0), "the same way"),
        ("check", None, None, (0, 0), "waiting", (1, 0), "Restart 1"),
    ],
)
def test_what_follows_a_setback(tmp_path, facts, code, stopped_by, before, state, after, words):
    folder, tally = str(tmp_path), Tally(*before)
    stage = types.SimpleNamespace(
        kind="plain" if "plain" in facts else "ranks", folder=folder, is_check="check" in facts
    )
    setback = Setback(
        code=code,
        cause="why",
        stopped_by=stopped_by,
        is_first_start="again" not in facts,
        saved_before=saved_work(folder),
    )
    if "saved" in facts:
        (tmp_path / "train-00000-00000.tar").touch()
    if "diverged" in facts:
        (tmp_path / "config.json").write_text(
            json.dumps({"format": "gapsum-run", "format_version": 1, "diverged": True})
        )
    with owned(folder) if "owned" in facts else contextlib.nullcontext():
        found, message = verdict(stage, setback, tally, max_restarts=2)
    assert (found, tally) == (state, Tally(*after)) and words in message


def test_the_doctor_and_a_sweeps_gathering_are_checks():
    assert Stage.of(["gapsum", "doctor"]).is_check and Stage("gather", ("sweep",), despite_failures=True).is_check
    assert not Stage.of(["sweep"]).is_check
