"""Compares the memory that `gapsum plan` estimates with the peak of real runs, on this machine's GPU or CPU.

python -m benchmarks.memory SHARDS
"""

import argparse
import subprocess
import sys
import tempfile

import torch

from cluster import PlanSettings, plan
from gapsum.training.reporting.metrics import read_metrics

RUNS = (
    "--preset tiny --batch-size 8",
    "--preset small --batch-size 8",
    "--preset small --batch-size 8 --activation-checkpointing --optimizer adamw",
    "--preset small --batch-size 4 --processes 2 --zero-stage 1",
    "--preset small --batch-size 4 --processes 2 --zero-stage 2",
    "--preset small --batch-size 4 --processes 2 --zero-stage 3",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    shards = parser.parse_args().shards
    gpus = torch.cuda.device_count()
    memory = f"{torch.cuda.get_device_properties(0).total_memory >> 20}M" if gpus else None
    print("| Run | Planned for each rank | Measured |\n|---|---|---|")
    for flags in RUNS:
        if gpus == 1 and "--processes" in flags:
            continue
        with tempfile.TemporaryDirectory() as out:
            command = ("pretrain", shards, "--out", out, "--steps=2", "--validation-examples=0", *flags.split())
            settings = PlanSettings(command=command, device="h100" if gpus else "cpu", device_memory=memory)
            (stage,) = plan(settings)["stages"]
            subprocess.run([sys.executable, "-P", "-m", "gapsum", *command], check=True)
            measured_gb = read_metrics(f"{out}/metrics.jsonl")[-1]["memory_gb"]
        planned_gb = stage["memory"][stage["zero_stage"]]["memory_bytes"] / 1e9
        print(f"| `{flags}` | {planned_gb:.2f} GB | {measured_gb:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
