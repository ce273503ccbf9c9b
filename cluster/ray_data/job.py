"""The resumable job: from input files to a folder, through workers, so that a rerun does only what is missing."""

import contextlib
import functools
import itertools
import json
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cluster.ray_data.inputs import (
    InputPlan,
    Stamp,
    input_differences,
    most_readers,
    sample_bytes_for,
    stamps_of,
    with_stored_sizes,
)
from gapsum.io import formats, storage
from gapsum.io.folder import owned, require_same
from gapsum.records import (
    READING,
    CorpusFile,
    has_maildir_name,
    is_mail_file,
    may_have_other_records,
    name_text_columns,
)
from gapsum.runtime.credentials import redacted_values
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.text.rules import TEXT_RULES

REJECTED_FILE = "rejected.jsonl"
_DIFFERENCES_SHOWN = 8

# Runs each batch of some sources through a worker, in any order, and yields the results.
Run = Callable[[Sequence[Iterable[Any]]], Iterable[Any]]
# Starts the workers. It is called as `ray_pipeline` is, without what `on_ray` gives it.
Pipeline = Callable[..., contextlib.AbstractContextManager[Run]]


def on_ray(workers: int | None, address: str | None, stall_minutes: float | None) -> Pipeline:
    from cluster.ray_data.pipeline import ray_pipeline

    return functools.partial(ray_pipeline, workers=workers, address=address, stall_minutes=stall_minutes)


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """What a folder was begun with: the settings that decide the result, the input, and its `InputPlan`."""

    settings: Mapping[str, Any]
    stamps: list[Stamp]
    sample_bytes: int
    group_lengths: list[int]
    batch_bytes: int
    held_out_interval: int | None = None
    reading: int = READING

    def groups(self) -> list[list[Stamp]]:
        stamps = iter(self.stamps)
        return [list(itertools.islice(stamps, length)) for length in self.group_lengths]

    def unchanged_groups(self, now: "JobRecord") -> set[int]:
        if (self.batch_bytes, self.held_out_interval) != (now.batch_bytes, now.held_out_interval):
            return set()
        pairs = zip(self.groups(), now.groups(), strict=False)
        return {number for number, pair in enumerate(pairs) if not input_differences(*pair)}


