"""Compares the speed and the memory of gapsum's training steps with those of transformers.

    python -m benchmarks.training [--model NAME] [--only 'grouped|gapsum']

Every side trains with Adafactor and dropout 0.1 on random tokens with C4's lengths, in a process of its own. On a GPU
the model is `large`, in bf16. On a CPU it has hidden size 512 and 4 + 4 layers, in fp32. The benchmark needs only torch
and transformers.
"""

import argparse
import functools
import importlib.util
import math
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
    """The model and the batches that every side trains with."""

    shape: Architecture
    batch: int
    peer_micro_batch: int
    steps: int
    on_gpu: bool
    # A T5 or a BART to train in place of PEGASUS.
    model: str | None

    def pairs(self) -> list[TokenizedPair]:
        """Return the examples that `benchmark_step` trains on. The first step warms up, and on a CPU has only two."""
        warm_up = pairs_like_c4(self.batch if self.on_gpu else 2, self.shape.vocab_size, seed=1)
        return warm_up + pairs_like_c4(self.batch * self.steps, self.shape.vocab_size)

    def micro_batches(self, pairs: Sequence[TokenizedPair], size: int) -> list[Sequence[TokenizedPair]]:
        """Cut the examples into micro-batches of `size`, with those of the warm-up step kept apart."""
        warm_up_count = len(pairs) - self.batch * self.steps
        starts = [*range(0, warm_up_count, size), *range(warm_up_count, len(pairs), size)]
        return [pairs[start:end] for start, end in zip(starts, [*starts[1:], len(pairs)], strict=True)]


def train_gapsum(case: Case, zero_stage: int) -> StepBenchmark:
    """Measure gapsum's steps, with its own engine at stage 0 and with DeepSpeed otherwise."""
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
    """Measure transformers' steps, with micro-batches that are `grouped` by length or drawn at random."""
    from benchmarks import transformers_peer

    pairs = _peer_pairs(case, grouped)
    step_end_times = []

    def on_step_end() -> None:
        if case.on_gpu:
            torch.cuda.synchronize()
        step_end_times.append(time.perf_counter())

    micro_batches = case.micro_batches(pairs, case.peer_micro_batch)
    accumulation_steps = case.batch // case.peer_micro_batch
    transformers_peer.train(case.model or case.shape, micro_batches, accumulation_steps, compiled, on_step_end)
    assert len(step_end_times) == case.steps + 1
    seconds = step_end_times[-1] - step_end_times[0]
    device = torch.device("cuda" if case.on_gpu else "cpu")
    timed_pairs = pairs[-case.batch * case.steps :]
    tokens = sum(len(pair.source) + len(pair.target) for pair in timed_pairs)
    flops = sum(case.shape.training_flops(len(pair.source), len(pair.target)) for pair in timed_pairs)
    return StepBenchmark(
        fast_paths={},
        micro_batch_tokens=0,
        tokens_per_second=tokens / seconds,
        flops_per_second=flops / seconds,
        peak_flops=peak_flops(device),
        memory_bytes=peak_memory_bytes(device),
    )


def _peer_pairs(case: Case, grouped: bool) -> list[TokenizedPair]:
    """Return the examples for transformers, beginning with those of the warm-up step.

    On a GPU each step repeats the warm-up step, so that no new shape is compiled or planned while the clock runs.
    """
    pairs = case.pairs()
    count = case.batch if case.on_gpu else case.batch * case.steps
    timed = _grouped_by_length(case, count) if grouped else pairs[-count:]
    if case.on_gpu:
        return timed * (case.steps + 1)
    return pairs[:-count] + timed


def _grouped_by_length(case: Case, count: int) -> list[TokenizedPair]:
    """Return `count` examples in micro-batches of similar lengths, as transformers' sampler makes them.

    That sampler sorts 50 micro-batches at a time. So this sorts at least as many, and takes evenly spaced ones.
    """
    size = case.peer_micro_batch
    wanted = count // size
    stride = math.ceil(50 / wanted)
    pool = pairs_like_c4(wanted * stride * size, case.shape.vocab_size)
    longest_first = sorted(pool, key=lambda pair: -len(pair.source))
    pairs = []
    for start in range(stride // 2 * size, len(longest_first), stride * size):
        pairs += longest_first[start : start + size]
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--model", help="a T5 or a BART, in place of PEGASUS")
    parser.add_argument(
        "--peak-tflops", type=float, help="the peak for MFU (default: the maker's figure, or a timed matmul's)"
    )
    parser.add_argument(
        "--peer-micro-batch",
        type=int,
        choices=(16, 32, 64, 128),
        default=32,
        help="the micro-batch size of transformers on a GPU",
    )
    parser.add_argument("--uncompiled-peer", action="store_true", help="saves minutes on a GPU, and slows the peer")
    parser.add_argument("--only", default="", help="run only the sides whose names have this pattern in them")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Seq2SeqTrainer would use every GPU.
    on_gpu = torch.cuda.is_available()
    shape: Architecture = PegasusArchitecture.symmetric(96_103, *(SIZES["large"] if on_gpu else (4, 512, 2048, 8)))
    if arguments.model:
        shape = resolve_model(arguments.model).estimated_architecture()
    batch, peer_micro_batch = (1024, arguments.peer_micro_batch) if on_gpu else (16, 16)
    case = Case(shape, batch, peer_micro_batch, arguments.steps, on_gpu, arguments.model)
    peer = "`Seq2SeqTrainer`" if importlib.util.find_spec("accelerate") else "transformers in a bare loop"
    compiles_peer = on_gpu and not case.model and not arguments.uncompiled_peer
    grouped_title = f"{peer}, grouped by length, compiled" if compiles_peer else f"{peer}, grouped by length"
    sides = {
        f"{peer}, padded to the longest": functools.partial(train_transformers, grouped=False, compiled=False),
        grouped_title: functools.partial(train_transformers, grouped=True, compiled=compiles_peer),
        "gapsum": functools.partial(train_gapsum, zero_stage=0),
    }
    if on_gpu and importlib.util.find_spec("deepspeed"):
        sides |= {f"gapsum, ZeRO {stage}": functools.partial(train_gapsum, zero_stage=stage) for stage in (1, 2, 3)}
    device = torch.device("cuda" if on_gpu else "cpu")
    peak = arguments.peak_tflops * 1e12 if arguments.peak_tflops else peak_flops(device)
    print(torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads", end="\n\n")
    print(f"| Training | Tokens/s | Relative | Share of {peak / 1e12:.3g} TFLOP/s | Peak memory | Fast paths |")
    print("|---|---|---|---|---|---|")
    first_speed = None
    for name, side in sides.items():
        if not re.search(arguments.only, name):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                result = process.submit(side, case).result()
            except Exception as error:  # The other sides still count.
                print(f"| {name} | failed: {repr(error)[:200]} |", flush=True)
                continue
        if first_speed is None:
            first_speed = result.tokens_per_second
        speeds = f"{result.tokens_per_second:,.0f} | {result.tokens_per_second / first_speed:.2f}"
        paths = ", ".join(path for path, problem in result.fast_paths.items() if not problem)
        rest = f"{result.flops_per_second / peak:.1%} | {result.memory_bytes / 1e9:.1f} GB | {paths}"
        print(f"| {name} | {speeds} | {rest} |", flush=True)


if __name__ == "__main__":
    main()
