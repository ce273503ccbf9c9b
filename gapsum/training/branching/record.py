"""Defines what a branch stores under `derived.branch`: its schedule, and the phases that came before it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats
from gapsum.training.optim.schedules import ScheduleSegment
from gapsum.training.run import RunFolder


@dataclass(frozen=True, kw_only=True)
class Phase:
    """The steps after `start` up to `end`, which one run took with one set of settings."""

    start: int
    end: int
    # The run's settings by name, as its `config.json` has them.
    settings: Mapping[str, Any]
    schedule: ScheduleSegment
    # The number of training examples in each shard folder, or None if the run has not recorded them.
    shard_examples: list[int] | None


@dataclass(frozen=True, kw_only=True)
class Branch:
    """What a branch decided when it began, beyond its settings."""

    # The last step that the branch shares with its origin.
    step: int
    # The last segment is the branch's own, and ends at its `--steps`, whatever they have become.
    schedule: list[ScheduleSegment]
    earlier_phases: list[Phase]
    # Where the task's data stood at `step`, in the task's own form. With None, the data run as they would from step 0.
    data_position: dict[str, Any] | None = None

    @classmethod
    def of_run(cls, run: RunFolder) -> "Branch | None":
        """Return what a run has stored, or None if it is no branch."""
        stored = run.derived_values.get("branch")
        if not stored:
            return None
        schedule = [_load_segment(segment) for segment in stored["schedule"]]
        phases = [
            formats.PHASE.load(Phase, phase | {"schedule": _load_segment(phase["schedule"])})
            for phase in stored["phases"]
        ]
        return formats.BRANCH.load(cls, stored | {"schedule": schedule, "phases": phases})

    def store(self, run: RunFolder) -> None:
        """Save this in the run's `config.json`."""
        dump_segment = formats.SCHEDULE_SEGMENT.dump
        schedule = [dump_segment(segment) for segment in self.schedule]
        phases = [
            formats.PHASE.dump(phase) | {"schedule": dump_segment(phase.schedule)} for phase in self.earlier_phases
        ]
        run.record_derived(branch=formats.BRANCH.dump(self) | {"schedule": schedule, "phases": phases})
        run.save()


def _load_segment(stored: Mapping[str, Any]) -> ScheduleSegment:
    return formats.SCHEDULE_SEGMENT.load(ScheduleSegment, stored)


def schedule_of(run: RunFolder, settings: Mapping[str, Any] | None = None) -> list[ScheduleSegment]:
    """Return the segments of a run's schedule under these settings, or else under those that it has stored."""
    settings = settings or run.identity | run.settings
    if branch := Branch.of_run(run):
        *earlier, own = branch.schedule
        return [*earlier, dataclasses.replace(own, end=settings["steps"])]
    return [ScheduleSegment(settings["schedule"], settings["steps"], settings["cool_down_steps"])]


def phases_of(run: RunFolder, last_step: int) -> list[Phase]:
    """Return the phases of a run that has begun, up to this step. A run that is no branch has one."""
    branch = Branch.of_run(run)
    own = Phase(
        start=branch.step if branch else 0,
        end=last_step,
        settings=run.identity | run.settings,
        schedule=schedule_of(run)[-1],
        shard_examples=run.derived_values.get("shard_examples"),
    )
    earlier = branch.earlier_phases if branch else []
    return [*earlier, own] if own.end > own.start else earlier
