"""Times training steps on synthetic examples with C4's lengths, to see how fast a device is. Needs only torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.architecture import Architecture
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES
from gapsum.model.spec import ModelSpec
from gapsum.training.defaults import USUAL_TRAINING
from gapsum.training.distributed.async_all_reduce import DeviceTimestamp
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.engines.zero import build_engine
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.settings import CompileSettings, TrainingSettings
from gapsum.training.task import ParameterGroup, RankBatch, Task, ValidationResult
from gapsum.training.tuning.hardware import detect_layout, peak_flops, peak_memory_bytes
from gapsum.training.tuning.tuner import Tuner

# A histogram of C4's examples. Each of its `cells` has a source length, a target length and a count.
C4_LENGTHS_FILE = Path(__file__).with_name("c4_lengths.json")
# The width of the histogram's bins, in tokens. A cell's lengths are the upper ends of its bins.
LENGTH_BIN = 16
# The ids up to this one are special tokens in PEGASUS's vocabulary.
_LAST_SPECIAL_ID = 105


@dataclass(frozen=True)
class StepBenchmark:
    """The speed and memory of training on one device."""

    # For each fast path that was tried, this has None if it is used, and otherwise the reason why not.
    fast_paths: dict[str, str | None]
    micro_batch_tokens: int
    tokens_per_second: float
    flops_per_second: float
    peak_flops: float
    memory_bytes: int


def benchmark_step(
    shape: Architecture,
    device: torch.device,
    *,
    examples: int,
    steps: int,
    local_ranks: int = 1,
    compile: bool | None = None,
    zero_stage: int = 0,
    spec: ModelSpec | None = None,
) -> StepBenchmark:
    """Tune a new model as a run would, and time `steps` steps of Adafactor with so many `examples` in each.

    This trains alone, even if the process is one of several ranks; `local_ranks` share the machine's memory. A ZeRO
    stage needs a process group of one. `spec` gives a model that is not of the shape's own family.
    """
    settings = CompileSettings._from_values(
        {
            **USUAL_TRAINING,
            "out": "",
            "optimizer": "adafactor",
            "learning_rate": 0.01,
            "steps": steps,
            "batch_size": examples,
            "compile": device.type == "cuda" if compile is None else compile,
            "zero_stage": zero_stage,
        }
    )
    world = World(RankInfo(local_size=local_ranks), device)
    task = _SyntheticTask(shape, settings, spec)
    layout = detect_layout(settings, world, task.footprint)
    model = task.build_model(resuming=False)
    engine = build_engine(model, task.parameter_groups(model), world, layout, weight_decay=0)
    tuner = Tuner(engine, task, settings, task.footprint.micro_batch_tokens(layout))
    tuner.tune()

    # The batches are made beforehand, since in training a thread makes them meanwhile. One more step warms up.
    batches = [task.load_batch(step, world, tuner.budget).pinned_for(device) for step in range(1, steps + 2)]
    step_ends = []
    for step, batch in enumerate(batches, 1):
        (target_tokens,) = batch.divisors
        for micro_batch in batch.micro_batches:
            engine.forward_backward(micro_batch, 1 / target_tokens, last=micro_batch is batch.micro_batches[-1])
        engine.reduce_gradients()
        engine.step(step)
        step_ends.append(DeviceTimestamp(device))
    step_ends[-1].wait()

    seconds = step_ends[-1].seconds_since(step_ends[0])
    timed_batches = batches[1:]
    return StepBenchmark(
        fast_paths=tuner.path_problems,
        micro_batch_tokens=tuner.budget.tokens,
        tokens_per_second=sum(batch.counts["tokens"] for batch in timed_batches) / seconds,
        flops_per_second=sum(batch.flops for batch in timed_batches) / seconds,
        peak_flops=peak_flops(device, layout.bf16),
        memory_bytes=peak_memory_bytes(device),
    )


def pairs_like_c4(count: int, vocabulary_size: int, seed: int = 0) -> list[TokenizedPair]:
    """Return examples of random tokens with C4's lengths. The tokens' frequencies follow Zipf's law."""
    rng = np.random.default_rng(seed)
    cells = np.array(json.loads(C4_LENGTHS_FILE.read_text())["cells"])
    cell_lengths, cell_counts = cells[:, :2], cells[:, 2]

    # The lengths come from evenly spaced quantiles of the histogram, so that even a few examples are typical.
    quantiles = (np.arange(count) + 0.5) / count
    chosen_cells = cell_counts.cumsum().searchsorted(quantiles * cell_counts.sum())
    below_bin_end = rng.integers(LENGTH_BIN, size=(count, 2))
    lengths = rng.permutation(cell_lengths[chosen_cells] - below_bin_end)

    def random_tokens(length: int) -> np.ndarray:
        ordinary_ids = vocabulary_size - _LAST_SPECIAL_ID - 1
        frequency_ranks = ordinary_ids ** rng.random(max(length, 2))
        return (_LAST_SPECIAL_ID + frequency_ranks).astype(np.int64)

    return [TokenizedPair(random_tokens(source), random_tokens(target)) for source, target in lengths]


class _SyntheticTask(Task):
    """Trains a new model on random tokens. It validates nothing and exports nothing."""

    tokenizer_fingerprint = ""
    longest = (512, 256)

    def __init__(self, shape: Architecture, settings: TrainingSettings, spec: ModelSpec | None) -> None:
        self._settings = settings
        self._spec = spec or FAMILIES[shape.family].spec(shape, dropout=settings.dropout)
        longest_source, _ = self.longest
        self.footprint = self._spec.footprint(longest_source)
        warm_up_pairs = pairs_like_c4(settings.batch_size, shape.vocab_size, seed=1)
        self._pairs = warm_up_pairs + pairs_like_c4(settings.batch_size * settings.steps, shape.vocab_size)

    def build_model(self, resuming: bool) -> nn.Module:
        return self._spec.network()

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return [ParameterGroup(dict(model.named_parameters()), InverseSqrtSchedule(self._settings.learning_rate))]

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        batch_size = self._settings.batch_size
        pairs = self._pairs[(step - 1) * batch_size : step * batch_size]
        return RankBatch(
            micro_batches=self._spec.micro_batches(pairs, budget),
            divisors=(sum(len(pair.target) for pair in pairs),),
            counts={"tokens": sum(len(pair.source) + len(pair.target) for pair in pairs)},
            flops=sum(self._spec.training_flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        return ValidationResult({})

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """Write nothing, since the model has learnt nothing."""
