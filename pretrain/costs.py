"""Estimates the work of `gapsum shard` and `gapsum pretrain`, for `gapsum plan`."""

import dataclasses

from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.resolve import resolve_model
from gapsum.records import find_files
from gapsum.training.costs import C4_LENGTHS, Cost, PlannedOutputs, ShardingCost, TrainingCost
from gapsum.training.run import snapshot_folder
from pretrain.sharding.command import ShardSettings
from pretrain.shards.folder import ShardFolder
from pretrain.training.objective import masker_of, warn_of_waste
from pretrain.training.plan import new_architecture, resolve
from pretrain.training.settings import PretrainSettings
from tokenizer.stock import load_tokenizer

_C4_TEXT_BYTES = 750e9
_C4_FILES = 1024
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".parquet")
# These were measured on English news and C4 with 96,000 pieces; docs/reference/performance.md has the speed.
_COMPRESSION_RATIO = 2.5
_TEXT_BYTES_PER_TOKEN = 4.9
_TAR_BYTES_PER_TEXT_BYTE = 1.02
_TEXT_BYTES_PER_CORE_SECOND = 6e6
# The rows of the paper's embedding matrix, which stand in for a tokenizer of unknown size.
_PAPER_ROWS = 96_103
_SAMPLED_EXAMPLES = 1000


def sharding_costs(settings: ShardSettings, planned: PlannedOutputs) -> list[Cost]:
    """Estimate the text, the storage and the core-hours of sharding, from the sizes of the input files."""
    embedding_rows = planned.embedding_rows.get(storage.absolute(settings.tokenizer), _PAPER_ROWS)
    planned.embedding_rows[storage.absolute(settings.out)] = embedding_rows
    text_bytes = sum(_text_bytes(corpus, settings.max_files) for corpus in settings.corpus)
    assumption = (
        f"Text is {_COMPRESSION_RATIO} times its compressed size, at {_TEXT_BYTES_PER_TOKEN} bytes a token. "
        f"Tars are {_TAR_BYTES_PER_TEXT_BYTE} times the text, "
        f"and a core shards {_TEXT_BYTES_PER_CORE_SECOND / 1e6:.0f} MB/s."
    )
    cost = ShardingCost(
        text_bytes=text_bytes,
        stored_bytes=text_bytes * _TAR_BYTES_PER_TEXT_BYTE,
        tokens=text_bytes / _TEXT_BYTES_PER_TOKEN,
        core_hours=text_bytes / _TEXT_BYTES_PER_CORE_SECOND / 3600,
        assumption=assumption,
    )
    return [cost]


def _text_bytes(corpus: str, max_files: int | None) -> float:
    """Estimate the size of a corpus's text once it is decompressed."""
    if corpus == "c4":
        file_count = min(max_files or _C4_FILES, _C4_FILES)
        return _C4_TEXT_BYTES * file_count / _C4_FILES
    total = 0.0
    for file in find_files([corpus], max_files):
        total += file.size * _COMPRESSION_RATIO if file.path.endswith(_COMPRESSED_SUFFIXES) else file.size
    return total


def pretraining_costs(settings: PretrainSettings, planned: PlannedOutputs) -> list[Cost]:
    """Describe a pretraining run's model and examples. Shards that exist already are sampled for their lengths."""
    settings = resolve(settings, is_estimate=True).settings
    paths = [storage.absolute(path) for path in settings.shards]
    if all(storage.exists(storage.join(path, "manifest.json")) for path in paths):
        embedding_rows, source_tokens, target_tokens = _measure_shards(settings, [ShardFolder(path) for path in paths])
        assumption = "Lengths are the means of a sample of the shards, masked as in training."
    else:
        embedding_rows = planned.embedding_rows.get(paths[0], _PAPER_ROWS)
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
