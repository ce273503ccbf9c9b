"""Decides whether a job may continue in a folder, and which of the folder's tars it keeps."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gapsum.io import storage
from gapsum.io.folder import require_same, require_unused
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from pretrain.sharding.journal import Journal
from pretrain.sharding.plan import Plan, Stamp, input_differences, sample_bytes_for, stamps_of
from pretrain.sharding.sources import group_of
from pretrain.shards.manifest import JOB_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER, Tar, read_manifest, tars_of
from pretrain.shards.tar import index_file, tar_file

_TAR_OR_INDEX = re.compile(r"((?:train|validation)-\d+-\d+)\.(?:tar|idx)")
_DIFFERENCES_SHOWN = 8


class FolderState:
    """Compares the folder with the job. Making one changes nothing, and raises if the job may not run there."""

    def __init__(self, folder: str, settings: Mapping[str, Any], plan: Plan) -> None:
        self._folder, self.journal = folder, Journal(folder)
        self._stored = stored = self.journal.job()
        files = [file for group in plan.groups for file in group]
        sample_bytes = stored["sample_bytes"] if stored else sample_bytes_for(files)
        self._job: dict[str, Any] = {
            "settings": settings,
            "tar_text_bytes": plan.tar_text_bytes,
            "held_out_interval": plan.held_out_interval,
            "group_lengths": [len(group) for group in plan.groups],
            "sample_bytes": sample_bytes,
            "files": stamps_of(files, _stamps(stored) if stored else [], sample_bytes),
        }
        # The groups whose work stays valid, if not all do.
        self._kept_groups: Collection[int] | None = None
        if stored is None:
            self._require_unused()
        elif self.journal.was_refused() and not self._holds_tars():
            self._kept_groups = ()
        else:
            require_same(folder, stored["settings"], settings)
            self._compare_input(stored)

    def is_finished(self) -> bool:
        if not storage.exists(storage.join(self._folder, MANIFEST_FILE)):
            return False
        manifest = read_manifest(self._folder)
        tars = list(tars_of(manifest))
        return (
            not self.journal.has_new_tars()
            and not self.journal.damaged()
            and all(storage.exists(storage.join(self._folder, name)) for name in manifest["files"])
            and len(self._intact(tars)) == len(tars)
        )

    def begin(self) -> dict[str, Tar]:
        """Clear what is damaged or out of date, record the job, and return the tars that are done."""
        if self._kept_groups is not None:
            self._keep_only(self._kept_groups)
        if damaged := self.journal.damaged():
            for name in damaged.intersection(storage.list_names(self._folder)):
                if _TAR_OR_INDEX.fullmatch(name):
                    storage.remove(storage.join(self._folder, name))
        self.journal.write_job(self._job)
        return {tar.name: tar for tar in self._intact(list(self.journal.tars().values()))}

    def clear(self) -> None:
        """Leave the folder as if no job had run."""
        self._keep_only(())
        for name in (TOKENIZER_FOLDER, JOB_FOLDER):
            storage.remove(storage.join(self._folder, name))

    def _require_unused(self) -> None:
        names = storage.list_names(self._folder)
        if MANIFEST_FILE in names and self._holds_tars():
            raise GapsumError(
                f"{self._folder} holds shards, but not the record of their input, {JOB_FOLDER}/job.json. "
                "They can be used as they are; to shard again, choose another --out."
            )
        # A job that was killed while it wrote job.json leaves a job folder with nothing else.
        just_begun = [name for name in names if not name.startswith(".")] == [JOB_FOLDER]
        require_unused(self.journal.folder if just_begun else self._folder, "a shard folder")

    def _holds_tars(self) -> bool:
        return any(map(_TAR_OR_INDEX.fullmatch, storage.list_names(self._folder)))

    def _compare_input(self, stored: Mapping[str, Any]) -> None:
        differences = input_differences(_stamps(stored), self._job["files"])
        if not differences:
            return
        if not (self.journal.was_refused() and self._still_has_read_files(stored)):
            lines = differences[:_DIFFERENCES_SHOWN]
            if len(differences) > len(lines):
                lines.append(f"and {len(differences) - len(lines):,} more")
            raise GapsumError(
                f"{self._folder} was made from other input:\n  "
                + "\n  ".join(lines)
                + "\nGive the same files to continue it, or choose another --out."
            )
        # The job stopped at a bad file, which has now been mended or taken away.
        same_cuts = all(stored[key] == self._job[key] for key in ("tar_text_bytes", "held_out_interval"))
        self._kept_groups = {
            number
            for number, (before, now) in enumerate(zip(_groups(stored), _groups(self._job), strict=False))
            if same_cuts and not input_differences(before, now)
        }

    def _still_has_read_files(self, stored: Mapping[str, Any]) -> bool:
        now, groups = {stamp.path: stamp for stamp in self._job["files"]}, _groups(stored)
        return not storage.exists(storage.join(self._folder, MANIFEST_FILE)) and all(
            stamp.path in now and stamp.same_content(now[stamp.path])
            for number in self.journal.read_groups()
            if number < len(groups)
            for stamp in groups[number]
        )

    def _keep_only(self, groups: Collection[int]) -> None:
        tars = self.journal.tars().values()
        kept = [tar for tar in tars if group_of(tar.name) in groups]
        if groups and len(kept) < len(tars):
            say(f"The input has changed, so {len(tars) - len(kept):,} of {len(tars):,} tars are made again.")
        self.journal.set_tars(kept)
        for number in self.journal.read_groups().difference(groups):
            self.journal.remove_group(number)
        for name in storage.list_names(self._folder):
            if (match := _TAR_OR_INDEX.fullmatch(name)) and group_of(match[1]) not in groups:
                storage.remove(storage.join(self._folder, name))

    def _intact(self, tars: Sequence[Tar]) -> list[Tar]:
        """Those whose files are there. On a store, a request for each size would take long; `verify` checks them."""
        names = set(storage.list_names(self._folder))
        present = [tar for tar in tars if tar_file(tar.name) in names and index_file(tar.name) in names]
        if storage.is_remote(self._folder):
            return present
        return [t for t in present if storage.size(storage.join(self._folder, tar_file(t.name))) == t.tar_bytes]


def _stamps(job: Mapping[str, Any]) -> list[Stamp]:
    return [Stamp(*row) for row in job["files"]]


def _groups(job: Mapping[str, Any]) -> list[list[Stamp]]:
    stamps = iter(_stamps(job))
    return [list(itertools.islice(stamps, length)) for length in job["group_lengths"]]
