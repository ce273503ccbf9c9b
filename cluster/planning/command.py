"""Implements `gapsum plan`, which estimates what a command or a recipe will take.

It needs no torch, and none of the stages' outputs.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, check_stages
from cluster.planning.hardware import Hardware, assumed_hardware, measured_hardware
from cluster.planning.step_time import step_assumptions
from cluster.planning.text import plan_text
from cluster.planning.training import TrainingEstimator, scaling_assumption
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.training.costs import PlannedOutputs, ShardingCost, TrainingCost


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """Holds the settings of `gapsum plan`."""

    command: tuple[str, ...] = setting("a gapsum command line, after --", positional=True)
    nodes: int = setting("number of machines, unless a recipe's stage says otherwise", 1, minimum=1)
    gpus: int = setting("GPUs on each machine, unless a recipe's stage says otherwise", 1, minimum=1)
    device: Literal["h100", "h200", "a100", "a100-40", "l40s", "cpu"] = setting("the device of each rank", "h100")
    device_memory: str | None = setting(
        "each device's memory, such as 24G (default: by --device)", None, metavar="SIZE"
    )
    device_tflops: float | None = setting("each device's peak TFLOP/s (default: by --device)", None, above=0)
    utilization: float | None = setting(
        "assume this MFU, from 0 to 1 (default: estimate the time of a step)", None, above=0, maximum=1
    )
    json: bool = setting("print JSON", False)
    doctor: str | None = setting("use the speeds in this report of `gapsum doctor`", None, metavar="FILE.json")

    def _check_together(self) -> None:
        Resources(memory=self.device_memory)  # This raises for a size that cannot be read.
        if self.doctor and self.utilization:
            raise GapsumError("--doctor and --utilization both set the speed. Give one of them.")


def plan(settings: PlanSettings) -> dict[str, Any]:
    """Return the `stages`, `device_hours` and `assumptions` that `gapsum plan --json` prints."""
    if settings.doctor:
        hardware = measured_hardware(settings.doctor, settings.device, settings.device_memory, settings.device_tflops)
    else:
        hardware = assumed_hardware(settings.device, settings.device_memory, settings.device_tflops)

    planned = PlannedOutputs()
    rows: list[dict[str, Any]] = []
    assumptions: list[str] = []
    for stage in _stages_to_plan(settings):
        estimate_costs = stage.command.costs
        if estimate_costs is None:
            continue
        try:
            costs = estimate_costs(stage.settings, planned)
        except GapsumError as error:
            if not stage.after:
                raise
            assumptions.append(f"{stage.name} is left out: {error}")
            continue
        assumptions += [cost.assumption for cost in costs]
        rows += [_sharding_row(stage, cost) for cost in costs if isinstance(cost, ShardingCost)]
        if runs := [cost for cost in costs if isinstance(cost, TrainingCost)]:
            rows.append(_training_row(stage, runs, hardware, settings.utilization))

    if not rows:
        problem = "There is nothing to plan: only sharding and training have estimates."
        raise GapsumError(" ".join([problem, *assumptions]))
    if any("runs" in row for row in rows):
        assumptions += _training_assumptions(hardware, settings)
    device_hours = sum(row.get("device_hours", 0) for row in rows)
    return {"stages": rows, "device_hours": device_hours, "assumptions": list(dict.fromkeys(assumptions))}


def _stages_to_plan(settings: PlanSettings) -> list[Stage]:
    """Return a recipe's stages, or the command itself if it has estimates of its own, with their nodes and GPUs."""
    job = Stage.of(settings.command)
    command, command_settings = job.parsed
    stages = command.stages(command_settings, False) if command.stages and not command.costs else [job]
    check_stages(stages, inputs=False)
    defaults = Resources(nodes=settings.nodes, gpus=settings.gpus)
    return [dataclasses.replace(stage, resources=stage.resources._with_defaults(defaults)) for stage in stages]


def _sharding_row(stage: Stage, cost: ShardingCost) -> dict[str, Any]:
    return {
        "stage": stage.name,
        "text_bytes": cost.text_bytes,
        "stored_bytes": cost.stored_bytes,
        "tokens": cost.tokens,
        "core_hours": cost.core_hours,
    }


def _training_row(stage: Stage, runs: list[TrainingCost], hardware: Hardware, mfu: float | None) -> dict[str, Any]:
    """Return one row for all of a stage's runs: their tokens, FLOPs and hours added up, and the rest of the largest."""
    default_ranks = 1 if hardware.on_cpu else stage.resources.gpus or 1
    estimators = [TrainingEstimator(cost, hardware, mfu, cost.settings.processes or default_ranks) for cost in runs]
    rows = [estimator.estimate(stage.resources.nodes or 1) for estimator in estimators]
    largest = max(range(len(rows)), key=lambda index: rows[index]["flops"])
    totals = {name: sum(row[name] for row in rows) for name in ("tokens", "flops", "hours", "device_hours")}
    return {"stage": stage.name, "runs": len(runs)} | rows[largest] | totals | estimators[largest].scaling()


def _training_assumptions(hardware: Hardware, settings: PlanSettings) -> list[str]:
    if settings.utilization:
        speed_assumptions = [
            f"Training reaches {settings.utilization:.0%} of {hardware.peak_flops / 1e12:g} TFLOP/s on each "
            f"{settings.device} (--utilization), on any number of them. That is assumed, not measured."
        ]
    else:
        speed_assumptions = [*hardware.assumptions, *step_assumptions(), scaling_assumption()]
    return [
        *speed_assumptions,
        "Starting, compiling, validation, decoding, saving and queueing are not counted.",
        "FLOPs and MFU count the forward and backward passes over real tokens, with no recomputation.",
        "Memory comes from a formula that has not been checked against a GPU.",
    ]


def _print_plan(settings: PlanSettings) -> None:
    result = plan(settings)
    if settings.json:
        print_json(result)
    else:
        print(plan_text(result))


COMMAND = Command(PlanSettings, _print_plan)
