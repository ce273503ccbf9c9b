"""Reads and writes files on a local disk or any fsspec store. A written file appears whole or not at all."""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from gapsum.io.remote.retries import PERMANENT_ERRORS, with_retries
from gapsum.io.remote.services import client_options, hub_session, is_http, is_hub, is_remote
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError, JobFailedError, MissingInputError
from gapsum.runtime.pulse import PULSE

T = TypeVar("T")

_PARTIAL_SUFFIX = ".partial"
_GROUP_AND_OTHERS = 0o077
_COPY_PIECE_BYTES = 16 << 20
# The folders that `keep_private` was called for.
_private_folders: set[str] = set()


# Paths


def absolute(path: str) -> str:
    """Return a form of `path` that means the same in any working folder."""
    if is_remote(path):
        return path.rstrip("/")
    return os.path.abspath(_local_path(path))


def join(folder: str, *names: str) -> str:
    """Return the path of `names` within a local or remote folder."""
    return "/".join([folder.rstrip("/"), *names])


def is_within(path: str, folder: str) -> bool:
    """Return whether `path` is `folder` or lies inside it. Both must be absolute."""
    return f"{path}/".startswith(f"{folder}/")


def filesystem(path: str) -> tuple[Any, str]:
    """Return the fsspec file system of `path`, and the path inside that file system."""
    import fsspec

    if is_hub(path):
        hub_session()
    try:
        return fsspec.core.url_to_fs(path, **client_options(path))
    except (ImportError, ValueError) as error:
        raise GapsumError(f"Cannot open {path}: {error}") from error


def call_store(path: str, action: Callable[[Any, str], T]) -> T:
    """Call `action` with a remote path's file system and the path inside it, and retry faults that may pass."""
    store, inner = filesystem(path)
    store.invalidate_cache()  # Other processes write to the same folders.
    return with_retries(lambda: action(store, inner), path)


def _local_path(path: str) -> str:
    """Return a local path without `file://`, and with `~` expanded."""
    return os.path.expanduser(path.removeprefix("file://"))


# Looking, listing and removing


def exists(path: str) -> bool:
    """Return whether a file or folder exists.

    A failure to look is an error. Otherwise a job could take an existing run for an empty folder.
    """
    try:
        if is_remote(path):
            call_store(path, lambda store, inner: store.info(inner))
        else:
            os.stat(_local_path(path))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError as error:
        raise _permission_error(path, error) from error
    return True


def size(path: str) -> int:
    """Return the size of a file in bytes."""
    with reading_errors(path):
        if is_remote(path):
            return call_store(path, lambda store, inner: store.size(inner))
        return os.path.getsize(_local_path(path))


