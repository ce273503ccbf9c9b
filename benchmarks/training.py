"""Training steps with Adafactor and dropout 0.1 on C4's lengths, beside transformers. Each side has its own process.

On a GPU: `large` in bf16. On a CPU: hidden 512 and 4 + 4 layers, in fp32. It needs only torch and transformers.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from benchmarks.c4_lengths import pairs_like_c4
from gapsum.model._architecture import SIZES, Architecture
from gapsum.model._packing import packed_batches
from gapsum.model._pair import Pair
from gapsum.model._pegasus import Pegasus
from gapsum.model._room import Room
from gapsum.training._engine import PlainEngine
from gapsum.training._hardware import layout_of, peak_memory_bytes, tune_for
from gapsum.training._launch import Place
from gapsum.training._memory import Footprint
from gapsum.training._settings import TrainingSettings
from gapsum.training._task import Group, Schedule
from gapsum.training._world import joined
from gapsum.training._zero import ZeroEngine


@dataclass(frozen=True)
class Case:
    shape: Architecture
    batch: int
    peer_micro_batch: int
    steps: int
    on_gpu: bool

    def pairs(self) -> list[Pair]:
        """The first step's are for warming up. On a CPU, which compiles nothing, two are enough."""
        warm_up = pairs_like_c4(self.batch if self.on_gpu else 2, self.shape.rows, seed=1)
        return warm_up + pairs_like_c4(self.batch * self.steps, self.shape.rows)

    def divided(self, pairs: Sequence[Pair], size: int) -> list[Sequence[Pair]]:
        first = len(pairs) - self.batch * self.steps
        starts = [*range(0, first, size), *range(first, len(pairs), size)]
        return [pairs[start:end] for start, end in zip(starts, [*starts[1:], len(pairs)], strict=True)]


def train_gapsum(case: Case, stepped: Callable[[], None], zero_stage: int) -> None:
    settings = TrainingSettings(
        out="",
        steps=case.steps,
        batch_size=case.batch,
        optimizer="adafactor",
        learning_rate=0.01,
        compile=case.on_gpu and zero_stage < 3,
    )
    with joined(Place(), zero_stage > 0) as world:
        layout, model = layout_of(settings, world, zero_stage), Pegasus(case.shape, settings.dropout)
        tune_for(model, settings, world, layout)
        if case.on_gpu and (model.fused, model.compiled) != (True, settings.compile):
            print(f"| The next row lacks a fast path: fused {model.fused}, compiled {model.compiled} |", flush=True)
        groups = [Group(dict(model.named_parameters()), Schedule(settings.learning_rate))]
        engine = (ZeroEngine if zero_stage else PlainEngine)(model, groups, world, layout, 0)
        budget, pairs = Footprint.of_pegasus(case.shape).micro_batch_tokens(layout), case.pairs()
        room = Room.for_budget(budget, pairs, 512, 256) if model.compiled else None
        # In training a thread packs them meanwhile; `benchmarks.loader` measures that.
        steps = [packed_batches(batch, budget, 0, room) for batch in case.divided(pairs, case.batch)]
        steps = [[batch.pinned() if case.on_gpu else batch for batch in step] for step in steps]
        for number, step in enumerate(steps, 1):
            for batch in step:
                engine.accumulate(batch.to(world.device), 1 / (128 * case.batch), last=batch is step[-1])
            engine.step(number)
            stepped()


def train_transformers(case: Case, stepped: Callable[[], None], grouped: bool) -> None:
    from benchmarks import transformers_peer

    micro_batches = case.divided(_peer_pairs(case, grouped), case.peer_micro_batch)
    transformers_peer.train(
        case.shape, micro_batches, case.batch // case.peer_micro_batch, grouped and case.on_gpu, stepped
    )


def _peer_pairs(case: Case, grouped: bool) -> list[Pair]:
    """On a GPU each step repeats the one that warms up, so that no new shape is compiled or planned on the clock."""
    pairs, count = case.pairs(), case.batch * (1 if case.on_gpu else case.steps)
    timed = _grouped_by_length(case, count) if grouped else pairs[-count:]
    return timed * (case.steps + 1) if case.on_gpu else pairs[:-count] + timed


