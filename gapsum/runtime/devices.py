"""Lists the memory, speed and bandwidths of the devices that gapsum knows. This module does not import torch."""

from typing import NamedTuple


class Bandwidths(NamedTuple):
    """The GB/s that a rank reaches. Those between ranks are the bus bandwidth of an all-reduce."""

    memory: int
    within_node: int
    across_nodes: int


class Device(NamedTuple):
    """The figures of one kind of device."""

    # The memory that training can use.
    memory: str | None
    # The maker's figure for dense bf16 matmuls.
    tflops: float
    bandwidths: Bandwidths


# A CPU rank is one core, in fp32.
DEVICES = {
    "h100": Device("79G", 989.0, Bandwidths(2700, 370, 320)),
    "h200": Device("139G", 989.0, Bandwidths(3900, 370, 320)),
    "a100": Device("79G", 312.0, Bandwidths(1650, 230, 160)),
    "a100-40": Device("39G", 312.0, Bandwidths(1250, 230, 160)),
    "l40s": Device("44G", 362.0, Bandwidths(700, 20, 20)),
    "cpu": Device(None, 0.08, Bandwidths(10, 1, 1)),
}
# Slower variants of those GPUs.
_VARIANT_TFLOPS = {"h100 pcie": 756.0, "h100 nvl": 835.0, "h200 nvl": 835.0}


def known_tflops(name: str) -> float | None:
    """Return the peak TFLOP/s of the GPU that a driver calls `name`, or None for an unknown GPU or a MIG slice."""
    words = f" {name.lower().replace('-', ' ')} "
    if " mig " in words:
        return None
    # The variants come first, since their names contain those of the usual forms.
    tflops_by_kind = _VARIANT_TFLOPS | {kind: device.tflops for kind, device in DEVICES.items()}
    for kind, tflops in tflops_by_kind.items():
        if f" {kind} " in words:
            return tflops
    return None
