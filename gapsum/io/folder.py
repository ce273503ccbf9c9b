"""Rules for a job's output folder: one owner at a time, and never overwritten by other settings."""

import contextlib
import fcntl
import os
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import psutil

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say

OWNER_FILE = ".owner.json"
# What was submitted, its scripts and its logs. Hidden, since it is there before the job that it describes.
JOBS_FOLDER = ".jobs"
# In the folder of a job whose result is a file.
FILE_JOB_RECORD = "file-job.json"
_HEARTBEAT_SECONDS = 5.0
_SILENCE_SECONDS = 45.0
_CLAIM_SECONDS = 0.3


def require_same(
    folder: str,
    stored: Mapping[str, Any],
    given: Mapping[str, Any],
    remedy: str = "Give the same settings to continue it, or choose another --out.",
) -> None:
    """Refuse to continue `folder` with other settings. A setting that it does not record is newer than it."""
    differences = [
        f"  {name}: {_brief(stored[name])} there, {_brief(value)} now"
        for name, value in given.items()
        if name in stored and stored[name] != value
    ]
    if differences:
        raise GapsumError(f"{folder} was made with other settings:\n" + "\n".join(differences) + f"\n{remedy}")


def _brief(value: Any) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= 200 else text[:200] + "..."


def require_unused(folder: str, kind: str, own: Collection[str] = ()) -> None:
    """Refuse to start a new job among someone's files."""
    names = [n for n in storage.list_names(folder) if not n.startswith(".") and not storage.is_partial(n)]
    if names := [name for name in names if name not in own]:
        raise GapsumError(f"{folder} holds other files (such as {names[0]}) and is not {kind}. Choose another --out.")


def read_owner(folder: str) -> dict[str, Any] | None:
    try:
        return storage.read_json(storage.join(folder, OWNER_FILE))
    except JobFailedError:  # A store that is down does not say that the folder is free.
        raise
    except (GapsumError, OSError):
        return None


def is_owned(folder: str) -> bool:
    """Whether a job seems to be at work there. For an owner elsewhere this trusts the clocks."""
    if (owner := read_owner(folder)) is None:
        return False
    alive = lives_here(owner)
    return time.time() - owner["heartbeat"] < _SILENCE_SECONDS if alive is None else alive


def is_stalled(folder: str) -> bool:
    """Whether a rank has long waited for progress, or the owner lives and has long been silent."""
    owner = read_owner(folder)
    is_frozen = owner is not None and lives_here(owner) and time.time() - owner["heartbeat"] > _SILENCE_SECONDS
    return bool(is_frozen or storage.list_names(stacks_folder(folder)))


def folder_of_file_job(out: str) -> str:
    return f"{storage.absolute(out)}.job"


def stacks_folder(folder: str) -> str:
    return storage.join(storage.absolute(folder), JOBS_FOLDER, "stacks")


def log_path(folder: str) -> str:
    return storage.join(storage.absolute(folder), JOBS_FOLDER, "messages.log")


def lives_here(owner: Mapping[str, Any]) -> bool | None:
    """Whether the owner's process is alive; None if it is on another machine."""
    if owner["machine"] != _machine():
        return None
    try:
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _machine() -> str:
    # Containers may share a host name and still not see each other's processes.
    namespace = os.stat("/proc/self/ns/pid").st_ino if os.path.exists("/proc/self/ns/pid") else 0
    return f"{socket.gethostname()}/{namespace}"


def this_process() -> dict[str, Any]:
    return {"machine": _machine(), "pid": os.getpid(), "started": psutil.Process().create_time()}


@contextlib.contextmanager
def owned(folder: str) -> Iterator[None]:
    """Own `folder` for the block. A heartbeat shows other machines that the owner lives."""
    storage.list_names(folder)
    storage.make_folder(folder)
    path = storage.join(folder, OWNER_FILE)
    me = this_process() | {"token": uuid.uuid4().hex}
    with _one_claim_at_a_time(folder):
        _wait_until_free(folder)
        began = time.monotonic()
        storage.write_json(path, me | {"heartbeat": time.time()})
        if storage.is_remote(folder):
            # Stores have no locks. Of the jobs that found the folder free, the last to write wins.
            time.sleep(min(_CLAIM_SECONDS + 3 * (time.monotonic() - began), _HEARTBEAT_SECONDS))
            if (last := read_owner(folder) or me)["token"] != me["token"]:
                raise _in_use(folder, last)
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(GapsumError, OSError):  # The job's own writes report a full disk.
                if (read_owner(folder) or me)["token"] != me["token"]:
                    say(f"gapsum: another job has taken over {folder}, so this one stops.")
                    os._exit(GapsumError.exit_code)
                storage.write_json(path, me | {"heartbeat": time.time()})

    storage.remove_partial_files(folder)
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        finished.set()
        heart.join()
        with contextlib.suppress(JobFailedError, OSError):  # The next job will find this owner dead.
            if (read_owner(folder) or me)["token"] == me["token"]:
                storage.remove(path)


@contextlib.contextmanager
def _one_claim_at_a_time(folder: str) -> Iterator[None]:
    if storage.is_remote(folder):
        yield
        return
    descriptor = os.open(storage.absolute(folder), os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks; the heartbeat settles a tie.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _wait_until_free(folder: str) -> None:
    owner = read_owner(folder)
    if owner is None:
        return
    alive = lives_here(owner)
    if alive is None:
        # Watching for a change needs no agreement between the machines' clocks.
        say(f"Waiting up to {_SILENCE_SECONDS:.0f} s to see if the last owner of {folder} lives")
        deadline = time.monotonic() + _SILENCE_SECONDS
        while (latest := read_owner(folder)) == owner and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS / 5)
        alive = latest is not None and latest != owner
    if alive:
        raise _in_use(folder, owner)


def _in_use(folder: str, owner: Mapping[str, Any]) -> GapsumError:
    return GapsumError(
        f"{folder} is in use by process {owner['pid']} on {owner['machine'].split('/')[0]}. "
        "Wait for that job, stop it, or choose another --out."
    )
