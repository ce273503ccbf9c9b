"""Marks a stage's folder as pruned: its work has turned out to be needless, so executors skip the stage.

A sweep prunes the later seeds of a grid point that validation has ruled out, which may be queued by then.
"""

from gapsum.io import formats, storage
from gapsum.io.folder import JOBS_FOLDER


def reason_for_pruning(folder: str | None) -> str | None:
    """Return why the stage with this folder is skipped, or None if it is to run."""
    return formats.PRUNED.peek(_mark(folder)).get("reason") if folder else None


def set_pruned(folder: str, reason: str | None) -> None:
    """Have executors skip the stage with this folder, or run it after all if `reason` is None."""
    if reason is None:
        storage.remove(_mark(folder))
    else:
        storage.write_json(_mark(folder), formats.PRUNED.header | {"reason": reason})


def _mark(folder: str) -> str:
    return storage.join(folder, JOBS_FOLDER, "pruned.json")
