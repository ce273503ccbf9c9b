"""Estimates the memory and the hours of one training run, on its own ranks and on other numbers of them."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from cluster.planning.hardware import Hardware
from cluster.planning.step_time import StepTime, Workload, step_time
from gapsum.model.memory import HardwareLayout
from gapsum.runtime.machine import usable_memory
from gapsum.training.costs import TrainingCost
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
        } | self._time(layout, nodes)

    def scaling(self) -> dict[str, Any]:
        """Return the times on 1, 2, 4, ... ranks, and the number of ranks from which a doubling first does not pay."""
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
        for fewer, more in itertools.pairwise(rows):
            if fewer["step"]["seconds"] < MIN_SPEED_UP * more["step"]["seconds"]:
                return {"scaling": rows, "pays_up_to": fewer["ranks"]}
        return {"scaling": rows, "pays_up_to": rows[-1]["ranks"] if rows else None}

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
        return dataclasses.replace(layout, zero_stage=self.cost.shape.footprint().lowest_fitting_stage(layout))

    def _micro_batch_tokens(self, layout: HardwareLayout) -> int:
        """Return the most tokens that a micro-batch may have."""
        return self.cost.settings.micro_batch_tokens or self.cost.shape.footprint().micro_batch_tokens(layout)

    def _memory(self, layout: HardwareLayout) -> dict[str, Any]:
        cost = self.cost
        examples_per_rank = math.ceil(cost.examples_by_step / layout.ranks)
        tokens_per_rank = examples_per_rank * (cost.source_tokens + cost.target_tokens)
        micro_batch_tokens = int(min(self._micro_batch_tokens(layout), tokens_per_rank))
        peak_bytes = cost.shape.footprint(cost.source_tokens).peak_bytes(layout, micro_batch_tokens)
        return {
            "zero_stage": layout.zero_stage,
            "micro_batch_tokens": micro_batch_tokens,
            "memory_bytes": peak_bytes,
            "fits": peak_bytes <= layout.memory_bytes,
        }

    def _step_flops(self) -> float:
        cost = self.cost
        return cost.examples_by_step * cost.shape.training_flops(cost.source_tokens, cost.target_tokens)

    def _time(self, layout: HardwareLayout, nodes: int) -> dict[str, Any]:
        seconds_at_peak = self._step_flops() / (layout.ranks * self.hardware.peak_flops)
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
            compiled=wants_compiling and cost.can_compile,
            longest_example=cost.longest_example,
        )
        rates = self.hardware.rates
        if "cuda-graphs" in settings.without or "fused-attention" in settings.without:  # Graphs need that attention.
            rates = dataclasses.replace(rates, has_graphs=False)
        return step_time(workload, layout, nodes, self._micro_batch_tokens(layout), rates)


def scaling_assumption() -> str:
    """Return the plan's sentences on compiling and on when more ranks pay."""
    return (
        f"Runs of {STEPS_THAT_COMPILE:,} steps or more are compiled. Twice the ranks pay if they are at least "
        f"{MIN_SPEED_UP:g} times as fast, on nodes like the run's or else of {DEFAULT_RANKS_PER_NODE} ranks."
    )
