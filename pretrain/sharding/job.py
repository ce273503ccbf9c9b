"""Runs a sharding job in its folder: first the input files, then the held-out documents, and then the manifest."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cluster.ray_data.inputs import InputPlan, plan_input
from cluster.ray_data.job import REJECTED_FILE, JobStart, ResumableJob
from cluster.ray_data.job_record import JobRecord
from cluster.ray_data.workers import Workers, WorkerSpec
from gapsum.io import formats, storage
from gapsum.io.folder import require_unused_folder
from gapsum.records import CorpusFile
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say, warn
from pretrain.sharding.journal import Journal, group_of, split_of
from pretrain.sharding.sources import FileSource, GroupProgress, HeldOutSource
from pretrain.sharding.worker import TarMaker
from pretrain.shards.manifest import (
    JOB_FOLDER,
    SPLITS,
    TOKENIZER_FOLDER,
    Tar,
    list_tars,
    read_manifest,
    sha256_of,
    write_manifest,
)
from tokenizer.stock import AnyTokenizer

VALIDATION_BYTES = 8 << 20
# These two serve only the progress bar, which counts the input as stored while the workers count text.
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".parquet")
_USUAL_COMPRESSION_RATIO = 2.6

TarsByName = dict[str, Tar]


class ShardJob(ResumableJob[TarsByName]):
    """Makes the tars of each group of files, and then those of one more group, which has the held-out documents."""

    FORMAT = formats.SHARD_JOB
    KEYS = formats.SHARD_JOB_RECORD
    RECORD_FILE = f"{JOB_FOLDER}/job.json"
    BAD_INPUT_FILE = f"{JOB_FOLDER}/refused.json"

    def __init__(
        self,
        out: str,
        settings: Mapping[str, Any],
        files: list[CorpusFile],
        tokenizer: AnyTokenizer,
        scorer: str | None,
    ) -> None:
        super().__init__(out, settings, files)
        self._journal = Journal(self.folder)
        self._tokenizer = tokenizer
        self._scorer = scorer

    def is_finished(self) -> bool:
        """Return whether the folder has an up-to-date manifest, and every file that the manifest lists."""
        if not self.has_manifest():
            return False
        manifest = read_manifest(self.folder)
        tars = list(list_tars(manifest))
        return (
            not self._journal.has_new_tars()
            and not self._journal.damaged_files()
            and all(storage.exists(self.path(name)) for name in manifest["files"])
            and len(self._journal.intact_tars(tars)) == len(tars)
        )

    def _require_unused(self) -> None:
        if self.has_manifest() and self._journal.has_tar_files():
            raise GapsumError(
                f"{self.folder} holds shards, but not the record of their input, {self.RECORD_FILE}. "
                "They can be used as they are; to shard again, choose another --out."
            )
        # A job that was killed while it wrote its record leaves a journal folder and nothing else.
        visible_names = [name for name in storage.list_names(self.folder) if not name.startswith(".")]
        require_unused_folder(self._journal.folder if visible_names == [JOB_FOLDER] else self.folder, "a shard folder")

    def _may_start_over(self) -> bool:
        return not self._journal.has_tar_files()

    def _may_change_input(self, start: JobStart) -> bool:
        """Allow no change to files that were read to their end, since these cannot have been at fault."""
        assert start.stored is not None
        current = {stamp.path: stamp for stamp in start.record.stamps}
        groups_read = self._journal.groups_read()
        return all(
            stamp.path in current and stamp.same_content(current[stamp.path])
            for group, stamps in enumerate(start.stored.groups())
            if group in groups_read
            for stamp in stamps
        )

    def _begun_groups(self) -> set[int]:
        return {group_of(name) for name in self._journal.finished_tars() if name.startswith("train-")}

    def _complete_groups(self) -> set[int]:
        groups = self._progress_of(self._journal.groups_read(), self._journal.finished_tars())
        return {progress.group for progress in groups if progress.is_complete}

    def _plan(self, files: Sequence[CorpusFile], stored: JobRecord | None) -> InputPlan:
        megabytes = self.settings["tar_text_mb"]
        batch_bytes = None if megabytes is None else max(round(megabytes * 1e6), 1)
        return plan_input(files, batch_bytes, VALIDATION_BYTES)

    def _prepare(self, start: JobStart) -> None:
        if start.kept_groups is not None:
            if start.input_has_changed:
                tars = self._journal.finished_tars()
                discarded = sum(group_of(name) not in start.kept_groups for name in tars)
                if discarded:
                    say(f"The input has changed, so {discarded:,} of {len(tars):,} tars are made again.")
            # The held-out group is never among the kept ones, since it depends on all others.
            self._journal.keep_only(start.kept_groups)
        self._journal.remove_damaged_tars()

    def _work(self, plan: InputPlan, workers: Workers) -> TarsByName:
        self._tokenizer.save(self.path(TOKENIZER_FOLDER))
        spec = WorkerSpec(
            make_worker=functools.partial(TarMaker, self.folder, self.settings, self._scorer),
            batch_bytes=plan.batch_bytes,
            expected_batches=plan.input_bytes // plan.batch_bytes,
            max_readers=plan.max_readers,
        )
        tars = self._journal.finished_tars()

        file_sources = self._file_sources(plan, tars)
        if file_sources:
            if tars:
                say(f"Continuing {self.folder}: {len(tars):,} tars are done.")
            open_groups = {source.progress.group for source in file_sources}
            tars |= _collect_with_progress(workers.run(spec, file_sources), plan, tars, open_groups)

        held_out_source = self._held_out_source(plan, tars)
        if not held_out_source.progress.is_complete:
            tars |= {tar.name: tar for tar in workers.run(spec, [held_out_source])}
        return tars

    def _file_sources(self, plan: InputPlan, tars: TarsByName) -> list[FileSource]:
        """Return a source for each group of files that has work left."""
        assert plan.held_out_interval is not None
        return [
            FileSource(
                progress=progress,
                journal=self._journal,
                tar_text_bytes=plan.batch_bytes,
                paths=plan.paths(progress.group),
                text_field=self.settings["text_field"],
                encoding=self.settings["encoding"],
                held_out_interval=plan.held_out_interval,
            )
            for progress in self._progress_of(range(len(plan.groups)), tars)
            if not progress.is_complete
        ]

    def _held_out_source(self, plan: InputPlan, tars: TarsByName) -> HeldOutSource:
        """Return the source of the last group, once the tars of all groups of files are finished."""
        held_out_group = len(plan.groups)
        (progress,) = self._progress_of([held_out_group], tars)
        training_documents = sum(tar.documents for tar in tars.values() if group_of(tar.name) < held_out_group)
        # This keeps validation at or below 1% of all documents, whatever becomes of the other candidates.
        max_validation_documents = training_documents // 99
        return HeldOutSource(progress, self._journal, plan.batch_bytes, max_validation_documents)

    def _progress_of(self, groups: Iterable[int], tars: TarsByName) -> Iterator[GroupProgress]:
        """Yield how far each of the groups has come, given the finished tars."""
        tars_by_group = group_by(tars, group_of)
        groups_read = self._journal.groups_read()
        for group in groups:
            finished = frozenset(tars_by_group.get(group, ()))
            missing_count = None
            if group in groups_read:
                missing_count = len(set(self._journal.group(group).tars) - finished)
            yield GroupProgress(group, finished, missing_count)

    def _finish(self, plan: InputPlan, result: TarsByName) -> None:
        if not any(tar.examples for tar in result.values()):
            self._free_folder()
            others = " or the other input files" if len(plan.files) > 1 else ""
            raise GapsumError(
                f"There is no text in {plan.files[0].path}{others}: "
                "every record is empty. If the text is in another column, name it with --text-field."
            )
        tars: list[Tar] = []

        def rejected_entries() -> Iterator[dict[str, Any]]:
            """Read one group at a time, since the bad records may not fit in memory. Also put the tars in order."""
            for group in range(len(plan.groups) + 1):
                record = self._journal.group(group)
                tars.extend(result[name] for name in record.tars)
                yield from record.rejected

        rejected_count = self._write_rejected(rejected_entries())
        storage.remove_partial_files(self.folder)
        storage.remove_partial_files(self.path(TOKENIZER_FOLDER))
        self._journal.remove_partial_files()

        earlier_fingerprint = self._manifest_fingerprint()
        tars_by_split = {split: [tar for tar in tars if split_of(tar.name) == split] for split in SPLITS}
        write_manifest(self.folder, self._description(plan, rejected_count), tars_by_split)
        self._journal.set_tars(tars)
        self._journal.set_damaged_files([])
        if earlier_fingerprint is not None and earlier_fingerprint != self._manifest_fingerprint():
            warn(
                "The rebuilt tars differ from the lost ones, so the input, gapsum or a library has changed. "
                "Training will take these for other shards."
            )

    def _free_folder(self) -> None:
        """Leave the folder as if no job had run."""
        self._journal.keep_only(())
        storage.remove(self.path(TOKENIZER_FOLDER))
        storage.remove(self._journal.folder)

    def _description(self, plan: InputPlan, rejected_count: int) -> dict[str, Any]:
        """Return what the manifest says besides the tars."""
        tokenizer_files = storage.list_names(self.path(TOKENIZER_FOLDER))
        files = [REJECTED_FILE, *(f"{TOKENIZER_FOLDER}/{name}" for name in tokenizer_files)]
        return {
            "settings": {name: value for name, value in self.settings.items() if name != "tokenizer"},
            "tokenizer": {"fingerprint": self._tokenizer.fingerprint, "size": self._tokenizer.size},
            "input": {"files": len(plan.files), "bytes": plan.input_bytes, "rejected_records": rejected_count},
            "files": {name: sha256_of(self.path(name)) for name in files},
        }

    def _manifest_fingerprint(self) -> str | None:
        """Return the fingerprint in the folder's manifest, or None if there is no manifest."""
        return read_manifest(self.folder)["fingerprint"] if self.has_manifest() else None


