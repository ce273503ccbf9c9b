"""Implements `gapsum plan`, which estimates what a command or a recipe will take, or fits a command to a budget.

It needs no torch, and none of the stages' outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, check_stages
from cluster.planning.budget import ask_for_recommendation, recommendation_row, recommended_stages
from cluster.planning.hardware import Hardware, assumed_hardware, measured_hardware
from cluster.planning.step_time import step_assumptions
from cluster.planning.text import plan_text
from cluster.planning.training import Machines, scaling_assumption
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, flag_of, setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.training.costs import REPEAT_DECAY, PlannedOutputs, ShardingCost, TrainingCost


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
    hours: float | None = setting(
        "recommend the size, batch, learning rate and steps of `pretrain` for this many device-hours",
        None,
        above=0,
        metavar="H",
    )
    ladder: str | None = setting(
        "with --hours, predict from this folder of `gapsum run ladder` (default: from published laws)",
        None,
        metavar="FOLDER",
    )
    vocab_size: int | None = setting(
        "with --hours, take text in the place of shards, and plan a vocabulary of this many pieces", None, minimum=1
    )

    def _check_together(self) -> None:
        Resources(memory=self.device_memory)  # This raises for a size that cannot be read.
        if self.doctor and self.utilization:
            raise GapsumError("--doctor and --utilization both set the speed. Give one of them.")
        for name in ("ladder", "vocab_size"):
            if getattr(self, name) and not self.hours:
                raise GapsumError(f"{flag_of(name)} is for a plan from a budget. Give --hours too.")


def plan(settings: PlanSettings) -> dict[str, Any]:
    """Return the `stages`, `device_hours` and `assumptions` that `gapsum plan --json` prints.

    With `hours`, there is also a `recommendation`, and the rest describes the commands that it recommends.
    """
    if settings.doctor:
        hardware = measured_hardware(settings.doctor, settings.device, settings.device_memory, settings.device_tflops)
    else:
        hardware = assumed_hardware(settings.device, settings.device_memory, settings.device_tflops)
    if settings.hours is None:
        return _estimate(_stages_to_plan(settings), hardware, settings)

    recommendation, reserve_hours = ask_for_recommendation(
        settings.command,
        settings.hours,
        Machines(hardware, settings.nodes, settings.gpus, settings.utilization),
        ladder=settings.ladder,
        vocab_size=settings.vocab_size,
    )
    result = _estimate(recommended_stages(recommendation), hardware, settings)
    result["assumptions"] += recommendation.assumptions
    training_row = result["stages"][-1]
    row = recommendation_row(recommendation, training_row, settings.hours, reserve_hours, settings.nodes)
    return result | {"recommendation": row}


def _estimate(stages: Sequence[Stage], hardware: Hardware, settings: PlanSettings) -> dict[str, Any]:
    """Return a row for each stage that has estimates, with their total and their assumptions."""
    default_resources = Resources(nodes=settings.nodes, gpus=settings.gpus)
    planned = PlannedOutputs()
    rows: list[dict[str, Any]] = []
    assumptions: list[str] = []
    for stage in stages:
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
            resources = stage.resources._with_defaults(default_resources)
            machines = Machines(hardware, resources.nodes or 1, resources.gpus or 1, settings.utilization)
            rows.append(_training_row(stage, runs, machines))

    if not rows:
        problem = "There is nothing to plan: only sharding and training have estimates."
        raise GapsumError(" ".join([problem, *assumptions]))
    if any("runs" in row for row in rows):
        assumptions += _training_assumptions(hardware, settings)
    if any(row.get("corpora") for row in rows):
        assumptions.append(
            f"After {REPEAT_DECAY:.0f} repeats, one more is worth 1/e of new text. "
            "That is published for decoders (Muennighoff and others, 2023)."
        )
    device_hours = sum(row.get("device_hours", 0) for row in rows)
    return {"stages": rows, "device_hours": device_hours, "assumptions": list(dict.fromkeys(assumptions))}


def _stages_to_plan(settings: PlanSettings) -> Sequence[Stage]:
    """Return a recipe's stages, or the command itself if it has estimates of its own."""
    job = Stage.of(settings.command)
    command, command_settings = job.parsed
    stages = command.stages(command_settings, False) if command.stages and not command.costs else [job]
    check_stages(stages, inputs=False)
    return stages


def _sharding_row(stage: Stage, cost: ShardingCost) -> dict[str, Any]:
    return {
        "stage": stage.name,
        "text_bytes": cost.text_bytes,
        "stored_bytes": cost.stored_bytes,
        "tokens": cost.tokens,
        "core_hours": cost.core_hours,
    }


def _training_row(stage: Stage, runs: list[TrainingCost], machines: Machines) -> dict[str, Any]:
    """Return one row for all of a stage's runs: their tokens, FLOPs and hours added up, and the rest of the largest."""
    estimators = [machines.estimator(cost) for cost in runs]
    rows = [estimator.estimate(machines.nodes) for estimator in estimators]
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
