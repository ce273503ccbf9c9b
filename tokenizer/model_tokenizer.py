"""Gives every model's tokenizer one interface: from text to the model's ids, and from generated ids to a summary."""

import abc
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from tokenizer.ids import EOS, UNKNOWN, WORD_START
from tokenizer.special_tokens import PretrainingTokens, SpecialTokens, language_codes
from tokenizer.spelling import (
    UNKNOWN_MARK,
    attach_stops,
    replace_surrogates,
    restore_case,
    restore_unknown_characters,
)
from tokenizer.stock import StockTokenizer
from tokenizer.tokenizer import Tokenizer

# The last tokens of a text's beginning may differ from those of the whole text, so this many more are encoded.
_SPARE_TOKENS = 64
# A first guess at how much text holds a given number of tokens. It is generous for English.
_CHARACTERS_PER_TOKEN = 6
_ROUND_TRIP_CACHE_SIZE = 50_000


@dataclass(frozen=True)
class EncodedText:
    """The ids of a text, with the model's special tokens."""

    ids: list[int]
    # Whether the text was truncated to fit the limit.
    cut: bool


class ModelTokenizer(abc.ABC):
    """A model's tokenizer, as training and summarizing use it. Several threads may use it at once."""

    # A hash that tells vocabularies apart.
    fingerprint: str
    # The number of ids in the vocabulary.
    size: int
    # The id of the unknown token, if there is one.
    unknown: int | None

    def encode_document(self, document: str, decoding: Decoding) -> EncodedText:
        """Encode a document as the model reads it: after the prefix and the gap marks, and truncated to the window."""
        if not decoding.gap_marks:
            return self.encode_source(document, decoding.input_tokens, decoding.prefix)
        around_document = self.tokens_around_marked_document(decoding)

        def marked_ids(text: str, limit: int) -> list[int]:
            return around_document.around(self._ids_after_gap(text), limit)

        return encode_truncated(document, decoding.input_tokens, marked_ids)

    def tokens_around_marked_document(self, decoding: Decoding) -> SpecialTokens:
        """Return the special tokens, the prefix and the gap marks, as pretraining has them around a text."""
        tokens = self._pretraining_tokens(replace_surrogates(decoding.prefix)).source_with_gaps(decoding.gap_marks)
        if len(tokens) >= decoding.input_tokens:
            raise GapsumError(
                f"The gap marks, the prefix and the special tokens take {len(tokens)} of the {decoding.input_tokens} "
                "input tokens. Lower --gap-marks, or raise --input-tokens."
            )
        return tokens

    def require_room_for_document(self, decoding: Decoding) -> None:
        """Raise if what stands around a document fills the window, or needs a gap mark that the vocabulary lacks."""
        if decoding.gap_marks:
            self.tokens_around_marked_document(decoding)

    def text_in_source(self, ids: Sequence[int], decoding: Decoding) -> str:
        """Return the part of a document that is in the ids from `encode_document`."""
        return self.decode(ids)[len(decoding.prefix) :]

    def encode_source(self, text: str, limit: int, prefix: str = "") -> EncodedText:
        """Encode a text for the encoder, without gap marks and truncated to `limit` tokens."""
        return encode_truncated(prefix + text, limit, self._source_ids)

    def encode_target(self, text: str, limit: int) -> EncodedText:
        """Encode a summary as the decoder's labels, truncated to `limit` tokens."""
        return encode_truncated(text, limit, self._target_ids)

    def is_shorter_than(self, text: str, tokens: int) -> bool:
        """Return whether a document has fewer than so many tokens, not counting special tokens."""
        special_tokens = len(self.encode_source("", _SPARE_TOKENS).ids)
        limit = tokens + special_tokens
        encoded = self.encode_source(text, limit)
        return len(encoded.ids) < limit and not encoded.cut

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids, without special tokens. An unknown token becomes `UNKNOWN_MARK`."""

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the text of generated ids, and restore from `document` the spelling that the vocabulary loses."""
        return restore_unknown_characters(self.decode(ids), document, self._round_trip)

    def decode_cut_off_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the text of generated ids that the length limit has ended."""
        return self.decode_summary(ids, document)

    def end_tokens(self, of_model: Sequence[int]) -> tuple[int, ...]:
        """Return the tokens at which a summary ends, given those that the model's files name."""
        return tuple(of_model)

    def language_tokens(self, model_type: str) -> dict[str, Any]:
        """Return the fields of `Decoding` that the language decides, if the model has tokens for languages."""
        return {}

    @abc.abstractmethod
    def save(self, folder: str, max_length: int) -> None:
        """Write the tokenizer's files beside a model whose input limit is `max_length`."""

    @abc.abstractmethod
    def _source_ids(self, text: str, limit: int) -> list[int]:
        """Return at most `limit` ids for the encoder, special tokens included."""

    @abc.abstractmethod
    def _pretraining_tokens(self, prefix: str) -> PretrainingTokens:
        """Return the special tokens with which `gapsum pretrain` would train the model under this prefix."""

    @abc.abstractmethod
    def _ids_after_gap(self, text: str) -> list[int]:
        """Return the ids that a text has in pretraining when it follows a gap, without special tokens."""

    def _target_ids(self, text: str, limit: int) -> list[int]:
        """Return at most `limit` ids for the decoder, special tokens included."""
        return self._source_ids(text, limit)

    @functools.cached_property
    def _round_trip(self) -> Callable[[str], str]:
        """Return a cached function that encodes a word and decodes it again, to show what the vocabulary loses."""

        @functools.lru_cache(_ROUND_TRIP_CACHE_SIZE)
        def round_trip(word: str) -> str:
            ids = self._source_ids(word, 4 * len(word) + _SPARE_TOKENS)
            return self.decode(ids).strip()

        return round_trip


