"""Cuts text into the keys of the word cache, and looks them up in its hash table, which uses linear probing.

A key is the UTF-8 bytes of a word, with the white space after it if that holds a line break. Where a sentence starts
inside a word, as all do in Chinese, the key starts with the characters before it and `SENTENCE_END`.

If the vocabulary allows, a word is also cut before punctuation, so that "said", "said," and "said." need one entry and
not three. That halves the keys to tokenize. The key of the rest starts with `SENTENCE_END` alone.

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
_EMPTY_CODE, _LONG_KEY_BIT = np.uint64(1), np.uint64(1 << 63)

_ASCII_MARKS, _WIDE_MARKS = ",.;:?!)\"'-", "’”—"  # In UTF-8, the wide ones begin with E2 80.
MARKS = _ASCII_MARKS + _WIDE_MARKS
_WIDE_MARK_ENDS = tuple(mark.encode()[2] for mark in _WIDE_MARKS)
_ASCII_MARK_BYTES = tuple(_ASCII_MARKS.encode())
_UNUSUAL = 2  # This kind of byte may end a key, and needs a closer look.


@compiled
def _is_space(byte: int) -> bool:
    """Return whether a byte is a space, a line feed, a carriage return or a tab."""
    return byte <= 32 and (byte == 32 or byte == 10 or byte == 13 or byte == 9)


@compiled
def _is_mark_after_letter(text: Bytes, position: int | np.int64) -> bool:
    """Return whether one of `MARKS` begins at this position, after an ASCII letter."""
    if not ord("a") <= text[position - 1] | 32 <= ord("z"):
        return False
    if text[position] == 0xE2:
        return bool(text[position + 1] == 0x80 and text[position + 2] in _WIDE_MARK_ENDS)
    return text[position] in _ASCII_MARK_BYTES


@compiled
def _byte_kinds(text: Bytes, by_word: bool) -> Bytes:
    """Return for each byte 0 if it is inside a word, 1 if it is the one space between two words, or else `_UNUSUAL`."""
    kinds = np.full(len(text), _UNUSUAL, np.uint8)
    for index in range(len(text) - 1):  # The compiler turns this into vector instructions.
        byte, following = text[index], text[index + 1]
        is_one_space = by_word & (byte == 32) & (following > 32) & (following != SENTENCE_END)
        is_ascii_mark = (byte < 64) & ((byte < 48) | (byte > 57))
        kinds[index] = 1 if is_one_space else _UNUSUAL * (is_ascii_mark | (byte == 0xE2) | (byte == SENTENCE_END))
    return kinds


@compiled
def _write(keys: Bytes, size: np.int64, code: np.uint64, byte: int) -> tuple[np.uint64, np.int64]:
    """Append a byte to the last key, and return its new code and the new size of `keys`."""
    keys[np.uint64(size)] = byte
    return code * np.uint64(257) + np.uint64(byte + 1), size + 1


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
    text: Bytes, documents: Bounds, by_word: bool, at_marks: bool, joins_lines: bool
) -> tuple[Bytes, Bounds, Codes, Bounds]:
    """Return the bytes of all keys, each key's bounds among them, its code, and each sentence's bounds among the keys.

    Every sentence of `text` ends in `SENTENCE_END`, and `documents` counts sentences. With `at_marks`, one of `MARKS`
    after an ASCII letter begins a key.
    """
    keys = np.empty(2 * len(text) + _CONTEXT_BYTES * documents[-1], np.uint8)
    key_ends, codes = np.empty(len(text) + 1, np.int64), np.empty(len(text), np.uint64)
    key_ends[0] = 0
    kinds = _byte_kinds(text, by_word)
    bounds = np.zeros(documents[-1] + 1, np.int64)
    position = count = size = np.int64(0)
    is_after_letter = False
    for document in range(len(documents) - 1):
        for sentence in range(documents[document], documents[document + 1]):
            start = position if sentence == documents[document] else _context_start(text, position, joins_lines)
            byte = text[position]
            while byte != SENTENCE_END:
                code = _EMPTY_CODE
                if is_after_letter:
                    code, size = _write(keys, size, code, SENTENCE_END)
                for index in range(start, position):  # Only a sentence's first key can have context before it.
                    code, size = _write(keys, size, code, text[index])
                # Read words up to a mark after a letter, or up to white space that is more than a space between words.
                # Without `by_word`, read the whole sentence.
                first, is_after_letter = position, False
                while True:
                    # The processor cannot predict a word's end, so one key gives way to the next without a branch.
                    while kinds[np.uint64(position)] != _UNUSUAL:  # With an unsigned index, numba tests no sign.
                        kind = np.int64(kinds[np.uint64(position)])
                        codes[np.uint64(count)], key_ends[np.uint64(count + 1)] = code, size
                        code, size = _write(keys, size, code, text[np.uint64(position)])
                        code = code & (np.uint64(kind) - np.uint64(1)) | np.uint64(kind)  # A space resets it to 1.
                        size, count, position = size - kind, count + kind, position + 1
                    byte = text[np.uint64(position)]
                    if byte == SENTENCE_END or (by_word and _is_space(byte)):
                        break
                    if at_marks and position > first and _is_mark_after_letter(text, position):
                        is_after_letter = True
                        break
                    code, size = _write(keys, size, code, byte)
                    position += 1
                end = position
                # Skip the white space after it. Whatever comes up to the last line break belongs to the key.
                while _is_space(byte):
                    position += 1
                    if byte == 10 or byte == 13:
                        for index in range(end, position):
                            code, size = _write(keys, size, code, text[index])
                        end = position
                    byte = text[np.uint64(position)]
                codes[np.uint64(count)], key_ends[np.uint64(count + 1)] = code, size
                count += 1
                start = position
            position += 1
            bounds[sentence + 1] = count
    for key in range(count):
        codes[key] |= _LONG_KEY_BIT if key_ends[key + 1] - key_ends[key] > _SHORT_KEY_BYTES else np.uint64(0)
    return keys[:size], key_ends[: count + 1], codes[:count], bounds


@compiled
def _begin_alike(keys: Bytes, start: int, stored_keys: Bytes, stored_start: int, length: int) -> bool:
    """Return whether two long keys are equal up to their last `_SHORT_KEY_BYTES`, which equal codes then vouch for."""
    difference = 0
    for index in range(_SHORT_KEY_BYTES + 1):  # A loop of fixed length is faster, and is enough for most keys.
        difference |= keys[np.uint64(start + index)] ^ stored_keys[np.uint64(stored_start + index)]
    for index in range(_SHORT_KEY_BYTES + 1, length - _SHORT_KEY_BYTES):
        difference |= keys[np.uint64(start + index)] ^ stored_keys[np.uint64(stored_start + index)]
    return difference == 0


@compiled
def find_keys(
    keys: Bytes,
    key_bounds: Bounds,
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
        code, start, length = codes[key], key_bounds[key], key_bounds[key + 1] - key_bounds[key]
        slot = np.int64(_home_slot(code, len(slots)))
        while slots[slot]:
            if stored_codes[slots[slot]] == code:
                stored_start, stored_end = stored_bounds[slots[slot] - 1], stored_bounds[slots[slot]] - 1
                if length <= _SHORT_KEY_BYTES or (
                    stored_end - stored_start == length and _begin_alike(keys, start, stored_keys, stored_start, length)
                ):
                    break
            slot = (slot + 1) & (len(slots) - 1)
        if not slots[slot]:  # The key is new.
            stored_start = stored_bounds[count]
            if count + 1 == len(stored_bounds) or stored_start + length >= len(stored_keys):
                return entries, -1
            for index in range(length):
                stored_keys[stored_start + index] = keys[start + index]
            stored_keys[stored_start + length] = KEY_END
            count += 1
            stored_bounds[count], stored_codes[count], slots[slot] = stored_start + length + 1, code, count
        entries[key] = slots[slot] - 1
    return entries, count
