"""Looks up the token ids and the ROUGE words of sentences in a compiled cache of the words that were met before.

No piece spans white space, so a text's pieces are those of its words, and nearly every word has been seen already. The
text is cut into keys, which are mostly single words (see `word_keys`). Each distinct key has an entry with its pieces
and its ROUGE words. Only new keys go to the tokenizer, and the result is gathered from the entries.
"""

import itertools
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pretrain.gaps.compiled import compiled
from pretrain.gaps.scoring import Bounds, Int32s, WordNumbers, bounds_of
from pretrain.sharding.examples.word_keys import KEY_END, MARKS, SENTENCE_END, cut_keys, find_keys
from tokenizer.ids import WORD_START
from tokenizer.stock import AnyTokenizer, StockTokenizer

# `surrogateescape` decodes the two marker bytes to these characters.
_SENTENCE_END_TEXT, _KEY_END_TEXT = chr(0xDC00 + SENTENCE_END), chr(0xDC00 + KEY_END)
# These are the columns of the table of entries. An entry's items run from its row's offset to the next row's.
_PIECES, _WORDS = range(2)
_ANY_LETTER = "a"  # This is the context of a key that was cut off before a mark.
_KEY_BYTES_PER_ENTRY = 16
_COPIED_AT_ONCE = (
    3  # `_gather` reads and writes up to this many items beyond the last, so its arrays have room for them.
)
_NEW_ENTRIES_AT_ONCE = 16384  # This bounds the Python lists that are alive at one time.
# A key may hold several words, as in Chinese, and the cache does not know at which of its tokens each one starts.
INSIDE_KEY = -1


@dataclass(frozen=True)
class EncodedDocuments:
    """Holds the tokens and the ROUGE words of several documents, one document after another."""

    tokens: Int32s
    # The sentences' bounds among the tokens. A sentence that has only line breaks gives them to the one before.
    sentences: Bounds
    # The documents' bounds among the tokens.
    documents: Bounds
    # The ROUGE words, as `word_numbers` numbers them.
    words: Int32s
    # For each token, and for the end: how many words come before it, or `INSIDE_KEY` if no key starts there.
    words_before: Int32s
    word_numbers: WordNumbers