def encode_truncated(text: str, limit: int, encode: Callable[[str, int], list[int]]) -> EncodedText:
    """Encode a text in at most `limit` tokens. For speed, only the beginning of a long text is tokenized."""
    tokens_wanted = limit + _SPARE_TOKENS
    characters = _CHARACTERS_PER_TOKEN * tokens_wanted
    while True:
        beginning = replace_surrogates(text[:characters])
        ids = encode(beginning, tokens_wanted)
        if len(ids) == tokens_wanted or characters >= len(text):
            break
        characters *= 4
    if len(ids) <= limit:
        return EncodedText(ids, cut=False)
    return EncodedText(encode(beginning, limit), cut=True)


class SentencePieceTokenizer(ModelTokenizer):
    """Wraps a SentencePiece vocabulary with PEGASUS's special tokens, as `gapsum tokenizer train` writes it."""

    unknown = UNKNOWN

    def __init__(self, folder: str) -> None:
        self._tokenizer = Tokenizer.load(folder)
        self.fingerprint = self._tokenizer.fingerprint
        self.size = self._tokenizer.size

    def _source_ids(self, text: str, limit: int) -> list[int]:
        ids = self._tokenizer.encode(text.strip())
        return [*ids[: limit - 1], EOS]

    def _pretraining_tokens(self, prefix: str) -> PretrainingTokens:
        return PretrainingTokens(source=SpecialTokens(self._tokenizer.encode(prefix), [EOS]))

    def _ids_after_gap(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.strip())

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids, without the spaces that SentencePiece puts around an unknown token."""
        return self._tokenizer.decode(ids).replace(f" {UNKNOWN_MARK} ", UNKNOWN_MARK)

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the text of generated ids. If the vocabulary folds case, the document's capitals are restored."""
        text = super().decode_summary(ids, document)
        keeps_case = self._normalize("A") == "A"
        return text if keeps_case else restore_case(text, document, self._normalize)

    def _normalize(self, text: str) -> str:
        return str(self._tokenizer.processor.normalize(text)).replace(WORD_START, " ").strip()

    def save(self, folder: str, max_length: int) -> None:
        """Write the SentencePiece model, and the files by which transformers loads it."""
        self._tokenizer.save(folder, max_length=max_length)


