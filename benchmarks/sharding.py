"""Compares the speed of `gapsum shard` with bare SentencePiece, and measures its memory and long documents.

    python -m benchmarks.sharding CORPUS... --tokenizer DIR

The text is first written to one gzip file. All speeds are in CPU time, so that other work on the machine counts for
little. A job's time is that of all its processes: the workers, the reader, the driver and Ray. With N workers,
"start-up aside" is the text of the later tars over the time from the Nth tar to the last.

A long document is the corpus's first texts joined, and is compared with the same text in ten parts. Its time is a
worker's CPU time, the best of three, with all its words in the cache.
"""

import argparse
import contextlib
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil
import sentencepiece

from gapsum.io.models.model_source import local_folder
from gapsum.records import Document, find_files, read_documents
from pretrain.sharding.examples.maker import ExampleMaker
from pretrain.shards.manifest import list_tars, read_manifest
from pretrain.shards.tar import tar_file
from tokenizer import Tokenizer

T = TypeVar("T")

# Reading a job's memory walks all its pages, which slows it down.
_SAMPLE_SECONDS = 3
_POLL_SECONDS = 0.01
_C4_MB = 750_000


@dataclass(frozen=True)
class Measurement:
    """The figures of one run of `gapsum shard`."""

    text_mb: float
    # The CPU time up to the last tar.
    seconds: float
    # The speed without the start-up.
    steady_mb_per_second: float
    peak_mb: float


def first_texts(corpus: Sequence[str], megabytes: float) -> list[str]:
    """Return the corpus's first texts, up to that many megabytes."""
    texts = []
    size = 0
    for file in find_files(corpus):
        for item in read_documents(file.path):
            if isinstance(item, Document):
                texts.append(item.text)
                size += len(item.text.encode())
                if size >= megabytes * 1e6:
                    return texts
    print(f"The corpus has only {size / 1e6:.1f} MB of text, not {megabytes:g}.", file=sys.stderr)
    return texts


def bare_sentencepiece(texts: list[str], tokenizer: str) -> float:
    """Return the MB/s of one thread that does nothing but encode text which is already in memory."""
    model = sentencepiece.SentencePieceProcessor(model_file=f"{local_folder(tokenizer, weights=False)}/spiece.model")
    started = time.process_time()
    for first in range(0, len(texts), 256):
        model.encode(texts[first : first + 256], num_threads=1)
    seconds = time.process_time() - started
    return sum(len(text.encode()) for text in texts) / 1e6 / seconds


