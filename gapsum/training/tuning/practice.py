"""Training steps on made-up examples of C4's lengths, to see how fast a device is. Needs only torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.architecture import Architecture
from gapsum.model.batches.pair import Pair
from gapsum.model.batches.static_shape import Budget
from gapsum.model.family import FAMILIES
from gapsum.model.spec import ModelSpec
from gapsum.training.distributed.launch import Place
from gapsum.training.distributed.posting import Moment
from gapsum.training.distributed.world import World
from gapsum.training.engines.zero import engine_for
from gapsum.training.optim.schedules import InverseSqrt
from gapsum.training.settings import TrainingSettings
from gapsum.training.task import Group, Task, Validation, Work
from gapsum.training.tuning.hardware import layout_of, peak_flops, peak_memory_bytes
from gapsum.training.tuning.tuner import Tuner

LENGTHS_FILE, LENGTH_BIN = Path(__file__).with_name("c4_lengths.json"), 16


@dataclass(frozen=True)
class Practice:
    # Each path that was tried: None if it is used, and otherwise why not.
    fast_paths: dict[str, str | None]
    micro_batch_tokens: int
    tokens_per_second: float
    flops_per_second: float
    peak_flops: float
    memory_bytes: int


def practise(
    shape: Architecture,
    device: torch.device,
    *,
    examples: int,
    steps: int,
    local_ranks: int = 1,
    compile: bool | None = None,
    zero_stage: int = 0,
    spec: ModelSpec | None = None,
) -> Practice:
    """Alone, whatever other ranks there are. A ZeRO stage needs a process group of one. `spec` is another family's."""
    compile = device.type == "cuda" if compile is None else compile
    values = {"steps": steps, "batch_size": examples, "compile": compile, "zero_stage": zero_stage}
    settings = TrainingSettings._from_values({"out": "", "optimizer": "adafactor", "learning_rate": 0.01} | values)
    world, task = World(Place(local_size=local_ranks), device), _MadeUpTask(shape, settings, spec)
    layout, model = layout_of(settings, world, task.footprint), task.build_model(resuming=False)
    engine = engine_for(model, task.groups(model), world, layout, 0)
    tuner = Tuner(engine, task, settings, task.footprint.micro_batch_tokens(layout))
    tuner.tune()
    # In training a thread makes them meanwhile. The first step warms up.
    works = [task.work(step, world, tuner.budget).pinned_for(device) for step in range(1, steps + 2)]
    ends = []
    for step, work in enumerate(works, 1):
        for batch in work.micro_batches:
            engine.accumulate(batch, 1 / work.divisors[0], last=batch is work.micro_batches[-1])
        engine.step(step)
        ends.append(Moment(device))
    ends[-1].wait()
    seconds = ends[-1].seconds_since(ends[0])
    return Practice(
        fast_paths=tuner.paths,
        micro_batch_tokens=tuner.budget.tokens,
        tokens_per_second=sum(work.counts["tokens"] for work in works[1:]) / seconds,
        flops_per_second=sum(work.flops for work in works[1:]) / seconds,
        peak_flops=peak_flops(device, layout.bf16),
        memory_bytes=peak_memory_bytes(device),
    )


def pairs_like_c4(count: int, rows: int, seed: int = 0) -> list[Pair]:
    """Spread evenly over a histogram, so that even a few are typical. Token frequencies follow Zipf's law."""
    rng = np.random.default_rng(seed)
    cells = np.array(json.loads(LENGTHS_FILE.read_text())["cells"])
    chosen = cells[:, 2].cumsum().searchsorted((np.arange(count) + 0.5) / count * cells[:, 2].sum())
    lengths = rng.permutation(cells[chosen, :2] - rng.integers(LENGTH_BIN, size=(count, 2)))

    def tokens(length: int) -> np.ndarray:
        return (105 + (rows - 106) ** rng.random(max(length, 2))).astype(np.int64)

    return [Pair(tokens(source), tokens(target)) for source, target in lengths]


class _MadeUpTask(Task):
    tokenizer_fingerprint, longest = "", (512, 256)

    def __init__(self, shape: Architecture, settings: TrainingSettings, spec: ModelSpec | None) -> None:
        self._spec = spec or FAMILIES[shape.family].spec(shape, dropout=settings.dropout)
        self._settings, self.footprint = settings, self._spec.footprint(self.longest[0])
        size = settings.batch_size
        self._pairs = pairs_like_c4(size, shape.rows, seed=1) + pairs_like_c4(size * settings.steps, shape.rows)

    def build_model(self, resuming: bool) -> nn.Module:
        return self._spec.network()

    def groups(self, model: nn.Module) -> list[Group]:
        return [Group(dict(model.named_parameters()), InverseSqrt(self._settings.learning_rate))]

    def work(self, step: int, world: World, budget: Budget) -> Work:
        size = self._settings.batch_size
        pairs = self._pairs[(step - 1) * size : step * size]
        return Work(
            micro_batches=self._spec.micro_batches(pairs, budget),
            divisors=(sum(len(pair.target) for pair in pairs),),
            counts={"tokens": sum(len(pair.source) + len(pair.target) for pair in pairs)},
            flops=sum(self._spec.training_flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def validate(self, model: nn.Module, world: World, budget: Budget) -> Validation:
        return Validation({})

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """There is nothing worth keeping."""
