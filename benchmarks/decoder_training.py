"""Compares the speed and the memory of gapsum's training of a decoder-only model with those of trl's `SFTTrainer`.

    python -m benchmarks.decoder_training AESLC_FILE [--model NAME] [--only 'grouped|gapsum']

Every side trains on the same token ids with fused AdamW, no clipping and a loss on the summary alone, in a process of
its own: on a GPU in bf16, and on a CPU in fp32. The examples come in runs of similar length, which one of trl's sides
uses as a sampler that groups a large data set would. A first step warms up, and is not timed.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gapsum.labelled.first_rows import read_first_rows
from gapsum.labelled.rows import InputSettings
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import CAUSAL
from gapsum.model.memory import HardwareLayout
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import DEFAULT_PROMPT, Decoding
from gapsum.runtime.machine import usable_memory
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import ParameterGroup
from gapsum.training.tuning.hardware import keep_freed_memory, peak_memory_bytes
from tokenizer.loading import load_model_tokenizer

_LEARNING_RATE = 1e-5
_TARGET_TOKENS = 32
# The examples are chosen among this many. transformers' sampler sorts 50 batches at a time.
_POOL_BATCHES = 50


@dataclass(frozen=True)
class Case:
    """The model and the examples that every side trains with."""

    model: str
    batch: int
    device: torch.device
    warm_up: list[TokenizedPair]
    # These are in runs of half a batch, each of similar length.
    grouped: list[TokenizedPair]

    def pairs(self, grouped: bool = False) -> list[TokenizedPair]:
        """Return the examples of all steps, beginning with those of the warm-up."""
        return self.warm_up + (self.grouped if grouped else random.Random(0).sample(self.grouped, len(self.grouped)))


@dataclass
class Measurement:
    """The wall time and the process's CPU time at the end of each step, and the peak of its memory."""

    device: torch.device
    step_ends: list[tuple[float, float]] = field(default_factory=list)
    memory_bytes: int = 0

    def end_step(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.step_ends.append((time.perf_counter(), time.process_time()))
        self.memory_bytes = peak_memory_bytes(self.device)


def train_gapsum(case: Case, recompute: bool = False) -> tuple[Measurement, float]:
    """Train as `gapsum finetune` does on one device. Return the measurement, and the loss of the first step."""
    on_gpu = case.device.type == "cuda"
    memory = torch.cuda.get_device_properties(case.device).total_memory if on_gpu else usable_memory()
    layout = HardwareLayout(case.device.type, memory, 1, 0, on_gpu, False, recompute, "adamw")
    spec = CAUSAL.spec(None, case.model)
    network: Any = spec.network_for_training(resuming=False, recompute=recompute).train()
    groups = [ParameterGroup(dict(network.named_parameters()), InverseSqrtSchedule(_LEARNING_RATE))]
    engine = PlainEngine(network, groups, World(RankInfo(), case.device), layout, weight_decay=0)
    network.fused_attention = on_gpu
    if not on_gpu:
        keep_freed_memory()
    pairs = case.pairs()
    footprint = spec.footprint(max(len(pair.source) for pair in pairs))
    budget = MicroBatchBudget(footprint.micro_batch_tokens(layout))

    measurement, losses = Measurement(case.device), []
    for step, start in enumerate(range(0, len(pairs), case.batch), 1):
        batch = pairs[start : start + case.batch]
        scale = 1 / sum(len(pair.target) for pair in batch)
        micro_batches = spec.micro_batches(batch, budget)
        losses.append(scale * sum(engine.forward_backward(part, scale, last=False) for part in micro_batches))
        engine.step(step)
        measurement.end_step()
    return measurement, float(losses[0])


def train_trl(
    case: Case, micro_batches: int, grouped: bool = False, keeps_memory: bool = False, **options: Any
) -> tuple[Measurement, float]:
    """Train with so many micro-batches in a step, and with these `options` of `SFTConfig`. Return as `train_gapsum`.

    With `keeps_memory`, the allocator is set as gapsum sets it on a CPU. trl itself has no such setting.
    """
    import datasets
    import transformers
    import trl

    transformers.logging.disable_progress_bar()
    if keeps_memory:
        keep_freed_memory()
    measurement = Measurement(case.device)

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            measurement.end_step()

    rows = [
        {
            "input_ids": [*pair.source.tolist(), *pair.target.tolist()],
            "completion_mask": [0] * len(pair.source) + [1] * len(pair.target),
        }
        for pair in case.pairs(grouped)
    ]
    on_gpu = case.device.type == "cuda"
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(sys.stderr):
        datasets.disable_progress_bars()
        settings: dict[str, Any] = {
            "per_device_train_batch_size": case.batch // micro_batches,
            "gradient_accumulation_steps": micro_batches,
            "train_sampling_strategy": "sequential",
            "num_train_epochs": 1,
            "completion_only_loss": True,
            "max_length": None,
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "learning_rate": _LEARNING_RATE,
            "max_grad_norm": 0,
            "bf16": on_gpu,
            "use_cpu": not on_gpu,
            "model_init_kwargs": {"dtype": torch.float32},
            "logging_first_step": True,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        config = trl.SFTConfig(out, **settings | options)
        trainer = trl.SFTTrainer(case.model, config, train_dataset=datasets.Dataset.from_list(rows), callbacks=[Clock])
        trainer.train()
    return measurement, trainer.state.log_history[0]["loss"]


def make_case(arguments: argparse.Namespace, device: torch.device) -> Case:
    """Tokenize the examples as `gapsum finetune` does, and take runs of them at evenly spaced lengths."""
    batch = arguments.batch_size or (64 if device.type == "cuda" else 8)
    tokenizer = load_model_tokenizer(resolve_model(arguments.model))
    decoding = Decoding(input_tokens=arguments.input_tokens, prompt=DEFAULT_PROMPT)
    pool = [
        TokenizedPair(
            np.array(tokenizer.encode_document(row.document, decoding).ids),
            np.array(tokenizer.encode_target(row.references[0], _TARGET_TOKENS).ids),
        )
        for row in read_first_rows(arguments.data, InputSettings(), _POOL_BATCHES * batch)
    ]
    pool.sort(key=lambda pair: len(pair.source) + len(pair.target))
    runs, run_length = 2 * arguments.steps, batch // 2
    starts = [(2 * run + 1) * len(pool) // (2 * runs) - run_length // 2 for run in range(runs)]
    grouped = [pair for start in starts for pair in pool[start : start + run_length]]
    return Case(arguments.model, batch, device, warm_up=pool[:batch], grouped=grouped)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a file of labelled examples")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch-size", type=int, help="a multiple of 8 (default: 8 on a CPU, and 64 on a GPU)")
    parser.add_argument("--input-tokens", type=int, default=512, help="the limit of a prompt, as for AESLC")
    parser.add_argument("--only", default="", help="run only the sides whose names have this pattern in them")
    arguments = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # SFTTrainer would use every GPU.
    on_gpu = torch.cuda.is_available()
    case = make_case(arguments, torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
    half, quarter, eighth = (case.batch // parts for parts in (2, 4, 8))
    sides = {
        "trl's defaults: padded, recomputing": functools.partial(train_trl, case, 1, gradient_checkpointing=True),
        f"trl, padding-free, {half} at a time": functools.partial(train_trl, case, 2, padding_free=True),
        f"trl, grouped by length, {half} at a time": functools.partial(train_trl, case, 2, grouped=True),
        f"trl, grouped by length, {quarter} at a time": functools.partial(train_trl, case, 4, grouped=True),
        f"trl, grouped by length, {eighth} at a time": functools.partial(train_trl, case, 8, grouped=True),
        f"trl, {quarter} at a time, with gapsum's allocator settings": functools.partial(
            train_trl, case, 4, grouped=True, keeps_memory=True
        ),
        f"trl, {eighth} at a time, recomputing": functools.partial(
            train_trl, case, 8, grouped=True, gradient_checkpointing=True
        ),
        "gapsum": functools.partial(train_gapsum, case),
        "gapsum, `--activation-checkpointing`": functools.partial(train_gapsum, case, recompute=True),
    }

    tokens = sum(len(pair.source) + len(pair.target) for pair in case.grouped)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}; {len(case.grouped)} examples of {tokens / len(case.grouped):.0f} tokens on average\n")
    print("| Training | Tokens/s | Tokens per CPU second | Peak memory | First loss |\n|---|---|---|---|---|")
    for name, side in sides.items():
        if not re.search(arguments.only, name):
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            measurement, loss = process.submit(side).result()
        seconds, cpu_seconds = np.subtract(measurement.step_ends[-1], measurement.step_ends[0])
        speeds = f"{tokens / seconds:,.0f} | {tokens / cpu_seconds:,.0f}"
        print(f"| {name} | {speeds} | {measurement.memory_bytes / 1e9:.2f} GB | {loss:.3f} |", flush=True)


if __name__ == "__main__":
    main()
