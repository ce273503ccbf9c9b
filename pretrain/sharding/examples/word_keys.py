"""Cuts text into the keys of the word cache, and looks them up in its hash table, which uses linear probing.

A key is the UTF-8 bytes of a word, with the white space after it if that holds a line break. Where a sentence starts
inside a word, as all do in Chinese, the key starts with the characters before it and `SENTENCE_END`.

A key's code has the digits 1 and then each byte plus 1, in base 257. So a short key is known by its code alone.
A longer key's code wraps round and gets the bit `_LONG_KEY_BIT`, and its bytes must be compared.
"""

import numpy as np
from numpy.typing import NDArray

from pretrain.gaps.compiled import compiled
from pretrain.gaps.scoring import Bounds, Int32s

Bytes = NDArray[np.uint8]
Codes = NDArray[np.uint64]

SENTENCE_END, KEY_END = 0xFF, 0xFE  # UTF-8 never uses these bytes.
_CONTEXT_BYTES = 16  # The context has several characters, since SentencePiece drops the invisible ones.
_SHORT_KEY_BYTES = 7
_LONG_KEY_BIT = np.uint64(1 << 63)


@compiled
def _is_space(byte: int) -> bool:
    """Return whether a byte is a space, a line feed, a carriage return or a tab."""
    return byte <= 32 and (byte == 32 or byte == 10 or byte == 13 or byte == 9)


@compiled
def _append_byte(code: np.uint64, byte: int) -> np.uint64:
    """Return the code of a key that is one byte longer."""
    return code * np.uint64(257) + np.uint64(byte + 1)


@compiled
def _home_slot(code: np.uint64, slots: int) -> np.uint64:
    """Return the slot at which the search for a code begins. The number of slots is a power of two."""
    mixed = (code ^ code >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed >> np.uint64(32) & np.uint64(slots - 1)


@compiled
def _context_start(text: Bytes, sentence: int | np.int64, joins_lines: bool) -> int | np.int64:
    """Return where the first key begins of the sentence that starts at position `sentence`.

    That is the sentence's own start after white space, and otherwise a few characters into the sentence before.
    With `joins_lines`, a line feed starts no word, and so is context too.
    """
    if joins_lines and sentence >= 2 and text[sentence - 2] == 10:
        return sentence - 2
    start = sentence - 1
    while start > max(0, sentence - _CONTEXT_BYTES) and text[start - 1] != SENTENCE_END:
        if _is_space(text[start - 1]):
            break
        start -= 1
    while text[start] & 0xC0 == 0x80:  # This byte is inside a UTF-8 character.
        start += 1
    return start if start < sentence - 1 else sentence


@compiled
def cut_keys(
    text: Bytes, documents: Bounds, by_word: bool, joins_lines: bool = False
) -> tuple[NDArray[np.int64], Codes, Bounds]:
    """Return each key's start and end in `text`, each key's code, and each sentence's bounds among the keys.

    Every sentence of `text` ends in `SENTENCE_END`, and `documents` counts sentences.
    """
    max_keys = len(text) // 2 + documents[-1]
    spans, codes = np.empty((max_keys, 2), np.int64), np.empty(max_keys, np.uint64)
    bounds = np.zeros(documents[-1] + 1, np.int64)
    position = count = np.int64(0)
    for document in range(len(documents) - 1):
        for sentence in range(documents[document], documents[document + 1]):
            start = position if sentence == documents[document] else _context_start(text, position, joins_lines)
            byte = text[position]
            while byte != SENTENCE_END:
                code = np.uint64(1)
                for index in range(start, position):  # Only a sentence's first key can have context before it.
                    code = _append_byte(code, text[index])
                # Read the word, or without `by_word` the whole sentence.
                while byte != SENTENCE_END and not (by_word and _is_space(byte)):
                    code = _append_byte(code, byte)
                    position += 1
                    byte = text[np.uint64(position)]  # With an unsigned index, numba need not test its sign.
                end = position
                # Skip the white space after it. Whatever comes up to the last line break belongs to the key.
                while _is_space(byte):
                    position += 1
                    if byte == 10 or byte == 13:
                        for index in range(end, position):
                            code = _append_byte(code, text[index])
                        end = position
                    byte = text[np.uint64(position)]
                key = np.uint64(count)
                spans[key, 0], spans[key, 1] = start, end
                codes[key] = code | _LONG_KEY_BIT if end - start > _SHORT_KEY_BYTES else code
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
    stored_keys: Bytes,
    count: int,
) -> tuple[Int32s, int]:
    """Look up each key, and add those that are new.

    Return each key's entry and the new number of entries, which is -1 if there is no room. A slot holds 1 + entry, or 0
    if it is empty, and that value indexes `stored_codes`. Each key in `stored_keys` is followed by `KEY_END`.
    """
    # Most keys are short and in their home slot. Without branches, the processor fetches many of these at once.
    entries, slow_keys = np.empty(len(codes), np.int32), np.empty(len(codes), np.uint32)
    for key in range(len(codes)):
        entries[key] = slots[_home_slot(codes[key], len(slots))]
    slow_count = 0
    for key in range(len(codes)):
        slow_keys[slow_count] = key
        slow_count += (stored_codes[np.uint32(entries[key])] != codes[key]) | (codes[key] >= _LONG_KEY_BIT)
        entries[key] -= 1

    # The other keys probe slot after slot, and compare their bytes wherever the code is equal.
    for key in slow_keys[:slow_count]:
        code, start, length = codes[key], spans[key, 0], spans[key, 1] - spans[key, 0]
        slot = np.int64(_home_slot(code, len(slots)))
        while slots[slot]:
            if stored_codes[slots[slot]] == code:
                stored_start = stored_bounds[slots[slot] - 1]
                equal_bytes = 0
                while (
                    equal_bytes < length
                    and stored_keys[np.uint64(stored_start + equal_bytes)] == text[np.uint64(start + equal_bytes)]
                ):
                    equal_bytes += 1
                if equal_bytes == length and stored_keys[stored_start + equal_bytes] == KEY_END:
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:  # The key is new.
            stored_start = stored_bounds[count]
            if count + 1 == len(stored_bounds) or stored_start + length >= len(stored_keys):
                return entries, -1
            for index in range(length):
                stored_keys[stored_start + index] = text[start + index]
            stored_keys[stored_start + length] = KEY_END
            count += 1
            stored_bounds[count], stored_codes[count], slots[slot] = stored_start + length + 1, code, count
        entries[key] = slots[slot] - 1
    return entries, count
