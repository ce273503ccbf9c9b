"""Measures how long the command line takes to print its help.

python -m benchmarks.start_up
"""

import statistics
import subprocess
import sys
import time


def time_command(*arguments: str) -> float:
    """Return the seconds that a gapsum command takes in a new process."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-P", "-m", "gapsum", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    print("| Command | Median of 5, s |\n|---|---|")
    for command in ("--help", "pretrain --help", "finetune --help"):
        median = statistics.median(time_command(*command.split()) for _ in range(5))
        print(f"| `gapsum {command}` | {median:.2f} |")


if __name__ == "__main__":
    main()
