"""Randomness that is the same on every machine and in every release."""

import functools
import hashlib

_ROUNDS = 6


def derived_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 1


def shuffled(index: int, size: int, key: int) -> int:
    """A permutation of range(size), chosen by `key`: a Feistel network, walked until it lands in range."""
    half = max(1, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    rounds = _round_values(key)
    while True:
        left, right = index >> half, index & mask
        for known in rounds:
            left, right = right, left ^ (known[right] & mask)
        index = left << half | right
        if index < size:
            return index


class _Round(dict[int, int]):
    """A round's function. It has only √size arguments, so it remembers its values."""

    def __init__(self, key: int, number: int) -> None:
        self._prefix = b"%d %d " % (key, number)

    def __missing__(self, half: int) -> int:
        digest = hashlib.blake2b(self._prefix + b"%d" % half, digest_size=8).digest()
        self[half] = value = int.from_bytes(digest, "little")
        return value


@functools.lru_cache(maxsize=16)
def _round_values(key: int) -> list[_Round]:
    return [_Round(key, number) for number in range(_ROUNDS)]
