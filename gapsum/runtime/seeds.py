"""Randomness that is the same on every machine and in every release."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

_ROUNDS = 6


def derived_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def derived_seeds(*parts: int | str, last: Iterable[int]) -> list[int]:
    """Gives `derived_seed(*parts, number)` for each number of `last`, in less time."""
    beginning = repr((*parts, 0)).removesuffix("0)")
    return (_hashes(beginning.encode(), (b"%d)" % number for number in last)) >> 1).tolist()


class Permutation:
    """A permutation of range(size), chosen by `key`: a Feistel network, walked until it lands in range.

    A round's function has only about √size arguments, so all of its values are computed at the start.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size, self._half_bits = size, max(1, ((size - 1).bit_length() + 1) // 2)
        self._half_mask = (1 << self._half_bits) - 1
        halves = [b"%d" % half for half in range(1 << self._half_bits)]
        hashes = (_hashes(b"%d %d " % (key, number), halves) for number in range(_ROUNDS))
        self._rounds = [(values & self._half_mask).astype(np.int64) for values in hashes]

    def __call__(self, indices: ArrayLike) -> NDArray[np.int64]:
        results = self._through_network(np.asarray(indices, np.int64))
        outside = (results >= self._size).nonzero()[0]
        while len(outside):
            results[outside] = walked = self._through_network(results[outside])
            outside = outside[walked >= self._size]
        return results

    def _through_network(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        left, right = indices >> self._half_bits, indices & self._half_mask
        for values in self._rounds:
            left, right = right, left ^ values[right]
        return left << self._half_bits | right


def _hashes(beginning: bytes, endings: Iterable[bytes]) -> NDArray[np.uint64]:
    """Gives the hash of `beginning + ending` for each ending."""
    begun, digests = hashlib.blake2b(beginning, digest_size=8), []
    for ending in endings:
        whole = begun.copy()
        whole.update(ending)
        digests.append(whole.digest())
    return np.frombuffer(b"".join(digests), "<u8")
