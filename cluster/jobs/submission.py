"""Reads and writes FOLDER/.jobs/submission.json, the record of the stages that were last started for a folder."""

import dataclasses
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from cluster.jobs.executor import LIVE, Handle, State, any_live, executor_class
from cluster.jobs.stage import Stage
from gapsum.io import formats, storage
from gapsum.io.folder import JOBS_FOLDER, is_owned
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError

_FILE = "submission.json"
# A stage's submission is looked for in so many folders, from the stage's own upwards.
_SEARCHED_LEVELS = 6


@dataclass(frozen=True)
class SubmittedStage:
    """Records one stage of a submission."""

    name: str
    folder: str | None
    # None if the stage was finished already. The local executor's handle is {"state": ...}.
    handle: Handle | None
    # The folder's `JobProgress.finish_mark` at the time of the submission. Another mark means that it finished since.
    finish_mark: int | None = None


@dataclass(frozen=True)
class Submission:
    """Records which stages were handed to which executor, so that `status`, `logs` and `cancel` can find them."""

    folder: str
    executor: str
    entries: Sequence[SubmittedStage]
    # The rules with which the folder was begun. All its stages divide their data sets by them.
    split_rules: int = formats.SPLIT_RULES

    @classmethod
    def of(cls, folder: str, executor: str, stages: Sequence[Stage], handles: Mapping[str, Handle]) -> "Submission":
        """Return a new submission of `stages`. `handles` has those that are to run, by name."""
        entries = [
            SubmittedStage(stage.name, stage.folder, handles.get(stage.name), stage.progress().finish_mark)
            for stage in stages
        ]
        return cls(folder, executor, entries, cls.split_rules_around(folder) or formats.SPLIT_RULES)

    @classmethod
    def read(cls, folder: str) -> "Submission | None":
        """Return the folder's own submission, if it has one."""
        path = storage.join(folder, JOBS_FOLDER, _FILE)
        if not storage.exists(path):
            return None
        stored = formats.SUBMISSION.read(path)
        entries = [formats.SUBMITTED_STAGE.load(SubmittedStage, stage) for stage in stored["stages"]]
        entries = [_restore_credentials(entry, folder) for entry in entries]
        return cls(folder, stored["executor"], entries, stored["split_rules"])

    @classmethod
    def covering(cls, folder: str) -> "Submission | None":
        """Return the folder's own submission, or else its part of the submission of a recipe or sweep above it."""
        for submission in cls._at_and_above(folder):
            entries = submission.entries
            if submission.folder != folder:
                entries = [entry for entry in entries if entry.folder and storage.is_within(entry.folder, folder)]
            if entries:
                return dataclasses.replace(submission, entries=entries)
        return None

    @classmethod
    def split_rules_around(cls, path: str) -> int | None:
        """Return the split rules of the nearest sweep, recipe or cross-validation that holds `path`, if one does."""
        for submission in cls._at_and_above(storage.absolute(path)):
            if any(entry.folder != submission.folder for entry in submission.entries):
                return submission.split_rules
        return None

    @classmethod
    def _at_and_above(cls, folder: str) -> Iterator["Submission"]:
        """Yield the submissions of `folder` and of the folders above it, the nearest first."""
        current = folder
        for _ in range(_SEARCHED_LEVELS):
            try:
                submission = cls.read(current)
            except GapsumError as error:
                if current != folder and isinstance(error.__cause__, PermissionError):
                    return  # Credentials often cover only one prefix of a bucket.
                raise
            if submission:
                yield submission
            current = posixpath.dirname(current)
            if current.endswith(":"):  # Only the scheme of a store's URL is left.
                return

    def save(self) -> None:
        """Write the record into the folder."""
        stages = [formats.SUBMITTED_STAGE.dump(entry) for entry in self.entries]
        contents = {"executor": self.executor, "stages": stages, "split_rules": self.split_rules}
        storage.write_json(storage.join(self.folder, JOBS_FOLDER, _FILE), formats.SUBMISSION.header | contents)

    def is_live(self) -> bool:
        """Return whether any stage is waiting or running."""
        return any_live(self.states())

    def states(self) -> list[State]:
        """Return the state of each entry, asking the scheduler where there is one."""
        handles = [entry.handle for entry in self.entries if entry.handle is not None]
        if not handles:
            handle_states: list[State] = []
        elif self.executor == "local":
            handle_states = _local_states(self.folder, handles)
        else:
            handle_states = executor_class(self.executor).states(handles)
        remaining = iter(handle_states)
        return ["finished" if entry.handle is None else next(remaining) for entry in self.entries]


def _restore_credentials(entry: SubmittedStage, folder: str) -> SubmittedStage:
    """Give a stage inside `folder` the credentials in that URL, since its own folder is stored without any."""
    stored_folder = redact(folder)
    if entry.folder is None or not storage.is_within(entry.folder, stored_folder):
        return entry
    return dataclasses.replace(entry, folder=folder + entry.folder.removeprefix(stored_folder))


def _local_states(folder: str, handles: Sequence[Handle]) -> list[State]:
    """Return the states that the local executor wrote down. If it was killed, its open stages count as cancelled."""
    states = [handle["state"] for handle in handles]
    if is_owned(folder):
        return states
    return ["cancelled" if state in LIVE else state for state in states]
