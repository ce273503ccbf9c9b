"""Measures how fast one of 1,024 ranks finds and reads its share of step 400,000 in a corpus of HugeNews size.

python -m benchmarks.seek
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time

EXAMPLES = 1_500_000_000
TARS = 100_000
RANKS = 1024
BATCH_SIZE = 8192
STEP = 400_000
RANK = 777
_VOCABULARY = 96_103
_SENTENCES = 16
_SENTENCE_TOKENS = 30


def build(folder: str) -> None:
    """Write the whole manifest, and at full size the tars that hold the rank's share. All tars would take 3 TB."""
    import numpy as np

    from pretrain.gaps.example import Example
    from pretrain.shards.balance import mean_lengths, team_ranks
    from pretrain.shards.data_order import DataOrder
    from pretrain.shards.manifest import Tar, write_manifest
    from pretrain.shards.member import encode_example
    from pretrain.shards.tar import write_tar

    rng = np.random.default_rng(0)
    examples_per_tar = EXAMPLES // TARS
    tokens = _SENTENCES * _SENTENCE_TOKENS
    lengths = np.full(_SENTENCES, _SENTENCE_TOKENS, np.int32)
    members = [
        encode_example(
            Example(rng.integers(200, _VOCABULARY, tokens, np.int32), lengths, {"ind-orig": rng.random(_SENTENCES)})
        )
        for _ in range(examples_per_tar)
    ]
    names = [f"train-{number // 100:05d}-{number % 100:05d}" for number in range(TARS)]
    team = team_ranks(RANK, RANKS, BATCH_SIZE)
    share = range(BATCH_SIZE * team.start // RANKS, BATCH_SIZE * team.stop // RANKS)
    for stretch in DataOrder([EXAMPLES], [1], BATCH_SIZE, seed=0).stretches(STEP, share):
        for number in {stretch.start // examples_per_tar, (stretch.start + stretch.count - 1) // examples_per_tar}:
            tar_bytes = write_tar(folder, names[number], members)[0]
    tars = [
        Tar(
            name=name,
            documents=examples_per_tar // 2,
            examples=examples_per_tar,
            sentences=examples_per_tar * _SENTENCES,
            tokens=examples_per_tar * tokens,
            text_bytes=examples_per_tar * tokens * 4,
            tar_bytes=tar_bytes,
            tar_sha256=hashlib.sha256(f"{name}t".encode()).hexdigest(),
            index_sha256=hashlib.sha256(f"{name}i".encode()).hexdigest(),
            mean_lengths=mean_lengths([tokens]),
        )
        for name in names
    ]
    description = {"settings": {"window": 512, "strategies": ["ind-orig"]}, "input": {}, "files": {}}
    write_manifest(folder, description | {"tokenizer": {"fingerprint": "stand-in"}}, {"train": tars, "validation": []})


def seek(folder: str) -> None:
    """Do what a rank does with the data when it resumes, and print the time of each part. The imports are timed too."""
    marks = [time.monotonic()]
    import numpy as np

    from pretrain.gaps.masking import Masker, MaskingObjective
    from pretrain.shards.folder import ShardFolder
    from pretrain.shards.stream import ExampleStream

    marks.append(time.monotonic())
    shards = ShardFolder(folder)
    marks.append(time.monotonic())
    masker = Masker(MaskingObjective(strategy="ind-orig", ratios=(0.3,)), np.ones(_VOCABULARY, bool))
    batch = ExampleStream([shards], (), masker, BATCH_SIZE, seed=0).rank_batch(STEP, RANK, RANKS)
    marks.append(time.monotonic())
    assert (shards.count("train"), len(batch)) == (EXAMPLES, BATCH_SIZE // RANKS)
    titles = ("Imports", "Reading and checking the manifest", f"Finding, reading and masking {len(batch)} examples")
    for title, start, end in zip(titles, marks, marks[1:], strict=False):
        print(f"| {title} | {end - start:.3f} s | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["build", "seek"], help=argparse.SUPPRESS)
    parser.add_argument("folder", nargs="?", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        {"build": build, "seek": seek}[arguments.part](arguments.folder)
        return
    command = [sys.executable, "-P", os.path.abspath(__file__)]
    with tempfile.TemporaryDirectory() as folder:
        # The shards are built in a process of their own, since a child's peak memory starts from that of its parent.
        subprocess.run([*command, "build", folder], check=True)
        megabytes = os.path.getsize(f"{folder}/manifest.json") / 1e6
        print(f"{EXAMPLES:,} examples in {TARS:,} tars; the manifest has {megabytes:.0f} MB.\n")
        print(f"| Rank {RANK} of {RANKS:,}, step {STEP:,} | Time | Peak memory |\n|---|---|---|", flush=True)
        start = time.monotonic()
        pid = os.posix_spawn(sys.executable, [*command, "seek", folder], os.environ)
        _, status, usage = os.wait4(pid, 0)
        if status:
            sys.exit("The batch could not be read.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"| The whole process | {time.monotonic() - start:.2f} s | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
