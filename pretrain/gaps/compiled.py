"""Compiles functions with numba. Only the modules that score and shard import this, since numba is slow to load."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile a kernel on its first call, and cache the result on disk if possible.

    A kernel may call only kernels of its own file, because numba's cache does not notice changes in other files.
    """
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the install folder nor the user's cache folder can be written.
        return numba.njit(nogil=True)(function)