def measure(texts: Sequence[str], tokenizer: str, language: str, workers: int) -> Measurement:
    """Run `gapsum shard` on the texts, with as many cores as workers."""
    cores = sorted(os.sched_getaffinity(0))[:workers]
    with tempfile.TemporaryDirectory() as folder:
        corpus, out = Path(folder, "corpus.jsonl.gz"), Path(folder, "shards")
        with gzip.open(corpus, "wt", encoding="utf-8", compresslevel=1) as file:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
        command = [sys.executable, "-P", "-m", "gapsum", "shard", str(corpus), "--tokenizer", tokenizer]
        job = psutil.Popen(
            [*command, "--out", str(out), "--language", language, "--workers", str(workers)],
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
        seconds_at_tar, peak = _watch(job, out)
        if job.returncode:
            sys.exit(job.returncode)
        tars = list_tars(read_manifest(str(out)))
        finished_tars = sorted((seconds_at_tar[tar_file(tar.name)], tar.text_bytes) for tar in tars)
    finish_times = [finish_time for finish_time, _ in finished_tars]
    sizes = [text_bytes for _, text_bytes in finished_tars]
    if len(finish_times) <= workers:
        sys.exit("The corpus is too small to measure.")
    steady = sum(sizes[workers:]) / 1e6 / (finish_times[-1] - finish_times[workers - 1])
    return Measurement(sum(sizes) / 1e6, finish_times[-1], steady, peak / 1e6)


def _watch(job: psutil.Popen, out: Path) -> tuple[dict[str, float], int]:
    """Wait for the job, and return the CPU seconds that it had used when each tar appeared, and its peak memory."""
    seconds_at_tar: dict[str, float] = {}
    seconds_by_process: dict[int, float] = {}
    peak, next_sample = 0, 0.0
    while job.poll() is None:
        if new_tars := {path.name for path in out.glob("*.tar")} - seconds_at_tar.keys():
            seconds_by_process |= _each_process(job, lambda process: sum(process.cpu_times()[:2]))
            seconds_at_tar |= dict.fromkeys(new_tars, sum(seconds_by_process.values()))
        if time.monotonic() >= next_sample:  # The proportional set size counts shared pages once.
            peak = max(peak, sum(_each_process(job, lambda process: process.memory_full_info().pss).values()))
            next_sample = time.monotonic() + _SAMPLE_SECONDS
        time.sleep(_POLL_SECONDS)
    return seconds_at_tar, peak


def _each_process(job: psutil.Process, read: Callable[[psutil.Process], T]) -> dict[int, T]:
    """Return what `read` gives for each of the job's living processes, Ray's included, by process id."""
    values = {}
    with contextlib.suppress(psutil.Error):
        for process in (job, *job.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                values[process.pid] = read(process)
    return values


def print_long_documents(texts: Sequence[str], tokenizer: Tokenizer, language: str) -> None:
    """Print the time for one document of 10 MB, beside that for the same text in ten documents."""
    lines = "\n".join(texts).encode()
    if len(lines) < 10_000_000:
        print("The corpus is too small for a document of 10 MB.", file=sys.stderr)
        return
    print("| Text | `--window` | Ten documents of 1 MB, s | One of 10 MB, s | Ratio (1 is linear) |")
    print("|---|---|---|---|---|")
    for name, text in (("With its line breaks", lines), ("On one line", lines.replace(b"\n", b" "))):
        for window in (512, 0):
            maker = ExampleMaker(
                tokenizer, window=window, language=language, strategies=("ind-orig", "seq-uniq"), drop_stop_words=False
            )
            parts = [text[start : start + 10**6].decode(errors="ignore") for start in range(0, 10**7, 10**6)]
            short, long = _cpu_seconds(maker, parts), _cpu_seconds(maker, ["".join(parts)])
            print(f"| {name} | {window} | {short:.2f} | {long:.2f} | {long / short:.2f} |", flush=True)


def _cpu_seconds(maker: ExampleMaker, documents: Sequence[str]) -> float:
    return min(timeit.repeat(lambda: maker.make(documents), timer=time.process_time, repeat=3, number=1))


def _speed_ratio(one_round: tuple[float, Measurement]) -> float:
    """Return a round's speed of `gapsum shard` divided by that of bare SentencePiece."""
    bare_speed, measurement = one_round
    return measurement.steady_mb_per_second / bare_speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+", metavar="CORPUS")
    parser.add_argument("--tokenizer", required=True, metavar="DIR")
    parser.add_argument("--megabytes", type=float, nargs=2, default=(10, 100), metavar=("SMALL", "LARGE"))
    parser.add_argument("--language", default="en")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    small, large = (first_texts(arguments.corpus, megabytes) for megabytes in arguments.megabytes)

    # This also compiles the kernels, which only the first job after installing has to do.
    print_long_documents(large, Tokenizer.load(arguments.tokenizer), arguments.language)
    # A machine's speed drifts, so the two take turns, and the round with the median ratio is shown.
    rounds = [
        (bare_sentencepiece(large, arguments.tokenizer), measure(large, arguments.tokenizer, arguments.language, 1))
        for _ in range(arguments.rounds)
    ]
    rounds.sort(key=_speed_ratio)
    bare_speed, one_worker = rounds[len(rounds) // 2]
    print("\nOne worker's ratios:", *(f"{_speed_ratio(one_round):.2f}" for one_round in rounds))
    large_mb = sum(len(text.encode()) for text in large) / 1e6
    print(
        "\n| Work | Text, MB | MB/s, start-up aside | Against SentencePiece | Core-hours for C4's 750 GB, projected "
        "| CPU seconds, with start-up | Peak memory, MB |\n|---|---|---|---|---|---|---|"
    )
    print(
        f"| Bare SentencePiece, one thread | {large_mb:.0f} | {bare_speed:.1f} | 1.00 "
        f"| {_C4_MB / bare_speed / 3600:.0f} | | |"
    )
    for texts, workers in ((small, 1), (large, 1), (large, 2)):
        result = (
            one_worker
            if texts is large and workers == 1
            else measure(texts, arguments.tokenizer, arguments.language, workers)
        )
        speed = result.steady_mb_per_second
        print(
            f"| `shard --workers {workers}` | {result.text_mb:.0f} | {speed:.1f} | {speed / bare_speed:.2f} "
            f"| {_C4_MB / speed / 3600:.0f} | {result.seconds:.0f} | {result.peak_mb:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
