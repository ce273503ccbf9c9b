"""`gapsum plan`: what a command or a recipe will take. Needs no torch, and none of the stages' outputs."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cluster.jobs.resources import Resources
from cluster.jobs.stage import Stage, check_stages
from cluster.planning.hardware import Hardware, assumed_hardware, measured_hardware
from cluster.planning.step_time import step_assumptions
from cluster.planning.training import TrainingPlan, scaling_assumption
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json, table_text
from gapsum.runtime.progress import duration
from gapsum.training.costs import Planned, ShardingCost, TrainingCost


@dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """The settings of `gapsum plan`."""

    command: tuple[str, ...] = setting("a gapsum command line, after --", positional=True)
    nodes: int = setting("machines, where a recipe's stage does not say", 1, minimum=1)
    gpus: int = setting("GPUs on each machine, likewise", 1, minimum=1)
    device: Literal["h100", "h200", "a100", "a100-40", "l40s", "cpu"] = setting("what each rank runs on", "h100")
    device_memory: str | None = setting("its memory, such as 24G (default: the device's)", None, metavar="SIZE")
    device_tflops: float | None = setting("its peak TFLOP/s (default: the device's)", None, above=0)
    utilization: float | None = setting(
        "the share of that peak which training reaches (default: from a model of a step)", None, above=0, maximum=1
    )
    json: bool = setting("print JSON", False)
    doctor: str | None = setting("take the rates that `gapsum doctor` has measured", None, metavar="FILE.json")

    def _check_together(self) -> None:
        Resources(memory=self.device_memory)
        if self.doctor and self.utilization:
            raise GapsumError("--doctor and --utilization both set the speed. Give one of them.")


def plan(settings: PlanSettings) -> dict[str, Any]:
    """`stages`, `device_hours` and `assumptions`, as `gapsum plan --json` prints them."""
    device = settings.device, settings.device_memory, settings.device_tflops
    hardware = measured_hardware(settings.doctor, *device) if settings.doctor else assumed_hardware(*device)
    planned = Planned()
    rows: list[dict[str, Any]] = []
    assumptions: list[str] = []
    for stage in _stages(settings):
        command, own = stage.parsed
        try:
            costs = command.costs(own, planned) if command.costs else []
        except GapsumError as error:
            if not stage.after:
                raise
            assumptions.append(f"{stage.name} is left out: {error}")
            continue
        assumptions += [cost.assumption for cost in costs]
        rows += [{"stage": stage.name} | _sharding(cost) for cost in costs if isinstance(cost, ShardingCost)]
        if runs := [cost for cost in costs if isinstance(cost, TrainingCost)]:
            rows.append({"stage": stage.name, "runs": len(runs)} | _training(runs, stage, hardware, settings))
    if not rows:
        raise GapsumError(
            " ".join(["There is nothing to plan: only sharding and training have estimates.", *assumptions])
        )
    if any("runs" in row for row in rows):
        assumptions += _training_assumptions(hardware, settings)
    hours = sum(row.get("device_hours", 0) for row in rows)
    return {"stages": rows, "device_hours": hours, "assumptions": list(dict.fromkeys(assumptions))}


def _stages(settings: PlanSettings) -> list[Stage]:
    whole = Stage.of(settings.command)
    command, own = whole.parsed
    stages = command.stages(own, False) if command.stages and not command.costs else [whole]
    check_stages(stages, inputs=False)
    defaults = Resources(nodes=settings.nodes, gpus=settings.gpus)
    return [dataclasses.replace(stage, resources=stage.resources._over(defaults)) for stage in stages]


def _sharding(cost: ShardingCost) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(cost).items() if name != "assumption"}


def _training(runs: list[TrainingCost], stage: Stage, hardware: Hardware, settings: PlanSettings) -> dict[str, Any]:
    """The sums of all runs, and everything else of the largest."""
    plans = [TrainingPlan(cost, hardware, settings.utilization) for cost in runs]
    node_ranks = [cost.settings.processes or (1 if hardware.on_cpu else stage.resources.gpus or 1) for cost in runs]
    rows = [plan.row(stage.resources.nodes or 1, ranks) for plan, ranks in zip(plans, node_ranks, strict=True)]
    largest = max(range(len(rows)), key=lambda index: rows[index]["flops"])
    sums = {name: sum(row[name] for row in rows) for name in ("tokens", "flops", "hours", "device_hours")}
    return rows[largest] | sums | plans[largest].scaling(node_ranks[largest])


def _training_assumptions(hardware: Hardware, settings: PlanSettings) -> list[str]:
    speed = [*hardware.assumptions, *step_assumptions(), scaling_assumption()]
    if settings.utilization:
        speed = [
            f"Training reaches {settings.utilization:.0%} of {hardware.peak_flops / 1e12:g} TFLOP/s on each "
            f"{settings.device} (--utilization), on any number of them. That is assumed, not measured."
        ]
    return [
        *speed,
        "Starting, compiling, validation, decoding, saving and queueing are not counted.",
        "FLOPs and the share of peak count the real tokens' forward and backward passes, with no recomputation.",
        "Memory is a formula, which has not been checked against a GPU.",
    ]


def _lines(row: dict[str, Any]) -> Sequence[str]:
    if "text_bytes" in row:
        sizes = f"{row['text_bytes'] / 1e9:,.2f} GB of text, {row['stored_bytes'] / 1e9:,.2f} GB of shards"
        return [f"{sizes}, {row['tokens']:.3g} tokens, {row['core_hours']:,.2f} core-hours"]
    each = f"{row['runs']} runs, the largest with " if row["runs"] > 1 else ""
    lines = [
        f"{each}{row['parameters']:,} parameters, {row['steps']:,} steps of {row['examples_by_step']:,} examples "
        f"({row['source_tokens']:.0f} + {row['target_tokens']:.0f} tokens)",
        f"{row['tokens']:.3g} tokens, {row['flops']:.3g} FLOPs, {row['device_hours']:,.1f} device-hours: "
        f"{duration(row['hours'] * 3600)} on {row['ranks']:,} rank(s), at {row['share_of_peak']:.0%} of the peak",
    ]
    if step := row["step"]:
        lines.append(
            f"A step takes {step['seconds'] * 1e3:,.0f} ms: the device {step['device_seconds'] * 1e3:,.0f} beside the "
            f"host {step['host_seconds'] * 1e3:,.0f}, then the exchange {step['exchange_seconds'] * 1e3:,.0f}; "
            f"{step['passes']:,} pass(es), {step['imbalance']:.0%} imbalance"
        )
    if row["pays_up_to"]:
        lines.append(f"More ranks pay up to {row['pays_up_to']:,}")
    for option in row["memory"]:
        marks = ["the run's stage"] if option["zero_stage"] == row["zero_stage"] else []
        marks += [] if option["fits"] else ["does not fit"]
        lines.append(
            f"ZeRO {option['zero_stage']}: {option['memory_bytes'] / 1e9:5.1f} GB on each rank, micro-batches of "
            f"{option['micro_batch_tokens']:,} tokens" + (f" ({'; '.join(marks)})" if marks else "")
        )
    return lines


def _scaling_table(row: dict[str, Any]) -> str:
    """Up to two doublings beyond both the last that pays and the run's own ranks."""
    shown = [option for option in row["scaling"] if option["ranks"] <= 4 * max(row["pays_up_to"], row["ranks"])]
    rows = [("ranks", "ZeRO", "time", "device-hours", "of peak")]
    for option in shown:
        cost = duration(option["hours"] * 3600), f"{option['device_hours']:,.1f}", f"{option['share_of_peak']:.0%}"
        rows.append((f"{option['ranks']:,}", str(option["zero_stage"]), *cost))
    return table_text(rows, right_from=0)


def _print_plan(settings: PlanSettings) -> None:
    result = plan(settings)
    if settings.json:
        print_json(result)
        return
    for row in result["stages"]:
        print(row["stage"], *_lines(row), sep="\n  ")
    if scaled := [row for row in result["stages"] if row.get("scaling")]:
        row = max(scaled, key=lambda row: row["device_hours"])
        which = f"The largest run of {row['stage']}" if row["runs"] > 1 else row["stage"]
        print(f"\n{which} on other numbers of ranks", _scaling_table(row), sep="\n")
    print(f"\nIn all: {result['device_hours']:,.0f} device-hours\n\nAssumptions", *result["assumptions"], sep="\n- ")


COMMAND = Command(PlanSettings, _print_plan)
