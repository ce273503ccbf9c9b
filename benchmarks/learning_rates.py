"""Measures the validation loss after a few steps from trained weights, by optimizer and learning rate.

    python -m benchmarks.learning_rates MODEL SHARDS_OR_DATASET --command pretrain adafactor=default,0.03 adamw=default

`default` is the learning rate that the command chooses by itself. The first row is the model before any training.
"""

import argparse
import os
import tempfile
from typing import Any

from finetune import CalibrateSettings, FinetuneSettings, calibrate, finetune
from gapsum.training.run import RunFolder
from pretrain import PretrainSettings, pretrain

_SHORT_RUN: dict[str, Any] = {"batch_size": 8, "input_tokens": 64, "target_tokens": 24, "validation_examples": 64}
_NO_TEST: dict[str, Any] = {"test_examples": 0, "keep_weights": "none"}


def short_run(command: str, model: str, data: str, **given: Any) -> tuple[float, dict[str, Any]]:
    """Train once, and return the learning rate that was used and the last line of metrics."""
    with tempfile.TemporaryDirectory() as folder:
        out = os.path.join(folder, "run")
        values: dict[str, Any] = {**_SHORT_RUN, **given, "init": model, "out": out, "stop_on_blow_up": False}
        if command == "pretrain":
            pretrain(PretrainSettings(shards=(data,), **values))
        elif command == "finetune":
            finetune(FinetuneSettings(dataset=data, **_NO_TEST, **values))
        else:
            calibrate(CalibrateSettings(dataset=data, candidates=4, **_NO_TEST, **values))
        run = RunFolder(out)
        validations = [line for line in run.logged_metrics if "validation_loss" in line]
        return run.settings["learning_rate"], validations[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("trials", nargs="+", metavar="OPTIMIZER=RATE,RATE")
    parser.add_argument("--command", choices=("pretrain", "finetune", "calibrate"), default="pretrain")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lora", type=int)
    arguments = parser.parse_intermixed_args()
    trials: list[dict[str, Any]] = [{"optimizer": "adafactor", "learning_rate": 0.0, "steps": 1}]
    for text in arguments.trials:
        optimizer, _, rates = text.partition("=")
        for rate in rates.split(","):
            rate_setting = {} if rate == "default" else {"learning_rate": float(rate)}
            trials.append({"optimizer": optimizer, "steps": arguments.steps, "lora": arguments.lora, **rate_setting})
    print("| Optimizer | Learning rate | Validation loss | ROUGE-1 |\n|---|---|---|---|")
    for trial in trials:
        rate_used, metrics = short_run(arguments.command, arguments.model, arguments.data, **trial)
        rouge = f"{metrics['validation_rouge1']:.1f}" if "validation_rouge1" in metrics else ""
        name = trial["optimizer"] if rate_used else "None"
        print(f"| {name} | {rate_used:g} | {metrics['validation_loss']:.3f} | {rouge} |", flush=True)


if __name__ == "__main__":
    main()
