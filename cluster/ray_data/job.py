"""Turns input files into a folder through workers, in such a way that a rerun does only what is missing.

`gapsum corpus` and `gapsum shard` are the two jobs of this kind. `ResumableJob.run` is the outline of both.
"""

import contextlib
import json
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeVar

from cluster.ray_data.inputs import InputPlan
from cluster.ray_data.job_record import JobRecord, Stamp, choose_sample_bytes, input_differences, stamp_files
from cluster.ray_data.workers import Workers
from gapsum.io import formats, storage
from gapsum.io.folder import own_folder, require_same_settings
from gapsum.records import CorpusFile, Rejected, announce_text_columns, open_stored
from gapsum.runtime.credentials import redact_values
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn

Result = TypeVar("Result")

MANIFEST_FILE = "manifest.json"
REJECTED_FILE = "rejected.jsonl"
_DIFFERENCES_SHOWN = 8


@dataclass(frozen=True)
class JobStart:
    """Holds the result of comparing a job with its folder: how its input is cut, and which work is kept."""

    plan: InputPlan
    # The record of this job, and the record that the folder holds, if any.
    record: JobRecord
    stored: JobRecord | None
    # Whether the folder was finished, so that the job only makes again what has been lost since.
    is_repair: bool = False
    input_has_changed: bool = False
    # The groups of files whose work is still valid. None means that all work is, including what follows the groups.
    kept_groups: set[int] | None = None


