"""`--config` repeats the runs that each release wrote, from another working folder."""

import os
from pathlib import Path

import pytest
from tiny import losses

from gapsum.cli import main
from gapsum.training.run import RunFolder

from .test_folders import releases_with

CELL = "half-sweep/mail/tuned/examples-4_seed-0"


def repeat(command, run):
    """Returns the folders of the release's run and of its repeat."""
    first = Path(run).resolve()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")  # The fixture `expected` goes back.
    assert main([command, f"--config={first}/config.json", "--out=again"]) == 0
    return first, Path("again")


def assert_same_course(first, again):
    assert losses(again) == pytest.approx(losses(first), rel=1e-3)
    then, now = RunFolder(str(first)).identity, RunFolder(str(again)).identity
    shared = (then.keys() & now.keys()) - {"init_weights"}  # The releases hashed weights in another way.
    assert {name: now[name] for name in shared} == {name: then[name] for name in shared}


def test_a_cell_is_repeated_with_its_weights(expected):
    first, again = repeat("finetune", CELL)
    assert_same_course(first, again)
    assert (again / "model/model.safetensors").exists()


@releases_with("calibrated")
def test_a_calibration_is_repeated(expected):
    assert_same_course(*repeat("calibrate", "calibrated"))


@releases_with("folded")
def test_each_fold_is_repeated_with_its_own_learning_rate(expected):
    """Its --steps happen to equal the default for all rows, and must still hold for the folds."""
    first, again = repeat("finetune", "folded")
    for run in ("folds/1", "folds/2", "."):
        assert_same_course(first / run, again / run)
