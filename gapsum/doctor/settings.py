"""The settings of `gapsum doctor`."""

from dataclasses import dataclass

from gapsum.commands.settings import Settings, setting
from gapsum.model.family import Size


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    processes: int | None = setting("ranks to start on this machine (default: one for each GPU, or 1)", None, minimum=1)
    preset: Size | None = setting("the model to time (default: large on a GPU, tiny on a CPU)", None)
    steps: int | None = setting("steps to time (default: 10 on a GPU, 3 on a CPU)", None, minimum=1)
    folder: str = setting("the folder that all ranks must share", ".", metavar="DIR")
    json: bool = setting("print JSON", False)
    out: str | None = setting("also write the JSON here, for `gapsum plan --doctor`", None, metavar="FILE.json")
