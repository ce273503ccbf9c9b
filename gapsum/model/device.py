"""The flag that says where a trained model runs. Needs no torch until then."""

import re
from dataclasses import dataclass
from typing import Any

from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    device: str | None = setting(
        "cpu, cuda or cuda:N (default: a GPU if there is one)",
        None,
        topic="Memory and speed",
        convert=str,
        may_change=True,
    )

    def _check_together(self) -> None:
        super()._check_together()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device or "cpu"):
            raise GapsumError(f"--device must be cpu, cuda or cuda:N, not '{self.device}'.")


def device_named(name: str | None) -> Any:
    import torch

    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise GapsumError(f"--device is {device}, but this machine has {gpus} GPU(s).")
    return device