def language_of_job(out: str) -> str | None:
    """Return the language of the job in `out`, or None if there is none or it stopped at bad input before any tar."""
    record = storage.join(out, ShardJob.RECORD_FILE)
    if not storage.exists(record):
        return None
    stopped_at_bad_input = storage.exists(storage.join(out, ShardJob.BAD_INPUT_FILE))
    if stopped_at_bad_input and not Journal(storage.absolute(out)).has_tar_files():
        return None
    return formats.SHARD_JOB.read(record)["settings"]["language"]


def _collect_with_progress(
    new_tars: Iterable[Tar], plan: InputPlan, earlier_tars: TarsByName, open_groups: set[int]
) -> TarsByName:
    """Return the new tars by name, and show a progress bar over the stored input while they arrive."""
    group_bytes = [sum(file.size for file in group) for group in plan.groups]
    text_bytes: Counter[int] = Counter()
    for tar in earlier_tars.values():
        text_bytes[group_of(tar.name)] += tar.text_bytes

    def megabytes_done(group: int) -> float:
        """Estimate how much of a group's stored input is done."""
        if group not in open_groups:
            return group_bytes[group] / 1e6
        is_compressed = plan.groups[group][0].path.endswith(_COMPRESSED_SUFFIXES)
        compression = _USUAL_COMPRESSION_RATIO if is_compressed else 1
        return min(text_bytes[group] / compression, group_bytes[group]) / 1e6

    collected = {}
    examples = sum(tar.examples for tar in earlier_tars.values())
    total = sum(group_bytes) / 1e6
    done = sum(megabytes_done(group) for group in range(len(plan.groups)))
    with Progress("Sharding", total, "MB", done=done) as progress:
        for tar in new_tars:
            collected[tar.name] = tar
            group = group_of(tar.name)
            before = megabytes_done(group)
            text_bytes[group] += tar.text_bytes
            examples += tar.examples
            progress.advance(megabytes_done(group) - before, f"{examples:,} examples")
        progress.update(total, f"{examples:,} examples")
    return collected
