"""Provides local folders for data that can be made again: temporary folders, and the cache."""

import atexit
import os
import shutil
import tempfile
from typing import Literal

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError


def temporary_folder() -> str:
    """Create and return a folder that is removed when the process ends."""
    folder = tempfile.mkdtemp(prefix="gapsum-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def cache_folder(kind: Literal["datasets", "rows"], *names: str) -> str:
    """Return a path in the cache. The cache holds copies of users' data, so it is closed to other users."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gapsum")
    cache = os.environ.get("GAPSUM_CACHE") or default
    if storage.is_remote(cache):
        raise GapsumError(f"GAPSUM_CACHE must be a local folder, not {cache}.")
    for subfolder in ("datasets", "rows"):  # The user may keep other things beside these.
        storage.keep_private(os.path.join(storage.absolute(cache), subfolder))
    return os.path.join(storage.absolute(cache), kind, *names)
