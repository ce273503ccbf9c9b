"""A job's log file."""

import contextlib
import os
from collections.abc import Iterator

from gapsum.io import storage
from gapsum.runtime.progress import copying_to


@contextlib.contextmanager
def logging_to(path: str) -> Iterator[None]:
    """Also append the block's messages, and the error that ends it, to a file. An object store cannot append."""
    if storage.is_remote(path):
        yield
        return
    storage.make_folder(os.path.dirname(path))
    with storage.writing_errors(path):
        log = open(path, "a", encoding="utf-8", errors="replace")  # noqa: SIM115
    with copying_to(log):
        yield
