"""Encodes and decodes the bytes of one example, which is one member of a tar. All numbers are little-endian.

    header      uint32 tokens, uint32 sentences, uint8 bytes a token, uint8 bytes a count, uint16 strategy bits
    priorities  for each stored strategy, in the order of the bits: a count (seq-*) or else a float64 a sentence
    lengths     a count for each sentence
    tokens      the low 16 bits of each id; then, if a token takes 3 bytes, the high 8 bits of each

Ind scores stay float64: in a long document two different fractions can round to one float32, which would make a tie.
"""

import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.runtime.errors import GapsumError
from pretrain.gaps.example import Example

MEMBER_EXTENSION = "example"

_HEADER = struct.Struct("<IIBBH")
# These bits are part of the format, so none may ever change its meaning.
_STRATEGY_BITS = {"ind-orig": 1, "ind-uniq": 2, "seq-orig": 4, "seq-uniq": 8, "custom": 16}
# These strategies store a float64 for each sentence, and the others a count.
_SCORE_BITS = 1 | 2 | 16
_SCORE_TYPE, _LOW_BITS_TYPE, _HIGH_BITS_TYPE = np.dtype("<f8"), np.dtype("<u2"), np.dtype("u1")
_COUNT_TYPES: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


def encode_example(example: Example) -> bytes:
    """Return the bytes of one example."""
    return encode_examples(example, [0, len(example.sentence_lengths)], [0, len(example.tokens)])[0]


def encode_examples(joined: Example, sentence_bounds: Sequence[int], token_bounds: Sequence[int]) -> list[bytes]:
    """Return the bytes of each example in `joined`. Converting all at once takes a third of the time."""
    bits = sum(_STRATEGY_BITS[strategy] for strategy in joined.priorities)
    stored = [(joined.priorities[name], bit & _SCORE_BITS) for name, bit in _STRATEGY_BITS.items() if bit & bits]

    @functools.cache
    def sentence_columns(count_bytes: int) -> list[tuple[bytes, int]]:
        """Return the bytes and the item size of each array that has a value for each sentence."""
        count_type = _COUNT_TYPES[count_bytes]
        arrays = [values.astype(_SCORE_TYPE if is_score else count_type) for values, is_score in stored]
        return [(array.tobytes(), array.itemsize) for array in (*arrays, joined.sentence_lengths.astype(count_type))]

    all_low_bits = joined.tokens.astype(_LOW_BITS_TYPE).tobytes()
    all_high_bits = (joined.tokens >> 16).astype(_HIGH_BITS_TYPE).tobytes()
    members = []
    bounds = zip(sentence_bounds, token_bounds, strict=True)
    for (first_sentence, first_token), (end_sentence, end_token) in itertools.pairwise(bounds):
        token_count = end_token - first_token
        count_bytes = 2 if token_count < 1 << 16 else 4
        high_bits = all_high_bits[first_token:end_token]
        if high_bits == bytes(token_count):  # All ids fit in 16 bits.
            high_bits = b""
        token_bytes = 3 if high_bits else 2
        header = _HEADER.pack(token_count, end_sentence - first_sentence, token_bytes, count_bytes, bits)
        columns = [data[first_sentence * size : end_sentence * size] for data, size in sentence_columns(count_bytes)]
        members.append(b"".join([header, *columns, all_low_bits[2 * first_token : 2 * end_token], high_bits]))
    return members


def decode_example(member: bytes | memoryview) -> Example:
    """Return the example in a tar member, such as `sample["example"]` of a `webdataset.WebDataset`."""
    return Member(member).decode()


class Member:
    """Holds an example's bytes, whose header it has checked. A part is decoded only when it is asked for."""

    __slots__ = (
        "_count_type",
        "_data",
        "_lengths_offset",
        "_priority_layout",
        "_sentence_count",
        "_token_bytes",
        "_token_count",
    )

    def __init__(self, data: bytes | memoryview) -> None:
        try:
            token_count, sentences, token_bytes, count_bytes, bits = _HEADER.unpack_from(data)
            self._count_type, self._priority_layout, priority_bytes = _layout(count_bytes, bits)
            size = _HEADER.size + sentences * (priority_bytes + count_bytes) + token_count * token_bytes
            if token_bytes not in (2, 3) or size != len(data):
                raise ValueError("the header does not fit the size")
        except (struct.error, KeyError, ValueError) as error:
            raise GapsumError(f"These {len(data)} bytes are not an example from a gapsum shard.") from error
        self._data = data
        self._sentence_count = sentences
        self._token_count = token_count
        self._token_bytes = token_bytes
        self._lengths_offset = _HEADER.size + sentences * priority_bytes

    @property
    def sentence_lengths(self) -> NDArray[Any]:
        """Return the number of tokens in each sentence, in their stored type."""
        return np.frombuffer(self._data, self._count_type, self._sentence_count, self._lengths_offset)

    def priorities_by(self, strategy: str) -> NDArray[Any]:
        """Return each sentence's priority under a stored strategy, in their stored type."""
        dtype, bytes_before = self._priority_layout[strategy]
        offset = _HEADER.size + self._sentence_count * bytes_before
        return np.frombuffer(self._data, dtype, self._sentence_count, offset)

    @property
    def tokens(self) -> NDArray[np.int32]:
        """Return the token ids, in a new array."""
        count = self._token_count
        low_bits_offset = len(self._data) - count * self._token_bytes
        tokens = np.frombuffer(self._data, _LOW_BITS_TYPE, count, low_bits_offset).astype(np.int32)
        if self._token_bytes == 3:
            tokens |= (
                np.frombuffer(self._data, _HIGH_BITS_TYPE, count, low_bits_offset + 2 * count).astype(np.int32) << 16
            )
        return tokens

    def decode(self) -> Example:
        """Return the whole example."""
        priorities = {strategy: self.priorities_by(strategy).astype(np.float64) for strategy in self._priority_layout}
        return Example(self.tokens, self.sentence_lengths.astype(np.int32), priorities)


@functools.lru_cache(maxsize=64)
def _layout(count_bytes: int, bits: int) -> tuple[np.dtype[Any], dict[str, tuple[np.dtype[Any], int]], int]:
    """Return the type of a count, each stored strategy's type and offset, and the size of all priorities.

    The offsets and the size are in bytes per sentence.
    """
    count_type = _COUNT_TYPES[count_bytes]
    priority_layout = {}
    position = 0
    for strategy, bit in _STRATEGY_BITS.items():
        if bits & bit:
            dtype = _SCORE_TYPE if bit & _SCORE_BITS else count_type
            priority_layout[strategy] = dtype, position
            position += dtype.itemsize
    return count_type, priority_layout, position
