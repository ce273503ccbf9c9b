"""Training steps with Adafactor and dropout 0.1 on C4's lengths, beside transformers. Each side has its own process.

On a GPU: `large` in bf16. On a CPU: hidden 512 and 4 + 4 layers, in fp32. It needs only torch and transformers.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from gapsum.model.architecture import Architecture
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import STOCK
from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture
from gapsum.model.resolve import resolve_model
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import connect_ranks
from gapsum.training.tuning.benchmark import StepBenchmark, benchmark_step, pairs_like_c4
from gapsum.training.tuning.hardware import peak_flops, peak_memory_bytes


@dataclass(frozen=True)
class Case:
    shape: Architecture
    batch: int
    peer_micro_batch: int
    steps: int
    on_gpu: bool
    model: str | None

    def pairs(self) -> list[TokenizedPair]:
        """Those of `benchmark_step`. The first step's are for warming up. On a CPU, two are enough for that."""
        warm_up = pairs_like_c4(self.batch if self.on_gpu else 2, self.shape.vocab_size, seed=1)
        return warm_up + pairs_like_c4(self.batch * self.steps, self.shape.vocab_size)

    def divided(self, pairs: Sequence[TokenizedPair], size: int) -> list[Sequence[TokenizedPair]]:
        first = len(pairs) - self.batch * self.steps
        starts = [*range(0, first, size), *range(first, len(pairs), size)]
        return [pairs[start:end] for start, end in zip(starts, [*starts[1:], len(pairs)], strict=True)]


def train_gapsum(case: Case, zero_stage: int) -> StepBenchmark:
    with connect_ranks(RankInfo(), zero_stage > 0) as world:
        compiled = case.on_gpu and zero_stage < 3 and not case.model
        spec = STOCK.spec(None, case.model, 0.1) if case.model else None
        return benchmark_step(
            case.shape,
            world.device,
            examples=case.batch,
            steps=case.steps,
            compile=compiled,
            zero_stage=zero_stage,
            spec=spec,
        )


def train_transformers(case: Case, grouped: bool, compiled: bool) -> StepBenchmark:
    from benchmarks import transformers_peer

    moments, pairs = [], _peer_pairs(case, grouped)

    def stepped() -> None:
        if case.on_gpu:
            torch.cuda.synchronize()
        moments.append(time.perf_counter())

    size = case.peer_micro_batch
    transformers_peer.train(case.model or case.shape, case.divided(pairs, size), case.batch // size, compiled, stepped)
    assert len(moments) == case.steps + 1
    seconds, device = moments[-1] - moments[0], torch.device("cuda" if case.on_gpu else "cpu")
    timed = [(len(pair.source), len(pair.target)) for pair in pairs[-case.batch * case.steps :]]
    rates = sum(map(sum, timed)) / seconds, sum(case.shape.training_flops(*sides) for sides in timed) / seconds
    return StepBenchmark({}, 0, *rates, peak_flops(device), peak_memory_bytes(device))


def _peer_pairs(case: Case, grouped: bool) -> list[TokenizedPair]:
    """On a GPU each step repeats the one that warms up, so that no new shape is compiled or planned on the clock."""
    pairs, count = case.pairs(), case.batch * (1 if case.on_gpu else case.steps)
    timed = _grouped_by_length(case, count) if grouped else pairs[-count:]
    return timed * (case.steps + 1) if case.on_gpu else pairs[:-count] + timed


def _grouped_by_length(case: Case, count: int) -> list[TokenizedPair]:
    """Micro-batches as transformers' sampler makes them, by sorting 50 or more at a time; then an even choice."""
    size, wanted = case.peer_micro_batch, count // case.peer_micro_batch
    stride = -(-50 // wanted)
    pool = sorted(pairs_like_c4(wanted * stride * size, case.shape.vocab_size), key=lambda pair: -len(pair.source))
    return [
        pair for start in range(stride // 2 * size, len(pool), stride * size) for pair in pool[start : start + size]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", help="a T5 or a BART, in place of PEGASUS")
    parser.add_argument("--peak-tflops", type=float, help="in place of the maker's figure or a matrix product's")
    parser.add_argument("--peer-micro-batch", type=int, choices=(16, 32, 64, 128), default=32, help="on a GPU")
    parser.add_argument("--uncompiled-peer", action="store_true", help="saves minutes on a GPU, and slows the peer")
    parser.add_argument("--only", default="", help="run only the sides whose names have this pattern in them")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Seq2SeqTrainer would spread over all.
    on_gpu = torch.cuda.is_available()
    shape: Architecture = PegasusArchitecture.symmetric(96_103, *(SIZES["large"] if on_gpu else (4, 512, 2048, 8)))
    shape = resolve_model(arguments.model).estimated_architecture() if arguments.model else shape
    batch, peer_micro_batch = (1024, arguments.peer_micro_batch) if on_gpu else (16, 16)
    case = Case(shape, batch, peer_micro_batch, arguments.steps, on_gpu, arguments.model)
    peer = "`Seq2SeqTrainer`" if importlib.util.find_spec("accelerate") else "transformers in a bare loop"
    compiles_peer = on_gpu and not case.model and not arguments.uncompiled_peer
    sides = {
        f"{peer}, padded to the longest": functools.partial(train_transformers, grouped=False, compiled=False),
        f"{peer}, grouped by length{', compiled' * compiles_peer}": functools.partial(
            train_transformers, grouped=True, compiled=compiles_peer
        ),
        "gapsum": functools.partial(train_gapsum, zero_stage=0),
    }
    if on_gpu and importlib.util.find_spec("deepspeed"):
        sides |= {f"gapsum, ZeRO {stage}": functools.partial(train_gapsum, zero_stage=stage) for stage in (1, 2, 3)}
    peak = (arguments.peak_tflops or 0) * 1e12 or peak_flops(torch.device("cuda" if on_gpu else "cpu"))
    print(torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads", end="\n\n")
    print(f"| Training | Tokens/s | Relative | Share of {peak / 1e12:.3g} TFLOP/s | Peak memory | Fast paths |")
    print("|---|---|---|---|---|---|")
    first = None
    for name, side in sides.items():
        if not re.search(arguments.only, name):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                found = process.submit(side, case).result()
            except Exception as error:  # The other sides still count.
                print(f"| {name} | failed: {repr(error)[:200]} |", flush=True)
                continue
        first = first or found.tokens_per_second
        speeds = f"{found.tokens_per_second:,.0f} | {found.tokens_per_second / first:.2f}"
        paths = ", ".join(path for path, problem in found.fast_paths.items() if not problem)
        rest = f"{found.flops_per_second / peak:.1%} | {found.memory_bytes / 1e9:.1f} GB | {paths}"
        print(f"| {name} | {speeds} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
