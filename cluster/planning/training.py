"""The memory and the hours of one training run, on its own ranks and on other numbers of them."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

from cluster.planning.hardware import Hardware
from cluster.planning.step_time import Workload, step_time
from gapsum.model.memory import HardwareLayout
from gapsum.runtime.machine import usable_memory
from gapsum.training.costs import TrainingCost
from gapsum.training.settings import STEPS_THAT_COMPILE

# Twice the ranks pay if they are at least this much faster.
PAYING_SPEED_UP = 1.5
# For scaling up from a single device, which tells nothing of its node.
USUAL_NODE_RANKS = 8
MOST_RANKS = 4096


@dataclass(frozen=True)
class TrainingPlan:
    cost: TrainingCost
    hardware: Hardware
    # A share of the peak that stands in for the model of a step.
    utilization: float | None

    def row(self, nodes: int, node_ranks: int) -> dict[str, Any]:
        cost, layout = self.cost, self._layout(nodes * node_ranks, node_ranks)
        stages = range(int(cost.settings.offload), 4)
        return {
            "parameters": cost.shape.parameters,
            "memory": [self._memory(dataclasses.replace(layout, zero_stage=stage)) for stage in stages],
            "steps": cost.settings.steps,
            "examples_by_step": cost.examples_by_step,
            "source_tokens": cost.source_tokens,
            "target_tokens": cost.target_tokens,
            "tokens": cost.settings.steps * cost.examples_by_step * (cost.source_tokens + cost.target_tokens),
            "flops": cost.settings.steps * self._step_flops(),
        } | self._time(layout, nodes)

    def scaling(self, node_ranks: int) -> dict[str, Any]:
        """`scaling` has 1, 2, 4, ... ranks. After `pays_up_to` of them, the first doubling does not pay."""
        if self.utilization:
            return {"scaling": [], "pays_up_to": None}
        node_ranks = node_ranks if node_ranks > 1 else USUAL_NODE_RANKS
        counts = [2**power for power in range(min(self.cost.examples_by_step, MOST_RANKS).bit_length())]
        rows = []
        for ranks in counts:
            layout = self._layout(ranks, min(ranks, node_ranks))
            if self._memory(layout)["fits"]:
                rows.append(self._time(layout, nodes=-(-ranks // node_ranks)))
        for few, many in itertools.pairwise(rows):
            if few["step"]["seconds"] < PAYING_SPEED_UP * many["step"]["seconds"]:
                return {"scaling": rows, "pays_up_to": few["ranks"]}
        return {"scaling": rows, "pays_up_to": rows[-1]["ranks"] if rows else None}

    def _layout(self, ranks: int, node_ranks: int) -> HardwareLayout:
        own, on_cpu = self.cost.settings, self.hardware.on_cpu
        layout = HardwareLayout(
            device="cpu" if on_cpu else "cuda",
            memory_bytes=self.hardware.memory_bytes or usable_memory() // node_ranks,
            ranks=ranks,
            zero_stage=own._stage_on(ranks),
            bf16=own.precision == "bf16" or (own.precision == "auto" and not on_cpu),
            offload=own.offload,
            activation_checkpointing=own.activation_checkpointing,
            optimizer=own.optimizer,
        )
        if own.zero_stage is not None:
            return layout
        return dataclasses.replace(layout, zero_stage=self.cost.shape.footprint().fitting_stage(layout))

    def _token_budget(self, layout: HardwareLayout) -> int:
        cost = self.cost
        return cost.settings.micro_batch_tokens or cost.shape.footprint().micro_batch_tokens(layout)

    def _memory(self, layout: HardwareLayout) -> dict[str, Any]:
        cost = self.cost
        share = -(-cost.examples_by_step // layout.ranks) * (cost.source_tokens + cost.target_tokens)
        tokens = int(min(self._token_budget(layout), share))
        needed = cost.shape.footprint(cost.source_tokens).peak_bytes(layout, tokens)
        fits = needed <= layout.memory_bytes
        return {"zero_stage": layout.zero_stage, "micro_batch_tokens": tokens, "memory_bytes": needed, "fits": fits}

    def _step_flops(self) -> float:
        cost = self.cost
        return cost.examples_by_step * cost.shape.training_flops(cost.source_tokens, cost.target_tokens)

    def _time(self, layout: HardwareLayout, nodes: int) -> dict[str, Any]:
        at_peak = self._step_flops() / (layout.ranks * self.hardware.peak_flops)
        if self.utilization:
            seconds, parts = at_peak / self.utilization, None
        else:
            rates = self.hardware.rates
            if {"cuda-graphs", "fused-attention"} & {*self.cost.settings.without}:  # The graphs need that attention.
                rates = dataclasses.replace(rates, has_graphs=False)
            step = step_time(self._workload(), layout, nodes, self._token_budget(layout), rates)
            seconds, parts = step.seconds, {"seconds": step.seconds} | dataclasses.asdict(step)
        hours = self.cost.settings.steps * seconds / 3600
        return {
            "ranks": layout.ranks,
            "zero_stage": layout.zero_stage,
            "hours": hours,
            "device_hours": hours * layout.ranks,
            "share_of_peak": at_peak / seconds,
            "step": parts,
        }

    def _workload(self) -> Workload:
        cost = self.cost
        own: Any = cost.settings  # Pretraining's or fine-tuning's, whose classes lie above this package.
        compiled = own.steps >= STEPS_THAT_COMPILE if own.compile is None else own.compile
        return Workload(
            cost.shape,
            cost.examples_by_step,
            cost.source_tokens,
            cost.target_tokens,
            compiled=compiled and getattr(own, "system", "seq2seq") == "seq2seq",
            longest_example=own.input_tokens + own.target_tokens if hasattr(own, "shards") else None,
        )


def scaling_assumption() -> str:
    return (
        f"Runs of {STEPS_THAT_COMPILE:,} steps or more are compiled. Twice the ranks pay if they are at least "
        f"{PAYING_SPEED_UP:g} times as fast, on nodes like the run's or else of {USUAL_NODE_RANKS} ranks."
    )
