"""Derives seeds, permutations and random numbers that are the same on every machine and in every release.

NumPy's generators make no such promise.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FEISTEL_ROUNDS = 6
# What SplitMix64 adds to its state for each number.
SPLIT_MIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed that depends on every part."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def derive_seeds(*parts: int | str, last: Iterable[int]) -> list[int]:
    """Return `derive_seed(*parts, number)` for each number of `last`. The shared parts are hashed only once."""
    prefix = repr((*parts, 0)).removesuffix("0)").encode()
    suffixes = (b"%d)" % number for number in last)
    return (_hash_with_prefix(prefix, suffixes) >> 1).tolist()


class Permutation:
    """A random permutation of `range(size)` that is chosen by `key`, and is computed only for the indices asked for.

    It is a Feistel network with cycle walking: the network permutes a range of a power of four, and is applied again to
    any result that is too large. A round's function has only about √size arguments, so it is kept as a table.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        index_bits = (size - 1).bit_length()
        self._half_bits = max(1, (index_bits + 1) // 2)
        self._half_mask = (1 << self._half_bits) - 1
        halves = [b"%d" % half for half in range(1 << self._half_bits)]
        self._round_tables = []
        for round_number in range(_FEISTEL_ROUNDS):
            hashes = _hash_with_prefix(b"%d %d " % (key, round_number), halves)
            self._round_tables.append((hashes & self._half_mask).astype(np.int64))

    def __call__(self, indices: ArrayLike) -> NDArray[np.int64]:
        """Return the permutation's value at each index."""
        results = self._apply_network(np.asarray(indices, np.int64))
        too_large = (results >= self._size).nonzero()[0]
        while len(too_large):
            walked = self._apply_network(results[too_large])
            results[too_large] = walked
            too_large = too_large[walked >= self._size]
        return results

    def _apply_network(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        left, right = indices >> self._half_bits, indices & self._half_mask
        for table in self._round_tables:
            left, right = right, left ^ table[right]
        return left << self._half_bits | right


def permutation(size: int, seed: int) -> NDArray[np.intp]:
    """Return a seeded order of `range(size)` that does not depend on NumPy's version."""
    return np.argsort(split_mix_numbers(size, seed))


def _hash_with_prefix(prefix: bytes, suffixes: Iterable[bytes]) -> NDArray[np.uint64]:
    """Return the 64-bit hash of `prefix + suffix` for each suffix."""
    prefix_hasher = hashlib.blake2b(prefix, digest_size=8)
    digests = []
    for suffix in suffixes:
        hasher = prefix_hasher.copy()
        hasher.update(suffix)
        digests.append(hasher.digest())
    return np.frombuffer(b"".join(digests), "<u8")


def split_mix_numbers(count: int, seed: int) -> NDArray[np.uint64]:
    """Return the first `count` numbers of the generator SplitMix64. No two of them are equal."""
    states = np.arange(1, count + 1, dtype=np.uint64) * SPLIT_MIX_INCREMENT + np.uint64(seed)
    return mix_bits(states)


def mix_bits(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the values with their bits scrambled by SplitMix64's output function, which is one to one."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
