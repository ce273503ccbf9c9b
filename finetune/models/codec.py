"""Text to ids and back, for any model. A codec may be used from several threads."""

import abc
import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.models.spelling import UNKNOWN_MARK, readable_part, with_capitals, with_lost_characters
from gapsum.model.resolve import Model
from tokenizer.ids import EOS, UNKNOWN, WORD_START
from tokenizer.special_tokens import language_codes
from tokenizer.stock import StockTokenizer
from tokenizer.tokenizer import Tokenizer

# The last tokens of a text's beginning may differ from those of the whole text, so this many more are asked for.
_SPARE_TOKENS = 64
_ECHOES_KEPT = 50_000


@dataclass(frozen=True)
class EncodedText:
    ids: list[int]  # With the model's special tokens.
    cut: bool


class Codec(abc.ABC):
    fingerprint: str
    size: int
    unknown: int | None  # The id of a character that the vocabulary lacks.

    def source(self, text: str, limit: int, prefix: str = "") -> EncodedText:
        return _within(prefix + text, limit, self._source_ids)

    def target(self, text: str, limit: int) -> EncodedText:
        return _within(text, limit, self._target_ids)

    def is_under(self, text: str, tokens: int) -> bool:
        """Special tokens do not count."""
        limit = tokens + len(self.source("", _SPARE_TOKENS).ids)
        encoded = self.source(text, limit)
        return len(encoded.ids) < limit and not encoded.cut

    def language_tokens(self, model_type: str) -> dict[str, Any]:
        """Return the fields of `Decoding` that the language decides, if the model has tokens for languages."""
        return {}

    @abc.abstractmethod
    def _source_ids(self, text: str, limit: int) -> list[int]: ...

    def _target_ids(self, text: str, limit: int) -> list[int]:
        return self._source_ids(text, limit)

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens. An unknown one is marked."""

    def summary(self, ids: Sequence[int], document: str) -> str:
        """What a model wrote about `document`, as text."""
        return self._restored(self.decode(ids), document)

    def _restored(self, text: str, document: str) -> str:
        return with_lost_characters(text, readable_part(document), self._echo)

    @functools.cached_property
    def _echo(self) -> Callable[[str], str]:
        @functools.lru_cache(_ECHOES_KEPT)
        def echo(word: str) -> str:
            return self.decode(self._source_ids(word, 4 * len(word) + _SPARE_TOKENS)).strip()

        return echo

    @abc.abstractmethod
    def save(self, folder: str, max_length: int) -> None:
        """Write the tokenizer's files beside a model whose input limit is `max_length`."""


def _within(text: str, limit: int, ids_of: Callable[[str, int], list[int]]) -> EncodedText:
    """Encodes only as much of a long text as the limit can hold."""
    enough = limit + _SPARE_TOKENS
    characters = 6 * enough
    while True:
        beginning = text[:characters].encode(errors="replace").decode()  # Tokenizers refuse a lone surrogate.
        ids = ids_of(beginning, enough)
        if len(ids) == enough or characters >= len(text):
            return EncodedText(ids, False) if len(ids) <= limit else EncodedText(ids_of(beginning, limit), True)
        characters *= 4


class _SentencePieceCodec(Codec):
    unknown = UNKNOWN

    def __init__(self, folder: str) -> None:
        self._tokenizer = Tokenizer.load(folder)
        self.fingerprint, self.size = self._tokenizer.fingerprint, self._tokenizer.size

    def _source_ids(self, text: str, limit: int) -> list[int]:
        return [*self._tokenizer.encode(text.strip())[: limit - 1], EOS]

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids).replace(f" {UNKNOWN_MARK} ", UNKNOWN_MARK)  # SentencePiece adds the spaces.

    def summary(self, ids: Sequence[int], document: str) -> str:
        text = super().summary(ids, document)
        return text if self._normalized("A") == "A" else with_capitals(text, document, self._normalized)

    def _normalized(self, text: str) -> str:
        return str(self._tokenizer.processor.normalize(text)).replace(WORD_START, " ").strip()

    def save(self, folder: str, max_length: int) -> None:
        self._tokenizer.save(folder, max_length=max_length)


class TransformersCodec(Codec):
    def __init__(self, folder: str, language: str | None = None) -> None:
        self._stock = stock = StockTokenizer(folder, language)
        self._tokenizer, self._source, self._target = stock.auto, stock.source, stock.target
        self.size, self.fingerprint = stock.size, stock.fingerprint
        self._lock = threading.Lock()  # A call may switch the tokenizer between sources and targets.
        # In GPT-2's the unknown token is the end token.
        self.unknown = None if stock.unknown in (stock.auto.eos_token_id, stock.auto.pad_token_id) else stock.unknown
        self._unwritten = stock.special - {self.unknown}

    def _source_ids(self, text: str, limit: int) -> list[int]:
        return self._source.around(self._ids(text=text), limit)

    def _target_ids(self, text: str, limit: int) -> list[int]:
        return self._target.around(self._ids(text_target=text), limit)

    def _ids(self, **text: str) -> list[int]:
        with self._lock:
            return self._tokenizer(**text, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    def decode(self, ids: Iterable[int]) -> str:
        ids, tokenizer = [it for it in ids if it < self.size and it not in self._unwritten], self._tokenizer
        with self._lock:
            if self.unknown not in ids:
                return tokenizer.decode(ids)
            pieces = [UNKNOWN_MARK if it == self.unknown else tokenizer.convert_ids_to_tokens(it) for it in ids]
            text = tokenizer.convert_tokens_to_string(pieces)
        return tokenizer.clean_up_tokenization(text) if tokenizer.clean_up_tokenization_spaces else text

    def language_tokens(self, model_type: str) -> dict[str, Any]:
        if not language_codes(self._tokenizer):
            return {}
        # mBART's decoder starts from a target's last token: the language, or in mBART-50 the end token.
        start = {"start_token": self._target.after[-1]} if model_type == "mbart" else {}
        return start | {"forced_first": next(iter(self._target.before), None)}

    def save(self, folder: str, max_length: int) -> None:
        self._stock.save(folder, max_length=max_length)


def load_codec(model: Model, language: str | None = None) -> Codec:
    """Return the codec of a model, or of a folder from `tokenizer train`. `language` is one that the user gave."""
    if not model.has_config or model.family.has_own_vocabulary:
        return _SentencePieceCodec(model.folder)
    return TransformersCodec(model.folder, language)
