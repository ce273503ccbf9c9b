"""The record of what was submitted for a folder: FOLDER/.jobs/submission.json."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.jobs.executor import LIVE, Handle, State, executor_class
from cluster.jobs.stage import Stage
from gapsum.io import formats, storage
from gapsum.io.folder import JOBS_FOLDER, is_owned
from gapsum.io.model_source import EXPORT_FILE
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError

_FILE = "submission.json"
_DEEPEST_STAGE = 6
# What a shard folder and a tokenizer get last.
_LAST_WRITTEN = {"manifest.json", "spiece.model"}


def run_config(folder: str) -> dict[str, Any]:
    path = storage.join(folder, "config.json")
    config = storage.read_json(path) if storage.exists(path) else {}
    return config if config.get("format") == formats.RUN.name else {}


def finish_mark(folder: str | None) -> int | None:
    """None unless the folder holds finished work; otherwise a number that changes when it is finished anew."""
    if folder is None:
        return None
    if config := run_config(folder):
        return None if config["finished_steps"] is None else config["starts"]
    names = set(storage.list_names(folder))
    last_written = {"config.json"} if EXPORT_FILE in names else _LAST_WRITTEN
    return 0 if last_written & names else None


@dataclass(frozen=True)
class Entry:
    name: str
    folder: str | None
    # None if it had finished before. Under the local executor: {"state": ...}.
    handle: Handle | None
    # Its folder's, when it was submitted.
    finish_mark: int | None = None


@dataclass(frozen=True)
class Submission:
    folder: str
    executor: str
    entries: Sequence[Entry]
    # The rules with which the folder was begun. All its stages divide their data sets by them.
    split_rules: int = formats.SPLIT_RULES

    @classmethod
    def of(cls, folder: str, executor: str, stages: Sequence[Stage], handles: Mapping[str, Handle]) -> "Submission":
        entries = [Entry(s.name, s.folder, handles.get(s.name), finish_mark(s.folder)) for s in stages]
        return cls(folder, executor, entries, cls.split_rules_around(folder) or formats.SPLIT_RULES)

    @classmethod
    def read(cls, folder: str) -> "Submission | None":
        path = storage.join(folder, JOBS_FOLDER, _FILE)
        if not storage.exists(path):
            return None
        stored = formats.SUBMISSION.read(path)
        entries = [_with_password_of(folder, formats.SUBMITTED_STAGE.load(Entry, stage)) for stage in stored["stages"]]
        return cls(folder, stored["executor"], entries, stored.get("split_rules", formats.FIRST_SPLIT_RULES))

    @classmethod
    def covering(cls, folder: str) -> "Submission | None":
        """The folder's own, or its part of that of a recipe or sweep above it."""
        for found in cls._at_and_above(folder):
            inside = [e for e in found.entries if found.folder == folder or f"{e.folder}/".startswith(f"{folder}/")]
            if inside:
                return cls(found.folder, found.executor, inside, found.split_rules)
        return None

    @classmethod
    def split_rules_around(cls, path: str) -> int | None:
        """Return the split rules of the nearest sweep, recipe or cross-validation that holds `path`, if one does."""
        for found in cls._at_and_above(storage.absolute(path)):
            if any(entry.folder != found.folder for entry in found.entries):
                return found.split_rules
        return None

    @classmethod
    def _at_and_above(cls, folder: str) -> Iterator["Submission"]:
        above = folder
        for _ in range(_DEEPEST_STAGE):
            try:
                found = cls.read(above)
            except GapsumError as error:
                if above != folder and isinstance(error.__cause__, PermissionError):
                    break  # Credentials often cover one prefix of a bucket.
                raise
            if found:
                yield found
            above = posixpath.dirname(above)
            if above.endswith(":"):  # Above a store's bucket.
                break

    def save(self) -> None:
        stages = list(map(formats.SUBMITTED_STAGE.dump, self.entries))
        contents = {"executor": self.executor, "stages": stages, "split_rules": self.split_rules}
        storage.write_json(storage.join(self.folder, JOBS_FOLDER, _FILE), formats.SUBMISSION.header | contents)

    def is_live(self) -> bool:
        return not set(self.states()).isdisjoint(LIVE)

    def states(self) -> list[State]:
        handles = [entry.handle for entry in self.entries if entry.handle is not None]
        if self.executor == "local":
            states = iter(_local_states(self.folder, handles))
        else:
            states = iter(executor_class(self.executor).states(handles) if handles else [])
        return ["finished" if entry.handle is None else next(states) for entry in self.entries]


def _with_password_of(folder: str, entry: Entry) -> Entry:
    """A stage's folder is stored redacted. Inside `folder`, it takes the password that was given for that."""
    stored_as = redacted(folder)
    if entry.folder is None or not f"{entry.folder}/".startswith(f"{stored_as}/"):
        return entry
    return replace(entry, folder=folder + entry.folder.removeprefix(stored_as))


def _local_states(folder: str, handles: Sequence[Handle]) -> list[State]:
    """A killed process could not write down that its stages will not go on."""
    live = is_owned(folder)
    return [handle["state"] if live or handle["state"] not in LIVE else "cancelled" for handle in handles]
