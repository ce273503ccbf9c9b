"""These functions choose the device for a trained model, and set torch up for inference on it.

The `--device` flag is parsed before torch is needed, so each function imports torch itself.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gapsum.commands.settings import Settings, setting
from gapsum.runtime.errors import GapsumError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    """The settings of a command that runs a trained model inherit `--device` from this class."""

    device: str | None = setting(
        "where the model runs: cpu, cuda or cuda:N (default: a GPU if there is one)",
        None,
        topic="Memory and speed",
        convert=str,
        may_change=True,
    )

    def _check_together(self) -> None:
        super()._check_together()
        if self.device and not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
            raise GapsumError(f"--device must be cpu, cuda or cuda:N, not '{self.device}'.")


def resolve_device(name: str | None) -> "torch.device":
    """Return the device that `--device` names. Without a name, that is a GPU if there is one."""
    import torch

    if not name:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        if (device.index or 0) >= gpus:
            raise GapsumError(
                f"--device is {device}, but this machine has {gpus} GPU(s). Name a GPU that exists, or give cpu."
            )
    return device


@contextlib.contextmanager
def decoding_mode(model: "torch.nn.Module") -> Iterator[None]:
    """Run the model without dropout and gradients, and under autocast if its weights are in bf16."""
    import torch

    was_training = model.training
    weight = next(model.parameters())
    model.eval()
    with contextlib.ExitStack() as contexts:
        contexts.callback(model.train, was_training)
        contexts.enter_context(torch.inference_mode())
        if weight.dtype == torch.bfloat16:
            contexts.enter_context(torch.autocast(weight.device.type, torch.bfloat16))
        if weight.is_cuda:
            contexts.enter_context(_fast_gpu_kernels())
        yield


@contextlib.contextmanager
def _fast_gpu_kernels() -> Iterator[None]:
    """Let fp32 matmuls use the tensor cores, and leave out cuDNN's attention, which plans anew for every shape."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        matmul.fp32_precision = previous_precision


def describe_device(device: "torch.device") -> str:
    """Return the name of a GPU, or "CPU" with the number of threads, so that a speed can be read in its context."""
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} {'thread' if threads == 1 else 'threads'}"
