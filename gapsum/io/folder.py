"""Rules for a job's output folder: one owner at a time, and never overwritten by other settings."""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import psutil

from gapsum.io import storage
from gapsum.io.conditional import Version, read_version, write_if_unchanged
from gapsum.runtime.credentials import redacted_values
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
    stored, given = redacted_values(stored), redacted_values(given)  # A fresh signature is no other setting.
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
    me = this_process() | {"token": uuid.uuid4().hex}
    _claim(folder, me)
    finished = threading.Event()

    def beat() -> None:
        while not finished.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(GapsumError, OSError):  # The job's own writes report a full disk.
                seen = _read_claim(folder)
                if (_owner_in(seen) or me)["token"] != me["token"]:
                    say(f"gapsum: another job has taken over {folder}, so this one stops.")
                    os._exit(GapsumError.exit_code)
                _write_claim(folder, me, seen, contested=False)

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
                storage.remove(storage.join(folder, OWNER_FILE))


def _claim(folder: str, me: Mapping[str, Any]) -> None:
    """Replace the claim that was found dead, or absent, unless another job has done so first."""
    while True:
        dead_claim = _wait_until_free(folder)
        began = time.monotonic()
        _write_claim(folder, me, dead_claim)
        if storage.is_remote(folder):  # On a server that ignores conditions, a rival's write may be under way.
            time.sleep(min(_CLAIM_SECONDS + 3 * (time.monotonic() - began), _HEARTBEAT_SECONDS))
        latest = _read_claim(folder)
        if latest is None:  # A rival has come and gone.
            continue
        if latest == dead_claim:
            raise GapsumError(
                f"{folder} is in use by a job that is taking it over. If none is, remove its files {OWNER_FILE}*."
            )
        if owner := _owner_in(latest):
            if owner["token"] != me["token"]:
                raise _in_use(folder, owner)
            return


def _read_claim(folder: str) -> Version | None:
    path = storage.join(folder, OWNER_FILE)
    with storage.reading_errors(path):
        return read_version(path)


def _write_claim(folder: str, me: Mapping[str, Any], seen: Version | None, *, contested: bool = True) -> None:
    claim = json.dumps({**me, "heartbeat": time.time()}).encode()
    write_if_unchanged(storage.join(folder, OWNER_FILE), claim, seen, contested=contested)


def _owner_in(claim: Version | None) -> dict[str, Any] | None:
    """A damaged claim names no owner."""
    try:
        return json.loads(claim.data) if claim else None
    except ValueError:
        return None


def _wait_until_free(folder: str) -> Version | None:
    """Return the claim of a dead owner, or None if there is none. A living owner is an error."""
    claim = _read_claim(folder)
    if (owner := _owner_in(claim)) is None:
        return claim
    alive = lives_here(owner)
    if alive is None:
        # Watching for a change needs no agreement between the machines' clocks.
        say(f"Waiting up to {_SILENCE_SECONDS:.0f} s to see if the last owner of {folder} lives")
        deadline = time.monotonic() + _SILENCE_SECONDS
        while (latest := _read_claim(folder)) == claim and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS / 5)
        if latest is None:
            return None
        alive, owner = latest != claim, _owner_in(latest) or owner
    if alive:
        raise _in_use(folder, owner)
    return claim


def _in_use(folder: str, owner: Mapping[str, Any]) -> GapsumError:
    return GapsumError(
        f"{folder} is in use by process {owner['pid']} on {owner['machine'].split('/')[0]}. "
        "Wait for that job, stop it, or choose another --out."
    )