class WordCache:
    """Caches up to `capacity` keys, a power of two, and is emptied when full. Its contents never change a result."""

    def __init__(
        self, tokenizer: AnyTokenizer, drop_stop_words: bool, capacity: int = 1 << 20, language: str = "en"
    ) -> None:
        self._tokenizer = tokenizer
        self._drop_stop_words = drop_stop_words
        self._language = language
        self._usual_capacity = capacity
        # Where a vocabulary has pieces of several words, a key is a whole sentence.
        self._by_word = _encodes_word_by_word(tokenizer)
        self._at_marks = self._by_word and _cuts_before_marks(tokenizer)
        self._clear(capacity)

    def _clear(self, capacity: int) -> None:
        """Empty the cache, and give it room for `capacity` keys."""
        self._capacity, self._count = capacity, 0
        self._slots = np.zeros(2 * capacity, np.int32)  # This is the hash table. A slot holds 1 + entry.
        self._entries = np.zeros((capacity + 1, 2), np.int32)
        self._key_bounds = np.zeros(capacity + 1, np.int32)
        self._codes = np.zeros(capacity + 1, np.uint64)  # This is indexed by 1 + entry.
        self._keys = np.empty(capacity * _KEY_BYTES_PER_ENTRY, np.uint8)
        self._pieces, self._words = np.empty(0, np.int32), np.empty(0, np.int32)
        self._word_numbers = WordNumbers(self._drop_stop_words, self._language)

    def encode(self, documents: Sequence[Sequence[str]]) -> EncodedDocuments:
        """Return the tokens and ROUGE words of documents whose sentences are as `spaced_sentences` gives them."""
        sentences = map(str.encode, itertools.chain.from_iterable(documents))
        # The empty item puts a SENTENCE_END after the last sentence too.
        text = np.frombuffer(bytes([SENTENCE_END]).join([*sentences, b""]), np.uint8)
        document_bounds = bounds_of(map(len, documents))
        joins_lines = not self._tokenizer.encodes_lines_alone
        keys, byte_bounds, codes, key_bounds = cut_keys(
            text, document_bounds, self._by_word, self._at_marks, joins_lines
        )
        while True:
            key_entries, count = find_keys(
                keys, byte_bounds, codes, self._slots, self._codes, self._key_bounds, self._keys, self._count
            )
            if count >= 0:
                break
            # The cache is full. If even an empty cache is too small, it grows for as long as this text needs it.
            self._clear(self._capacity if self._count else 2 * self._capacity)
        try:
            while self._count < count:
                self._tokenize_new_entries(min(count, self._count + _NEW_ENTRIES_AT_ONCE))
        except BaseException:
            self._clear(self._usual_capacity)  # Keys without values would give wrong ids from here on.
            raise
        line_break = self._tokenizer.line_break or -1  # No token is -1.
        arrays = _gather(key_entries, key_bounds, document_bounds, line_break, self._entries, self._pieces, self._words)
        encoded = EncodedDocuments(*arrays, word_numbers=self._word_numbers)
        if joins_lines:
            _start_sentences_at_line_breaks(encoded, line_break)
        if self._capacity > self._usual_capacity:
            self._clear(self._usual_capacity)
        return encoded

    def _tokenize_new_entries(self, count: int) -> None:
        """Store the pieces and the ROUGE words of the new entries up to `count`."""
        rows = self._entries[self._count : count + 1]
        stored = self._keys[self._key_bounds[self._count] : self._key_bounds[count] - 1].tobytes()
        texts = stored.decode(errors="surrogateescape").split(_KEY_END_TEXT)
        contexts = {}
        for index in [index for index, text in enumerate(texts) if _SENTENCE_END_TEXT in text]:
            context, texts[index] = texts[index].split(_SENTENCE_END_TEXT)
            contexts[index] = context or _ANY_LETTER
        pieces = self._encode_keys(texts, contexts)
        if not all(pieces):  # A key without tokens has no ROUGE words either.
            texts = [text if ids else "" for text, ids in zip(texts, pieces, strict=True)]
        words, word_bounds = self._word_numbers.number_words(texts)

        all_pieces = np.fromiter(itertools.chain.from_iterable(pieces), np.int32)
        self._pieces = _write_growing(self._pieces, rows[0, _PIECES], all_pieces)
        self._words = _write_growing(self._words, rows[0, _WORDS], words)
        rows[:, _PIECES] = rows[0, _PIECES] + bounds_of(map(len, pieces))
        rows[:, _WORDS] = rows[0, _WORDS] + word_bounds
        self._count = count

    def _encode_keys(self, texts: list[str], contexts: dict[int, str]) -> list[list[int]]:
        """Return the pieces of each text.

        A text that is encoded alone starts a word. So a text that has an entry in `contexts` is encoded after those
        characters, and their pieces are then taken off.
        """
        distinct_contexts = list(set(contexts.values()))
        in_context = [*texts, *distinct_contexts]
        for index, context in contexts.items():
            in_context[index] = context + texts[index]
        pieces = self._tokenizer.encode_batch(in_context)
        pieces_of_context = dict(zip(distinct_contexts, pieces[len(texts) :], strict=True))
        for index, context in contexts.items():
            context_pieces = pieces_of_context[context]
            if pieces[index][: len(context_pieces)] == context_pieces:
                del pieces[index][: len(context_pieces)]
            else:
                pieces[index] = self._encode_within_word(texts[index])
        return pieces[: len(texts)]

    def _encode_within_word(self, text: str) -> list[int]:
        """Return the pieces of the rare text whose first piece would reach back into the sentence before it."""
        for character in "a0.":
            context_pieces, pieces = self._tokenizer.encode_batch([character, character + text])
            if pieces[: len(context_pieces)] == context_pieces:
                return pieces[len(context_pieces) :]
        return self._tokenizer.encode(text)


def _start_sentences_at_line_breaks(encoded: EncodedDocuments, line_break: int) -> None:
    """Move the line break before a sentence into that sentence.

    In Google's vocabulary a line begins without `▁`. Without its `<n>`, it would run on from the gap before it.
    """
    starts = encoded.sentences[1:-1]
    is_moved = (encoded.tokens[starts - 1] == line_break) & ~np.isin(starts, encoded.documents)
    encoded.words_before[starts[is_moved] - 1] = encoded.words_before[starts[is_moved]]
    starts[is_moved] -= 1


def _encodes_word_by_word(tokenizer: AnyTokenizer) -> bool:
    """Return whether the tokenizer gives a text the same pieces as it gives the text's words one by one."""
    if any(WORD_START in piece[1:] or " " in piece for piece in tokenizer.pieces(range(tokenizer.size))):
        return False
    # SentencePiece can also be told to keep runs of spaces, or to start a text without one.
    whole, *parts = tokenizer.encode_batch(["a  b\tc\rd \n e", "a", "b", "c", "d \n", "e"])
    return whole == list(itertools.chain.from_iterable(parts))


