"""Estimates the work of `gapsum shard`, for `gapsum plan`."""

from gapsum.io import storage
from gapsum.records import find_files
from gapsum.training.costs import PAPER_EMBEDDING_ROWS, Cost, PlannedOutputs, ShardingCost
from pretrain.sharding.settings import ShardSettings

_C4_TEXT_BYTES = 750e9
_C4_FILES = 1024
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".parquet")
# These were measured on English news and C4 with 96,000 pieces; docs/reference/performance.md has the speed.
_COMPRESSION_RATIO = 2.5
_TEXT_BYTES_PER_TOKEN = 4.9
_TAR_BYTES_PER_TEXT_BYTE = 1.02
_TEXT_BYTES_PER_CORE_SECOND = 6e6


def sharding_costs(settings: ShardSettings, planned: PlannedOutputs) -> list[Cost]:
    """Estimate the text, the storage and the core-hours of sharding, from the sizes of the input files."""
    embedding_rows = planned.embedding_rows.get(storage.absolute(settings.tokenizer), PAPER_EMBEDDING_ROWS)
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
