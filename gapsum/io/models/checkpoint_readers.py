"""Lets a process read a checkpoint while its run trains on and removes old checkpoints. Needs no torch.

A reader has two protections, since neither works everywhere:

- A lease, which is an empty file in the checkpoint's folder. The trainer passes over a checkpoint with a fresh lease,
  and removes it at a later save. A killed reader's lease expires. A reader without write access can take none.
- Open files, which a local disk keeps readable after they are removed. NFS and object stores do not.
"""

import contextlib
import dataclasses
import os
import re
import threading
import time
import uuid
from collections.abc import Iterator

from gapsum.io import storage
from gapsum.io.models.checkpoint import Checkpoint
from gapsum.io.remote.services import is_http, is_hub
from gapsum.runtime.errors import GapsumError

# A lease has its time in its name, so that the trainer needs only to list the folder.
_LEASE_NAME = re.compile(r"\.reader-[0-9a-f]+-(\d+)")
_RENEWAL_SECONDS = 30
# This leaves room for clocks that disagree by a few minutes.
_EXPIRY_SECONDS = 300
_OPEN_FILES = "/proc/self/fd"


def is_being_read(folder: str) -> bool:
    """Return whether the checkpoint in `folder` has a lease that has not expired."""
    leases = (_LEASE_NAME.fullmatch(name) for name in storage.list_names(folder))
    return any(abs(time.time() - int(lease[1])) < _EXPIRY_SECONDS for lease in leases if lease)


@contextlib.contextmanager
def holding(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the checkpoint, protected from its run's rotation for the block."""
    with contextlib.ExitStack() as stack:
        open_parts = {}
        if not storage.is_remote(checkpoint.folder) and os.path.isdir(_OPEN_FILES):
            for part in checkpoint.parts:
                with contextlib.suppress(OSError):  # Reading the part by its name reports the cause.
                    file = stack.enter_context(open(checkpoint.part_path(part), "rb"))
                    open_parts[part] = f"{_OPEN_FILES}/{file.fileno()}"
        if not is_http(checkpoint.folder) and not is_hub(checkpoint.folder):  # gapsum only ever reads from these.
            stack.enter_context(_leasing(checkpoint.folder))
        yield dataclasses.replace(checkpoint, open_parts=open_parts)


@contextlib.contextmanager
def _leasing(folder: str) -> Iterator[None]:
    """Keep a fresh lease in the folder for the block, if this process may write there."""
    leases: list[str] = []
    finished = threading.Event()

    def renew() -> None:
        lease = storage.join(folder, f".reader-{uuid.uuid4().hex[:8]}-{int(time.time())}")
        with contextlib.suppress(GapsumError, OSError):
            storage.write_bytes(lease, b"")
            leases.append(lease)
        remove_leases(keep=1)

    def remove_leases(keep: int) -> None:
        while len(leases) > keep:
            with contextlib.suppress(GapsumError, OSError):  # One that stays will expire.
                storage.remove(leases.pop(0))

    def renew_until_finished() -> None:
        while not finished.wait(_RENEWAL_SECONDS):
            renew()

    renew()
    renewer = threading.Thread(target=renew_until_finished, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        finished.set()
        renewer.join()
        remove_leases(keep=0)
