"""How fast one thread reads, masks and packs examples, how even the ranks' shares are, and how long a model waits."""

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
from pretrain.shards.stream import Stream
from pretrain.training.settings import objective_of
from tokenizer import Tokenizer

_BATCH, _SHARE, _STEPS, _BUDGET = 8192, 1024, 20, 32768
_RANKS, _TURNS = (8, 64, 256, 512), 9
_CHECKOUT = Path(__file__).resolve().parent.parent


def stream_of(shards: str, preset: str) -> Stream:
    folder = ShardFolder(shards)
    objective = objective_of(PretrainSettings._from_values({"shards": shards, "out": "", "preset": preset}))
    return Stream([folder], (), Masker(objective, Tokenizer.load(folder.tokenizer_folder).word_starts()), _BATCH, 0)


def examples_by_second(stream: Stream, steps: range) -> float:
    start = time.thread_time()
    for step in steps:
        packed_batches([example.pair for example in stream.training(step, range(_SHARE))], MicroBatchBudget(_BUDGET), 0)
    return len(steps) * _SHARE / (time.thread_time() - start)


def excesses_of_the_busiest(stream: Stream, ranks: int, steps: int) -> Iterator[tuple[float, float]]:
    """For each step, how far the rank with the most tokens is above the mean, and that mean."""
    for step in range(1, steps + 1):
        hands = stream.of_all_ranks(step, ranks)
        tokens = [sum(len(it.pair.source) + len(it.pair.target) for it in hand) for hand in hands]
        yield max(tokens) / statistics.mean(tokens) - 1, statistics.mean(tokens)


def seconds_for_a_share(stream: Stream, ranks: int, steps: range) -> float:
    start = time.thread_time()
    for step in steps:
        stream.of_rank(step, 0, ranks)
    return (time.thread_time() - start) / len(steps)


def answer(shards: str) -> None:
    """Prints the figure that each line of the input asks for. No step is taken twice."""
    streams, first = {preset: stream_of(shards, preset) for preset in ("large", "mixed")}, 1
    for line in sys.stdin:
        (preset, *ranks), steps = line.split(), range(first, first + _STEPS)
        if ranks:
            print(1000 * seconds_for_a_share(streams[preset], int(ranks[0]), steps), flush=True)
        else:
            print(examples_by_second(streams[preset], steps), flush=True)
        first = steps.stop


@contextlib.contextmanager
def measuring(shards: str, commit: str | None) -> Iterator[Callable[[str], float]]:
    """Gives a function that asks `answer`, in a process that has gapsum from `commit`, or from the working tree."""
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
                if not (figure := side.stdout.readline()):
                    sys.exit(f"{commit or 'The working tree'} could not be measured.")
                return float(figure)

            yield ask


def print_speeds(shards: str, against: str | None) -> None:
    """The sides take turns, so that both meet the same load on the machine. Each figure is the median of the turns."""
    rows = {f"Examples/s that one thread reads, masks and packs, `{it}`": it for it in ("large", "mixed")}
    rows |= {f"ms in which one of {it} ranks finds, reads, deals and masks its share": f"large {it}" for it in _RANKS}
    commits, columns = ([None, against], ["Working tree", against, "Ratio"]) if against else ([None], ["Working tree"])
    print(f"| In CPU time | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(measuring(shards, commit)) for commit in commits]
        for title, question in rows.items():
            turns = [[ask(question) for ask in sides] for _ in range(_TURNS)]
            medians = [statistics.median(figures) for figures in zip(*turns, strict=True)]
            cells = [f"{median:,.{0 if median >= 1000 else 1}f}" for median in medians]
            if against:
                cells.append(f"{statistics.median(ours / theirs for ours, theirs in turns):.2f}")
            print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("--against", metavar="COMMIT", help="time this commit too, beside the working tree")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shards = arguments.shards
    if arguments.answer:
        answer(shards)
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