def _cuts_before_marks(tokenizer: AnyTokenizer) -> bool:
    """Return whether a piece always ends between an ASCII letter and one of `MARKS`, whatever the letter is."""
    if re.search(f"[a-zA-Z][{re.escape(MARKS)}]", "\n".join(tokenizer.pieces(range(tokenizer.size)))):
        return False
    # After an added token, a mark is encoded as the start of a word.
    added_tokens = tokenizer.auto.get_added_vocab() if isinstance(tokenizer, StockTokenizer) else tokenizer.added_tokens
    if any(token[-1] in string.ascii_letters for token in added_tokens):
        return False
    # An unknown letter and an unknown mark make one token.
    letters = tokenizer.encode_batch(string.ascii_letters)
    for mark in MARKS:
        marked = tokenizer.encode_batch([letter + mark for letter in string.ascii_letters])
        mark_pieces = marked[0][len(letters[0]) :]
        if not mark_pieces or marked != [pieces + mark_pieces for pieces in letters]:
            return False
    return True


def _write_growing(array: Int32s, start: int, values: Int32s) -> Int32s:
    """Write `values` into `array` from `start`, and return the array, or a larger copy if they do not fit."""
    needed = int(start) + len(values) + _COPIED_AT_ONCE
    if needed > len(array):
        larger = np.empty(2 * needed, np.int32)
        larger[:start] = array[:start]
        array = larger
    array[start : start + len(values)] = values
    return array


@compiled
def _gather(
    key_entries: Int32s,
    key_bounds: Bounds,
    document_bounds: Bounds,
    line_break: int,
    entries: Int32s,
    stored_pieces: Int32s,
    stored_words: Int32s,
) -> tuple[Int32s, Bounds, Bounds, Int32s, Int32s]:
    """Join the cached tokens and words of the entries `key_entries` into the arrays of `EncodedDocuments`.

    `key_bounds` divides the entries into sentences, and `document_bounds` divides the sentences into documents.
    """
    token_count = word_count = sentence_count = 0
    # With unsigned numbers, numba need not test for a negative index.
    for entry in key_entries.view(np.uint32):  # The first pass only finds the sizes of the results.
        token_count += entries[np.uint32(entry + 1), _PIECES] - entries[entry, _PIECES]
        word_count += entries[np.uint32(entry + 1), _WORDS] - entries[entry, _WORDS]
    tokens, words = np.empty(token_count + _COPIED_AT_ONCE, np.int32), np.empty(word_count + _COPIED_AT_ONCE, np.int32)
    words_before = np.empty(len(tokens), np.int32)
    sentences, documents = np.zeros(len(key_bounds), np.int64), np.zeros(len(document_bounds), np.int64)
    token_count = word_count = 0
    for document in range(len(documents) - 1):
        for sentence in range(document_bounds[document], document_bounds[document + 1]):
            first_token, first_word = token_count, word_count
            for entry in key_entries[key_bounds[sentence] : key_bounds[sentence + 1]].view(np.uint32):
                piece, word = entries[entry, _PIECES], entries[entry, _WORDS]
                entry_pieces = entries[np.uint32(entry + 1), _PIECES] - piece
                entry_words = entries[np.uint32(entry + 1), _WORDS] - word
                # Copying a fixed number of items needs no branch. The next entry overwrites those that are too many.
                for index in range(_COPIED_AT_ONCE):
                    tokens[np.uint64(token_count + index)] = stored_pieces[np.uint32(piece + index)]
                    words[np.uint64(word_count + index)] = stored_words[np.uint32(word + index)]
                    words_before[np.uint64(token_count + index)] = INSIDE_KEY if index else word_count
                if max(entry_pieces, entry_words) > _COPIED_AT_ONCE:
                    for index in range(_COPIED_AT_ONCE, entry_pieces):
                        tokens[np.uint64(token_count + index)] = stored_pieces[np.uint32(piece + index)]
                        words_before[np.uint64(token_count + index)] = INSIDE_KEY
                    for index in range(_COPIED_AT_ONCE, entry_words):
                        words[np.uint64(word_count + index)] = stored_words[np.uint32(word + index)]
                token_count, word_count = token_count + entry_pieces, word_count + entry_words
            # A sentence that is empty or starts with a line break does not count. Its tokens go to the one before.
            if token_count > first_token and tokens[first_token] != line_break:
                sentence_count += 1
            elif first_token == documents[document]:  # No sentence stands before these line breaks.
                token_count, word_count = first_token, first_word
            sentences[sentence_count] = token_count
        documents[document + 1] = token_count
    words_before[token_count] = word_count
    return (
        tokens[:token_count],
        sentences[: sentence_count + 1],
        documents,
        words[:word_count],
        words_before[: token_count + 1],
    )
