"""Tells whether a start of a job has saved anything, so that one that never can is not requeued for ever."""

from gapsum.io import storage
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.errors import GapsumError
from gapsum.training.checkpoint.folder import finished_steps

MOST_FRUITLESS_STARTS = 3


def saved_work(folder: str | None) -> object:
    """Changes with each checkpoint, each tar, each step of a corpus and each part of a test."""
    if folder is None:
        return None

    def whole_files(*inside: str, endings: tuple[str, ...] = (".tar", ".json")) -> list[str]:
        return [name for name in storage.list_names(storage.join(folder, *inside)) if name.endswith(endings)]

    try:
        tested = storage.list_names(storage.join(folder, "eval/test/.parts"))
        return (
            whole_files(endings=(".tar",)),
            finished_steps(storage.join(folder, "checkpoints")),
            whole_files(UNFINISHED_FOLDER),
            [whole_files("eval/test/.parts", step) for step in tested],
        )
    except (GapsumError, OSError):
        return None
