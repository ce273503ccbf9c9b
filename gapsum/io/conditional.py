"""Writes a small file conditionally: of several processes that have read the same version, only one replaces it."""

import contextlib
import fcntl
import hashlib
import os
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from gapsum.io import storage
from gapsum.io.remote.retries import http_status
from gapsum.io.remote.services import is_s3


@dataclass(frozen=True)
class Version:
    """The contents of a file at the moment when it was read, and on S3 its ETag."""

    data: bytes
    etag: str | None = None


def read_version(path: str) -> Version | None:
    """Return the file's present version, or None if there is no file."""
    try:
        # The ETag is read first. If the file changes in between, a write on this version then fails, as it must.
        etag = None
        if is_s3(path):
            etag = storage.call_store(path, lambda store, inner: store.info(inner)["ETag"])
        return Version(_read(path), etag)
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_if_unchanged(path: str, data: bytes, seen: Version | None, *, contested: bool = True) -> None:
    """Write the file unless it has changed since the version `seen`, where None means that it was absent.

    The caller reads the file back to learn the outcome, since a store's reply may be lost. Pass `contested=False` where
    no other writer is expected, which spares stores other than S3 a lock file.
    """
    with storage.writing_errors(path):
        if is_s3(path):
            storage.call_store(path, lambda store, key: _put_on_s3(store, key, data, seen))
        elif seen is None and storage.is_remote(path):
            _create_if_absent(path, data)
        else:
            lock = _lock_file(path, seen, contested) if storage.is_remote(path) else _folder_lock(path)
            with lock as is_locked:
                if is_locked and read_version(path) == seen:
                    storage.write_bytes(path, data)


def _read(path: str) -> bytes:
    if storage.is_remote(path):
        return storage.call_store(path, lambda store, inner: store.cat_file(inner))
    with open(storage.absolute(path), "rb") as file:
        return file.read()


def _put_on_s3(store: Any, key: str, data: bytes, seen: Version | None) -> None:
    """Write an object with S3's own conditional PUT. A failed condition is not an error."""
    condition = {"IfMatch": seen.etag} if seen else {"IfNoneMatch": "*"}
    try:
        store.pipe_file(key, data, **condition)
    except OSError as error:
        was_removed = seen is not None and isinstance(error, FileNotFoundError)
        if http_status(error) == HTTPStatus.NOT_IMPLEMENTED:  # An S3-compatible server without conditional writes.
            store.pipe_file(key, data)
        elif http_status(error) != HTTPStatus.PRECONDITION_FAILED and not was_removed:
            raise


def _create_if_absent(path: str, data: bytes) -> bool:
    """Write a file on a store only if it is absent, and return whether it was written."""

    def create(store: Any, inner: str) -> None:
        store.pipe_file(inner, data, mode="create")

    try:
        storage.call_store(path, create)
    except FileExistsError:
        return False
    return True


@contextlib.contextmanager
def _lock_file(path: str, seen: Version | None, contested: bool) -> Iterator[bool]:
    """Try to lock one version of a file on a store, and yield whether this process may replace it.

    The only atomic operation in fsspec is to create a file exclusively. So the lock is a file that is named after the
    version.
    """
    if not contested or seen is None:
        yield True
        return
    lock = f"{path}.{hashlib.sha256(seen.data).hexdigest()[:12]}.lock"
    is_locked = _create_if_absent(lock, b"")
    try:
        yield is_locked
    finally:
        if is_locked:
            storage.remove(lock)


@contextlib.contextmanager
def _folder_lock(path: str) -> Iterator[bool]:
    """Wait for an exclusive lock on the folder of a local file, and yield True."""
    folder = posixpath.dirname(storage.absolute(path))
    storage.make_folder(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield True
    finally:
        os.close(descriptor)
