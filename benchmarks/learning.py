"""Steps and CPU time to the validation loss that the paper's recipe has at its end, on the same shards.

A schedule that decays depends on the run's length, so each length is a run of its own. Every recipe takes the rate that
is best with the first seed. Results are kept in --out, and the same command continues.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

from gapsum.training.reporting.metrics import read_metrics
from pretrain import PretrainSettings, pretrain

_PAPER, _MODERN = {"preset": "tiny", "dropout": 0}, {"preset": "modern-tiny"}
_RELATIVE_RATES, _ABSOLUTE_RATES = (0.0075, 0.015, 0.03), (0.004, 0.008, 0.016)
# Each adds one ingredient to the one before, and the last the first weights that copy. The first is the reference.
RECIPES: dict[str, tuple[dict[str, Any], tuple[float, ...]]] = {
    "paper": (_PAPER, _RELATIVE_RATES),
    "wsd": (_PAPER | {"schedule": "wsd"}, _RELATIVE_RATES),
    "muon": (_PAPER | {"schedule": "wsd", "optimizer": "muon"}, _ABSOLUTE_RATES),
    "architecture": (_MODERN, _ABSOLUTE_RATES),
    "modern": (_MODERN, _ABSOLUTE_RATES),
}
_COLUMNS = {
    "validation_loss": "Loss",
    "validation_loss_removed_gaps": "Removed gaps",
    "validation_loss_kept_gaps": "Kept gaps",
}


def measured(arguments: argparse.Namespace, recipe: str, steps: int, rate: float, seed: int) -> dict[str, float]:
    """The last validation's scores, and the CPU time of the whole run."""
    run = Path(arguments.out, f"{recipe}-hidden-{arguments.hidden}-steps-{steps}-rate-{rate}-seed-{seed}")
    if not (result := run / "measured.json").exists():
        shutil.rmtree(run, ignore_errors=True)  # A resumed run's time would lack its beginning.
        values: dict[str, Any] = {"steps": steps, "learning_rate": rate, "seed": seed, "hidden": arguments.hidden}
        values |= RECIPES[recipe][0]
        values["feed_forward"] = arguments.hidden * (21 if values["preset"] == "modern-tiny" else 32) // 8
        values |= {"validate_every": steps, "validation_examples": 256, "processes": 1}
        settings, start = PretrainSettings(shards=arguments.shards, out=str(run), **values), time.process_time()
        random_start = (
            mock.patch("gapsum.model.modern.network.initialize_for_copying") if recipe == "architecture" else None
        )
        with contextlib.redirect_stdout(sys.stderr), random_start or contextlib.nullcontext():
            pretrain(settings)
        last = read_metrics(str(run / "metrics.jsonl"))[-1]
        result.write_text(
            json.dumps({name: last[name] for name in _COLUMNS} | {"seconds": time.process_time() - start})
        )
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("runs", nargs="*", metavar="RECIPE:STEPS[:RATE,...]", help=f"of {', '.join(RECIPES)}")
    parser.add_argument("--out", default="runs/benchmark/learning")
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"| Recipe | Steps | Rate | {' | '.join(_COLUMNS.values())} | CPU seconds |\n{'|---' * 7}|")
    for text in arguments.runs or ["paper:1500", "modern:150"]:
        recipe, steps, *given = text.split(":")
        rates = [float(rate) for rate in given[0].split(",")] if given else RECIPES[recipe][1]
        rate = min(rates, key=lambda it: measured(arguments, recipe, int(steps), it, 0)["validation_loss"])
        runs = [measured(arguments, recipe, int(steps), rate, seed) for seed in range(arguments.seeds)]
        cells = [_spread([run[name] for run in runs]) for name in _COLUMNS]
        seconds = statistics.mean(run["seconds"] for run in runs)
        print(f"| {recipe} | {int(steps):,} | {rate} | {' | '.join(cells)} | {seconds:.0f} |", flush=True)


def _spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else "")


if __name__ == "__main__":
    main()
