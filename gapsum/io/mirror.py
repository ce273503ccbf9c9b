"""Appends to files that grow, such as logs and metrics, even on object stores, which cannot append."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Self

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import copy_messages_to, warn

_UPLOAD_SECONDS = 60.0


class Mirror:
    """A file to which a job appends within a `with` block, through `append` or by opening `local_path`.

    On a disk, `local_path` is the file itself. For a store it is a local copy, which is uploaded in the background once
    a minute, at `flush`, and at the end of the block.
    """

    def __init__(self, path: str) -> None:
        self.local_path = storage.absolute(path)
        self._path = path
        self._is_remote = storage.is_remote(path)
        self._cleanup = contextlib.ExitStack()
        self._stop_uploading = threading.Event()
        self._upload_lock = threading.Lock()
        self._uploaded_bytes = 0
        self._is_closed = False

    def __enter__(self) -> Self:
        if self._is_remote:
            stored_bytes = storage.read_bytes(self._path) if storage.exists(self._path) else b""
            with contextlib.ExitStack() as stack:
                file, self.local_path = stack.enter_context(storage.scratch_file(self._path))
                self._uploaded_bytes = file.write(stored_bytes)
                file.flush()
                self._cleanup = stack.pop_all()
            threading.Thread(target=self._upload_regularly, daemon=True).start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._stop_uploading.set()
        try:
            if self._is_remote:
                self.flush()
        except (GapsumError, OSError) as error:
            if error_type is None:  # Otherwise the error that ends the block is about to tell the cause.
                warn(f"The end of {self._path} is lost. {error}")
        finally:
            with self._upload_lock:
                self._cleanup.close()
                self._is_closed = True

    def append(self, data: bytes) -> None:
        """Add bytes to the end of the file."""
        storage.make_folder(os.path.dirname(self.local_path))
        with storage.writing_errors(self._path), open(self.local_path, "ab") as file:
            file.write(data)

    def flush(self) -> None:
        """Sync the file to its disk or upload it, so that what has been appended survives a loss of this machine."""
        if not self._is_remote:
            with storage.writing_errors(self._path), open(self.local_path, "ab") as file:
                os.fsync(file.fileno())
            return
        with self._upload_lock:
            if self._is_closed:  # `local_path` names a file descriptor, which may by now be another file's.
                return
            if self._uploaded_bytes < os.path.getsize(self.local_path):
                data = storage.read_bytes(self.local_path)
                storage.write_bytes(self._path, data)
                self._uploaded_bytes = len(data)

    def _upload_regularly(self) -> None:
        while not self._stop_uploading.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(GapsumError, OSError):  # The next upload makes up for this one.
                self.flush()


@contextlib.contextmanager
def logging_to(path: str) -> Iterator[None]:
    """Append the block's messages, and the error that ends it, to a local file as well as printing them.

    A remote path is not logged to. To keep a log on a store, pass the `local_path` of a `Mirror`.
    """
    if storage.is_remote(path):
        yield
        return
    storage.make_folder(os.path.dirname(path))
    with storage.writing_errors(path):
        log = open(path, "a", encoding="utf-8", errors="replace")  # noqa: SIM115
    with copy_messages_to(log):
        yield
