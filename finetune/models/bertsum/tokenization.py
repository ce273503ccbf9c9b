"""Tokenizes documents for BERTSUM, as `[CLS] sentence [SEP] [CLS] sentence [SEP] ...`, in any BERT-like vocabulary."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence

from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import split_sentences
from tokenizer.model_tokenizer import EncodedText, TransformersTokenizer
from tokenizer.special_tokens import PretrainingTokens
from tokenizer.spelling import detokenize_word_pieces, replace_surrogates, restore_unknown_characters

# For speed, an overlong sentence is cut to this many characters for each token of the limit before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
# A sentence needs room for [CLS], one token and [SEP].
_MIN_SENTENCE_TOKENS = 3


class BertsumTokenizer(TransformersTokenizer):
    """Wraps a BERT-like tokenizer, and marks where each sentence begins. `name` stands for the folder in messages."""

    def __init__(self, folder: str, language: str = "en", name: str | None = None) -> None:
        super().__init__(folder)
        self._language = language
        tokenizer = self._tokenizer
        if None in (tokenizer.cls_token_id, tokenizer.sep_token_id) or not tokenizer.is_fast:
            raise GapsumError(
                f"The tokenizer of {name or folder} has no [CLS] and [SEP] tokens, or no tokenizer.json. "
                "BERTSUM needs the vocabulary of an encoder like BERT."
            )
        self.cls: int = tokenizer.cls_token_id
        self.sep: int = tokenizer.sep_token_id
        self.pad: int = tokenizer.pad_token_id or 0
        self._special_ids = {self.cls, self.sep, self.pad}
        self._tags = list(self._stock.tags.values())
        self._backend_tokenizer = tokenizer.backend_tokenizer
        self._backend_tokenizer.no_truncation()
        self._backend_tokenizer.no_padding()
        self._backend_tokenizer.encode_special_tokens = True  # A literal [SEP] stays text.

    def sentences(self, text: str) -> list[str]:
        """Split a text into its sentences."""
        return split_sentences(text, self._language)

    def encode_source(self, text: str, limit: int, prefix: str = "") -> EncodedText:
        """Encode a document for the encoder, truncated to `limit` tokens."""
        return self.encode_sentences(self.sentences(prefix + text), limit)

    def _pretraining_tokens(self, prefix: str) -> PretrainingTokens:
        raise GapsumError("A BERTSUM has no gap marks. Set gap_marks to 0 in its decoding.json.")

    def encode_sentences(self, sentences: Iterable[str], limit: int) -> EncodedText:
        """Encode sentences for the encoder, truncated to `limit` tokens. No sentences give one empty sentence."""
        ids: list[int] = []
        for sentence in sentences:
            if limit - len(ids) < _MIN_SENTENCE_TOKENS:
                return EncodedText(ids, cut=True)
            ids += [self.cls, *self._sentence_ids(sentence, limit), self.sep]
            if len(ids) > limit:
                return EncodedText([*ids[: limit - 1], self.sep], cut=True)
        if not ids:
            ids = [self.cls, self.sep]
        return EncodedText(ids, cut=False)

    def encode_windows(self, sentences: Iterable[str], limit: int) -> Iterator[EncodedText]:
        """Encode all sentences, in as many windows as they need. A sentence longer than a window is truncated."""
        window: list[int] = []
        has_cut_sentence = False
        for sentence in sentences:
            encoded = self.encode_sentences([sentence], limit)
            if len(window) + len(encoded.ids) > limit:
                yield EncodedText(window, has_cut_sentence)
                window = []
                has_cut_sentence = False
            window += encoded.ids
            has_cut_sentence |= encoded.cut
        if window:
            yield EncodedText(window, has_cut_sentence)

    def encode_target(self, text: str, limit: int) -> EncodedText:
        """Encode a summary as `sentence [CLS] sentence [SEP]`, truncated to `limit` tokens."""
        ids: list[int] = []
        for sentence in self.sentences(text):
            ids += [self.cls, *self._sentence_ids(sentence, limit)]
        ids = ids[1:]  # The first [CLS] is the decoder's start token, and so no label.
        return EncodedText([*ids[: limit - 1], self.sep], cut=len(ids) >= limit)

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the text of generated ids, with a new line at each [CLS], and with the document's spelling."""
        sentences: list[list[int]] = [[]]
        for token in ids:
            if token == self.cls:
                sentences.append([])
            elif token < self.size:
                sentences[-1].append(token)
        text = "\n".join(self.decode(sentence) for sentence in sentences)
        text = restore_unknown_characters(text, document, self._round_trip)
        if not self._is_word_piece:
            return text
        normalizer = self._backend_tokenizer.normalizer
        return detokenize_word_pieces(text, document, normalizer.normalize_str if normalizer else str, self._tags)

    def _sentence_ids(self, sentence: str, limit: int) -> list[int]:
        """Return the ids of one sentence, without special tokens."""
        text = replace_surrogates(sentence[: _MAX_CHARACTERS_PER_TOKEN * limit])
        # The backend alone is faster, but would spell out the special tokens that the model's owner has added.
        ids = self._tokenize(text) if self._tags else self._backend_tokenizer.encode(text, add_special_tokens=False).ids
        return [token for token in ids if token not in self._special_ids]

    @functools.cached_property
    def _is_word_piece(self) -> bool:
        """Return whether the vocabulary is WordPiece. The other kinds keep spaces and case by themselves."""
        return bool(json.loads(self._backend_tokenizer.to_str())["model"]["type"] == "WordPiece")
