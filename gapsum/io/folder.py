"""Guards a job's output folder, so that it has one owner at a time and is never continued with other settings.

The owner writes a claim, `.owner.json`, which names its process, and renews it every few seconds. A job that finds a
claim takes the folder over only if that owner is dead.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gapsum.io import storage
from gapsum.io.conditional import Version, read_version, write_if_unchanged
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say

OWNER_FILE = ".owner.json"
# Holds what was submitted, with its scripts and logs. It is hidden, since it exists before the job that it describes.
JOBS_FOLDER = ".jobs"
# The record of a job whose result is a single file. It lies in that job's `file_job_folder`.
FILE_JOB_RECORD = "file-job.json"

# How often the owner writes the time into its claim.
_HEARTBEAT_SECONDS = 5.0
# An owner whose heartbeat has stood still for this long is taken for dead or frozen.
_SILENCE_SECONDS = 45.0
# The shortest wait between writing a claim to a store and reading it back.
_CLAIM_SECONDS = 0.3
# How long a job waits for its turn at a folder, and how often it asks.
_TURN_SECONDS = 30 * 60
_TURN_POLL_SECONDS = 0.2
_MAX_SHOWN_CHARACTERS = 200


class _InUseError(GapsumError):
    """Another job owns the folder."""


# Where a job keeps its own files


def file_job_folder(out: str) -> str:
    """Return the folder that a job owns while it works on the single file `out`."""
    return f"{storage.absolute(out)}.job"


def stacks_folder(folder: str) -> str:
    """Return the folder into which stalled ranks write their stack traces."""
    return storage.join(storage.absolute(folder), JOBS_FOLDER, "stacks")


def log_path(folder: str) -> str:
    """Return the path of the file with the job's messages."""
    return storage.join(storage.absolute(folder), JOBS_FOLDER, "messages.log")


# Whether a job may begin or continue in a folder


def require_same_settings(
    folder: str,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    remedy: str = "Give the same settings to continue it, or choose another --out.",
) -> None:
    """Raise if the `given` settings differ from those that `folder` has `stored`. Others are not compared."""
    # A URL with a fresh signature is the same setting.
    stored = redact_values(stored)
    given = redact_values(given)
    differences = [
        f"  {name}: {_describe_value(stored[name])} there, {_describe_value(value)} now"
        for name, value in given.items()
        if name in stored and stored[name] != value
    ]
    if differences:
        raise GapsumError("\n".join([f"{folder} was made with other settings:", *differences, remedy]))


def _describe_value(value: Any) -> str:
    """Return a setting's value for a message, shortened if it is long."""
    text = "not set" if value is None else str(value)
    if len(text) > _MAX_SHOWN_CHARACTERS:
        return text[:_MAX_SHOWN_CHARACTERS] + "..."
    return text


def require_unused_folder(folder: str, kind: str, allowed_names: Collection[str] = ()) -> None:
    """Raise if a new job would start among other files. `kind` is what the folder should be, such as "a run"."""
    for name in storage.list_names(folder):
        is_harmless = name.startswith(".") or storage.is_partial_file(name) or name in allowed_names
        if not is_harmless:
            raise GapsumError(f"{folder} holds other files (such as {name}) and is not {kind}. Choose another --out.")


# Asking about a folder's owner


def read_owner(folder: str) -> dict[str, Any] | None:
    """Return the claim of the folder's last owner, who may be dead, or None if there is no readable claim."""
    try:
        return storage.read_json(storage.join(folder, OWNER_FILE))
    except JobFailedError:  # A store that is down does not say that the folder is free.
        raise
    except (GapsumError, OSError):
        return None


def is_owned(folder: str) -> bool:
    """Return whether a job seems to be working in the folder. For one on another machine, this trusts the clocks."""
    owner = read_owner(folder)
    if owner is None:
        return False
    is_alive = is_alive_here(owner)
    if is_alive is None:
        return not _is_silent(owner)
    return is_alive


def is_stalled(folder: str) -> bool:
    """Return whether the owner is alive but frozen, or a rank has reported that it makes no progress."""
    owner = read_owner(folder)
    if owner is not None and is_alive_here(owner) and _is_silent(owner):
        return True
    return bool(storage.list_names(stacks_folder(folder)))


def _is_silent(owner: Mapping[str, Any]) -> bool:
    """Return whether the owner's last heartbeat is too old."""
    return time.time() - owner["heartbeat"] >= _SILENCE_SECONDS


def is_alive_here(owner: Mapping[str, Any]) -> bool | None:
    """Return whether a process that `describe_this_process` described is alive, or None if it is on another machine."""
    import psutil

    if owner["machine"] != _machine():
        return None
    try:
        process = psutil.Process(owner["pid"])
        is_same_process = abs(process.create_time() - owner["started"]) < 2  # A process id may be used again.
        return is_same_process and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _machine() -> str:
    """Return the host name and the namespace of process ids, since containers may share a host name."""
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return f"{socket.gethostname()}/{namespace}"


