"""The start of the doctor's ranks. Needs no torch until there is work to do."""

import os

from gapsum.commands.command import Command, as_arguments
from gapsum.doctor.settings import DoctorSettings
from gapsum.io import formats, storage
from gapsum.io.outputs import require_replaceable
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.launch import Place, end_with_launcher, given_place, start_ranks


def _check(settings: DoctorSettings) -> None:
    if not storage.is_remote(settings.folder) and not os.path.isdir(storage.absolute(settings.folder)):
        raise GapsumError(f"--folder {settings.folder} is not a folder. Give the one in which the runs will lie.")
    if settings.out is not None and os.path.isdir(storage.absolute(settings.out)):
        raise GapsumError(f"--out {settings.out} is a folder. Give a file's name, such as doctor.json.")
    if settings.out is not None:
        require_replaceable(settings.out, formats.DOCTOR_REPORT.name.encode())


def _run(settings: DoctorSettings) -> None:
    end_with_launcher()
    # A folder that only some ranks lack is a finding, for which they must meet.
    if (place := given_place()) is None:
        _check(settings)
        import torch

        # Too many ranks for the GPUs are a finding too.
        if (processes := settings.processes or torch.cuda.device_count()) > 1:
            return start_ranks(["doctor", *as_arguments(settings)], processes)
    from gapsum.doctor.examination import examine

    return examine(settings, place or Place())


COMMAND = Command(DoctorSettings, _run, check=_check, kind="ranks")
