"""Measures how fast one thread prepares examples, how even the ranks' shares are, and how long a model waits.

    python -m benchmarks.loader SHARDS [--against COMMIT]

With --against, this file is run with that commit's packages too. So the commit must have the names that are imported
here.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import packed_batches
from gapsum.training.reporting.metrics import read_metrics
from pretrain import PretrainSettings, ShardFolder
from pretrain.gaps.masking import Masker
from pretrain.shards.stream import ExampleStream
from pretrain.training.objective import objective_of
from pretrain.training.plan import resolve
from tokenizer import Tokenizer

_BATCH_SIZE = 8192
# How many examples of each batch are read when the examples per second are measured.
_EXAMPLES_READ = 1024
_MICRO_BATCH_TOKENS = 32768
_STEPS = 20
_RANKS = (8, 64, 256, 512)
_TURNS = 9
_CHECKOUT = Path(__file__).resolve().parent.parent


def stream_of(shards: str, preset: str) -> ExampleStream:
    """Return the stream of training examples that a preset would draw from the shards."""
    folder = ShardFolder(shards)
    settings = PretrainSettings._from_values({"shards": shards, "out": "", "preset": preset})
    objective = objective_of(resolve(settings, is_estimate=True).settings)
    masker = Masker(objective, Tokenizer.load(folder.tokenizer_folder).word_starts())
    return ExampleStream([folder], (), masker, _BATCH_SIZE, 0)


def examples_per_second(stream: ExampleStream, steps: range) -> float:
    """Return how many examples this thread reads, masks and packs in a CPU second."""
    start = time.thread_time()
    for step in steps:
        pairs = [example.pair for example in stream.training(step, range(_EXAMPLES_READ))]
        packed_batches(pairs, MicroBatchBudget(_MICRO_BATCH_TOKENS), 0)
    return len(steps) * _EXAMPLES_READ / (time.thread_time() - start)


def excesses_of_the_busiest(stream: ExampleStream, ranks: int, steps: int) -> Iterator[tuple[float, float]]:
    """Yield for each step by what share the busiest rank's tokens exceed the ranks' mean, and that mean."""
    for step in range(1, steps + 1):
        tokens = [
            sum(len(example.pair.source) + len(example.pair.target) for example in rank_examples)
            for rank_examples in stream.all_rank_batches(step, ranks)
        ]
        yield max(tokens) / statistics.mean(tokens) - 1, statistics.mean(tokens)


def seconds_per_share(stream: ExampleStream, ranks: int, steps: range) -> float:
    """Return the CPU seconds in which the first rank prepares its share of one step."""
    start = time.thread_time()
    for step in steps:
        stream.rank_batch(step, 0, ranks)
    return (time.thread_time() - start) / len(steps)


def answer_questions(shards: str) -> None:
    """Print a measurement for each line of standard input. No step is read twice.

    "PRESET" asks for the examples per second, and "PRESET RANKS" for the milliseconds of one rank's share.
    """
    streams = {preset: stream_of(shards, preset) for preset in ("large", "mixed")}
    first_step = 1
    for line in sys.stdin:
        preset, *ranks = line.split()
        steps = range(first_step, first_step + _STEPS)
        if ranks:
            print(1000 * seconds_per_share(streams[preset], int(ranks[0]), steps), flush=True)
        else:
            print(examples_per_second(streams[preset], steps), flush=True)
        first_step = steps.stop


@contextlib.contextmanager
def measuring_process(shards: str, commit: str | None) -> Iterator[Callable[[str], float]]:
    """Start `answer_questions` with gapsum from `commit` or the working tree, and yield a function that asks it."""
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.run(["git", "-C", _CHECKOUT, "archive", commit], stdout=subprocess.PIPE)
            if archive.returncode:
                sys.exit(f"--against must be a commit of this repository, not '{commit}'.")
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        command = [sys.executable, "-P", __file__, shards, "--answer"]
        variables = os.environ | {"PYTHONPATH": folder if commit else str(_CHECKOUT), "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as side:

            def ask(question: str) -> float:
                assert side.stdin and side.stdout
                print(question, file=side.stdin, flush=True)
                figure = side.stdout.readline()
                if not figure:
                    sys.exit(f"{commit or 'The working tree'} could not be measured.")
                return float(figure)

            yield ask


def print_speeds(shards: str, against: str | None) -> None:
    """Print the table of speeds, each the median of several turns.

    The working tree and the commit take turns, so that both meet the same load on the machine.
    """
    questions = {}
    for preset in ("large", "mixed"):
        questions[f"Examples/s that one thread reads, masks and packs, `{preset}`"] = preset
    for ranks in _RANKS:
        questions[f"ms in which one of {ranks} ranks finds, reads, deals and masks its share"] = f"large {ranks}"
    commits: list[str | None] = [None]
    columns = ["Working tree"]
    if against:
        commits.append(against)
        columns += [against, "Ratio"]
    print(f"| In CPU time | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(measuring_process(shards, commit)) for commit in commits]
        for title, question in questions.items():
            turns = [[ask(question) for ask in sides] for _ in range(_TURNS)]
            medians = [statistics.median(figures) for figures in zip(*turns, strict=True)]
            cells = [f"{median:,.0f}" if median >= 1000 else f"{median:,.1f}" for median in medians]
            if against:
                cells.append(f"{statistics.median(ours / theirs for ours, theirs in turns):.2f}")
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--against", metavar="COMMIT", help="time this commit too, beside the working tree")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shards = arguments.shards
    if arguments.answer:
        answer_questions(shards)
        return
    print_speeds(shards, arguments.against)
    print("\n| The working tree | Result |\n|---|---|")
    for ranks in _RANKS:
        excesses = [excess for excess, _ in excesses_of_the_busiest(stream_of(shards, "large"), ranks, _STEPS)]
        spread = f"{statistics.mean(excesses):.1%}, in the worst step {max(excesses):.1%}"
        print(f"| Busiest of {ranks} ranks, tokens above the mean | {spread} |")
    with tempfile.TemporaryDirectory() as out:
        flags = ["--steps=5", "--log-every=1", "--validation-examples=0", "--processes=1"]
        subprocess.run([sys.executable, "-P", "-m", "gapsum", "pretrain", shards, "--out", out, *flags], check=True)
        share = statistics.mean(line["data_wait_share"] for line in read_metrics(f"{out}/metrics.jsonl")[1:])
    print(f"| Share of a `tiny` step spent waiting for data, after the first | {share:.2%} |")


if __name__ == "__main__":
    main()
