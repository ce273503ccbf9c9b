"""How fast one thread reads, masks and packs examples, how even the ranks' shares are, and how long a model waits."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from gapsum.model.packing import packed_batches
from gapsum.model.static_shape import Budget
from gapsum.training.metrics import read_metrics
from pretrain import PretrainSettings, ShardFolder
from pretrain.gaps.masking import Masker
from pretrain.shards.stream import Stream
from pretrain.training.settings import objective_of
from tokenizer import Tokenizer

_BATCH, _SHARE, _STEPS, _BUDGET = 8192, 1024, 20, 32768


def stream_of(shards: str, preset: str) -> Stream:
    folder = ShardFolder(shards)
    objective = objective_of(PretrainSettings._from_values({"shards": shards, "out": "", "preset": preset}))
    return Stream([folder], (), Masker(objective, Tokenizer.load(folder.tokenizer_folder).word_starts()), _BATCH, 0)


def examples_by_second(stream: Stream) -> float:
    start = time.perf_counter()
    for step in range(1, 1 + _STEPS):
        packed_batches([example.pair for example in stream.training(step, range(_SHARE))], Budget(_BUDGET), 0)
    return _STEPS * _SHARE / (time.perf_counter() - start)


def excesses_of_the_busiest(stream: Stream, ranks: int, steps: int) -> Iterator[tuple[float, float]]:
    """For each step, how far the rank with the most tokens is above the mean, and that mean."""
    for step in range(1, steps + 1):
        hands = stream.of_all_ranks(step, ranks)
        tokens = [sum(len(it.pair.source) + len(it.pair.target) for it in hand) for hand in hands]
        yield max(tokens) / statistics.mean(tokens) - 1, statistics.mean(tokens)


def seconds_for_a_share(stream: Stream, ranks: int) -> float:
    start = time.perf_counter()
    for step in range(1, 1 + _STEPS):
        stream.of_rank(step, 0, ranks)
    return (time.perf_counter() - start) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    shards = parser.parse_args().shards
    print("| Loading | Result |\n|---|---|")
    for preset in ("large", "mixed"):
        rate = examples_by_second(stream_of(shards, preset))
        print(f"| One thread, `{preset}` objective | {rate:,.0f} examples/s |")
    for ranks in (8, 64, 256, 512):
        excesses = [excess for excess, _ in excesses_of_the_busiest(stream_of(shards, "large"), ranks, _STEPS)]
        spread = f"{statistics.mean(excesses):.1%}, in the worst step {max(excesses):.1%}"
        print(f"| Busiest of {ranks} ranks, tokens above the mean | {spread} |")
    seconds = seconds_for_a_share(stream_of(shards, "large"), 256)
    print(f"| One of 256 ranks finds, reads, deals and masks its share | {1000 * seconds:.1f} ms |")
    with tempfile.TemporaryDirectory() as out:
        flags = ["--steps=5", "--log-every=1", "--validation-examples=0", "--processes=1"]
        subprocess.run([sys.executable, "-P", "-m", "gapsum", "pretrain", shards, "--out", out, *flags], check=True)
        share = statistics.mean(line["data_wait_share"] for line in read_metrics(f"{out}/metrics.jsonl")[1:])
    print(f"| Share of a `tiny` step spent waiting for data, after the first | {share:.2%} |")


if __name__ == "__main__":
    main()
