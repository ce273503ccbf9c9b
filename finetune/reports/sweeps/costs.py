"""Averages what a sweep's models cost to train and to run, without mixing the times of different devices."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gapsum.runtime.batching import group_by
from gapsum.runtime.progress import format_duration
from gapsum.training.run import RunFolder

COST_TITLES = ("Parameters", "Training", "Documents/s")
DEVICE_TITLE = "Device"


@dataclass(frozen=True)
class MeanCost:
    """The mean cost of runs that differ only in their seed. A value is None if the runs have not recorded it."""

    parameters: int | None = None
    # The time of the training steps by the clock, on `ranks` devices.
    training_seconds: float | None = None
    ranks: int = 1
    # The speed of one device on the test documents.
    documents_per_second: float | None = None
    device: str | None = None

    def table_cells(self) -> dict[str, str]:
        """Return the values as a table shows them, by the titles of their columns."""
        parameters = format_parameters(self.parameters) if self.parameters else "-"
        training = format_seconds(self.training_seconds) if self.training_seconds else "-"
        if self.ranks > 1:
            training += f" on {self.ranks} ranks"
        speed = format_speed(self.documents_per_second) if self.documents_per_second else "-"
        cells = dict(zip(COST_TITLES, (parameters, training, speed), strict=True))
        return cells | {DEVICE_TITLE: self.device or "not recorded"}


def mean_cost(runs: Sequence[RunFolder]) -> MeanCost:
    """Return the mean cost of tested runs. If their hardware differs, only those on the most common one count."""
    if not runs:
        return MeanCost()
    by_hardware = group_by(map(_cost_of_run, runs), lambda cost: (cost.device, cost.ranks))
    costs = max(by_hardware.values(), key=lambda costs: (costs[0].device is not None, len(costs)))
    return MeanCost(
        parameters=costs[0].parameters,
        training_seconds=_mean_of_known(cost.training_seconds for cost in costs),
        ranks=costs[0].ranks,
        documents_per_second=_mean_of_known(cost.documents_per_second for cost in costs),
        device=costs[0].device,
    )


def _cost_of_run(run: RunFolder) -> MeanCost:
    ranks = max((line.get("world_size", 1) for line in run.logged_metrics), default=1)
    inference = run.inference_cost
    if inference is None:
        return MeanCost(training_seconds=run.training_seconds, ranks=ranks)
    return MeanCost(inference.parameters, run.training_seconds, ranks, inference.documents_per_second, inference.device)


def _mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def devices_of(runs: Iterable[RunFolder]) -> list[str | None]:
    """Return the distinct devices on which the runs were tested, with None for runs that have not recorded theirs."""
    return list(dict.fromkeys(cost.device if (cost := run.inference_cost) else None for run in runs))


def mixed_devices_note(runs: Iterable[RunFolder]) -> str | None:
    """Return a warning if the runs are known to come from different devices."""
    devices = [device for device in devices_of(runs) if device]
    if len(devices) < 2:
        return None
    return (
        f"The cells ran on different devices ({'; '.join(devices)}). A row's times are those of its seeds on the "
        "device that it names, and compare only with rows of that device."
    )


def format_parameters(count: float) -> str:
    """Return a number of parameters as models' names give it, such as "61M" or "1.5B"."""
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if count >= 0.9995 * unit:
            return f"{count / unit:.{1 if count < 9.95 * unit else 0}f}{suffix}"
    return f"{count:.0f}"


def format_seconds(seconds: float) -> str:
    """Return a length of time, which is not rounded to 0 if it is short."""
    return f"{seconds:.2g} s" if seconds < 10 else format_duration(seconds)


def format_speed(documents_per_second: float) -> str:
    """Return a speed with at least two significant digits."""
    return f"{documents_per_second:.2g}" if documents_per_second < 1 else f"{documents_per_second:,.1f}"
