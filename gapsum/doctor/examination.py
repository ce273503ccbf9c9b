"""Each rank runs the doctor's checks in this order. All ranks keep the same report, and the first publishes it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import torch

from gapsum.doctor.diagnosis import (
    NETWORK_REMEDY,
    Finding,
    diagnose_bandwidth,
    diagnose_machines,
    diagnose_speeds,
    timed_architecture,
)
from gapsum.doctor.machine import inspect_machine
from gapsum.doctor.probes import Rendezvous, measure_bus_bandwidth, probe_folder
from gapsum.doctor.report import DoctorReport, RankSpeed
from gapsum.runtime.errors import AlreadyReportedError, GapsumError, JobFailedError, first_line
from gapsum.runtime.progress import say
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World, connect_ranks
from gapsum.training.tuning.benchmark import benchmark_step

_NETWORK_TIMEOUT_SECONDS = 300.0
# The other ranks wait so much longer than the first. Otherwise a launcher would end the first before it has reported.
_GRACE_SECONDS = 15.0
# On a GPU, this batch makes several full micro-batches, as a step on a few nodes does.
_BATCH_SIZE = {"cpu": 4, "cuda": 512}
_DEFAULT_STEPS = {"cpu": 3, "cuda": 10}
_NOT_READY = "The allocation is not ready."


class Examination:
    """An examination runs the checks on one rank. On the first rank, it ends by calling `publish` with the report."""

    def __init__(self, place: RankInfo, publish: Callable[[DoctorReport], None]) -> None:
        self._place = place
        self._publish = publish

    def run(self, folder: str, preset: str | None, steps: int | None) -> None:
        """Run all checks that are possible, publish the report, and raise if it has any problem."""
        machine = inspect_machine(self._place.local_rank)
        # If the ranks never meet, the first reports on its own machine alone.
        single_rank_report = diagnose_machines([machine], preset, folder)
        with self._network_timeout(f"The rendezvous of the {self._place.size} ranks", single_rank_report):
            rendezvous = Rendezvous(self._place, machine)
        report = diagnose_machines(rendezvous.machines, preset, folder)

        if report.has_problem("gpu"):  # Such ranks cannot form a process group, so no further check is possible.
            try:
                self._publish_on_first_rank(report)
            finally:
                rendezvous.leave()
        else:
            self._check_in_process_group(report, steps)

        if report.problems:
            error_class = JobFailedError if self._place.rank == 0 else AlreadyReportedError
            raise error_class(_NOT_READY)

    def _check_in_process_group(self, report: DoctorReport, steps: int | None) -> None:
        """Connect the ranks, check the folder, the all-reduce and the speed of training, and publish the report."""
        with contextlib.ExitStack() as stack:
            with self._network_timeout("Connecting the ranks", report):
                world = stack.enter_context(connect_ranks(self._place, needs_group=False))
            _check_folder(report, world)
            if world.size > 1:
                with self._network_timeout("The all-reduce", report):
                    _check_all_reduce(report, world)
            # The system would kill a CPU rank that lacks the memory to train, before it could report.
            if world.device.type == "cuda" or not report.has_problem("memory"):
                _check_speed(report, world, steps or _DEFAULT_STEPS[world.device.type])
            world.run_on_all_ranks(lambda: self._publish_on_first_rank(report))

            all_reduce_failed = world.size > 1 and report.bus_bytes_per_second is None
            if all_reduce_failed:  # Closing a broken process group in the usual way could hang.
                world.raise_if_any_failed(JobFailedError(_NOT_READY))

    def _publish_on_first_rank(self, report: DoctorReport) -> None:
        if self._place.rank == 0:
            self._publish(report)

    @contextlib.contextmanager
    def _network_timeout(self, operation: str, report: DoctorReport) -> Iterator[None]:
        """Report a network problem, and stop, if the enclosed operation fails or hangs.

        A misconfigured network makes ranks wait inside torch, where no exception reaches them. So a timer ends the
        process.
        """
        is_first_rank = self._place.rank == 0

        def report_failure(outcome: str) -> None:
            message = f"{operation} {outcome}."
            report.add_problem("network", message, f"Check that every rank has started. {NETWORK_REMEDY}")
            if is_first_rank:
                self._publish(report)
            else:
                say(f"gapsum: Rank {self._place.rank}: {message}")

        def time_out() -> None:
            try:
                report_failure(f"has not ended after {_NETWORK_TIMEOUT_SECONDS:g} s")
            finally:
                os._exit(JobFailedError.exit_code)

        seconds = _NETWORK_TIMEOUT_SECONDS if is_first_rank else _NETWORK_TIMEOUT_SECONDS + _GRACE_SECONDS
        timer = threading.Timer(seconds, time_out)
        timer.start()
        try:
            yield
        except RuntimeError as error:
            report_failure(f"failed: {first_line(error)}")
            raise AlreadyReportedError(_NOT_READY) from error
        finally:
            timer.cancel()


def _check_folder(report: DoctorReport, world: World) -> None:
    """Record whether all ranks can write to the folder, and see each other's files there."""
    faults = probe_folder(report.folder, world)
    report.folder_is_shared = not any(faults)
    for rank, fault in enumerate(faults):
        if fault:
            remedy = "Work in a folder that every node mounts at the same path and may write, and give it as --folder."
            report.add_problem("folder", fault, remedy, rank)


