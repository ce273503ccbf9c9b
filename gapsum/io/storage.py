"""Files on a local disk or any fsspec store. A written file appears whole or not at all."""

import contextlib
import errno
import itertools
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from gapsum.io.retries import LASTING_ERRORS, retrying
from gapsum.io.services import client_options, hub_session, is_http, is_hub, is_remote
from gapsum.runtime.credentials import redacted_values
from gapsum.runtime.errors import GapsumError, JobFailedError, MissingInputError
from gapsum.runtime.pulse import PULSE

T = TypeVar("T")

_PARTIAL_SUFFIX = ".partial"
_GROUP_AND_OTHERS = 0o077
_private_folders: set[str] = set()


def absolute(path: str) -> str:
    """A form of `path` that means the same in any working folder."""
    return path.rstrip("/") if is_remote(path) else os.path.abspath(_local(path))


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def filesystem(path: str) -> tuple[Any, str]:
    """The fsspec file system of `path`, and the path inside it."""
    import fsspec

    if is_hub(path):
        hub_session()
    try:
        return fsspec.core.url_to_fs(path, **client_options(path))
    except (ImportError, ValueError) as error:
        raise GapsumError(f"Cannot open {path}: {error}") from error


def on_store(path: str, action: Callable[[Any, str], T]) -> T:
    """Call `action` with a remote path's file system and the path inside it, and retry faults that may pass."""
    store, inner = filesystem(path)
    store.invalidate_cache()  # Other processes write to the same folders.
    return retrying(lambda: action(store, inner), path)


