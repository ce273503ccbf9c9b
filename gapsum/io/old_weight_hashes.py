"""Checks the hashes of weights that the releases up to 309393c stored in runs, adapters, exports and summary jobs.

Those releases hashed four pieces of one file. `migrations.py` cannot turn such a hash into a fingerprint, since that
would need the weights.
"""

import hashlib

from gapsum.io import storage

# A fingerprint has more digits, which tells the two apart.
_DIGITS = 12
_PIECES, _PIECE_BYTES = 4, 65536
_WEIGHT_FILES = ("model.safetensors", "model/model.safetensors", "model.bin")


def matches_old_hash(source: str, stored_hash: str) -> bool:
    """Return whether `stored_hash` is of the old kind, and the weights in the folder or run `source` still have it."""
    if len(stored_hash) != _DIGITS:
        return False
    for name in _WEIGHT_FILES:
        path = storage.join(source, name)
        if storage.exists(path):
            return _hash_of_pieces(path) == stored_hash
    return False


def _hash_of_pieces(path: str) -> str:
    """Return the hash of evenly spaced pieces of a file."""
    size = storage.size(path)
    starts = [size * piece // _PIECES for piece in range(_PIECES)]
    pieces = [storage.read_bytes(path, start, min(start + _PIECE_BYTES, size)) for start in starts]
    return hashlib.sha256(b"".join(pieces)).hexdigest()[:_DIGITS]
