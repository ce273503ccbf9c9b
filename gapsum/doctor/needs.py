"""The least that a rank needs of its host. Needs no torch, so that a submission can ask for it."""

from gapsum.model.architecture import Architecture
from gapsum.model.family import new_shape

_PAPER_ROWS = 96_103
# Beside a GPU, one launches kernels while another loads.
LEAST_CPUS = {"cpu": 1, "cuda": 2}
# Bytes of host memory for a rank, and for each parameter. Beside a GPU: the compiler, the first weights, a checkpoint.
_HOST_BYTES = {"cpu": (1e9, 16), "cuda": (4e9, 8)}


def shape_of(preset: str) -> Architecture:
    return new_shape(preset, _PAPER_ROWS)


def least_host_bytes(device: str, parameters: float) -> float:
    fixed, by_parameter = _HOST_BYTES[device]
    return fixed + by_parameter * parameters
