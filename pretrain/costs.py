"""Estimates for `gapsum plan`."""

import dataclasses

from gapsum.io import storage
from gapsum.model.resolve import resolve_model
from gapsum.records import find_files
from gapsum.runtime.progress import warn
from gapsum.training.costs import C4_LENGTHS, Cost, Planned, ShardingCost, TrainingCost
from gapsum.training.run import snapshot_folder
from pretrain.sharding.command import ShardSettings
from pretrain.shards.folder import ShardFolder
from pretrain.training.doubts import doubts
from pretrain.training.like_summaries import with_gaps_like_summaries
from pretrain.training.settings import PretrainSettings, masker_of, new_architecture
from tokenizer.stock import load_tokenizer

_C4_TEXT_BYTES, _C4_FILES = 750e9, 1024
_PACKED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".parquet")
# Measured on English news and C4 with 96,000 pieces; docs/reference/performance.md has the speed.
_TEXT_BY_PACKED_BYTE, _TEXT_BYTES_BY_TOKEN, _TAR_BY_TEXT_BYTE = 2.5, 4.9, 1.02
_TEXT_BYTES_BY_SECOND = 6e6
_PAPER_ROWS = 96_103


def sharding_costs(settings: ShardSettings, planned: Planned) -> list[Cost]:
    tokenizer = storage.absolute(settings.tokenizer)
    planned.embedding_rows[storage.absolute(settings.out)] = planned.embedding_rows.get(tokenizer, _PAPER_ROWS)
    text = 0.0
    for corpus in settings.corpus:
        if corpus == "c4":
            text += _C4_TEXT_BYTES * min(settings.max_files or _C4_FILES, _C4_FILES) / _C4_FILES
        else:
            files = find_files([corpus], settings.max_files)
            text += sum(f.size * (_TEXT_BY_PACKED_BYTE if f.path.endswith(_PACKED_SUFFIXES) else 1) for f in files)
    assumption = (
        f"Text is {_TEXT_BY_PACKED_BYTE} times its compressed size, at {_TEXT_BYTES_BY_TOKEN} bytes a token. "
        f"Tars are {_TAR_BY_TEXT_BYTE} times the text, and a core shards {_TEXT_BYTES_BY_SECOND / 1e6:.0f} MB/s."
    )
    hours = text / _TEXT_BYTES_BY_SECOND / 3600
    return [ShardingCost(text, text * _TAR_BY_TEXT_BYTE, text / _TEXT_BYTES_BY_TOKEN, hours, assumption)]


def pretraining_costs(settings: PretrainSettings, planned: Planned) -> list[Cost]:
    if settings.gaps_like and storage.exists(settings.gaps_like):
        settings = with_gaps_like_summaries(settings)
    paths = [storage.absolute(path) for path in settings.shards]
    if all(storage.exists(storage.join(path, "manifest.json")) for path in paths):
        rows, (source, target) = _measured(settings, [ShardFolder(path) for path in paths])
        assumption = "Lengths are the means of a sample of the shards, masked as in training."
    else:
        rows = planned.embedding_rows.get(paths[0], _PAPER_ROWS)
        source, target = min(C4_LENGTHS[0], settings.input_tokens), min(C4_LENGTHS[1], settings.target_tokens)
        assumption = "Where the shards do not exist yet, examples have the mean lengths of C4."
    if settings.init is None:
        shape = new_architecture(settings, rows)
    elif (init := storage.absolute(settings.init)) in planned.shapes:
        shape = planned.shapes[init]
    else:
        shape = dataclasses.replace(
            resolve_model(settings.init).estimated_architecture(), positions=settings.input_tokens
        )
    out = storage.absolute(settings.out)
    planned.shapes |= dict.fromkeys([out, *(snapshot_folder(out, step) for step in settings.snapshots)], shape)
    return [TrainingCost(settings, shape, settings.batch_size, source, target, assumption)]


def _measured(settings: PretrainSettings, folders: list[ShardFolder]) -> tuple[int, tuple[float, float]]:
    from pretrain.shards.stream import Stream

    tokenizer, count = load_tokenizer(folders[0].tokenizer_folder), 1000
    stream = Stream(folders, settings.weights, masker_of(settings, tokenizer), count, 0)
    sample = stream.training(1, range(count))
    for doubt in doubts(settings, folders, sample):
        warn(doubt)
    pairs = [example.pair for example in sample]
    return tokenizer.size, (sum(len(p.source) for p in pairs) / count, sum(len(p.target) for p in pairs) / count)
