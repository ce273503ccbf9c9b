"""Carries a pretraining run's data and model over into a branch, and suggests a branch where a run cannot continue."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.commands.command import values_to_arguments
from gapsum.io import formats, storage
from gapsum.io.folder import require_same_settings
from gapsum.io.models.checkpoint import WEIGHTS, Checkpoint, checkpoint_folder, finished_steps
from gapsum.io.tensor_file import read_flat
from gapsum.model.architecture import Architecture
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.training.branching.origin import Origin
from gapsum.training.branching.record import Branch
from gapsum.training.defaults import is_given
from gapsum.training.run import RunFolder
from pretrain.shards.data_order import DataOrder, OrderStart
from pretrain.shards.folder import ShardFolder
from pretrain.training.inheritance import CHANGEABLE, values_of_run
from pretrain.training.settings import PretrainSettings

# The data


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


# The model


def longer_position_tables(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, NDArray[np.float32]]:
    """Return those of PEGASUS's position embeddings that are too short for the architecture, with sinusoids added."""
    from gapsum.model.pegasus.blocks import sinusoids

    stored, tables = checkpoint.weights(), {}
    for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
        if name in stored and stored[name].shape[0] < architecture.positions:
            (numbers,) = read_flat([stored[name]])
            table = sinusoids(architecture.positions, architecture.hidden).numpy()
            table[: stored[name].shape[0]] = numbers.reshape(stored[name].shape)
            tables[f"{WEIGHTS}/{name}"] = table
    return tables


# A run that is asked to continue with other settings


def require_same_course(
    run: RunFolder, identity: Mapping[str, Any], given: PretrainSettings, folders: Sequence[ShardFolder]
) -> None:
    """Raise if a run that has begun had other shards or settings, and suggest a branch if one may change them all."""
    hidden = {"shard_fingerprints", "tokenizer_fingerprint"}
    if run.has_diverged:  # It may continue with another learning rate.
        hidden.add("learning_rate")
    compared = {name: value for name, value in identity.items() if name not in hidden}
    changes = {name: value for name, value in compared.items() if run.identity.get(name, value) != value}
    shard_changes = _describe_shard_changes(run, folders)
    if not changes and not shard_changes:
        return

    remedy = "Give the same shards and settings to continue it, or choose another --out."
    if identity["tokenizer_fingerprint"] != run.identity["tokenizer_fingerprint"]:
        shard_changes.append(f"  {folders[0].path} was made with another tokenizer")
    elif command := _branch_command(run, changes, given, folders, has_other_shards=bool(shard_changes)):
        remedy = f"Give the same shards and settings to continue it. To change course, branch from it:\n  {command}"
    details = "\n".join([*shard_changes, remedy])
    require_same_settings(run.path, run.identity, compared, details)
    raise GapsumError(f"{run.path} was made with other shards:\n{details}")


def _describe_shard_changes(run: RunFolder, folders: Sequence[ShardFolder]) -> list[str]:
    """Return a line for each shard folder that differs from those of the run."""
    stored = values_of_run(run)
    if [folder.fingerprint for folder in folders] == stored["shard_fingerprints"]:
        return []
    paths = [storage.absolute(path) for path in stored["shards"]]
    missing = list(zip(stored["shard_fingerprints"], paths, strict=True))
    added = []
    for folder in folders:
        if match := next((pair for pair in missing if pair[0] == folder.fingerprint), None):
            missing.remove(match)
        else:
            added.append(folder.path)
    missing_paths = [path for _, path in missing]
    lines = [f"  {path} is left out" for path in missing_paths if path not in added]
    lines += [f"  {path} {'has changed since' if path in missing_paths else 'is new'}" for path in added]
    return lines or [f"  the folders were in this order: {', '.join(paths)}"]


def _branch_command(
    run: RunFolder,
    changes: Mapping[str, Any],
    given: PretrainSettings,
    folders: Sequence[ShardFolder],
    *,
    has_other_shards: bool,
) -> str | None:
    """Return the command that makes these changes from the run's newest checkpoint, or None if no branch can."""
    step = max(finished_steps(run.checkpoints), default=0)
    # A flag that was merely left out is no wish for a change, and a branch would inherit it.
    values = {name: value for name, value in changes.items() if value not in (None, [])}
    switches_decoder = "strategy" in values and "none" in (values["strategy"], run.identity["strategy"])
    can_branch = step > 0 and values.keys() <= set(CHANGEABLE) and not switches_decoder
    if not can_branch or not (values or has_other_shards):
        return None
    if has_other_shards and len(folders) > 1 and (given.weights or run.identity["weights"]):
        values["weights"] = given.weights or [folder.count("train") for folder in folders]

    steps = given.steps if is_given(given.steps) else run.settings["steps"]
    if steps <= step:
        steps = step + max(step // 4, 1, values.get("cool_down_steps", 0), 2 * values.get("warmup_steps", 0))
    values |= {"shards": given.shards, "steps": steps, "out": f"{run.path}-from-{step}"}
    values["branch_from"] = checkpoint_folder(run.checkpoints, step)
    return shlex.join(["gapsum", "pretrain", *values_to_arguments(PretrainSettings, values)])
