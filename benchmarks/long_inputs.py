"""Measures whether `--chunk-tokens` finds an answer near a document's end, and what one long document costs.

    python -m benchmarks.long_inputs [--model NAME]

The first table trains a tiny model on a made-up task. The second runs --model on random tokens.
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import string
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from finetune import FinetuneSettings, finetune
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.chunking import Chunking
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import STOCK
from gapsum.model.search.beams import beam_search
from gapsum.model.search.decoding import Decoding
from gapsum.training.tuning.hardware import peak_memory_bytes

_DOCUMENT_WORDS = 120
_CHUNK_TOKENS = 64


class Cost(NamedTuple):
    """The time and the peak memory that one document takes."""

    summarizing_seconds: float
    summarizing_gb: float
    training_seconds: float
    training_gb: float


def made_up_rows(count: int) -> list[dict[str, str]]:
    """Return documents of random words with one of 20 answers in their last fifth. The answer is the summary."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(1000)]
    rows = []
    for _ in range(count):
        text = rng.choices(words[20:], k=_DOCUMENT_WORDS)
        answer = rng.choice(words[:20])
        text.insert(rng.randrange(_DOCUMENT_WORDS * 4 // 5, _DOCUMENT_WORDS), f"the answer is {answer}")
        rows.append({"document": " ".join(text), "summary": answer})
    return rows


def accuracy_after_training(steps: int, **reading: Any) -> float:
    """Train a tiny model on the made-up task with the `reading` settings, and return its share of right answers."""
    values = {"preset": "modern-tiny", "steps": steps, "batch_size": 16, "learning_rate": 0.003, "target_tokens": 8}
    values |= {"schedule": "linear", "test_size": 200, "validation_size": 0, "dataset": made_up_rows(3000)}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        finetune(FinetuneSettings(out=out, **values, **reading))  # type: ignore[arg-type]
        with open(f"{out}/eval/test/predictions.jsonl") as file:
            return float(np.mean([row["prediction"] == row["reference"] for row in map(json.loads, file)]))


def measure_cost(model: str, tokens: int, chunk_tokens: int) -> Cost:
    """Summarize one document with 4 beams, and then run it forward and backward. Both have 64 target tokens."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    spec = STOCK.spec(None, model, 0.1)
    network = spec.network_for_training(resuming=False, recompute=True).to(device)
    network.chunking = Chunking(chunk_tokens)
    rng = np.random.default_rng(0)
    pair = TokenizedPair(rng.integers(5, 1000, tokens), rng.integers(5, 1000, 64))

    start = time.perf_counter()
    with torch.inference_mode():
        decoding = Decoding(target_tokens=64, min_tokens=63, beams=4, alpha=0.0)
        beam_search(network.eval().steps([pair.source]), 1, decoding)
    summarizing_seconds = time.perf_counter() - start
    summarizing_gb = peak_memory_bytes(device) / 1e9

    start = time.perf_counter()
    micro_batch = spec.micro_batches([pair], UNLIMITED)[0].to(device)
    loss = network.train()(micro_batch)
    loss.backward()
    loss.item()  # This waits for the GPU.
    training_seconds = time.perf_counter() - start
    return Cost(summarizing_seconds, summarizing_gb, training_seconds, peak_memory_bytes(device) / 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google-t5/t5-small", help="a T5 or a BART")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1024, 4096, 16_384])
    arguments = parser.parse_args()
    print("| Reading | Right answers |\n|---|---|")
    for name, reading in {"Cut": {"input_tokens": _CHUNK_TOKENS}, "Chunked": {"chunk_tokens": _CHUNK_TOKENS}}.items():
        print(
            f"| {name} at {_CHUNK_TOKENS} tokens | {accuracy_after_training(arguments.steps, **reading):.1%} |",
            flush=True,
        )
    print("\n| Tokens, in chunks of 256 | Summarizing | Peak memory | A training pass | Peak memory |")
    print("|---" * 5 + "|")
    for tokens in arguments.tokens:
        # Each size has a process of its own, so that its peak memory is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            cost = process.submit(measure_cost, arguments.model, tokens, 256).result()
        summarizing = f"{cost.summarizing_seconds:.1f} s | {cost.summarizing_gb:.1f} GB"
        training = f"{cost.training_seconds:.1f} s | {cost.training_gb:.1f} GB"
        print(f"| {tokens:,} | {summarizing} | {training} |", flush=True)


if __name__ == "__main__":
    main()
