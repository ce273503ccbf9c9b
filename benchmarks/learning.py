"""Measures the steps and the CPU time that each pretraining recipe needs to reach a validation loss.

    python -m benchmarks.learning SHARDS paper:1500 modern:150 --hidden 128

A schedule that decays depends on the run's length, so each length is a run of its own. Every recipe takes the learning
rate that is best with the first seed. The runs are kept in --out, and the same command continues them.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from gapsum.training.reporting.metrics import read_metrics
from pretrain import PretrainSettings, pretrain


class Recipe(NamedTuple):
    """A way to pretrain, and the learning rates to try with it."""

    settings: dict[str, Any]
    learning_rates: tuple[float, ...]


_PAPER = {"preset": "tiny", "dropout": 0}
_MODERN = {"preset": "modern-tiny"}
_RELATIVE_RATES = (0.0075, 0.015, 0.03)
_ABSOLUTE_RATES = (0.004, 0.008, 0.016)
# The first recipe is the reference, and each other adds one ingredient. The last adds the initialization for copying.
RECIPES = {
    "paper": Recipe(_PAPER, _RELATIVE_RATES),
    "wsd": Recipe(_PAPER | {"schedule": "wsd"}, _RELATIVE_RATES),
    "muon": Recipe(_PAPER | {"schedule": "wsd", "optimizer": "muon"}, _ABSOLUTE_RATES),
    "architecture": Recipe(_MODERN, _ABSOLUTE_RATES),
    "modern": Recipe(_MODERN, _ABSOLUTE_RATES),
}
_COLUMNS = {
    "validation_loss": "Loss",
    "validation_loss_removed_gaps": "Removed gaps",
    "validation_loss_kept_gaps": "Kept gaps",
}


def measure_run(arguments: argparse.Namespace, recipe: str, steps: int, rate: float, seed: int) -> dict[str, float]:
    """Return the scores of a run's last validation, and its CPU seconds. The run is trained only if need be."""
    run = Path(arguments.out, f"{recipe}-hidden-{arguments.hidden}-steps-{steps}-rate-{rate}-seed-{seed}")
    result_file = run / "measured.json"
    if result_file.exists():
        return json.loads(result_file.read_text())

    shutil.rmtree(run, ignore_errors=True)  # A resumed run's time would lack its beginning.
    values: dict[str, Any] = {"steps": steps, "learning_rate": rate, "seed": seed, "hidden": arguments.hidden}
    values |= RECIPES[recipe].settings
    # A gated feed-forward layer has three matrices, so it is narrower for the same number of parameters.
    feed_forward_ratio = 21 / 8 if values["preset"] == "modern-tiny" else 4
    values["feed_forward"] = int(arguments.hidden * feed_forward_ratio)
    values |= {"validate_every": steps, "validation_examples": 256, "processes": 1}
    if values["preset"] == "modern-tiny":
        values["copy_init"] = recipe != "architecture"
    settings = PretrainSettings(shards=arguments.shards, out=str(run), **values)
    start = time.process_time()
    with contextlib.redirect_stdout(sys.stderr):
        pretrain(settings)
    last_line = read_metrics(str(run / "metrics.jsonl"))[-1]
    result = {name: last_line[name] for name in _COLUMNS} | {"seconds": time.process_time() - start}
    result_file.write_text(json.dumps(result))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("runs", nargs="*", metavar="RECIPE:STEPS[:RATE,...]", help=f"recipes: {', '.join(RECIPES)}")
    parser.add_argument("--out", default="runs/benchmark/learning")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| Recipe | Steps | Rate | {' | '.join(_COLUMNS.values())} | CPU seconds |\n{'|---' * 7}|")
    for text in arguments.runs or ["paper:1500", "modern:150"]:
        recipe, steps, *given_rates = text.split(":")
        rates = RECIPES[recipe].learning_rates
        if given_rates:
            rates = tuple(float(rate) for rate in given_rates[0].split(","))
        losses = {rate: measure_run(arguments, recipe, int(steps), rate, seed=0)["validation_loss"] for rate in rates}
        rate = min(losses, key=losses.__getitem__)
        runs = [measure_run(arguments, recipe, int(steps), rate, seed) for seed in range(arguments.seeds)]
        cells = [_mean_and_deviation([run[name] for run in runs]) for name in _COLUMNS]
        seconds = statistics.mean(run["seconds"] for run in runs)
        print(f"| {recipe} | {int(steps):,} | {rate} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


def _mean_and_deviation(values: list[float]) -> str:
    """Return the mean as text, with the standard deviation if there are several values."""
    text = f"{statistics.mean(values):.2f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.2f}"
    return text


if __name__ == "__main__":
    main()
