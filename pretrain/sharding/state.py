"""Which of a shard folder's tars are done, and clearing those that are damaged or out of date."""

import re
from collections.abc import Collection, Sequence

from gapsum.io import storage
from gapsum.io.folder import require_unused
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from pretrain.sharding.journal import Journal
from pretrain.sharding.sources import group_of
from pretrain.shards.manifest import JOB_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER, Tar, read_manifest, tars_of
from pretrain.shards.tar import index_file, tar_file

_TAR_OR_INDEX = re.compile(r"((?:train|validation)-\d+-\d+)\.(?:tar|idx)")


class FolderState:
    def __init__(self, folder: str) -> None:
        self._folder, self.journal = folder, Journal(folder)

    def has_manifest(self) -> bool:
        return storage.exists(storage.join(self._folder, MANIFEST_FILE))

    def is_finished(self) -> bool:
        if not self.has_manifest():
            return False
        manifest = read_manifest(self._folder)
        tars = list(tars_of(manifest))
        return (
            not self.journal.has_new_tars()
            and not self.journal.damaged()
            and all(storage.exists(storage.join(self._folder, name)) for name in manifest["files"])
            and len(self._intact(tars)) == len(tars)
        )

    def keep_valid(self, groups: Collection[int] | None) -> dict[str, Tar]:
        """Clear what is damaged, and all but `groups` if they are given. Returns the tars that are done."""
        if groups is not None:
            self._keep_only(groups)
        if damaged := self.journal.damaged():
            for name in damaged.intersection(storage.list_names(self._folder)):
                if _TAR_OR_INDEX.fullmatch(name):
                    storage.remove(storage.join(self._folder, name))
        return {tar.name: tar for tar in self._intact(list(self.journal.tars().values()))}

    def clear(self) -> None:
        """Leave the folder as if no job had run."""
        self._keep_only(())
        for name in (TOKENIZER_FOLDER, JOB_FOLDER):
            storage.remove(storage.join(self._folder, name))

    def require_unused(self) -> None:
        names = storage.list_names(self._folder)
        if MANIFEST_FILE in names and self.holds_tars():
            raise GapsumError(
                f"{self._folder} holds shards, but not the record of their input, {JOB_FOLDER}/job.json. "
                "They can be used as they are; to shard again, choose another --out."
            )
        # A job that was killed while it wrote job.json leaves a job folder with nothing else.
        just_begun = [name for name in names if not name.startswith(".")] == [JOB_FOLDER]
        require_unused(self.journal.folder if just_begun else self._folder, "a shard folder")

    def holds_tars(self) -> bool:
        return any(map(_TAR_OR_INDEX.fullmatch, storage.list_names(self._folder)))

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
