"""Measures the time and the peak memory of each stage from a real corpus to a pretrained model.

    python -m benchmarks.chain CORPUS... --out DIR

Every stage runs through the command line.
"""

import argparse
import contextlib
import subprocess
import sys
import time

import psutil

from gapsum.training.reporting.metrics import read_metrics


def measure_stage(title: str, *arguments: str) -> str:
    """Run a gapsum command, and return its row of the table.

    Its memory is the largest sum over all its processes, with shared pages counted once.
    """
    start = time.monotonic()
    peak = 0
    with subprocess.Popen([sys.executable, "-P", "-m", "gapsum", *arguments], stdout=sys.stderr) as command:
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                parent = psutil.Process(command.pid)
                processes = [parent, *parent.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in processes))
            time.sleep(1)
    if command.returncode:
        sys.exit(f"{title} failed.")
    return f"| {title} | {time.monotonic() - start:.0f} s | {peak / 1e9:.1f} GB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--out", required=True, help="a new folder, with room for 10 GB")
    parser.add_argument("--steps", default="60", help="the number of steps for the tiny model")
    arguments = parser.parse_args()
    tokenizer, shards, tiny, large = (f"{arguments.out}/{name}" for name in ("tokenizer", "shards", "tiny", "large"))
    on_two_ranks = ["pretrain", shards, "--processes=2", "--zero-stage=2"]
    as_large = [
        *on_two_ranks,
        "--out",
        large,
        "--preset=large",
        "--batch-size=2",
        "--log-every=1",
        "--validation-examples=2",
    ]
    validation = f"--validate-every={max(int(arguments.steps) // 4, 1)}", "--validation-examples=32"
    rows = [
        measure_stage("96k vocabulary", "tokenizer", "train", *arguments.corpus, "--out", tokenizer),
        measure_stage("Sharding", "shard", *arguments.corpus, "--tokenizer", tokenizer, "--out", shards),
        measure_stage(
            f"`tiny`, {arguments.steps} steps", *on_two_ranks, "--out", tiny, "--steps", arguments.steps, *validation
        ),
        measure_stage("`large`, two steps of two examples, saved", *as_large, "--steps=2"),
        measure_stage("`large`, resumed for a third", *as_large, "--steps=3"),
    ]
    print("| Stage | Time | Peak memory |\n|---|---|---|", *rows, "", sep="\n")
    for run, key in ((tiny, "validation_loss"), (large, "loss")):
        lines = [line for line in read_metrics(f"{run}/metrics.jsonl") if key in line]
        print(f"{run}, {key}:", ", ".join(f"{line[key]:.2f} at step {line['step']}" for line in lines))


if __name__ == "__main__":
    main()