def _local(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def exists(path: str) -> bool:
    """False only where the store says so. A fault in looking is an error, or a job could take a run for empty."""
    try:
        on_store(path, lambda store, inner: store.info(inner)) if is_remote(path) else os.stat(_local(path))
    except (FileNotFoundError, NotADirectoryError):
        return False
    except PermissionError as error:
        raise _forbidden(path, error) from error
    return True


def size(path: str) -> int:
    with reading_errors(path):
        return (
            on_store(path, lambda store, inner: store.size(inner)) if is_remote(path) else os.path.getsize(_local(path))
        )


def list_names(folder: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    try:
        if is_remote(folder):
            return on_store(folder, _remote_names)
        return sorted(os.listdir(_local(folder)))
    except FileNotFoundError:
        return []
    except NotADirectoryError as error:
        raise GapsumError(f"{folder} is a file, where a folder is needed.") from error
    except PermissionError as error:
        raise _forbidden(folder, error) from error


def _remote_names(store: Any, inner: str) -> list[str]:
    """A folder that was made in a store's console is an empty object, which is listed inside itself."""
    sizes = {entry["name"].rstrip("/"): entry["size"] for entry in store.ls(inner, detail=True)}
    return sorted(path.rsplit("/", 1)[-1] for path, size in sizes.items() if size or path != inner.rstrip("/"))


def remove(path: str) -> None:
    """Remove a file or a whole folder, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            on_store(path, lambda store, inner: store.rm(inner, recursive=True))
        elif os.path.isdir(local := _local(path)) and not os.path.islink(local):
            shutil.rmtree(local)
        else:
            os.remove(local)


@contextlib.contextmanager
def reading_errors(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MissingInputError(f"{path} does not exist.", path) from error
    except IsADirectoryError as error:
        raise GapsumError(f"{path} is a folder, where a file is needed.") from error
    except PermissionError as error:
        raise _forbidden(path, error) from error


def _forbidden(path: str, error: PermissionError) -> GapsumError:
    remedy = " Check the store's credentials." if is_remote(path) else ""
    if is_http(path):
        remedy = " If it needs a signature, a token or a password, give the whole URL with one that is valid."
    return GapsumError(f"{path} may not be read: {str(error.strerror or error).rstrip('.')}.{remedy}")


def read_bytes(path: str, start: int = 0, end: int | None = None) -> bytes:
    """The file, or its bytes from `start` up to `end`."""
    with reading_errors(path):
        if is_remote(path):
            return on_store(path, lambda store, inner: _read_range(store, inner, start, end))
        with open(_local(path), "rb") as file:
            if start:
                file.seek(start)
            return file.read(-1 if end is None else end - start)


def _read_range(store: Any, inner: str, start: int, end: int | None) -> bytes:
    """As on a disk, a range that is empty or lies past the end has no bytes."""
    if end is not None and end <= start:
        return b""
    try:
        return store.cat_file(inner, start=start or None, end=end)
    except Exception as error:
        if "range" in str(error).lower() and store.size(inner) <= start:
            return b""
        raise


def read_json(path: str) -> Any:
    try:
        return json.loads(read_bytes(path))
    except ValueError as error:
        raise GapsumError(f"{path} is damaged: it is not valid JSON ({error}).") from error


@contextlib.contextmanager
def writing_errors(path: str) -> Iterator[None]:
    """Turn a failure to write `path` into a message."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise JobFailedError(
                f"There is no room to write {path} ({error.strerror}). Free some space and run the command again."
            ) from error
        if isinstance(error, LASTING_ERRORS) or error.errno == errno.EROFS:
            raise GapsumError(f"Cannot write {path}: {error.strerror or error}.") from error
        raise


def make_folder(folder: str) -> None:
    if not is_remote(folder):
        with writing_errors(folder):
            is_private = _is_in_private_folder(f"{absolute(folder)}/")
            if is_private and not os.path.isdir(parent := os.path.dirname(absolute(folder))):
                make_folder(parent)  # `makedirs` gives its mode to the last folder only.
            os.makedirs(_local(folder), 0o700 if is_private else 0o777, exist_ok=True)


def keep_private(folder: str) -> None:
    """Close a local folder and all that it holds to other users, and likewise what this process writes there.

    What cannot be changed stays as it is: another user's files, or a file system that is read-only.
    """
    _private_folders.add(folder := absolute(folder))
    with contextlib.suppress(OSError):
        if os.stat(folder).st_mode & _GROUP_AND_OTHERS:
            # The folder itself comes last, so that it is done again after an interruption.
            for inside, _, names in os.walk(folder, topdown=False):
                files = [os.path.join(inside, name) for name in names]
                for path in [*itertools.filterfalse(os.path.islink, files), inside]:
                    with contextlib.suppress(OSError):
                        os.chmod(path, os.stat(path).st_mode & ~_GROUP_AND_OTHERS)


def _is_in_private_folder(path: str) -> bool:
    return path.startswith(tuple(f"{folder}/" for folder in list(_private_folders)))


def _is_private_file(path: str) -> bool:
    return os.path.isfile(path) and not os.stat(path).st_mode & _GROUP_AND_OTHERS


@contextlib.contextmanager
def scratch_file(purpose: str) -> Iterator[tuple[IO[bytes], str]]:
    """A temporary file and a path that opens it in this process. On Linux even a killed process leaves none behind."""
    nameless = os.path.isdir("/proc/self/fd")
    with (
        writing_errors(f"{purpose} by way of {tempfile.gettempdir()}, which TMPDIR chooses"),
        tempfile.TemporaryFile() if nameless else tempfile.NamedTemporaryFile(suffix=_PARTIAL_SUFFIX) as file,
    ):
        yield file, f"/proc/self/fd/{file.fileno()}" if nameless else file.name


@contextlib.contextmanager
def writing(path: str, *, private: bool = False) -> Iterator[IO[bytes]]:
    """A seekable file that becomes `path` when the block ends without an error.

    On a disk, only its owner may read it if it is `private`, is in a private folder, or replaces a private file.
    """
    if is_remote(path):
        with scratch_file(path) as (staged, staged_path):
            yield staged
            staged.flush()
            with writing_errors(path):
                on_store(path, lambda store, inner: store.put_file(staged_path, inner))
        return
    target = os.path.abspath(_local(path))
    partial = f"{target}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}"
    make_folder(os.path.dirname(target))
    try:
        with writing_errors(path):
            mode = 0o600 if private or _is_in_private_folder(target) or _is_private_file(target) else 0o666
            with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
    finally:
        remove(partial)


def write_bytes(path: str, data: bytes, *, private: bool = False) -> None:
    with writing(path, private=private) as file:
        file.write(data)


def write_json(path: str, value: Any, *, indent: int | None = 2) -> None:
    """A record in one of gapsum's formats describes a job, and is stored without the credentials of its URLs."""
    if isinstance(value, dict) and "format_version" in value:
        value = redacted_values(value)
    write_bytes(path, (json.dumps(value, indent=indent) + "\n").encode())


def copy_file(source: str, target: str) -> None:
    with writing(target) as file, reading_errors(source):
        store, inner = filesystem(source)

        def copy() -> None:
            file.seek(0)
            with store.open(inner, "rb") as original:
                while piece := original.read(16 << 20):
                    with writing_errors(target):  # A full disk is no fault of the source, to be tried again.
                        file.write(piece)
                    PULSE.beat()

        retrying(copy, source)


def is_partial(name: str) -> bool:
    """Whether `writing` made this name. Users' own files may end in .partial too."""
    return bool(re.fullmatch(r"(?s).+\.[0-9a-f]{8}\.partial", name))


def remove_partial_files(folder: str, *, deep: bool = False) -> None:
    """Clear what a killed writer left, which it does only on a disk. Only the folder's owner may call this."""
    for inside, _, names in () if is_remote(folder) else os.walk(_local(folder)):
        for name in filter(is_partial, names):
            remove(join(inside, name))
        if not deep:
            break
