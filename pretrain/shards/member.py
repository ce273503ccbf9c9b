"""The bytes of one example, as they stand in a tar. All numbers are little-endian.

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
# Part of the format: a bit never changes its meaning.
_STRATEGY_BITS = {"ind-orig": 1, "ind-uniq": 2, "seq-orig": 4, "seq-uniq": 8, "custom": 16}
_SCORE_BITS = 1 | 2 | 16
_SCORE, _LOW, _HIGH = np.dtype("<f8"), np.dtype("<u2"), np.dtype("u1")
_COUNTS: dict[int, np.dtype[Any]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


def encode_example(example: Example) -> bytes:
    return encode_examples(example, [0, len(example.sentence_lengths)], [0, len(example.tokens)])[0]


def encode_examples(joined: Example, sentence_bounds: Sequence[int], token_bounds: Sequence[int]) -> list[bytes]:
    """The examples that stand one after another in `joined`. Converting all at once takes a third of the time."""
    bits = sum(_STRATEGY_BITS[strategy] for strategy in joined.priorities)
    stored = [(joined.priorities[name], bit & _SCORE_BITS) for name, bit in _STRATEGY_BITS.items() if bit & bits]

    @functools.cache
    def by_sentence(count_bytes: int) -> list[tuple[bytes, int]]:
        count = _COUNTS[count_bytes]
        arrays = [values.astype(_SCORE if is_score else count) for values, is_score in stored]
        return [(array.tobytes(), array.itemsize) for array in (*arrays, joined.sentence_lengths.astype(count))]

    lows, highs = joined.tokens.astype(_LOW).tobytes(), (joined.tokens >> 16).astype(_HIGH).tobytes()
    members = []
    for (first, start), (last, end) in itertools.pairwise(zip(sentence_bounds, token_bounds, strict=True)):
        count_bytes, high = 2 if end - start < 1 << 16 else 4, highs[start:end]
        wide = high != bytes(end - start)
        parts = [data[first * size : last * size] for data, size in by_sentence(count_bytes)]
        header = _HEADER.pack(end - start, last - first, 2 + wide, count_bytes, bits)
        members.append(b"".join([header, *parts, lows[2 * start : 2 * end], high if wide else b""]))
    return members


def decode_example(member: bytes | memoryview) -> Example:
    """The example in a tar member, such as `sample["example"]` of a `webdataset.WebDataset`."""
    return Member(member).decoded()


class Member:
    """An example's bytes, with their header checked. A part is decoded only when it is asked for."""

    __slots__ = ("_count", "_data", "_lengths_at", "_sentences", "_stored", "_token_bytes", "_token_count")

    def __init__(self, data: bytes | memoryview) -> None:
        try:
            token_count, sentences, token_bytes, count_bytes, bits = _HEADER.unpack_from(data)
            self._count, self._stored, priority_bytes = _layout(count_bytes, bits)
            size = _HEADER.size + sentences * (priority_bytes + count_bytes) + token_count * token_bytes
            if token_bytes not in (2, 3) or size != len(data):
                raise ValueError("the header does not fit the size")
        except (struct.error, KeyError, ValueError) as error:
            raise GapsumError(f"These {len(data)} bytes are not an example from a gapsum shard.") from error
        self._data, self._sentences, self._token_count, self._token_bytes = data, sentences, token_count, token_bytes
        self._lengths_at = _HEADER.size + sentences * priority_bytes

    @property
    def sentence_lengths(self) -> NDArray[Any]:
        """They keep their stored type."""
        return np.frombuffer(self._data, self._count, self._sentences, self._lengths_at)

    def priorities_by(self, strategy: str) -> NDArray[Any]:
        """They keep their stored type."""
        kind, bytes_before = self._stored[strategy]
        return np.frombuffer(self._data, kind, self._sentences, _HEADER.size + self._sentences * bytes_before)

    @property
    def tokens(self) -> NDArray[np.int32]:
        count = self._token_count
        lows_at = len(self._data) - count * self._token_bytes
        tokens = np.frombuffer(self._data, _LOW, count, lows_at).astype(np.int32)
        if self._token_bytes == 3:
            tokens |= np.frombuffer(self._data, _HIGH, count, lows_at + 2 * count).astype(np.int32) << 16
        return tokens

    def decoded(self) -> Example:
        priorities = {strategy: self.priorities_by(strategy).astype(np.float64) for strategy in self._stored}
        return Example(self.tokens, self.sentence_lengths.astype(np.int32), priorities)


@functools.lru_cache(maxsize=64)
def _layout(count_bytes: int, bits: int) -> tuple[np.dtype[Any], dict[str, tuple[np.dtype[Any], int]], int]:
    """Gives the type of a count, each stored strategy's type and start, and their end, in bytes for each sentence."""
    count, stored, position = _COUNTS[count_bytes], {}, 0
    for strategy, bit in _STRATEGY_BITS.items():
        if bits & bit:
            kind = _SCORE if bit & _SCORE_BITS else count
            stored[strategy] = kind, position
            position += kind.itemsize
    return count, stored, position