def describe_this_process() -> dict[str, Any]:
    """Return a description of this process, from which `is_alive_here` can later tell whether it is alive."""
    import psutil

    return {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


# Owning a folder


@contextlib.contextmanager
def own_folder(folder: str) -> Iterator[None]:
    """Own `folder` for the block, or raise if another job does."""
    storage.list_names(folder)  # This raises a clear error if the path is a file, or may not be read.
    storage.make_folder(folder)
    identity = describe_this_process() | {"token": uuid.uuid4().hex}
    _claim(folder, identity)
    storage.remove_partial_files(folder)

    finished = threading.Event()
    heartbeat = threading.Thread(target=_send_heartbeats, args=(folder, identity, finished), daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        finished.set()
        heartbeat.join()
        with contextlib.suppress(JobFailedError, OSError):  # The next job will find this owner dead.
            if not _is_other_job(read_owner(folder), identity):
                storage.remove(storage.join(folder, OWNER_FILE))


@contextlib.contextmanager
def own_folder_in_turn(folder: str) -> Iterator[None]:
    """Own `folder` for the block, after waiting for the jobs that own it before. It serves them as a lock."""
    deadline = time.monotonic() + _TURN_SECONDS
    with contextlib.ExitStack() as ownership:
        while True:
            try:
                ownership.enter_context(own_folder(folder))
                break
            except _InUseError as error:
                if time.monotonic() > deadline:
                    raise JobFailedError(str(error)) from error
                time.sleep(_TURN_POLL_SECONDS)
        yield


def _send_heartbeats(folder: str, identity: Mapping[str, Any], finished: threading.Event) -> None:
    """Renew the claim until `finished` is set. End the process if another job has taken the folder over."""
    while not finished.wait(_HEARTBEAT_SECONDS):
        with contextlib.suppress(GapsumError, OSError):  # The job's own writes report a full disk.
            claim = _read_claim(folder)
            if _is_other_job(_owner_in(claim), identity):
                say(f"gapsum: another job has taken over {folder}, so this one stops.")
                os._exit(GapsumError.exit_code)
            _write_claim(folder, identity, claim, contested=False)


def _is_other_job(owner: Mapping[str, Any] | None, identity: Mapping[str, Any]) -> bool:
    """Return whether there is an owner, and it is not the job with this identity."""
    if not owner:
        return False
    return owner["token"] != identity["token"]


def _claim(folder: str, identity: Mapping[str, Any]) -> None:
    """Make this job the owner in place of a dead or absent one. Raise if another job gets there first."""
    while True:
        dead_claim = _wait_until_free(folder)
        began = time.monotonic()
        _write_claim(folder, identity, dead_claim)
        if storage.is_remote(folder):  # On a server that ignores conditions, another job's write may be under way.
            time.sleep(min(_CLAIM_SECONDS + 3 * (time.monotonic() - began), _HEARTBEAT_SECONDS))
        latest = _read_claim(folder)
        if latest is None:  # Another job has claimed the folder and left it again.
            continue
        if latest == dead_claim:
            raise _InUseError(
                f"{folder} is in use by a job that is taking it over. If none is, remove its files {OWNER_FILE}*."
            )
        if owner := _owner_in(latest):
            if _is_other_job(owner, identity):
                raise _in_use_error(folder, owner)
            return


def _read_claim(folder: str) -> Version | None:
    path = storage.join(folder, OWNER_FILE)
    with storage.reading_errors(path):
        return read_version(path)


def _write_claim(folder: str, identity: Mapping[str, Any], replaced: Version | None, *, contested: bool = True) -> None:
    """Write this job's claim with the present time, unless the file is no longer the version `replaced`."""
    claim = json.dumps({**identity, "heartbeat": time.time()}).encode()
    write_if_unchanged(storage.join(folder, OWNER_FILE), claim, replaced, contested=contested)


def _owner_in(claim: Version | None) -> dict[str, Any] | None:
    """Return the owner that a claim names, or None if the claim is missing or damaged."""
    try:
        return json.loads(claim.data) if claim else None
    except ValueError:
        return None


def _wait_until_free(folder: str) -> Version | None:
    """Return the claim of a dead owner, or None if there is no claim. Raise if the owner is alive."""
    claim = _read_claim(folder)
    owner = _owner_in(claim)
    if owner is None:
        return claim
    is_alive = is_alive_here(owner)
    if is_alive is None:
        latest = _wait_for_heartbeat(folder, claim)
        if latest is None:
            return None
        is_alive = latest != claim
        owner = _owner_in(latest) or owner
    if is_alive:
        raise _in_use_error(folder, owner)
    return claim


def _wait_for_heartbeat(folder: str, claim: Version | None) -> Version | None:
    """Return the claim as soon as it changes, or unchanged once its owner has been silent for too long.

    Watching for a change needs no agreement between the machines' clocks.
    """
    say(f"Waiting up to {_SILENCE_SECONDS:.0f} s to see whether the last job in {folder} is still running")
    deadline = time.monotonic() + _SILENCE_SECONDS
    while True:
        latest = _read_claim(folder)
        if latest != claim or time.monotonic() >= deadline:
            return latest
        time.sleep(_HEARTBEAT_SECONDS / 5)


def _in_use_error(folder: str, owner: Mapping[str, Any]) -> GapsumError:
    host = owner["machine"].split("/")[0]
    return _InUseError(
        f"{folder} is in use by process {owner['pid']} on {host}. Wait for that job, stop it, or choose another --out."
    )