def _check_all_reduce(report: DoctorReport, world: World) -> None:
    """Record the lowest bus bandwidth that any rank measures, or else the errors of the ranks that fail."""
    bandwidth_or_error: float | str
    try:
        bandwidth_or_error = measure_bus_bandwidth(world)
    except (RuntimeError, GapsumError) as error:
        bandwidth_or_error = first_line(error)

    bandwidths = []
    for rank, outcome in enumerate(world.gather(bandwidth_or_error)):
        if isinstance(outcome, str):
            report.add_problem("all-reduce", f"The all-reduce failed: {outcome}.", NETWORK_REMEDY, rank)
        else:
            bandwidths.append(outcome)
    if len(bandwidths) == world.size:
        report.bus_bytes_per_second = min(bandwidths)
        diagnose_bandwidth(report)


def _check_speed(report: DoctorReport, world: World, steps: int) -> None:
    """Let every rank train alone, and record each one's speed or the reason for its failure."""
    if world.is_first_rank:
        say(f"Timing {steps} step(s) of `{report.preset}` on each of {world.size} rank(s).")
    outcomes = world.gather(_time_training(report.preset, world, steps))
    for rank, outcome in zip(report.ranks, outcomes, strict=True):
        if isinstance(outcome, RankSpeed):
            rank.speed = outcome
        else:
            report.add_problem("training", outcome.message, outcome.remedy, rank.rank)
    diagnose_speeds(report)


def _time_training(preset: str, world: World, steps: int) -> RankSpeed | Finding:
    """Train the preset on made-up examples, and return this rank's speed, or else what went wrong."""
    batch_size = _BATCH_SIZE[world.device.type]
    try:
        timing = benchmark_step(
            timed_architecture(preset), world.device, examples=batch_size, steps=steps, local_ranks=world.local_size
        )
    except (torch.OutOfMemoryError, MemoryError, JobFailedError):  # The last means that no micro-batch fits.
        return Finding(
            f"`{preset}` does not fit on one device.",
            "Stop the other programs that hold the device's memory, or time a smaller --preset.",
        )
    except Exception as error:  # Whatever the error is, the other ranks are waiting for this one's answer.
        return Finding(
            f"Training `{preset}` failed: {first_line(error)}.",
            "If other ranks train, leave that host out. If none does, try the version of torch in constraints.txt.",
        )
    return RankSpeed(
        fast_paths=timing.fast_paths,
        pass_tokens=timing.micro_batch_tokens,
        tokens_per_second=timing.tokens_per_second,
        flops_per_second=timing.flops_per_second,
        peak_flops=timing.peak_flops,
        share_of_peak=timing.flops_per_second / timing.peak_flops,
        used_memory_bytes=timing.memory_bytes,
    )
