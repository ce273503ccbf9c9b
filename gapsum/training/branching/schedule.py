"""Decides the learning rate schedule of a branch, so that the rate never jumps where the branch begins."""

import dataclasses

from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import Origin
from gapsum.training.branching.record import schedule_of
from gapsum.training.optim.schedules import InverseSqrtSchedule, ScheduleSegment, chain_segments
from gapsum.training.settings import TrainingSettings

# By default, the learning rate moves to a new schedule in a tenth of the branch's steps, but in no more than these.
_MAX_RAMP_STEPS = 2000


def cool_down_segment(step: int, end: int) -> ScheduleSegment:
    """Return the segment in which the learning rate falls from its value after `step` to zero."""
    return ScheduleSegment("cool-down", end, decay_from=step)


def plan_schedule(settings: TrainingSettings, origin: Origin, first_warmup: int) -> list[ScheduleSegment]:
    """Return the schedule of a branch with these resolved settings. `first_warmup` is the warm-up from step 0."""
    step, before = origin.step, origin.run.identity
    segments_before = schedule_of(origin.run)
    origin_schedule = chain_segments(segments_before, InverseSqrtSchedule(before["learning_rate"], first_warmup))
    rate_before = origin_schedule.learning_rate(step + 1)
    has_new_peak = settings.learning_rate != before["learning_rate"]
    has_new_warmup = settings.warmup_steps != before["warmup_steps"]
    has_new_shape = settings.schedule != before["schedule"]
    # The length of a cool-down branch says nothing about the decay of a `wsd` schedule.
    has_new_decay = settings.cool_down_steps != (None if before["cool_down_from"] else before["cool_down_steps"])

    if settings.cool_down_from:
        if has_new_shape:
            raise GapsumError("--cool-down-from has a schedule of its own. Leave out --schedule, or use --branch-from.")
        starts_at_peak = has_new_peak or rate_before == 0
        first_segments = [ScheduleSegment("constant", step)] if starts_at_peak else segments_before
        segments = [*first_segments, cool_down_segment(step, settings.steps)]
    elif has_new_peak or has_new_warmup or has_new_shape or has_new_decay or settings.steps != segments_before[-1].end:
        if has_new_decay and (settings.cool_down_steps or 0) > settings.steps - step:
            raise _too_long_error("--cool-down-steps", settings, step)
        # A decay that is under way keeps its start. Any other starts no earlier than the branch.
        last = segments_before[-1]
        goes_on_decaying = last.shape == settings.schedule and rate_before < origin_schedule.learning_rate(step)
        decay_from = last.decay_from if goes_on_decaying else step
        segments = [ScheduleSegment(settings.schedule, settings.steps, settings.cool_down_steps, decay_from)]
    else:
        return segments_before

    schedule = chain_segments(segments, InverseSqrtSchedule(settings.learning_rate, first_warmup))
    if schedule.learning_rate(step + 1) != rate_before:
        ramp_from = rate_before
    elif has_new_warmup:  # With no difference to bridge, a warm-up can only mean one from zero.
        ramp_from = 0.0
    else:
        return segments
    ramp_steps = _ramp_steps(settings, step, has_new_warmup)
    return [
        *segments[:-1],
        dataclasses.replace(segments[-1], ramp_start=step, ramp_steps=ramp_steps, ramp_from=ramp_from),
    ]


def _ramp_steps(settings: TrainingSettings, step: int, has_new_warmup: bool) -> int:
    """Return the steps in which the learning rate moves to the new schedule: `--warmup-steps`, if they fit."""
    own_steps = settings.steps - step
    if settings.warmup_steps is not None and settings.warmup_steps < own_steps:
        return settings.warmup_steps
    if has_new_warmup:
        raise _too_long_error("--warmup-steps", settings, step)
    return min(own_steps // 10, _MAX_RAMP_STEPS)


def _too_long_error(flag: str, settings: TrainingSettings, step: int) -> GapsumError:
    return GapsumError(
        f"{flag} does not fit into the branch, which goes from step {step:,} to step {settings.steps:,}. "
        "Give fewer, or make the branch longer."
    )
