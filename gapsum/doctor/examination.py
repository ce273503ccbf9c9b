"""One rank's way through the checks. All ranks keep the same report, and the first prints it."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator

import torch

from gapsum.doctor.diagnosis import NETWORK_REMEDY, first_report, judge_bandwidth, judge_speeds
from gapsum.doctor.machine import first_line, this_machine
from gapsum.doctor.needs import shape_of
from gapsum.doctor.probes import RollCall, bus_bandwidth, folder_faults
from gapsum.doctor.report import Report, Speed
from gapsum.doctor.settings import DoctorSettings
from gapsum.io import formats, storage
from gapsum.io.outputs import write_output
from gapsum.runtime.errors import AlreadyReportedError, GapsumError, JobFailedError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import say
from gapsum.training.distributed.launch import Place
from gapsum.training.distributed.world import World, joined
from gapsum.training.tuning.practice import practise

_ANSWER_SECONDS = 300.0
# The other ranks give up later than the first, which a launcher would otherwise end before it has spoken.
_SPEAKING_SECONDS = 15.0
# For each step. On a GPU that is several full passes, as on a few nodes.
_EXAMPLES = {"cpu": 4, "cuda": 512}
_STEPS = {"cpu": 3, "cuda": 10}
_NOT_READY = "The allocation is not ready."


def examine(settings: DoctorSettings, place: Place) -> None:
    folder, own = storage.absolute(settings.folder), this_machine(place.local_rank)
    alone = first_report([own], settings.preset, folder)
    with _deadline(f"The meeting of the {place.size} ranks", alone, settings, place):
        roll_call = RollCall(place, own)
    report = first_report(roll_call.machines, settings.preset, folder)
    if any(problem.check == "gpu" for problem in report.problems):
        try:
            _tell(report, settings, place)
        finally:
            roll_call.part()
    else:
        _check_together(report, settings, place)
    if report.problems:
        raise AlreadyReportedError(_NOT_READY) if place.rank else JobFailedError(_NOT_READY)


def _check_together(report: Report, settings: DoctorSettings, place: Place) -> None:
    with contextlib.ExitStack() as stack:
        with _deadline("Connecting the ranks", report, settings, place):
            world = stack.enter_context(joined(place, needs_group=False))
        _check_folder(report, world)
        if world.size > 1:
            with _deadline("The all-reduce", report, settings, place):
                _check_exchange(report, world)
        # Without the memory, the system would end a CPU rank before it could report.
        if world.device.type == "cuda" or all(problem.check != "memory" for problem in report.problems):
            _check_speed(report, world, settings.steps or _STEPS[world.device.type])
        world.together(lambda: _tell(report, settings, place))
        if world.size > 1 and report.bus_bytes_per_second is None:  # Closing a broken group could hang.
            world.raise_first(JobFailedError(_NOT_READY))


def _check_folder(report: Report, world: World) -> None:
    faults = folder_faults(report.folder, world)
    report.folder_is_shared = not any(faults)
    for rank, fault in enumerate(faults):
        if fault:
            remedy = "Work in a folder that every node mounts at the same path and may write, and give it as --folder."
            report.add("folder", fault, remedy, rank)


def _check_exchange(report: Report, world: World) -> None:
    outcome: float | str
    try:
        outcome = bus_bandwidth(world)
    except (RuntimeError, GapsumError) as error:
        outcome = first_line(error)
    outcomes = world.gather(outcome)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            report.add("all-reduce", f"The all-reduce failed: {outcome}.", NETWORK_REMEDY, rank)
    if len(rates := [outcome for outcome in outcomes if isinstance(outcome, float)]) == world.size:
        report.bus_bytes_per_second = min(rates)
        judge_bandwidth(report)


def _check_speed(report: Report, world: World, steps: int) -> None:
    if world.is_first:
        say(f"Timing {steps} step(s) of `{report.preset}` on each of {world.size} rank(s).")
    for it, outcome in zip(report.ranks, world.gather(_speed(report.preset, world, steps)), strict=True):
        if isinstance(outcome, Speed):
            it.speed = outcome
        else:
            report.add("training", *outcome, it.rank)
    judge_speeds(report)


def _speed(preset: str, world: World, steps: int) -> Speed | tuple[str, str]:
    """Or else what went wrong, and the remedy."""
    examples = _EXAMPLES[world.device.type]
    try:
        it = practise(shape_of(preset), world.device, examples=examples, steps=steps, local_ranks=world.local_size)
    except (torch.OutOfMemoryError, MemoryError, JobFailedError):  # The last is for a micro-batch that never fits.
        return f"`{preset}` does not fit on one device.", "End what else holds its memory, or time a smaller --preset."
    except Exception as error:  # Whatever it is, the other ranks are waiting for this one's answer.
        remedy = "If other ranks train, leave that host out. If none does, try the torch of constraints.txt."
        return f"Training `{preset}` failed: {first_line(error)}.", remedy
    return Speed(
        fast_paths=it.fast_paths,
        pass_tokens=it.micro_batch_tokens,
        tokens_per_second=it.tokens_per_second,
        flops_per_second=it.flops_per_second,
        peak_flops=it.peak_flops,
        share_of_peak=it.flops_per_second / it.peak_flops,
        used_memory_bytes=it.memory_bytes,
    )


def _tell(report: Report, settings: DoctorSettings, place: Place) -> None:
    if place.rank == 0:
        if settings.json:
            print_json(report.as_json())
        else:
            print(report.as_text(), flush=True)
        if settings.out:
            text = json.dumps(report.as_json(), indent=2) + "\n"
            write_output(settings.out, [text.encode()], formats.DOCTOR_REPORT.name.encode())


@contextlib.contextmanager
def _deadline(what: str, report: Report, settings: DoctorSettings, place: Place) -> Iterator[None]:
    """A wrong network makes ranks wait inside torch, where no exception reaches them."""

    def give_up(how: str) -> None:
        report.add("network", f"{what} {how}.", f"See that every rank has started. {NETWORK_REMEDY}")
        if place.rank:
            say(f"gapsum: Rank {place.rank}: {what} {how}.")
        _tell(report, settings, place)

    def time_out() -> None:
        try:
            give_up(f"has not ended after {_ANSWER_SECONDS:g} s")
        finally:
            os._exit(JobFailedError.exit_code)

    timer = threading.Timer(_ANSWER_SECONDS + _SPEAKING_SECONDS * bool(place.rank), time_out)
    timer.start()
    try:
        yield
    except RuntimeError as error:
        give_up(f"failed: {first_line(error)}")
        raise AlreadyReportedError(_NOT_READY) from error
    finally:
        timer.cancel()
