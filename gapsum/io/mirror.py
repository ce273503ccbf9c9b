"""Files that grow, such as logs and metrics, on stores that cannot append."""

import contextlib
import math
import os
import threading
from typing import Self

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

_UPLOAD_SECONDS = 60.0


class Mirror:
    """Append to `local_path` within a `with` block. On a disk that is the file itself.

    For a store it is a copy, which is uploaded beside the work once a minute, at `flush`, and at the end.
    """

    def __init__(self, path: str) -> None:
        self._path, self._is_remote = path, storage.is_remote(path)
        self.local_path = storage.absolute(path)
        self._cleanup = contextlib.ExitStack()
        self._ended, self._uploading = threading.Event(), threading.Lock()
        self._uploaded_bytes: float = 0

    def __enter__(self) -> Self:
        if self._is_remote:
            earlier = storage.read_bytes(self._path) if storage.exists(self._path) else b""
            with contextlib.ExitStack() as stack:
                file, self.local_path = stack.enter_context(storage.scratch_file(self._path))
                self._uploaded_bytes = file.write(earlier)
                file.flush()
                self._cleanup = stack.pop_all()
            threading.Thread(target=self._upload_regularly, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        try:
            if self._is_remote:
                self.flush()
        except (GapsumError, OSError) as error:
            if kind is None:  # Otherwise the cause is about to be told.
                warn(f"The end of {self._path} is lost. {error}")
        finally:
            with self._uploading:
                self._cleanup.close()
                self._uploaded_bytes = math.inf  # A late upload would find another file at this path.

    def append(self, data: bytes) -> None:
        storage.make_folder(os.path.dirname(self.local_path))
        with storage.writing_errors(self._path), open(self.local_path, "ab") as file:
            file.write(data)

    def flush(self) -> None:
        """Make what has been appended outlast this machine."""
        if not self._is_remote:
            with storage.writing_errors(self._path), open(self.local_path, "ab") as file:
                os.fsync(file.fileno())
            return
        with self._uploading:
            if self._uploaded_bytes < os.path.getsize(self.local_path):
                data = storage.read_bytes(self.local_path)
                storage.write_bytes(self._path, data)
                self._uploaded_bytes = len(data)

    def _upload_regularly(self) -> None:
        while not self._ended.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(GapsumError, OSError):  # The next upload makes up for it.
                self.flush()
