"""The word cache's hash table.

A key is the UTF-8 bytes of a word, with the white space after it if that holds a line break. Where a sentence starts
inside a word, as all do in Chinese, the key starts with the characters before it and `SENTENCE_END`.

A key's code has the digits 1 and then each byte plus 1, in base 257. So a short key is known by its code alone.
A longer key's code wraps round and gets the bit `_LONG`, and its bytes must be compared.
"""

import numpy as np
from numpy.typing import NDArray

from pretrain.gaps.compiled import compiled
from pretrain.gaps.scoring import Bounds, Int32s

Bytes = NDArray[np.uint8]
Codes = NDArray[np.uint64]

SENTENCE_END, KEY_END = 0xFF, 0xFE  # UTF-8 never uses these bytes.
_CONTEXT_BYTES = 16  # Several characters, since SentencePiece drops the invisible ones.
_SHORT_BYTES = 7
_LONG = np.uint64(1 << 63)


@compiled
def _is_space(byte: int) -> bool:
    return byte <= 32 and (byte == 32 or byte == 10 or byte == 13 or byte == 9)


@compiled
def _extended(code: np.uint64, byte: int) -> np.uint64:
    return code * np.uint64(257) + np.uint64(byte + 1)


@compiled
def _home(code: np.uint64, slots: int) -> np.uint64:
    mixed = (code ^ code >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed >> np.uint64(32) & np.uint64(slots - 1)


@compiled
def _context_start(text: Bytes, sentence: int | np.int64) -> int | np.int64:
    """Where the first key of the sentence that starts at `sentence` begins."""
    start = sentence - 1
    while start > max(0, sentence - _CONTEXT_BYTES) and text[start - 1] != SENTENCE_END:
        if _is_space(text[start - 1]):
            break
        start -= 1
    while text[start] & 0xC0 == 0x80:  # Inside a character.
        start += 1
    return start if start < sentence - 1 else sentence


@compiled
def cut_keys(text: Bytes, documents: Bounds, by_word: bool) -> tuple[NDArray[np.int64], Codes, Bounds]:
    """Each key's start and end in `text`, its code, and each sentence's bounds among the keys.

    Every sentence of `text` ends in `SENTENCE_END`, and `documents` counts sentences.
    """
    most = len(text) // 2 + documents[-1]
    spans, codes = np.empty((most, 2), np.int64), np.empty(most, np.uint64)
    bounds = np.zeros(documents[-1] + 1, np.int64)
    position = count = np.int64(0)
    for document in range(len(documents) - 1):
        for sentence in range(documents[document], documents[document + 1]):
            start = position if sentence == documents[document] else _context_start(text, position)
            byte = text[position]
            while byte != SENTENCE_END:
                code = np.uint64(1)
                for index in range(start, position):
                    code = _extended(code, text[index])
                while byte != SENTENCE_END and not (by_word and _is_space(byte)):
                    code = _extended(code, byte)
                    position += 1
                    byte = text[np.uint64(position)]  # Unsigned, numba need not test for a negative index.
                end = position
                while _is_space(byte):
                    position += 1
                    if byte == 10 or byte == 13:
                        for index in range(end, position):
                            code = _extended(code, text[index])
                        end = position
                    byte = text[np.uint64(position)]
                key = np.uint64(count)
                spans[key, 0], spans[key, 1] = start, end
                codes[key] = code | _LONG if end - start > _SHORT_BYTES else code
                count += 1
                start = position
            position += 1
            bounds[sentence + 1] = count
    return spans[:count], codes[:count], bounds


@compiled
def find_keys(
    text: Bytes,
    spans: NDArray[np.int64],
    codes: Codes,
    slots: Int32s,
    stored_codes: Codes,
    stored_bounds: Int32s,
    stored: Bytes,
    count: int,
) -> tuple[Int32s, int]:
    """Each key's entry, with the new keys added, and the new count of entries, or -1 if there is no room.

    `slots` hold 1 + entry, or 0, and index `stored_codes`. Each key in `stored` is followed by `KEY_END`.
    """
    # Most keys are short and in their home slot. Without branches, the processor fetches many of these at once.
    found, others = np.empty(len(codes), np.int32), np.empty(len(codes), np.uint32)
    for key in range(len(codes)):
        found[key] = slots[_home(codes[key], len(slots))]
    other_count = 0
    for key in range(len(codes)):
        others[other_count] = key
        other_count += (stored_codes[np.uint32(found[key])] != codes[key]) | (codes[key] >= _LONG)
        found[key] -= 1

    for key in others[:other_count]:
        code, start, length = codes[key], spans[key, 0], spans[key, 1] - spans[key, 0]
        slot = np.int64(_home(code, len(slots)))
        while slots[slot]:
            if stored_codes[slots[slot]] == code:
                first = stored_bounds[slots[slot] - 1]
                same = 0
                while same < length and stored[np.uint64(first + same)] == text[np.uint64(start + same)]:
                    same += 1
                if same == length and stored[first + same] == KEY_END:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:
            first = stored_bounds[count]
            if count + 1 == len(stored_bounds) or first + length >= len(stored):
                return found, -1
            for index in range(length):
                stored[first + index] = text[start + index]
            stored[first + length] = KEY_END
            count += 1
            stored_bounds[count], stored_codes[count], slots[slot] = first + length + 1, code, count
        found[key] = slots[slot] - 1
    return found, count
