"""Runs a sharding job in its folder: the input files, then the held-out documents, then the manifest."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from cluster.ray_data.inputs import InputPlan, Stamp, plan_for
from cluster.ray_data.job import REJECTED_FILE, JobRecord, Pipeline, ResumableJob, Run
from gapsum.io import formats, storage
from gapsum.records import CorpusFile
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say, warn
from pretrain.sharding.sources import FileSource, HeldOutSource, group_of, split_of
from pretrain.sharding.state import FolderState
from pretrain.sharding.worker import TarMaker
from pretrain.shards.manifest import JOB_FOLDER, SPLITS, TOKENIZER_FOLDER, Tar, read_manifest, sha256_of, write_manifest
from tokenizer.stock import AnyTokenizer

VALIDATION_BYTES = 8 << 20
# Only for the progress bar, which counts the input as stored while the workers count text.
_COMPRESSED_ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".parquet")
_USUAL_COMPRESSION = 2.6


class ShardJob(ResumableJob):
    FORMAT, KEYS = formats.SHARD_JOB, formats.SHARD_JOB_RECORD
    RECORD_FILE, REFUSAL_FILE = f"{JOB_FOLDER}/job.json", f"{JOB_FOLDER}/refused.json"

    def __init__(
        self,
        out: str,
        settings: Mapping[str, Any],
        files: list[CorpusFile],
        tokenizer: AnyTokenizer,
        scorer: str | None,
    ) -> None:
        self.state = FolderState(storage.absolute(out))
        self._journal, self._tokenizer, self._scorer = self.state.journal, tokenizer, scorer
        self._input_bytes = sum(file.size for file in files)
        super().__init__(out, settings, files)

    def _planned(self) -> InputPlan:
        megabytes = self.settings["tar_text_mb"]
        return plan_for(self.files, megabytes and max(round(megabytes * 1e6), 1), VALIDATION_BYTES)

    def _require_unused(self) -> None:
        self.state.require_unused()

    def _may_begin_anew(self) -> bool:
        return not self.state.holds_tars()

    def _may_change_input(self, stored: JobRecord, stamps: Sequence[Stamp]) -> bool:
        """Not the files that were read to their end, which cannot have been at fault."""
        now, groups = {stamp.path: stamp for stamp in stamps}, stored.groups()
        return not self.state.has_manifest() and all(
            stamp.path in now and stamp.same_content(now[stamp.path])
            for number in self._journal.read_groups()
            if number < len(groups)
            for stamp in groups[number]
        )

    def _prepare(self, kept_groups: Collection[int] | None) -> None:
        self._tars = self.state.keep_valid(kept_groups)

    def _workers(self, pipeline: Pipeline) -> AbstractContextManager[Run]:
        make_worker, size = functools.partial(TarMaker, self.folder, self.settings, self._scorer), self.plan.batch_bytes
        return pipeline(make_worker, batch_bytes=size, expected_batches=self._input_bytes // size)

    def _work(self, run: Run) -> None:
        self._tokenizer.save(self.path(TOKENIZER_FOLDER))
        plan, held_out_group = self.plan, len(self.plan.groups)
        assert plan.held_out_interval
        sources = [
            FileSource(
                **rest,
                paths=plan.paths(rest["group"]),
                text_field=self.settings["text_field"],
                reading=self.reading,
                held_out_interval=plan.held_out_interval,
            )
            for rest in self._unfinished(range(held_out_group))
        ]
        if sources:
            if self._tars:
                say(f"Continuing {self.folder}: {len(self._tars):,} tars are done.")
            self._collect(run(sources), {source.group for source in sources})
        # v <= (train + v) / 100, whatever becomes of the other candidates.
        most = sum(tar.documents for tar in self._tars.values() if group_of(tar.name) < held_out_group) // 99
        for rest in self._unfinished([held_out_group]):
            self._tars |= {tar.name: tar for tar in run([HeldOutSource(**rest, most_validation_documents=most)])}

    def _unfinished(self, groups: Iterable[int]) -> list[dict[str, Any]]:
        """The fields of a `Source` for each of the groups that has work left."""
        done = defaultdict(set)
        for name in self._tars:
            done[group_of(name)].add(name)
        read, unfinished = self._journal.read_groups(), []
        common = {"journal": self._journal, "tar_text_bytes": self.plan.batch_bytes}
        for group in groups:
            missing = len(set(self._journal.group(group).tars) - done[group]) if group in read else None
            if missing != 0:
                unfinished.append(common | {"group": group, "done": frozenset(done[group]), "missing": missing})
        return unfinished

    def _collect(self, tars: Iterable[Tar], open_groups: set[int]) -> None:
        groups = self.plan.groups
        sizes = [sum(file.size for file in group) for group in groups]
        text: Counter[int] = Counter()
        for tar in self._tars.values():
            text[group_of(tar.name)] += tar.text_bytes

        def megabytes_done(group: int) -> float:
            compression = _USUAL_COMPRESSION if groups[group][0].path.endswith(_COMPRESSED_ENDINGS) else 1
            return (min(text[group] / compression, sizes[group]) if group in open_groups else sizes[group]) / 1e6

        examples = sum(tar.examples for tar in self._tars.values())
        with Progress("Sharding", sum(sizes) / 1e6, "MB", done=sum(map(megabytes_done, range(len(groups))))) as bar:
            for tar in tars:
                self._tars[tar.name] = tar
                group = group_of(tar.name)
                before = megabytes_done(group)
                text[group] += tar.text_bytes
                examples += tar.examples
                bar.advance(megabytes_done(group) - before, f"{examples:,} examples")
            bar.update(sum(sizes) / 1e6, f"{examples:,} examples")

    def _finish(self) -> None:
        if not any(tar.examples for tar in self._tars.values()):
            self.state.clear()
            raise GapsumError(
                f"There is no text in {self.files[0].path}{' or the other input files' * (len(self.files) > 1)}: "
                "every record is empty. If the text is in another column, name it with --text-field."
            )
        names: list[str] = []

        def rejected_entries() -> Iterator[dict[str, Any]]:
            """One group at a time, since there may be more than fit in memory."""
            for record in map(self._journal.group, range(len(self.plan.groups) + 1)):
                names.extend(record.tars)
                yield from record.rejected

        rejected = self._write_rejected(rejected_entries())
        tokenizer_folder = self.path(TOKENIZER_FOLDER)
        for folder in (self.folder, tokenizer_folder):
            storage.remove_partial_files(folder)
        self._journal.remove_partial_files()
        files = [REJECTED_FILE, *(f"{TOKENIZER_FOLDER}/{name}" for name in storage.list_names(tokenizer_folder))]
        description = {
            "settings": {name: value for name, value in self.settings.items() if name != "tokenizer"},
            "tokenizer": {"fingerprint": self._tokenizer.fingerprint, "size": self._tokenizer.size},
            "input": {"files": len(self.files), "bytes": self._input_bytes, "rejected_records": rejected},
            "files": {name: sha256_of(self.path(name)) for name in files},
        }
        tars = [self._tars[name] for name in names]
        before = self._fingerprint()
        write_manifest(self.folder, description, {s: [t for t in tars if split_of(t.name) == s] for s in SPLITS})
        self._journal.set_tars(tars)
        self._journal.set_damaged([])
        if before is not None and before != self._fingerprint():
            warn(
                "The rebuilt tars differ from the lost ones, so the input or a library has changed. "
                "Training will take these for other shards."
            )

    def _fingerprint(self) -> str | None:
        return read_manifest(self.folder)["fingerprint"] if self.state.has_manifest() else None