class ResumableJob(ABC, Generic[Result]):
    """Continues the work in a folder, and refuses other settings or other input than the folder was begun with.

    There is one exception. A job that stopped at bad input cannot go on until that is mended, removed, or read with
    the right `--encoding`. Then these may change, and the groups of files that are not affected keep their work.
    """

    FORMAT: ClassVar[formats.Format]
    KEYS: ClassVar[formats.Keys]
    # The places in the folder of the `JobRecord`, and of the note that the job stopped at bad input.
    RECORD_FILE: ClassVar[str]
    BAD_INPUT_FILE: ClassVar[str]

    def __init__(self, out: str, settings: Mapping[str, Any], files: Sequence[CorpusFile]) -> None:
        self.folder = storage.absolute(out)
        self.settings = settings
        self.files = files
        # `check` runs twice, and should hash the files once. The key is the size of the samples.
        self._stamp_cache: dict[int, list[Stamp]] = {}

    def path(self, name: str) -> str:
        """Return the path of a file in the job's folder."""
        return storage.join(self.folder, name)

    def has_manifest(self) -> bool:
        """Return whether the job was once finished."""
        return storage.exists(self.path(MANIFEST_FILE))

    def run(self, workers: Workers) -> None:
        """Own the folder, discard the work that is out of date, do what is missing, and write the manifest."""
        with own_folder(self.folder):
            start = self.check()  # Another job may have owned the folder since the caller's check.
            start = self._exclude_groups_to_read_again(start)
            self._announce_text_columns(start)

            # The record is written after the old work is gone. After a kill in between, the next start discards again.
            self._prepare(start)
            self._write_record(start)
            storage.remove(self.path(self.BAD_INPUT_FILE))

            with contextlib.closing(workers), self._noting_bad_input():
                result = self._work(start.plan, workers)
            self._finish(start.plan, result)

    def check(self) -> JobStart:
        """Compare the job with its folder, and raise if it may not run there. This changes nothing."""
        stored = self._read_record()
        if stored is None:
            self._require_unused()
            return self._plan_start(self.files, None)
        stopped_at_bad_input = storage.exists(self.path(self.BAD_INPUT_FILE))
        if stopped_at_bad_input and self._may_start_over():
            return replace(self._plan_start(self.files, stored), kept_groups=set())

        is_repair = self.has_manifest()
        may_be_mended = stopped_at_bad_input and not is_repair
        # A job under other rules had no `--encoding`, so the flag may be added to continue it.
        self._require_same_settings(stored, encoding_may_change=may_be_mended or stored.has_other_rules)

        # Files that the job skipped when it began do not count as other input. Only an unfinished job adds them.
        skipped_paths = stored.skipped_paths(self.files)
        files = [file for file in self.files if file.path not in skipped_paths] if is_repair else self.files
        start = replace(self._plan_start(files, stored), is_repair=is_repair)
        stamps = start.record.stamps
        if not input_differences(stored.stamps, stamps):
            return start
        differences = input_differences(stored.stamps, [stamp for stamp in stamps if stamp.path not in skipped_paths])
        input_may_change = may_be_mended and self._may_change_input(start)
        if differences and not input_may_change:
            raise self._other_input_error(differences)
        return replace(start, input_has_changed=True, kept_groups=stored.unchanged_groups(start.record))

    def _read_record(self) -> JobRecord | None:
        """Return the record that the folder holds, or None if no job has begun there."""
        path = self.path(self.RECORD_FILE)
        if not storage.exists(path):
            return None
        values: dict[str, Any] = self.KEYS.load(dict, self.FORMAT.read(path))
        values["stamps"] = [Stamp(*row) for row in redact_values(values["stamps"])]
        return JobRecord(**values)

    def _write_record(self, start: JobStart) -> None:
        record = start.record
        if start.stored and start.is_repair:  # The stored record still describes the groups that a repair leaves alone.
            record = replace(start.stored, stamps=record.stamps)
        storage.write_json(self.path(self.RECORD_FILE), self.FORMAT.header | self.KEYS.dump(record), indent=None)

    def _plan_start(self, files: Sequence[CorpusFile], stored: JobRecord | None) -> JobStart:
        """Cut the files into work and stamp them, in the same way as the `stored` record did if there is one."""
        if stored:
            files = stored.restore_guessed_sizes(files)
            sample_bytes, stored_stamps = stored.sample_bytes, stored.stamps
        else:
            sample_bytes, stored_stamps = choose_sample_bytes(len(files)), []
        stamps = stamp_files(files, stored_stamps + self._stamp_cache.get(sample_bytes, []), sample_bytes)
        self._stamp_cache[sample_bytes] = stamps
        plan = self._plan(files, stored)
        record = JobRecord(
            settings=self.settings,
            stamps=stamps,
            sample_bytes=sample_bytes,
            group_lengths=[len(group) for group in plan.groups],
            batch_bytes=plan.batch_bytes,
            held_out_interval=plan.held_out_interval,
        )
        return JobStart(plan, record, stored)

    def _require_same_settings(self, stored: JobRecord, *, encoding_may_change: bool) -> None:
        """Raise if a setting differs from the one that the folder was begun with."""
        settings = dict(self.settings)
        if encoding_may_change:
            del settings["encoding"]
        require_same_settings(self.folder, stored.settings, settings)

    def _other_input_error(self, differences: list[str]) -> GapsumError:
        lines = differences[:_DIFFERENCES_SHOWN]
        if len(differences) > len(lines):
            lines.append(f"and {len(differences) - len(lines):,} more")
        return GapsumError(
            f"{self.folder} was made from other input:\n  "
            + "\n  ".join(lines)
            + "\nGive the same files to continue it, or choose another --out."
        )

    def _exclude_groups_to_read_again(self, start: JobStart) -> JobStart:
        """If the rules for reading or the encoding have changed, keep only the work that is still valid, and say so."""
        stored, plan, encoding = start.stored, start.plan, self.settings["encoding"]
        if stored is None or (not stored.has_other_rules and stored.settings["encoding"] == encoding):
            return start
        all_groups, complete_groups = set(range(len(plan.groups))), self._complete_groups()
        kept_groups = all_groups & (complete_groups | self._begun_groups())
        if start.kept_groups is not None:
            kept_groups &= start.kept_groups
        for group in sorted(kept_groups):
            is_complete = group in complete_groups
            if is_complete and start.is_repair:  # A repair changes the folder as little as it can.
                continue
            if not all(stored.work_is_valid(path, encoding, is_complete=is_complete) for path in plan.paths(group)):
                kept_groups.remove(group)
        if kept_groups == all_groups:
            return start

        kept_files = sum(len(plan.groups[group]) for group in kept_groups)
        cause = "under other rules for reading files" if stored.has_other_rules else "with another --encoding"
        say(
            f"{self.folder} was begun {cause}. The work on {kept_files:,} of {len(plan.files):,} input files is kept, "
            f"and the others are read again, with --encoding {encoding}."
        )
        return replace(start, kept_groups=kept_groups)

    def _announce_text_columns(self, start: JobStart) -> None:
        """Say which columns are read, since the readers' own messages do not reach the user."""
        paths = [file.path for file in start.plan.files]
        if start.stored is None:  # The command has tried a new job's first file already.
            paths = paths[1:]
        announce_text_columns(paths, self.settings["text_field"], encoding=self.settings["encoding"])

    @contextlib.contextmanager
    def _noting_bad_input(self) -> Iterator[None]:
        """Leave a note in the folder if the block fails on bad input, as opposed to a passing fault or a stop."""
        try:
            yield
        except GapsumError as error:
            if error.exit_code == GapsumError.exit_code:
                storage.write_json(self.path(self.BAD_INPUT_FILE), {"message": str(error)}, indent=None)
            raise

    def _write_rejected(self, entries: Iterable[Mapping[str, Any]]) -> int:
        """Write the list of bad records, and return their number."""
        count = 0
        with storage.writing(self.path(REJECTED_FILE)) as file:
            for entry in entries:
                file.write(json.dumps(redact_values(entry)).encode() + b"\n")
                count += 1
        return count

    # Each job fills in the methods below.

    @abstractmethod
    def _require_unused(self) -> None:
        """Raise if the folder, which has no record, holds someone's files."""

    @abstractmethod
    def _plan(self, files: Sequence[CorpusFile], stored: JobRecord | None) -> InputPlan:
        """Decide how the files are cut into work."""

    @abstractmethod
    def _begun_groups(self) -> set[int]:
        """Return the groups of files that have at least one finished batch."""

    @abstractmethod
    def _complete_groups(self) -> set[int]:
        """Return the groups of files that were read to their end, and have no unfinished batch."""

    @abstractmethod
    def _prepare(self, start: JobStart) -> None:
        """Discard the work that is damaged or not among the kept groups. This must be safe to repeat after a kill."""

    @abstractmethod
    def _work(self, plan: InputPlan, workers: Workers) -> Result:
        """Do what is missing, and return what `_finish` needs."""

    @abstractmethod
    def _finish(self, plan: InputPlan, result: Result) -> None:
        """Write the manifest. If nothing has come of the input, free the folder and raise instead."""

    def _may_start_over(self) -> bool:
        """Return whether, after a stop at bad input, even other settings may take over the folder."""
        return False

    def _may_change_input(self, start: JobStart) -> bool:
        """Return whether, after a stop at bad input, this job's files may take the place of the stored ones."""
        return True


def require_visible(folder: str, name: str) -> None:
    """Raise if this worker's machine cannot see `name`, which the job has put into the folder."""
    if not storage.exists(storage.join(folder, name)):
        raise GapsumError(
            f"The machine {socket.gethostname()} cannot see {folder}. "
            "On a cluster, give an --out on a shared file system or an object store."
        )


def warn_of_rejected(count: int, out: str) -> None:
    """Warn if the job in `out` has skipped any bad records, and quote the first, whose reason may name a remedy."""
    if not count:
        return
    path = storage.join(out, REJECTED_FILE)
    with open_stored(path) as file:
        first = formats.REJECTED.load(Rejected, json.loads(file.readline()))
    warn(f"Bad records skipped: {count:,}. They are listed in {path}. The first: {first.error()}")
