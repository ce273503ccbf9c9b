"""Local folders for what can be made again."""

import atexit
import os
import shutil
import tempfile
from typing import Literal

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError


def temporary_folder() -> str:
    """It is removed when the process ends."""
    folder = tempfile.mkdtemp(prefix="gapsum-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def cache_folder(kind: Literal["datasets", "rows"], *names: str) -> str:
    """Return a path in the cache. That holds copies of users' data, so all of it is kept private."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gapsum")
    cache = os.environ.get("GAPSUM_CACHE") or usual
    if storage.is_remote(cache):
        raise GapsumError(f"GAPSUM_CACHE must be a local folder, not {cache}.")
    for own in ("datasets", "rows"):  # The user may keep other things beside these.
        storage.keep_private(os.path.join(storage.absolute(cache), own))
    return os.path.join(storage.absolute(cache), kind, *names)