def list_names(folder: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if it does not exist."""
    try:
        if is_remote(folder):
            return call_store(folder, _list_remote_names)
        return sorted(os.listdir(_local_path(folder)))
    except FileNotFoundError:
        return []
    except NotADirectoryError as error:
        raise GapsumError(f"{folder} is a file, where a folder is needed.") from error
    except PermissionError as error:
        raise _permission_error(folder, error) from error


def _list_remote_names(store: Any, inner: str) -> list[str]:
    """Return the sorted names in a folder on a store."""
    sizes = {entry["name"].rstrip("/"): entry["size"] for entry in store.ls(inner, detail=True)}
    # A folder that was made in a store's console is an empty object, which is listed inside itself.
    folder = inner.rstrip("/")
    paths = [path for path, size in sizes.items() if size or path != folder]
    return sorted(path.rpartition("/")[2] for path in paths)


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            call_store(path, lambda store, inner: store.rm(inner, recursive=True))
        elif os.path.isdir(_local_path(path)) and not os.path.islink(_local_path(path)):
            shutil.rmtree(_local_path(path))
        else:
            os.remove(_local_path(path))


# Reading


@contextlib.contextmanager
def reading_errors(path: str) -> Iterator[None]:
    """Turn the block's failure to find or read `path` into a `GapsumError` that names it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingInputError(f"{path} does not exist.", path) from error
    except IsADirectoryError as error:
        raise GapsumError(f"{path} is a folder, where a file is needed.") from error
    except PermissionError as error:
        raise _permission_error(path, error) from error


def _permission_error(path: str, error: PermissionError) -> GapsumError:
    """Return the error for a path that may not be read, with the remedy for its kind of place."""
    remedy = " Check the store's credentials." if is_remote(path) else ""
    if is_http(path):
        remedy = " If it needs a signature, a token or a password, give the whole URL with one that is valid."
    cause = str(error.strerror or error).rstrip(".")
    return GapsumError(f"{path} may not be read: {cause}.{remedy}")


def read_bytes(path: str, start: int = 0, end: int | None = None) -> bytes:
    """Return the bytes of a file, from `start` up to `end` or else to the end of the file."""
    with reading_errors(path):
        if is_remote(path):
            return call_store(path, lambda store, inner: _read_range(store, inner, start, end))
        with open(_local_path(path), "rb") as file:
            if start:
                file.seek(start)
            return file.read(-1 if end is None else end - start)


def _read_range(store: Any, inner: str, start: int, end: int | None) -> bytes:
    """Return a range of a remote file. As on a disk, a range that is empty or lies past the end has no bytes."""
    if end is not None and end <= start:
        return b""
    try:
        return store.cat_file(inner, start=start or None, end=end)
    except Exception as error:
        if "range" in str(error).lower() and store.size(inner) <= start:
            return b""
        raise


def read_json(path: str) -> Any:
    """Return the value in a JSON file."""
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise GapsumError(f"{path} is damaged: it is not valid JSON ({error}).") from error


# Writing


@contextlib.contextmanager
def writing_errors(path: str) -> Iterator[None]:
    """Turn the block's failure to write `path`, such as a full disk, into a `GapsumError` that names it."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise JobFailedError(
                f"There is no room to write {path} ({error.strerror}). Free some space and run the command again."
            ) from error
        if isinstance(error, PERMANENT_ERRORS) or error.errno == errno.EROFS:
            raise GapsumError(f"Cannot write {path}: {error.strerror or error}.") from error
        raise


def make_folder(folder: str) -> None:
    """Create a local folder and its parents, if they are missing. An object store needs no folders."""
    if is_remote(folder):
        return
    with writing_errors(folder):
        is_private = _is_in_private_folder(f"{absolute(folder)}/")
        parent = os.path.dirname(absolute(folder))
        if is_private and not os.path.isdir(parent):
            make_folder(parent)  # `makedirs` gives its mode to the last folder only.
        os.makedirs(_local_path(folder), 0o700 if is_private else 0o777, exist_ok=True)


@contextlib.contextmanager
def scratch_file(purpose: str) -> Iterator[tuple[IO[bytes], str]]:
    """Yield a temporary file, and a path under which this process can open it. `purpose` names it in messages.

    On Linux the file has no name on the disk, so even a killed process leaves nothing behind.
    """
    with writing_errors(f"{purpose} by way of {tempfile.gettempdir()}, which TMPDIR chooses"):
        if os.path.isdir("/proc/self/fd"):
            with tempfile.TemporaryFile() as file:
                yield file, f"/proc/self/fd/{file.fileno()}"
        else:
            with tempfile.NamedTemporaryFile(suffix=_PARTIAL_SUFFIX) as named_file:
                yield named_file, named_file.name


@contextlib.contextmanager
def writing(path: str, *, private: bool = False) -> Iterator[IO[bytes]]:
    """Yield a seekable file that becomes `path` when the block ends without an error.

    On a disk, only the file's owner may read it if it is `private`, is in a private folder, or replaces a private file.
    """
    if is_remote(path):
        with scratch_file(path) as (staged, staged_path):
            yield staged
            staged.flush()
            with writing_errors(path):
                call_store(path, lambda store, inner: store.put_file(staged_path, inner))
        return
    target = os.path.abspath(_local_path(path))
    partial = f"{target}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}"
    make_folder(os.path.dirname(target))
    try:
        with writing_errors(path):
            is_private = private or _is_in_private_folder(target) or _is_private_file(target)
            mode = 0o600 if is_private else 0o666
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        remove(partial)


def write_bytes(path: str, data: bytes, *, private: bool = False) -> None:
    """Write a whole file, as `writing` does."""
    with writing(path, private=private) as file:
        file.write(data)


def write_json(path: str, value: Any, *, indent: int | None = 2) -> None:
    """Write a JSON file. A record in one of gapsum's formats is stored without the credentials of its URLs."""
    if isinstance(value, dict) and "format_version" in value:
        value = redact_values(value)
    write_bytes(path, (json.dumps(value, indent=indent) + "\n").encode())


def copy_file(source: str, target: str) -> None:
    """Copy a file piece by piece, between any disks or stores."""
    with writing(target) as file, reading_errors(source):
        store, inner = filesystem(source)

        def copy() -> None:
            file.seek(0)
            with store.open(inner, "rb") as original:
                while piece := original.read(_COPY_PIECE_BYTES):
                    with writing_errors(target):  # A full disk must not be retried as a fault of the source.
                        file.write(piece)
                    PULSE.beat()

        with_retries(copy, source)


def is_partial_file(name: str) -> bool:
    """Return whether this is the name of an unfinished file of `writing`. Users' files may end in .partial too."""
    return bool(re.fullmatch(r"(?s).+\.[0-9a-f]{8}\.partial", name))


def remove_partial_files(folder: str, *, deep: bool = False) -> None:
    """Remove the unfinished files that a killed writer left, and with `deep` also those in subfolders.

    They arise only on a disk. Only the job that owns the folder may call this.
    """
    if is_remote(folder):
        return
    for subfolder, _, names in os.walk(_local_path(folder)):
        for name in filter(is_partial_file, names):
            remove(join(subfolder, name))
        if not deep:
            break


# Private folders


def keep_private(folder: str) -> None:
    """Close a local folder and all that it holds to other users, and likewise what this process later writes there.

    What cannot be changed stays as it is: another user's files, or a file system that is read-only.
    """
    folder = absolute(folder)
    _private_folders.add(folder)
    with contextlib.suppress(OSError):
        if not os.stat(folder).st_mode & _GROUP_AND_OTHERS:
            return
        # The folder itself comes last, so that an interrupted walk is repeated the next time.
        for subfolder, _, names in os.walk(folder, topdown=False):
            for name in names:
                path = os.path.join(subfolder, name)
                if not os.path.islink(path):
                    _close_to_others(path)
            _close_to_others(subfolder)


def _close_to_others(path: str) -> None:
    """Take all permissions away from the group and from others, if this user may."""
    with contextlib.suppress(OSError):
        os.chmod(path, os.stat(path).st_mode & ~_GROUP_AND_OTHERS)


def _is_in_private_folder(path: str) -> bool:
    folders = list(_private_folders)  # Another thread may add to the set.
    return any(path.startswith(f"{folder}/") for folder in folders)


def _is_private_file(path: str) -> bool:
    return os.path.isfile(path) and not os.stat(path).st_mode & _GROUP_AND_OTHERS