def _grouped_by_length(case: Case, count: int) -> list[Pair]:
    """Micro-batches as transformers' sampler makes them, by sorting 50 or more at a time; then an even choice."""
    size, wanted = case.peer_micro_batch, count // case.peer_micro_batch
    stride = -(-50 // wanted)
    pool = sorted(pairs_like_c4(wanted * stride * size, case.shape.rows), key=lambda pair: -len(pair.source))
    return [
        pair for start in range(stride // 2 * size, len(pool), stride * size) for pair in pool[start : start + size]
    ]


def measure(case: Case, side: Callable[[Case, Callable[[], None]], None]) -> tuple[float, float]:
    """The timed steps' seconds, and the peak memory in GB."""
    moments = []

    def stepped() -> None:
        if case.on_gpu:
            torch.cuda.synchronize()
        moments.append(time.perf_counter())

    side(case, stepped)
    assert len(moments) == case.steps + 1
    return moments[-1] - moments[0], peak_memory_bytes(torch.device("cuda" if case.on_gpu else "cpu")) / 1e9


def product_rate(on_gpu: bool) -> float:
    """The best FLOP/s of a large matrix product."""
    size, kind = (8192, torch.bfloat16) if on_gpu else (2048, torch.float32)
    left, right, out = torch.randn(3, size, size, dtype=kind, device="cuda" if on_gpu else "cpu")
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        torch.mm(left, right, out=out)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--peak-tflops", type=float, default=989, help="the GPU's; the default is an H100's")
    parser.add_argument("--peer-micro-batch", type=int, choices=(16, 32, 64, 128), default=32, help="on a GPU")
    parser.add_argument("--only", default="", help="run only the sides whose names have this in them")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Seq2SeqTrainer would spread over all.
    on_gpu = torch.cuda.is_available()
    shape = Architecture.symmetric(96_103, *(SIZES["large"] if on_gpu else (4, 512, 2048, 8)))
    batch, peer_micro_batch = (1024, arguments.peer_micro_batch) if on_gpu else (16, 16)
    case = Case(shape, batch, peer_micro_batch, arguments.steps, on_gpu)
    peer = "`Seq2SeqTrainer`" if importlib.util.find_spec("accelerate") else "transformers in a bare loop"
    sides = {
        f"{peer}, padded to the longest": functools.partial(train_transformers, grouped=False),
        f"{peer}, grouped by length{', compiled' * on_gpu}": functools.partial(train_transformers, grouped=True),
        "gapsum": functools.partial(train_gapsum, zero_stage=0),
    }
    if on_gpu and importlib.util.find_spec("deepspeed"):
        sides |= {f"gapsum, ZeRO {stage}": functools.partial(train_gapsum, zero_stage=stage) for stage in (1, 2, 3)}
    measured = product_rate(on_gpu)
    peak = arguments.peak_tflops * 1e12 if on_gpu else measured
    device = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{device}: a large matrix product runs at {measured / 1e12:.3g} TFLOP/s.\n")
    print(f"| Training | Examples/s | Tokens/s | Relative | Share of {peak / 1e12:.3g} TFLOP/s | Peak memory |")
    print("|---|---|---|---|---|---|")
    first = None
    for name, side in sides.items():
        if arguments.only not in name:
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                seconds, memory = process.submit(measure, case, side).result()
            except Exception as error:  # The other sides still count.
                print(f"| {name} | failed: {repr(error)[:200]} |", flush=True)
                continue
        pairs = _peer_pairs(case, "grouped" in name) if name.startswith(peer) else case.pairs()
        pairs = pairs[-case.batch * case.steps :]
        speed = sum(len(pair.source) + len(pair.target) for pair in pairs) / seconds
        share = sum(shape.training_flops(len(pair.source), len(pair.target)) for pair in pairs) / seconds / peak
        first = first or speed
        rates = f"{len(pairs) / seconds:,.2f} | {speed:,.0f} | {speed / first:.2f}"
        print(f"| {name} | {rates} | {share:.1%} | {memory:.1f} GB |", flush=True)


if __name__ == "__main__":
    main()
