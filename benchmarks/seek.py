"""One of 1,024 ranks finds and reads its batch of step 400,000 in a corpus of HugeNews size."""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import time

EXAMPLES, TARS, RANKS, BATCH_SIZE, STEP, RANK = 1_500_000_000, 100_000, 1024, 8192, 400_000, 777
_VOCABULARY, _SENTENCES, _SENTENCE_TOKENS = 96_103, 16, 30


def build(folder: str) -> None:
    """The whole manifest, and at full size those tars that hold the batch. The others would take 3 TB."""
    import numpy as np

    from pretrain.gaps.example import Example
    from pretrain.shards.balance import mean_lengths, team_of
    from pretrain.shards.data_order import DataOrder
    from pretrain.shards.manifest import Tar, write_manifest
    from pretrain.shards.member import encode_example
    from pretrain.shards.tar import write_tar

    rng, each, tokens = np.random.default_rng(0), EXAMPLES // TARS, _SENTENCES * _SENTENCE_TOKENS
    lengths = np.full(_SENTENCES, _SENTENCE_TOKENS, np.int32)
    members = [
        encode_example(
            Example(rng.integers(200, _VOCABULARY, tokens, np.int32), lengths, {"ind-orig": rng.random(_SENTENCES)})
        )
        for _ in range(each)
    ]
    names = [f"train-{number // 100:05d}-{number % 100:05d}" for number in range(TARS)]
    team = team_of(RANK, RANKS, BATCH_SIZE)
    share = range(BATCH_SIZE * team.start // RANKS, BATCH_SIZE * team.stop // RANKS)
    for stretch in DataOrder([EXAMPLES], [1], BATCH_SIZE, seed=0).stretches(STEP, share):
        for number in {stretch.start // each, (stretch.start + stretch.count - 1) // each}:
            size = write_tar(folder, names[number], members)[0]
    counts = (each // 2, each, each * _SENTENCES, each * tokens, each * tokens * 4, size)
    checksums = ([hashlib.sha256(name.encode() + end).hexdigest() for name in names] for end in (b"t", b"i"))
    tars = [
        Tar(name, *counts, of_tar, of_index, mean_lengths([tokens]))
        for name, of_tar, of_index in zip(names, *checksums, strict=True)
    ]
    description = {"settings": {"window": 512, "strategies": ["ind-orig"]}, "input": {}, "files": {}}
    write_manifest(folder, description | {"tokenizer": {"fingerprint": "stand-in"}}, {"train": tars, "validation": []})


def seek(folder: str) -> None:
    """What a rank does with the data when it resumes. Prints the table's rows."""
    marks = [time.monotonic()]
    import numpy as np

    from pretrain.gaps.masking import Masker, MaskingObjective
    from pretrain.shards.folder import ShardFolder
    from pretrain.shards.stream import Stream

    marks.append(time.monotonic())
    shards = ShardFolder(folder)
    marks.append(time.monotonic())
    masker = Masker(MaskingObjective(strategy="ind-orig", ratios=(0.3,)), np.ones(_VOCABULARY, bool))
    batch = Stream([shards], (), masker, BATCH_SIZE, seed=0).of_rank(STEP, RANK, RANKS)
    marks.append(time.monotonic())
    assert (shards.count("train"), len(batch)) == (EXAMPLES, BATCH_SIZE // RANKS)
    titles = ("Imports", "Reading and checking the manifest", f"Finding, reading and masking {len(batch)} examples")
    for title, start, end in zip(titles, marks, marks[1:], strict=False):
        print(f"| {title} | {end - start:.3f} s | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["build", "seek"], help=argparse.SUPPRESS)
    parser.add_argument("folder", nargs="?", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        {"build": build, "seek": seek}[arguments.part](arguments.folder)
        return
    command = [sys.executable, "-P", os.path.abspath(__file__)]
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak memory starts from that of its parent.
        subprocess.run([*command, "build", folder], check=True)
        megabytes = os.path.getsize(f"{folder}/manifest.json") / 1e6
        print(f"{EXAMPLES:,} examples in {TARS:,} tars; the manifest has {megabytes:.0f} MB.\n")
        print(f"| Rank {RANK} of {RANKS:,}, step {STEP:,} | Time | Peak memory |\n|---|---|---|", flush=True)
        start = time.monotonic()
        _, status, usage = os.wait4(os.posix_spawn(command[0], [*command, "seek", folder], os.environ), 0)
        if status:
            sys.exit("The batch could not be read.")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(f"| The whole process | {time.monotonic() - start:.2f} s | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main()