class ResumableJob(ABC):
    """Making one compares the folder with the job. That changes nothing, and raises if the job may not run there.

    Other settings and other input are refused. But a job that stopped at bad input cannot go on until that is mended
    or taken away, so then the input may change, and the groups of files that are still the same keep their work.
    """

    FORMAT: ClassVar[formats.Format]
    KEYS: ClassVar[formats.Keys]
    # Within the folder: the `JobRecord`, and the note that the job stopped at bad input.
    RECORD_FILE: ClassVar[str]
    REFUSAL_FILE: ClassVar[str]

    def __init__(self, out: str, settings: Mapping[str, Any], files: Sequence[CorpusFile]) -> None:
        self.folder, self.settings, self.files = storage.absolute(out), settings, files
        # The stamps that were taken, by the size of their samples.
        self._stamps: dict[int, list[Stamp]] = {}
        self._compare()

    @classmethod
    def text_rules(cls, out: str) -> int:
        """Those that the folder was begun with, so that it never holds the work of two sets of rules."""
        path = storage.join(storage.absolute(out), cls.RECORD_FILE)
        return cls.FORMAT.read(path)["settings"]["text_rules"] if storage.exists(path) else TEXT_RULES

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def run(self, pipeline: Pipeline) -> None:
        with owned(self.folder), contextlib.ExitStack() as stack:
            record, kept_groups = self._compare()  # Anew, since another job may have owned the folder in between.
            if self.reading != READING:
                say(f"{self.folder} goes on reading its input as the earlier gapsum did that began it.")
            if self.stored and self.stored.reading == 2:
                kept_groups = self._read_alike(kept_groups)
            # A new job's first file has been tried already.
            paths = [file.path for file in self.files[self.stored is None :]]
            name_text_columns(paths, self.settings.get("text_field"), self.reading)
            self._prepare(kept_groups)
            storage.write_json(self.path(self.RECORD_FILE), self.FORMAT.header | self.KEYS.dump(record), indent=None)
            storage.remove(self.path(self.REFUSAL_FILE))
            pipeline = functools.partial(pipeline, most_readers=most_readers(self.files))
            # Started when first needed: a job that lacks only its manifest needs no workers.
            started = functools.cache(lambda: stack.enter_context(self._workers(pipeline)))
            try:
                self._work(lambda sources: started()(sources) if sources else ())
            except GapsumError as error:
                if error.exit_code == GapsumError.exit_code:
                    storage.write_json(self.path(self.REFUSAL_FILE), {"message": str(error)}, indent=None)
                raise
            stack.close()
            self._finish()

    def _compare(self) -> tuple[JobRecord, Collection[int] | None]:
        """Sets `stored`, `plan` and `reading`. Returns the job's record, and the groups that stay valid if not all."""
        self.stored = stored = self._read_record()
        if stored and stored.reading == 1 and len(self.files) > len(stored.stamps):  # It passed over a folder's mail.
            self.files = [file for file in self.files if not is_mail_file(file.path)] or self.files
        self.files = with_stored_sizes(self.files, stored.stamps if stored else ())
        self.plan = plan = self._planned()
        sample_bytes = stored.sample_bytes if stored else sample_bytes_for(len(self.files))
        earlier = [*(stored.stamps if stored else ()), *self._stamps.get(sample_bytes, ())]
        self._stamps[sample_bytes] = stamps = stamps_of(self.files, earlier, sample_bytes)
        refused = stored is not None and storage.exists(self.path(self.REFUSAL_FILE))
        begins_anew = refused and self._may_begin_anew()
        self.reading = 1 if stored and stored.reading == 1 and not begins_anew else READING
        record = JobRecord(
            settings=self.settings,
            stamps=stamps,
            sample_bytes=sample_bytes,
            group_lengths=[len(group) for group in plan.groups],
            batch_bytes=plan.batch_bytes,
            held_out_interval=plan.held_out_interval,
            reading=self.reading,
        )
        if stored is None:
            self._require_unused()
            return record, None
        if begins_anew:
            return record, ()
        require_same(self.folder, stored.settings, self.settings)
        if not (lines := input_differences(stored.stamps, stamps)):
            return record, None
        without_maildirs = [stamp for stamp in stamps if not has_maildir_name(stamp.path)]
        if stored.reading == 2 and not input_differences(stored.stamps, without_maildirs):  # It passed over these.
            return record, stored.unchanged_groups(record)
        if refused and self._may_change_input(stored, stamps):
            return record, stored.unchanged_groups(record)
        if len(lines) > _DIFFERENCES_SHOWN:
            lines[_DIFFERENCES_SHOWN:] = [f"and {len(lines) - _DIFFERENCES_SHOWN:,} more"]
        raise GapsumError(
            f"{self.folder} was made from other input:\n  "
            + "\n  ".join(lines)
            + "\nGive the same files to continue it, or choose another --out."
        )

    def _read_alike(self, kept_groups: Collection[int] | None) -> Collection[int] | None:
        """Narrow the groups that stay valid to those whose files give the same records as when the job began.

        Batches are cut by size, so going on in a file that now gives other text would lose or double documents.
        """
        groups = range(len(self.plan.groups))
        has_changed = functools.partial(may_have_other_records, text_field=self.settings.get("text_field"))
        changed = {group for group in groups if any(map(has_changed, self.plan.paths(group)))}
        if not changed:
            return kept_groups
        say(f"An earlier gapsum began {self.folder}, and read mail and tables otherwise. Those files are read again.")
        return set(groups if kept_groups is None else kept_groups) - changed

    def _read_record(self) -> JobRecord | None:
        if not storage.exists(path := self.path(self.RECORD_FILE)):
            return None
        values: dict[str, Any] = self.KEYS.load(dict, self.FORMAT.read(path))
        values["stamps"] = [Stamp(*row) for row in redacted_values(values["stamps"])]
        values["sample_bytes"] = values["sample_bytes"] or sample_bytes_for(len(values["stamps"]))
        return JobRecord(**values)

    def _write_rejected(self, entries: Iterable[Mapping[str, Any]]) -> int:
        """Returns their number."""
        count = 0
        with storage.writing(self.path(REJECTED_FILE)) as file:
            for entry in entries:
                file.write(json.dumps(redacted_values(entry)).encode() + b"\n")
                count += 1
        return count

    def _may_begin_anew(self) -> bool:
        """After bad input: whether even other settings may take the folder."""
        return False

    def _may_change_input(self, stored: JobRecord, stamps: Sequence[Stamp]) -> bool:
        """After bad input: whether these files may take the place of the stored ones."""
        return True

    @abstractmethod
    def _planned(self) -> InputPlan: ...

    @abstractmethod
    def _require_unused(self) -> None:
        """For a folder without a record."""

    @abstractmethod
    def _prepare(self, kept_groups: Collection[int] | None) -> None:
        """Clear what is out of date, before the record says that the folder fits this job."""

    @abstractmethod
    def _workers(self, pipeline: Pipeline) -> contextlib.AbstractContextManager[Run]: ...

    @abstractmethod
    def _work(self, run: Run) -> None:
        """Do what is missing. An error of bad input here counts as a refusal."""

    @abstractmethod
    def _finish(self) -> None:
        """Write the manifest, or free the folder and raise if nothing has come of the input."""


def require_visible(folder: str, name: str) -> None:
    """For a new worker. `name` is something that the job has put into the folder."""
    if not storage.exists(storage.join(folder, name)):
        raise GapsumError(
            f"The machine {socket.gethostname()} cannot see {folder}. "
            "On a cluster, give an --out on a shared file system or an object store."
        )


def warn_of_rejected(count: int, out: str) -> None:
    if count:
        warn(f"Bad records skipped: {count:,}. They are listed in {storage.join(out, REJECTED_FILE)}.")
