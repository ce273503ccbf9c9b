"""Estimates the work of `gapsum pretrain`, for `gapsum plan`."""

import dataclasses

from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.resolve import resolve_model
from gapsum.training.branching.origin import origin_run
from gapsum.training.costs import C4_LENGTHS, PAPER_EMBEDDING_ROWS, Cost, PlannedOutputs, TrainingCost
from gapsum.training.run import snapshot_folder
from pretrain.shards.folder import ShardFolder
from pretrain.training.objective import masker_of, warn_of_waste
from pretrain.training.plan import new_architecture, resolve
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import load_tokenizer

_SAMPLED_EXAMPLES = 1000


def pretraining_costs(settings: PretrainSettings, planned: PlannedOutputs) -> list[Cost]:
    """Describe a pretraining run's model and examples. Shards that exist already are sampled for their lengths."""
    origin = origin_run(settings._origin_checkpoint).path if settings._origin_checkpoint else ""
    plan = resolve(settings, is_estimate=True, planned_origin=planned.runs.get(origin))
    settings = planned.runs[storage.absolute(settings.out)] = plan.settings
    paths = [storage.absolute(path) for path in settings.shards]
    if all(storage.exists(storage.join(path, "manifest.json")) for path in paths):
        embedding_rows, source_tokens, target_tokens = _measure_shards(plan.own_share, list(map(ShardFolder, paths)))
        assumption = "Lengths are the means of a sample of the shards, masked as in training."
    else:
        embedding_rows = planned.embedding_rows.get(paths[0], PAPER_EMBEDDING_ROWS)
        c4_source_tokens, c4_target_tokens = C4_LENGTHS
        source_tokens = min(c4_source_tokens, settings.input_tokens)
        target_tokens = min(c4_target_tokens, settings.target_tokens)
        assumption = "Where the shards do not exist yet, examples have the mean lengths of C4."

    shape = _planned_architecture(settings, embedding_rows, planned)
    out = storage.absolute(settings.out)
    planned.shapes[out] = shape
    for step in settings.snapshots:
        planned.shapes[snapshot_folder(out, step)] = shape
    cost = TrainingCost(
        settings=settings,
        shape=shape,
        examples_by_step=settings.batch_size,
        source_tokens=source_tokens,
        target_tokens=target_tokens,
        assumption=assumption,
        longest_example=settings.input_tokens + settings.target_tokens,
        start_step=plan.start_step,
    )
    return [cost]


def _planned_architecture(settings: PretrainSettings, embedding_rows: int, planned: PlannedOutputs) -> Architecture:
    """Return the architecture of a new model, of an earlier stage's model, or of a model that exists."""
    if settings.init is None:
        return new_architecture(settings, embedding_rows)
    if earlier_shape := planned.shapes.get(storage.absolute(settings.init)):
        return earlier_shape
    return dataclasses.replace(resolve_model(settings.init).estimated_architecture(), positions=settings.input_tokens)


def _measure_shards(settings: PretrainSettings, folders: list[ShardFolder]) -> tuple[int, float, float]:
    """Return the tokenizer's size and a sample's mean source and target lengths. Give the warnings of a real run."""
    from pretrain.shards.stream import ExampleStream

    tokenizer = load_tokenizer(folders[0].tokenizer_folder)
    stream = ExampleStream(folders, settings.weights, masker_of(settings, tokenizer), _SAMPLED_EXAMPLES, 0)
    sample = stream.training(1, range(_SAMPLED_EXAMPLES))
    warn_of_waste(settings, folders, sample)
    source_tokens = sum(len(example.pair.source) for example in sample) / _SAMPLED_EXAMPLES
    target_tokens = sum(len(example.pair.target) for example in sample) / _SAMPLED_EXAMPLES
    return tokenizer.size, source_tokens, target_tokens
