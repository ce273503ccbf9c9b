"""The devices that gapsum has figures for. Needs no torch."""

from typing import NamedTuple


class Device(NamedTuple):
    memory: str | None  # what training can use
    tflops: float  # the maker's dense bf16 figure
    # GB/s that a rank reaches: in its memory, and as an all-reduce's bus bandwidth within a node and across nodes.
    bandwidths: tuple[int, int, int]


# A CPU rank is one core, in fp32.
DEVICES = {
    "h100": Device("79G", 989.0, (2700, 370, 320)),
    "h200": Device("139G", 989.0, (3900, 370, 320)),
    "a100": Device("79G", 312.0, (1650, 230, 160)),
    "a100-40": Device("39G", 312.0, (1250, 230, 160)),
    "l40s": Device("44G", 362.0, (700, 20, 20)),
    "cpu": Device(None, 0.08, (10, 1, 1)),
}
# Slower forms that share a name with one of those.
_VARIANT_TFLOPS = {"h100 pcie": 756.0, "h100 nvl": 835.0, "h200 nvl": 835.0}


def tflops_of(name: str) -> float | None:
    """For a GPU's name as its driver gives it. None for an unknown GPU, and for a slice of one."""
    words = f" {name.lower().replace('-', ' ')} "
    known = _VARIANT_TFLOPS | {kind: device.tflops for kind, device in DEVICES.items()}
    return None if " mig " in words else next((rate for kind, rate in known.items() if f" {kind} " in words), None)
