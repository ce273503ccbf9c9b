"""Gives a job its own copy of a model that it takes from a checkpoint, in JOB/.init/RUN-step-N.

The copy is a plain transformers folder, which the job uses in place of the name that it was given. So its ranks, its
workers and its later starts all have the same step, wherever the run has got to, and need nothing more from that run.
"""

import itertools
import posixpath
from dataclasses import dataclass

from gapsum.io import formats, storage
from gapsum.io.folder import own_folder
from gapsum.io.models.model_source import canonical_path
from gapsum.model.checkpoints.source import find_checkpoint_source, step_name
from gapsum.model.checkpoints.template import WEIGHTS_FILE
from gapsum.model.checkpoints.writing import write_model
from gapsum.runtime.credentials import redact
from gapsum.runtime.progress import say, say_once

# It is hidden, since it may exist before the job that it belongs to.
_FOLDER = ".init"
_RECORD = "copies.json"


@dataclass(frozen=True)
class _Copy:
    """One entry of a job's record of copies."""

    # The canonical name that the job was given: the checkpoint, or its run.
    given: str
    checkpoint: str
    # The name of the copy's folder.
    name: str


def copy_or_original(name: str, job: str) -> str:
    """Return the copy that the job in the folder `job` has of a model, or `name` if it has none."""
    canonical_name = redact(canonical_path(name))
    for copy in _read_copies(job):
        if canonical_name in (copy.given, copy.checkpoint):
            return storage.join(_copies_folder(job), copy.name)
    return name


def needs_copy(name: str, job: str) -> bool:
    """Return whether the model is a checkpoint or an unfinished run, and the job has no copy of it yet."""
    return copy_or_original(name, job) == name and find_checkpoint_source(name) is not None


def keep_copy(name: str, job: str) -> str:
    """Return the name under which the job is to read a model. For a checkpoint, make the copy if there is none."""
    if needs_copy(name, job):
        with own_folder(_copies_folder(job)):
            _make_copy(name, job)
    elif (copy := copy_or_original(name, job)) != name:
        say_once(f"{name} stands for the copy of {checkpoint_of_copy(copy)} that this job has made.")
    return copy_or_original(name, job)


def _make_copy(name: str, job: str) -> None:
    """Write the model of the checkpoint that `name` stands for at this moment, and enter it in the job's record."""
    source, copies = find_checkpoint_source(name), _read_copies(job)
    if source is None or not needs_copy(name, job):  # The run has just finished, or another process was faster.
        return
    storage.remove_partial_files(_copies_folder(job), deep=True)
    with source.opened() as (checkpoint,):
        origin = redact(checkpoint.folder)
        copy_name = next((copy.name for copy in copies if copy.checkpoint == origin), None)
        if copy_name is None:
            copy_name = _unused_name(step_name(redact(source.run), checkpoint.step), copies)
            write_model(source.run, [checkpoint], storage.join(_copies_folder(job), copy_name))

    folder = storage.join(_copies_folder(job), copy_name)
    if find_checkpoint_source(name) is None:  # The run has finished meanwhile, so waiting ranks have taken its model.
        if all(copy.name != copy_name for copy in copies):
            storage.remove(folder)
        say(f"{name} has finished meanwhile, so its final model is used.")
        return
    copies.append(_Copy(redact(canonical_path(name)), origin, copy_name))
    record = formats.MODEL_COPIES.header | {"copies": [formats.MODEL_COPY.dump(copy) for copy in copies]}
    storage.write_json(storage.join(_copies_folder(job), _RECORD), record)
    say(f"The model of {checkpoint.folder} is copied to {folder}.")


def _unused_name(preferred: str, copies: list[_Copy]) -> str:
    """Return `preferred`, with a number if another run of the same name has taken it."""
    taken = {copy.name.casefold() for copy in copies}
    candidates = itertools.chain([preferred], (f"{preferred}-{number}" for number in itertools.count(2)))
    return next(name for name in candidates if name.casefold() not in taken)


def job_of_copy(folder: str) -> str | None:
    """Return the job that holds this copy, or None if the folder is no copy."""
    parent = posixpath.dirname(folder)
    return posixpath.dirname(parent) if posixpath.basename(parent) == _FOLDER else None


def checkpoint_of_copy(folder: str) -> str | None:
    """Return the checkpoint from which this copy was made, or None if the folder is no copy."""
    job = job_of_copy(folder)
    copies = _read_copies(job) if job else []
    return next((copy.checkpoint for copy in copies if copy.name == posixpath.basename(folder)), None)


def remove_copied_weights(job: str) -> None:
    """Free the space of a finished job's copies. Their record and their configs stay, for checks of its settings."""
    for copy in _read_copies(job):
        storage.remove(storage.join(_copies_folder(job), copy.name, WEIGHTS_FILE))


def forget_copies(job: str) -> None:
    """Remove a job's copies, so that it chooses its checkpoints anew."""
    storage.remove(storage.join(_copies_folder(job), _RECORD))
    storage.remove(_copies_folder(job))


def _copies_folder(job: str) -> str:
    return storage.join(storage.absolute(job), _FOLDER)


def _read_copies(job: str) -> list[_Copy]:
    path = storage.join(_copies_folder(job), _RECORD)
    if not storage.exists(path):
        return []
    return [formats.MODEL_COPY.load(_Copy, stored) for stored in formats.MODEL_COPIES.read(path)["copies"]]
