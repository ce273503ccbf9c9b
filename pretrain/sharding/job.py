"""Runs a sharding job in its folder: the input files, then the held-out documents, then the manifest."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say, warn
from pretrain.sharding.plan import Plan
from pretrain.sharding.sources import FileSource, HeldOutSource, Source, group_of, split_of
from pretrain.sharding.state import FolderState
from pretrain.sharding.worker import TarMaker
from pretrain.shards.manifest import (
    MANIFEST_FILE,
    REJECTED_FILE,
    SPLITS,
    TOKENIZER_FOLDER,
    Tar,
    read_manifest,
    sha256_of,
    write_manifest,
)

if TYPE_CHECKING:
    from tokenizer.tokenizer import Tokenizer

# Takes what builds a worker. Its value runs each batch of some sources through a worker, in any order.
Pipeline = Callable[[Callable[[], TarMaker]], AbstractContextManager[Callable[[Sequence[Source]], Iterable[Tar]]]]

# Only for the progress bar, which counts the input as stored while the workers count text.
_COMPRESSED_ENDINGS = (".gz", ".zst", ".zstd", ".bz2", ".xz", ".zip", ".parquet")
_USUAL_COMPRESSION = 2.6


class ShardJob:
    """The caller owns the folder. `settings` are the values that decide the result."""

    def __init__(self, folder: str, settings: Mapping[str, Any], plan: Plan, state: FolderState) -> None:
        self._folder, self._settings, self._plan, self._state = folder, settings, plan, state
        self._journal = state.journal
        self._tars: dict[str, Tar] = {}

    def run(self, tokenizer: "Tokenizer", scorer: str | None, pipeline: Pipeline) -> None:
        self._tars = self._state.begin()
        tokenizer.save(storage.join(self._folder, TOKENIZER_FOLDER))
        try:
            self._make_tars(pipeline, functools.partial(TarMaker, self._folder, self._settings, scorer))
        except GapsumError as error:
            if type(error) is GapsumError:
                self._journal.note_refusal(str(error))
            raise
        if not any(tar.examples for tar in self._tars.values()):
            self._state.clear()
            raise GapsumError(
                f"There is no text in {self._plan.groups[0][0].path}"
                f"{' or the other input files' if self._file_count() > 1 else ''}: every record is empty. "
                "If the text is in another column, name it with --text-field."
            )
        self._finish(tokenizer)

    def _make_tars(self, pipeline: Pipeline, make_worker: Callable[[], TarMaker]) -> None:
        plan, held_out_group = self._plan, len(self._plan.groups)
        with ExitStack() as stack:
            # Started when first needed: a job that lacks only its manifest needs no workers.
            started = functools.cache(lambda: stack.enter_context(pipeline(make_worker)))
            sources = [
                FileSource(
                    **rest,
                    paths=tuple(file.path for file in plan.groups[rest["group"]]),
                    text_field=self._settings["text_field"],
                    held_out_interval=plan.held_out_interval,
                )
                for rest in self._unfinished(range(held_out_group))
            ]
            if sources:
                if self._tars:
                    say(f"Continuing {self._folder}: {len(self._tars):,} tars are done.")
                self._collect(started()(sources), {source.group for source in sources})
            # v <= (train + v) / 100, whatever becomes of the other candidates.
            most = sum(tar.documents for tar in self._tars.values() if group_of(tar.name) < held_out_group) // 99
            for rest in self._unfinished([held_out_group]):
                for tar in started()([HeldOutSource(**rest, most_validation_documents=most)]):
                    self._tars[tar.name] = tar

    def _unfinished(self, groups: Iterable[int]) -> list[dict[str, Any]]:
        """The fields of a `Source` for each of the groups that has work left."""
        done = defaultdict(set)
        for name in self._tars:
            done[group_of(name)].add(name)
        read, unfinished = self._journal.read_groups(), []
        common = {"journal": self._journal, "tar_text_bytes": self._plan.tar_text_bytes}
        for group in groups:
            missing = len(set(self._journal.group(group).tars) - done[group]) if group in read else None
            if missing != 0:
                unfinished.append(common | {"group": group, "done": frozenset(done[group]), "missing": missing})
        return unfinished

    def _collect(self, tars: Iterable[Tar], open_groups: set[int]) -> None:
        groups = self._plan.groups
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

    def _finish(self, tokenizer: "Tokenizer") -> None:
        names, rejected = [], 0
        with storage.writing(storage.join(self._folder, REJECTED_FILE)) as file:
            for group in range(len(self._plan.groups) + 1):
                record = self._journal.group(group)
                names += record.tars
                rejected += len(record.rejected)
                file.writelines(json.dumps(entry).encode() + b"\n" for entry in record.rejected)
        tokenizer_folder = storage.join(self._folder, TOKENIZER_FOLDER)
        for folder in (self._folder, tokenizer_folder):
            storage.remove_partial_files(folder)
        self._journal.remove_partial_files()
        files = [REJECTED_FILE, *(f"{TOKENIZER_FOLDER}/{name}" for name in storage.list_names(tokenizer_folder))]
        description = {
            "settings": {name: value for name, value in self._settings.items() if name != "tokenizer"},
            "tokenizer": {"fingerprint": tokenizer.fingerprint, "size": tokenizer.size},
            "input": {
                "files": self._file_count(),
                "bytes": sum(file.size for group in self._plan.groups for file in group),
                "rejected_records": rejected,
            },
            "files": {name: sha256_of(storage.join(self._folder, name)) for name in files},
        }
        tars = [self._tars[name] for name in names]
        before = self._fingerprint()
        write_manifest(self._folder, description, {s: [t for t in tars if split_of(t.name) == s] for s in SPLITS})
        self._journal.set_tars(tars)
        self._journal.set_damaged([])
        if before is not None and before != self._fingerprint():
            warn(
                "The rebuilt tars differ from the lost ones, so the input or a library has changed. "
                "Training will take these for other shards."
            )

    def _fingerprint(self) -> str | None:
        written = storage.exists(storage.join(self._folder, MANIFEST_FILE))
        return read_manifest(self._folder)["fingerprint"] if written else None

    def _file_count(self) -> int:
        return sum(map(len, self._plan.groups))
