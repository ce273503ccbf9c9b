"""The bytes of one example, as they stand in a tar. All numbers are little-endian.

    header      uint32 tokens, uint32 sentences, uint8 bytes a token, uint8 bytes a count, uint16 strategy bits
    priorities  for each stored strategy, in the order of the bits: a count (seq-*) or else a float64 a sentence
    lengths     a count for each sentence
    tokens      the low 16 bits of each id; then, if a token takes 3 bytes, the high 8 bits of each

Ind scores stay float64: in a long document two different fractions can round to one float32, which would make a tie.
"""

import struct
from typing import Any

import numpy as np

from gapsum.runtime.errors import GapsumError
from pretrain.gaps.example import Example

MEMBER_EXTENSION = "example"

_HEADER = struct.Struct("<IIBBH")
# Part of the format: a bit never changes its meaning.
_STRATEGY_BITS = {"ind-orig": 1, "ind-uniq": 2, "seq-orig": 4, "seq-uniq": 8, "custom": 16}
_SCORE_BITS = 1 | 2 | 16
_SCORE, _LOW, _HIGH = np.dtype("<f8"), np.dtype("<u2"), np.dtype("u1")
_COUNTS: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


def encode_example(example: Example) -> bytes:
    tokens, lengths = example.tokens, example.sentence_lengths
    count = _COUNTS[2 if len(tokens) < 1 << 16 else 4]
    bits, arrays = 0, []
    for strategy, bit in _STRATEGY_BITS.items():
        if strategy in example.priorities:
            bits |= bit
            arrays.append(example.priorities[strategy].astype(_SCORE if bit & _SCORE_BITS else count).tobytes())
    arrays += [lengths.astype(count).tobytes(), tokens.astype(_LOW).tobytes()]
    high = tokens.astype("<i4", copy=False).tobytes()[2::4]
    wide = high.count(0) < len(high)
    header = _HEADER.pack(len(tokens), len(lengths), 2 + wide, count.itemsize, bits)
    return b"".join([header, *arrays, high if wide else b""])


def decode_example(member: bytes | memoryview) -> Example:
    """The example in a tar member, such as `sample["example"]` of a `webdataset.WebDataset`."""
    try:
        return _decoded(member)
    except (struct.error, KeyError, ValueError) as error:
        raise GapsumError(f"These {len(member)} bytes are not an example from a gapsum shard.") from error


def _decoded(member: bytes | memoryview) -> Example:
    token_count, sentences, token_bytes, count_bytes, bits = _HEADER.unpack_from(member)
    count, position, priorities = _COUNTS[count_bytes], _HEADER.size, {}
    for strategy, bit in _STRATEGY_BITS.items():
        if bits & bit:
            values = np.frombuffer(member, _SCORE if bit & _SCORE_BITS else count, sentences, position)
            priorities[strategy] = values.astype(np.float64)
            position += values.nbytes
    lengths = np.frombuffer(member, count, sentences, position).astype(np.int32)
    position += sentences * count_bytes
    if token_bytes not in (2, 3) or position + token_count * token_bytes != len(member):
        raise ValueError("the header does not fit the size")
    tokens = np.frombuffer(member, _LOW, token_count, position).astype(np.int32)
    if token_bytes == 3:
        tokens |= np.frombuffer(member, _HIGH, token_count, position + 2 * token_count).astype(np.int32) << 16
    return Example(tokens, lengths, priorities)
