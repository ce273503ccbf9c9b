"""`--chunk-tokens`: a made-up task with its answer near the end, and the cost of one long document."""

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
from typing import Any

import numpy as np
import torch

from finetune import FinetuneSettings, finetune
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.chunking import Chunking
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import STOCK
from gapsum.model.search.beams import best_outputs
from gapsum.model.search.decoding import Decoding
from gapsum.training.tuning.hardware import peak_memory_bytes

_DOCUMENT_WORDS, _CHUNK_TOKENS = 120, 64


def made_up_rows(count: int) -> list[dict[str, str]]:
    """Filler with one of 20 answers in its last fifth."""
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(1000)]
    rows = []
    for _ in range(count):
        text, answer = rng.choices(words[20:], k=_DOCUMENT_WORDS), rng.choice(words[:20])
        text.insert(rng.randrange(_DOCUMENT_WORDS * 4 // 5, _DOCUMENT_WORDS), f"the answer is {answer}")
        rows.append({"document": " ".join(text), "summary": answer})
    return rows


def share_right(steps: int, **reading: Any) -> float:
    values = {"preset": "modern-tiny", "steps": steps, "batch_size": 16, "learning_rate": 0.003, "target_tokens": 8}
    values |= {"schedule": "linear", "test_size": 200, "validation_size": 0, "dataset": made_up_rows(3000)}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        finetune(FinetuneSettings(out=out, **values, **reading))  # type: ignore[arg-type]
        with open(f"{out}/eval/test/predictions.jsonl") as file:
            return float(np.mean([row["prediction"] == row["reference"] for row in map(json.loads, file)]))


def cost(model: str, tokens: int, chunk_tokens: int) -> tuple[float, float, float, float]:
    """Seconds and peak GB of summarizing with 4 beams, and then of a forward and backward pass. 64 target tokens."""
    device, spec = torch.device("cuda" if torch.cuda.is_available() else "cpu"), STOCK.spec(None, model, 0.1)
    network, rng = spec.network_for_training(resuming=False, recompute=True).to(device), np.random.default_rng(0)
    network.chunking = Chunking(chunk_tokens)
    pair, start = TokenizedPair(rng.integers(5, 1000, tokens), rng.integers(5, 1000, 64)), time.perf_counter()
    with torch.inference_mode():
        search = Decoding(target_tokens=64, min_tokens=63, beams=4, alpha=0.0)
        best_outputs(network.eval().steps([pair.source]), 1, search)
    middle, summarizing = time.perf_counter(), peak_memory_bytes(device)
    (loss := network.train()(spec.micro_batches([pair], UNLIMITED)[0].to(device))).backward()
    loss.item()
    return middle - start, summarizing / 1e9, time.perf_counter() - middle, peak_memory_bytes(device) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small", help="a T5 or a BART")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, nargs="*", default=[1024, 4096, 16_384])
    arguments = parser.parse_args()
    print("| Reading | Right answers |\n|---|---|")
    for name, reading in {"Cut": {"input_tokens": _CHUNK_TOKENS}, "Chunked": {"chunk_tokens": _CHUNK_TOKENS}}.items():
        print(f"| {name} at {_CHUNK_TOKENS} tokens | {share_right(arguments.steps, **reading):.1%} |", flush=True)
    print(
        "\n| Tokens, in chunks of 256 | Summarizing | Peak memory | A training pass | Peak memory |\n"
        + "|---" * 5
        + "|"
    )
    for tokens in arguments.tokens:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = process.submit(cost, arguments.model, tokens, 256).result()
        print("| {:,} | {:.1f} s | {:.1f} GB | {:.1f} s | {:.1f} GB |".format(tokens, *found), flush=True)


if __name__ == "__main__":
    main()
