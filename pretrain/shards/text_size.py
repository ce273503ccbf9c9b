"""Estimates how much text a corpus has, from the sizes of its files. `gapsum plan` needs that before sharding."""

from gapsum.io import storage
from gapsum.records import find_files
from gapsum.training.costs import PlannedOutputs

# This was measured on English news and C4.
COMPRESSION_RATIO = 2.5
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".bz2", ".xz", ".parquet")
_C4_TEXT_BYTES = 750e9
_C4_FILES = 1024


def estimate_text_bytes(corpus: str, max_files: int | None, planned: PlannedOutputs) -> float:
    """Estimate the size of a corpus's text once it is decompressed. An earlier stage may have yet to write it."""
    if corpus == "c4":
        file_count = min(max_files or _C4_FILES, _C4_FILES)
        return _C4_TEXT_BYTES * file_count / _C4_FILES
    if planned_bytes := planned.text_bytes.get(storage.absolute(corpus)):
        return planned_bytes
    total = 0.0
    for file in find_files([corpus], max_files):
        total += file.size * COMPRESSION_RATIO if file.path.endswith(_COMPRESSED_SUFFIXES) else file.size
    return total
