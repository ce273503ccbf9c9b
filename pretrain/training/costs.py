"""Estimates the work of `gapsum pretrain`, for `gapsum plan`."""

import dataclasses
import statistics
from collections.abc import Sequence

from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.branching.origin import origin_run
from gapsum.training.costs import C4_LENGTHS, PAPER_EMBEDDING_ROWS, Cost, PlannedOutputs, TrainingCorpus, TrainingCost
from pretrain.gaps.masking import MaskedExample
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import MANIFEST_FILE
from pretrain.training.objective import masker_of, training_corpora, warn_of_repeats, warn_of_waste
from pretrain.training.plan import new_architecture, resolve
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import load_tokenizer

_SAMPLED_EXAMPLES = 1000


def pretraining_costs(settings: PretrainSettings, planned: PlannedOutputs) -> list[Cost]:
    """Describe a pretraining run, and give the warnings that the real run would give."""
    return [estimate_run(settings, planned, warns=True)]


def estimate_run(settings: PretrainSettings, planned: PlannedOutputs, *, warns: bool) -> TrainingCost:
    """Describe a pretraining run's model and examples. Shards that exist already are sampled for their lengths."""
    origin = origin_run(settings._origin_checkpoint).path if settings._origin_checkpoint else ""
    plan = resolve(settings, is_estimate=True, planned_origin=planned.runs.get(origin))
    settings = planned.runs[storage.absolute(settings.out)] = plan.settings
    paths = [storage.absolute(path) for path in settings.shards]
    folders = [ShardFolder(path) for path in paths if storage.exists(storage.join(path, MANIFEST_FILE))]
    corpora = _known_corpora(paths, settings.weights, folders, planned)
    if len(folders) == len(paths):
        embedding_rows, sample = _sample_shards(settings, folders)
        source_tokens = statistics.fmean(len(example.pair.source) for example in sample)
        target_tokens = statistics.fmean(len(example.pair.target) for example in sample)
        assumption = "Lengths are the means of a sample of the shards, masked as in training."
        if warns:
            warn_of_waste(plan.own_share, folders, sample)
    else:
        embedding_rows = planned.embedding_rows.get(paths[0], PAPER_EMBEDDING_ROWS)
        relative_length = planned.shards[paths[0]].relative_length if paths[0] in planned.shards else 1
        c4_source_tokens, c4_target_tokens = C4_LENGTHS
        source_tokens = min(relative_length * c4_source_tokens, settings.input_tokens)
        target_tokens = min(relative_length * c4_target_tokens, settings.target_tokens)
        assumption = (
            "Where the shards do not exist yet, examples have the mean lengths of C4, or less in a small window."
        )
        if len(corpora) < len(paths):
            assumption += " Where the size of the text is not known, epochs are not counted."
        if warns:
            warn_of_repeats(plan.own_share, corpora)

    shape = _planned_architecture(settings, embedding_rows, planned)
    planned.shapes[storage.absolute(settings.out)] = shape
    return TrainingCost(
        settings=settings,
        shape=shape,
        examples_by_step=settings.batch_size,
        source_tokens=source_tokens,
        target_tokens=target_tokens,
        assumption=assumption,
        longest_example=settings.input_tokens + settings.target_tokens,
        corpora=corpora,
        start_step=plan.start_step,
    )


def _known_corpora(
    paths: Sequence[str], weights: Sequence[float], folders: Sequence[ShardFolder], planned: PlannedOutputs
) -> list[TrainingCorpus]:
    """Return those of the corpora at `paths` whose size and share are known, from `folders` or an earlier stage."""
    counted = {folder.path: folder.count("train") for folder in folders}
    if empty := [path for path, count in counted.items() if not count]:
        raise GapsumError(f"{empty[0]} has no training examples. Shard more text.")
    estimated = {path: shards.examples for path, shards in planned.shards.items() if path not in counted}
    counts = counted | estimated
    if not weights and any(path not in counts for path in paths):  # The shares would follow from all the sizes.
        return []
    corpora = training_corpora(paths, [counts.get(path, 0) for path in paths], weights, estimated)
    return [corpus for corpus in corpora if corpus.path in counts]


def _planned_architecture(settings: PretrainSettings, embedding_rows: int, planned: PlannedOutputs) -> Architecture:
    """Return the architecture of a new model, of an earlier stage's model, or of a model that exists."""
    if settings.init is None:
        return new_architecture(settings, embedding_rows)
    if earlier_shape := planned.shape_of(settings.init):
        return earlier_shape
    return dataclasses.replace(resolve_model(settings.init).estimated_architecture(), positions=settings.input_tokens)


def _sample_shards(settings: PretrainSettings, folders: list[ShardFolder]) -> tuple[int, list[MaskedExample]]:
    """Return the tokenizer's size, and a sample of the examples as training would mask them."""
    from pretrain.shards.stream import ExampleStream

    tokenizer = load_tokenizer(folders[0].tokenizer_folder)
    stream = ExampleStream(folders, settings.weights, masker_of(settings, tokenizer), _SAMPLED_EXAMPLES, 0)
    return tokenizer.size, stream.training(1, range(_SAMPLED_EXAMPLES))
