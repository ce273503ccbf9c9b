"""Finds how far a run has read each corpus, so that its branch goes on from there. This module needs no torch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.branching.origin import Origin
from gapsum.training.branching.record import Branch
from gapsum.training.run import RunFolder
from pretrain.shards.data_order import DataOrder, OrderStart
from pretrain.shards.folder import ShardFolder
from pretrain.training.branching.inheritance import values_of_run


@dataclasses.dataclass(frozen=True)
class CorpusPosition:
    """How far the phases so far have read a corpus."""

    fingerprint: str
    # This seeds the corpus's shuffle. It is the corpus's number in the order of first use.
    key: int
    # The examples that have been read, over all epochs.
    position: int


@dataclasses.dataclass(frozen=True)
class DataPosition:
    """Where the data stand at a branch's step."""

    # The examples of all steps so far.
    examples: int
    # The branch's own corpora come first, in the order of its shards. Those that only earlier phases had follow.
    corpora: list[CorpusPosition]

    @classmethod
    def of_run(cls, run: RunFolder) -> "DataPosition | None":
        """Return what a branch has stored, or None for a run whose data start at step 0."""
        branch = Branch.of_run(run)
        if branch is None or branch.data_position is None:
            return None
        corpora = [formats.CORPUS_POSITION.load(CorpusPosition, corpus) for corpus in branch.data_position["corpora"]]
        return formats.DATA_POSITION.load(cls, branch.data_position | {"corpora": corpora})

    def dump(self) -> dict[str, Any]:
        """Return the form in which a `Branch` holds this."""
        return formats.DATA_POSITION.dump(self) | {"corpora": list(map(formats.CORPUS_POSITION.dump, self.corpora))}


def order_start_of(run: RunFolder, sources: int) -> OrderStart | None:
    """Return where the order of a branch with so many shard folders starts, or None if it starts at step 0."""
    data = DataPosition.of_run(run)
    if data is None:
        return None
    own = data.corpora[:sources]
    keys, positions = [corpus.key for corpus in own], [corpus.position for corpus in own]
    return OrderStart(run.branch_step, data.examples, keys, positions)


def plan_data_position(origin: Origin, folders: Sequence[ShardFolder]) -> DataPosition:
    """Return the position for a branch on these folders. A corpus that any earlier phase had goes on from its place."""
    reached = _position_of_origin(origin, folders)
    own: list[CorpusPosition] = []
    others = list(reached.corpora)
    for folder in folders:
        corpus = next((corpus for corpus in others if corpus.fingerprint == folder.fingerprint), None)
        if corpus:
            others.remove(corpus)
        else:
            corpus = CorpusPosition(folder.fingerprint, key=len(own) + len(others), position=0)
        own.append(corpus)
    return DataPosition(reached.examples, own + others)


def _position_of_origin(origin: Origin, folders: Sequence[ShardFolder]) -> DataPosition:
    """Return how far the origin had read each corpus at its checkpoint."""
    stored = origin.run.identity
    fingerprints = stored["shard_fingerprints"]
    start = order_start_of(origin.run, len(fingerprints))
    weights = stored["weights"] or _shard_examples(origin.run, folders)
    # The positions do not depend on the folders' sizes, since they count on through the epochs.
    order = DataOrder([1] * len(weights), weights, stored["batch_size"], stored["seed"], start)
    keys = start.keys if start else range(len(fingerprints))
    corpora = list(map(CorpusPosition, fingerprints, keys, order.positions_after(origin.step)))
    if earlier := DataPosition.of_run(origin.run):
        corpora += earlier.corpora[len(fingerprints) :]
    return DataPosition(order.examples_after(origin.step), corpora)


def _shard_examples(run: RunFolder, folders: Sequence[ShardFolder]) -> list[int]:
    """Return the sizes by which a run mixed its shards. If it has not recorded them, the folders tell."""
    if recorded := run.derived_values.get("shard_examples"):
        return recorded
    stored = values_of_run(run)
    if len(stored["shards"]) == 1:  # The only folder has all the weight, whatever its size.
        return [1]
    known = {folder.fingerprint: folder for folder in folders}
    sizes = []
    for path, fingerprint in zip(stored["shards"], stored["shard_fingerprints"], strict=True):
        try:
            folder = known.get(fingerprint) or ShardFolder(path)
        except MissingInputError:
            folder = None
        if folder is None or folder.fingerprint != fingerprint:
            raise GapsumError(
                f"{run.path} mixed its shards by their sizes, and {path} is gone or has changed, so it is unknown how "
                "far the others were read. Restore that folder's manifest.json."
            )
        sizes.append(folder.count("train"))
    return sizes


def require_fitting_shards(origin: Origin, folders: Sequence[ShardFolder], *, are_inherited: bool) -> None:
    """Raise if a branch's shards have another tokenizer, or were left out and are no longer what the origin read."""
    stored = origin.run.identity
    if are_inherited:
        for folder, fingerprint in zip(folders, stored["shard_fingerprints"], strict=True):
            if folder.fingerprint != fingerprint:
                raise GapsumError(
                    f"{folder.path} holds other shards than when the origin read it. Name the branch's shard folders."
                )
    if folders[0].tokenizer_fingerprint != stored["tokenizer_fingerprint"]:
        first_shards = values_of_run(origin.run)["shards"][0]
        raise GapsumError(
            f"A branch cannot change the tokenizer, and {folders[0].path} was made with another. "
            f"Shard again with `--tokenizer {storage.join(first_shards, 'tokenizer')}`."
        )
