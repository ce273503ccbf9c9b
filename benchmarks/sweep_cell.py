"""Measures the share of a sweep's few-shot run that is spent outside training, validation and testing.

python -m benchmarks.sweep_cell DATASET
"""

import argparse
import collections
import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from cluster.local import executor
from finetune import SweepSettings, sweep
from finetune.training.testing import Tester
from gapsum.training.loop import Loop

# The seconds of each timed call, by the title that it counts toward.
_SECONDS: collections.defaultdict[str, list[float]] = collections.defaultdict(list)


def _time_calls(owner: object, function: Callable[..., Any], title: str) -> None:
    """Replace a function of a module or class by one that also adds its time to `_SECONDS[title]`."""

    @functools.wraps(function)
    def timed(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments, **keywords)
        _SECONDS[title].append(time.perf_counter() - start)
        return result

    setattr(owner, function.__name__, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--init", default="google-t5/t5-small")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    _time_calls(executor, executor._run_stage, "cell")
    _time_calls(Loop, Loop.train_step, "work")
    _time_calls(Loop, Loop.validate, "work")
    _time_calls(Tester, Tester._predict, "work")
    _time_calls(Loop, Loop.save_checkpoint, "saving")
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        values = {
            "datasets": arguments.dataset,
            "init": arguments.init,
            "out": out,
            "steps": arguments.steps,
            "seeds": 0,
        }
        values |= {"input_tokens": 128, "target_tokens": 16, "beams": 1, "validation_examples": 16, "test_examples": 32}
        sweep(SweepSettings._from_values(values | {"examples": "0"}))  # A sweep pays for its imports once.
        _SECONDS.clear()
        sweep(SweepSettings._from_values(values | {"examples": "10"}))
    cell, work, saving = (sum(_SECONDS[title]) for title in ("cell", "work", "saving"))
    print("| Cell | In all | Saving checkpoints | Start-up, reloading, tokenizing and scoring |\n|---|---|---|---|")
    rest = cell - work - saving
    print(f"| 10 examples, {arguments.steps} steps | {cell:.1f} s | {saving:.1f} s | {rest:.1f} s, {rest / cell:.1%} |")


if __name__ == "__main__":
    main()
