"""This module holds the flags of `gapsum doctor`, starts its ranks, and prints its report. It imports torch late."""

import functools
import json
import os
from dataclasses import dataclass

from gapsum.commands.command import Command, settings_to_arguments
from gapsum.commands.settings import Settings, setting
from gapsum.doctor.report import DoctorReport
from gapsum.io import formats, storage
from gapsum.io.outputs import require_replaceable, write_output
from gapsum.model.family import ModelSize
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.training.distributed.launch import RankInfo, exit_when_launcher_dies, rank_from_environment, start_ranks


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """These are the flags of `gapsum doctor`."""

    processes: int | None = setting(
        "number of ranks to start on this machine (default: one for each GPU, or 1)", None, minimum=1
    )
    preset: ModelSize | None = setting(
        "model size whose training is timed (default: large on a GPU, tiny on a CPU)", None
    )
    steps: int | None = setting("number of training steps to time (default: 10 on a GPU, 3 on a CPU)", None, minimum=1)
    folder: str = setting("folder that every rank must be able to write and read", ".", metavar="DIR")
    json: bool = setting("print the report as JSON", False)
    out: str | None = setting(
        "also write the report as JSON to this file, for `gapsum plan --doctor`", None, metavar="FILE.json"
    )


def _check_paths(settings: DoctorSettings) -> None:
    """Raise if `--folder` is no folder, or if `--out` names something that the report must not replace."""
    if not storage.is_remote(settings.folder) and not os.path.isdir(storage.absolute(settings.folder)):
        raise GapsumError(f"--folder {settings.folder} is not a folder. Give the folder that will hold the runs.")
    if settings.out is not None:
        if os.path.isdir(storage.absolute(settings.out)):
            raise GapsumError(f"--out {settings.out} is a folder. Give a file's name, such as doctor.json.")
        require_replaceable(settings.out, formats.DOCTOR_REPORT.name.encode())


def _run(settings: DoctorSettings) -> None:
    """Run the checks as one rank. Where no launcher has started the ranks and several are wanted, start those."""
    exit_when_launcher_dies()
    place = rank_from_environment()
    # Under a launcher the paths are not checked here: the ranks must meet to report a folder that only some lack.
    if place is None:
        _check_paths(settings)
        import torch

        # More processes than GPUs are not refused, since the report names that as a problem.
        processes = settings.processes or torch.cuda.device_count()
        if processes > 1:
            start_ranks(["doctor", *settings_to_arguments(settings)], processes)
            return
        place = RankInfo()

    from gapsum.doctor.examination import Examination

    examination = Examination(place, publish=functools.partial(_publish, settings))
    examination.run(storage.absolute(settings.folder), settings.preset, settings.steps)


def _publish(settings: DoctorSettings, report: DoctorReport) -> None:
    """Print the report, and write it to `--out`."""
    if settings.json:
        print_json(report.as_json())
    else:
        print(report.as_text(), flush=True)
    if settings.out:
        text = json.dumps(report.as_json(), indent=2) + "\n"
        write_output(settings.out, [text.encode()], formats.DOCTOR_REPORT.name.encode())


COMMAND = Command(DoctorSettings, _run, check=_check_paths, kind="ranks")
