"""Estimates the memory and the hours of one training run, on its own ranks and on other numbers of them."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from cluster.planning.hardware import Hardware
from cluster.planning.step_time import StepTime, Workload, step_time
from gapsum.model.memory import HardwareLayout, MemoryFootprint
from gapsum.runtime.machine import usable_memory
from gapsum.training.costs import StepPrice, TrainingCost, worth_of_epochs
from gapsum.training.settings import STEPS_THAT_COMPILE

# Doubling the ranks pays if it makes a step at least this much faster.
MIN_SPEED_UP = 1.5
# A run on a single device tells nothing of its node, so it is scaled up on nodes of this size.
DEFAULT_RANKS_PER_NODE = 8
MAX_RANKS = 4096


@dataclass(frozen=True)
class TrainingEstimator:
    """Works out one run's row of the plan. The dictionaries that it returns have the keys of `gapsum plan --json`."""

    cost: TrainingCost
    hardware: Hardware
    # If given, this takes the place of the estimated time of a step.
    mfu: float | None
    ranks_per_node: int

    def estimate(self, nodes: int) -> dict[str, Any]:
        """Return the run's size, its memory in each ZeRO stage, and its time on so many nodes."""
        cost, steps = self.cost, self.cost.steps
        layout = self._layout(nodes * self.ranks_per_node, self.ranks_per_node)
        zero_stages = (1, 2, 3) if cost.settings.offload else (0, 1, 2, 3)
        return {
            "parameters": cost.shape.parameters,
            "memory": [self._memory(dataclasses.replace(layout, zero_stage=stage)) for stage in zero_stages],
            "steps": steps,
            "examples_by_step": cost.examples_by_step,
            "source_tokens": cost.source_tokens,
            "target_tokens": cost.target_tokens,
            "tokens": steps * cost.examples_by_step * (cost.source_tokens + cost.target_tokens),
            "flops": steps * self._step_flops(),
            "corpora": self._corpora(),
        } | self._time(layout, nodes)

    def step_price(self, nodes: int) -> StepPrice:
        """Return what one step takes on so many nodes."""
        layout = self._layout(nodes * self.ranks_per_node, self.ranks_per_node)
        seconds = self._seconds_at_peak(layout) / self.mfu if self.mfu else self._step_time(layout, nodes).seconds
        return StepPrice(layout.ranks * seconds / 3600, self._memory(layout)["fits"])

    def scaling(self) -> dict[str, Any]:
        """Return the times on 1, 2, 4, ... ranks, and the number of ranks beyond which no doubling pays."""
        if self.mfu:
            return {"scaling": [], "pays_up_to": None}
        ranks_per_node = self.ranks_per_node if self.ranks_per_node > 1 else DEFAULT_RANKS_PER_NODE
        rows = []
        ranks = 1
        while ranks <= min(self.cost.examples_by_step, MAX_RANKS):
            layout = self._layout(ranks, min(ranks, ranks_per_node))
            if self._memory(layout)["fits"]:
                rows.append(self._time(layout, nodes=math.ceil(ranks / ranks_per_node)))
            ranks *= 2
        # A model that barely fits may lose by an early doubling, which changes its ZeRO stage, and gain by later ones.
        pays_up_to = rows[0]["ranks"] if rows else None
        for fewer, more in itertools.pairwise(rows):
            if fewer["step"]["seconds"] >= MIN_SPEED_UP * more["step"]["seconds"]:
                pays_up_to = more["ranks"]
        return {"scaling": rows, "pays_up_to": pays_up_to}

    def _layout(self, ranks: int, ranks_per_node: int) -> HardwareLayout:
        """Return the layout that the run would get. Without --zero-stage, that has a stage in which the model fits."""
        settings, on_cpu = self.cost.settings, self.hardware.on_cpu
        layout = HardwareLayout(
            device="cpu" if on_cpu else "cuda",
            memory_bytes=self.hardware.memory_bytes or usable_memory() // ranks_per_node,
            ranks=ranks,
            zero_stage=settings._lowest_zero_stage(ranks),
            bf16=settings.precision == "bf16" or (settings.precision == "auto" and not on_cpu),
            offload=settings.offload,
            activation_checkpointing=settings.activation_checkpointing,
            optimizer=settings.optimizer,
        )
        if settings.zero_stage is not None:
            return layout
        return dataclasses.replace(layout, zero_stage=self._footprint().lowest_fitting_stage(layout))

    def _footprint(self, source_tokens: float | None = None) -> MemoryFootprint:
        """Return the model's footprint, in which --lora freezes its weights."""
        footprint, lora_rank = self.cost.shape.footprint(source_tokens), self.cost.settings.lora
        return footprint.with_lora(lora_rank) if lora_rank else footprint

    def _micro_batch_tokens(self, layout: HardwareLayout) -> int:
        """Return the most tokens that a micro-batch may have."""
        return self.cost.settings.micro_batch_tokens or self._footprint().micro_batch_tokens(layout)

    def _memory(self, layout: HardwareLayout) -> dict[str, Any]:
        cost = self.cost
        examples_per_rank = math.ceil(cost.examples_by_step / layout.ranks)
        tokens_per_rank = examples_per_rank * (cost.source_tokens + cost.target_tokens)
        micro_batch_tokens = int(min(self._micro_batch_tokens(layout), tokens_per_rank))
        peak_bytes = self._footprint(cost.source_tokens).peak_bytes(layout, micro_batch_tokens)
        return {
            "zero_stage": layout.zero_stage,
            "micro_batch_tokens": micro_batch_tokens,
            "memory_bytes": peak_bytes,
            "fits": peak_bytes <= layout.memory_bytes,
        }

    def _corpora(self) -> list[dict[str, Any]]:
        """Return each corpus with the run's epochs over it, and what those are worth as a share of new text."""
        rows = []
        for corpus in self.cost.corpora:
            epochs = corpus.epochs(self.cost.steps * self.cost.examples_by_step)
            rows.append(dataclasses.asdict(corpus) | {"epochs": epochs, "worth": worth_of_epochs(epochs)})
        return rows

    def _seconds_at_peak(self, layout: HardwareLayout) -> float:
        return self._step_flops() / (layout.ranks * self.hardware.peak_flops)

    def _step_flops(self) -> float:
        cost = self.cost
        return cost.examples_by_step * cost.shape.training_flops(cost.source_tokens, cost.target_tokens)

    def _time(self, layout: HardwareLayout, nodes: int) -> dict[str, Any]:
        seconds_at_peak = self._seconds_at_peak(layout)
        if self.mfu:
            step_seconds = seconds_at_peak / self.mfu
            step_details = None
        else:
            step = self._step_time(layout, nodes)
            step_seconds = step.seconds
            step_details = {"seconds": step.seconds} | dataclasses.asdict(step)
        hours = self.cost.steps * step_seconds / 3600
        return {
            "ranks": layout.ranks,
            "zero_stage": layout.zero_stage,
            "hours": hours,
            "device_hours": hours * layout.ranks,
            "share_of_peak": seconds_at_peak / step_seconds,
            "step": step_details,
        }

    def _step_time(self, layout: HardwareLayout, nodes: int) -> StepTime:
        cost, settings = self.cost, self.cost.settings
        wants_compiling = settings.steps >= STEPS_THAT_COMPILE if settings.compile is None else settings.compile
        workload = Workload(
            shape=cost.shape,
            examples=cost.examples_by_step,
            source_tokens=cost.source_tokens,
            target_tokens=cost.target_tokens,
            compiled=wants_compiling and cost.can_compile and cost.shape.can_compile,
            longest_example=cost.longest_example,
        )
        rates = self.hardware.rates
        if "cuda-graphs" in settings.without or "fused-attention" in settings.without:  # Graphs need that attention.
            rates = dataclasses.replace(rates, has_graphs=False)
        return step_time(workload, layout, nodes, self._micro_batch_tokens(layout), rates)


@dataclass(frozen=True)
class Machines:
    """Describes the machines on which a stage trains."""

    hardware: Hardware
    nodes: int
    gpus: int
    mfu: float | None

    def ranks_per_node(self, processes: int | None) -> int:
        """Return the ranks that a run with this value of --processes has on each node."""
        return processes or (1 if self.hardware.on_cpu else self.gpus)

    def estimator(self, cost: TrainingCost) -> TrainingEstimator:
        """Return the estimator of a run on these machines."""
        return TrainingEstimator(cost, self.hardware, self.mfu, self.ranks_per_node(cost.settings.processes))


def scaling_assumption() -> str:
    """Return the plan's sentences on compiling and on when more ranks pay."""
    return (
        f"Runs of {STEPS_THAT_COMPILE:,} steps or more are compiled. Twice the ranks pay if they are at least "
        f"{MIN_SPEED_UP:g} times as fast, on nodes like the run's or else of {DEFAULT_RANKS_PER_NODE} ranks."
    )
