"""The one way in which gapsum calls numba."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile on the first call. A kernel may call only kernels of its own file: numba's cache watches no other."""
    try:
        return numba.njit(cache=True, nogil=True)(function)
    except RuntimeError:  # Neither the install folder nor the user's cache folder can be written.
        return numba.njit(nogil=True)(function)
