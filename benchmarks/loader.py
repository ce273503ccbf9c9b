"""How fast one thread reads, masks and packs examples, how even the ranks' shares are, and how long a model waits."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from gapsum.model._packing import packed_batches
from gapsum.model._room import Room
from gapsum.training._metrics import read_metrics
from pretrain import PretrainSettings, ShardFolder
from pretrain._masking import Masker
from pretrain._pretrain import objective_of
from pretrain._stream import Stream
from tokenizer import Tokenizer

_BATCH, _SHARE, _STEPS, _BUDGET = 8192, 1024, 20, 32768


def _stream(shards: str, preset: str) -> Stream:
    folder = ShardFolder(shards)
    objective = objective_of(PretrainSettings._from_values({"shards": shards, "out": "", "preset": preset}))
    return Stream([folder], (), Masker(objective, Tokenizer.load(folder.tokenizer_folder).word_starts()), _BATCH, 0)


def examples_by_second(stream: Stream) -> float:
    room = Room.for_budget(_BUDGET, [example.pair for example in stream.training(1, range(_SHARE))], 512, 256)
    start = time.perf_counter()
    for step in range(2, 2 + _STEPS):
        packed_batches([example.pair for example in stream.training(step, range(_SHARE))], _BUDGET, 0, room)
    return _STEPS * _SHARE / (time.perf_counter() - start)


def excess_of_the_busiest(stream: Stream, ranks: int) -> list[float]:
    """How far the rank with the most tokens is above the mean: as loaded, and with equal shares of a random order."""
    rng, excesses = np.random.default_rng(0), []
    for step in range(1, 6):
        tokens = np.array([len(it.pair.source) + len(it.pair.target) for it in stream.training(step, range(_BATCH))])
        loaded = [tokens[stream.share(step, rank, ranks)].sum() for rank in range(ranks)]
        random = rng.permutation(tokens).reshape(ranks, -1).sum(1)
        excesses.append([max(each) * ranks / tokens.sum() - 1 for each in (loaded, random)])
    return np.mean(excesses, axis=0).tolist()


def seconds_for_a_share(stream: Stream) -> float:
    start = time.perf_counter()
    for step in range(1, 1 + _STEPS):
        stream.share(step, 0, 64)
    return (time.perf_counter() - start) / _STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    shards = parser.parse_args().shards
    print("| Loading | Result |\n|---|---|")
    for preset in ("large", "mixed"):
        rate = examples_by_second(_stream(shards, preset))
        print(f"| One thread, `{preset}` objective | {rate:,.0f} examples/s |")
    for ranks in (8, 64, 512):
        loaded, random = excess_of_the_busiest(_stream(shards, "large"), ranks)
        print(f"| Busiest of {ranks} ranks, tokens above the mean | {loaded:.1%} (in a random order {random:.1%}) |")
    print(f"| Working out a rank's share of a step | {1000 * seconds_for_a_share(_stream(shards, 'large')):.1f} ms |")
    with tempfile.TemporaryDirectory() as out:
        flags = ["--steps=5", "--log-every=1", "--validation-examples=0", "--processes=1"]
        subprocess.run([sys.executable, "-P", "-m", "gapsum", "pretrain", shards, "--out", out, *flags], check=True)
        share = statistics.mean(line["data_wait_share"] for line in read_metrics(f"{out}/metrics.jsonl")[1:])
    print(f"| Share of a `tiny` step spent waiting for data, after the first | {share:.2%} |")


if __name__ == "__main__":
    main()