class TransformersTokenizer(ModelTokenizer):
    """Wraps the `AutoTokenizer` of a transformers folder, whose model may have fewer `embedding_rows` than ids."""

    def __init__(self, folder: str, language: str | None = None, embedding_rows: int | None = None) -> None:
        stock = StockTokenizer(folder, language)
        self._stock = stock
        self._tokenizer = stock.auto
        self.size = stock.size
        self.fingerprint = stock.fingerprint
        self._lock = threading.Lock()  # A call may switch the tokenizer between sources and targets.
        # GPT-2's tokenizer names its end token as the unknown token, and so has no real one.
        is_other_token = stock.unknown in (stock.auto.eos_token_id, stock.auto.pad_token_id)
        self.unknown = None if is_other_token else stock.unknown
        self._skipped_ids = stock.special - {self.unknown}
        self._embedding_rows = embedding_rows or stock.size
        self._tokens_by_prefix: dict[str, PretrainingTokens] = {}

    @property
    def leading_space(self) -> str:
        """Return the space that a text needs before it, so that its first word is encoded like any other."""
        with self._lock:
            return self._stock.leading_space

    def _pretraining_tokens(self, prefix: str) -> PretrainingTokens:
        with self._lock:
            if prefix not in self._tokens_by_prefix:
                self._tokens_by_prefix[prefix] = self._stock.marks(prefix, self._embedding_rows)
            return self._tokens_by_prefix[prefix]

    def _ids_after_gap(self, text: str) -> list[int]:
        with self._lock:
            return self._stock.encode(text)

    def _source_ids(self, text: str, limit: int) -> list[int]:
        return self._stock.source.around(self._tokenize(text), limit)

    def _target_ids(self, text: str, limit: int) -> list[int]:
        return self._stock.target.around(self._tokenize(text, as_target=True), limit)

    def _tokenize(self, text: str, *, as_target: bool = False) -> list[int]:
        """Return the ids of a text, with no control tokens. A literal `</s>` stays text."""
        with self._lock:
            return self._stock.encode_verbatim([text], as_target=as_target)[0]

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of the ids. Control tokens, and ids beyond the vocabulary, are skipped."""
        tokenizer = self._tokenizer
        ids = [token for token in ids if token < self.size and token not in self._skipped_ids]
        with self._lock:
            if self.unknown in ids:
                pieces = [UNKNOWN_MARK if id == self.unknown else tokenizer.convert_ids_to_tokens(id) for id in ids]
                text = tokenizer.convert_tokens_to_string(pieces)
            else:
                text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            return self._stock.restore_spaces(text, ids)

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the text of generated ids. A tokenizer that asks for a clean-up of spaces gets only a safe one."""
        text = super().decode_summary(ids, document)
        return attach_stops(text, document) if self._tokenizer.clean_up_tokenization_spaces else text

    @property
    def tag_ids(self) -> list[int]:
        """Return the ids of the special tokens that the model's owner has added, which count as text."""
        return sorted(self._stock.tags)

    def language_tokens(self, model_type: str) -> dict[str, Any]:
        """Return the start token and the forced first token that make a multilingual model write the language."""
        if not language_codes(self._tokenizer):
            return {}
        target = self._stock.target
        fields: dict[str, Any] = {}
        if model_type == "mbart":
            # mBART's decoder starts from a target's last token: the language, or in mBART-50 the end token.
            fields["start_token"] = target.after[-1]
        fields["forced_first"] = target.before[0] if target.before else None
        return fields

    def save(self, folder: str, max_length: int) -> None:
        """Write the tokenizer's files in transformers' format."""
        self._stock.save(folder, max_length=max_length)
