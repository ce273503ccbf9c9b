"""Text to ids and back, for any model. A codec may be used from several threads."""

import abc
import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.decoding.plain_text import with_capitals
from gapsum.io import storage
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError
from tokenizer.ids import EOS, WORD_START
from tokenizer.tokenizer import Tokenizer

# The last tokens of a text's beginning may differ from those of the whole text, so this many more are asked for.
_SPARE_TOKENS = 64


@dataclass(frozen=True)
class Encoded:
    ids: list[int]  # With the model's special tokens.
    cut: bool


class Codec(abc.ABC):
    fingerprint: str
    size: int

    def source(self, text: str, limit: int, prefix: str = "") -> Encoded:
        return _within(prefix + text, limit, self._source_ids)

    def target(self, text: str, limit: int) -> Encoded:
        return _within(text, limit, self._target_ids)

    @abc.abstractmethod
    def _source_ids(self, text: str, limit: int) -> list[int]: ...

    def _target_ids(self, text: str, limit: int) -> list[int]:
        return self._source_ids(text, limit)

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens."""

    def summary(self, ids: Sequence[int], document: str) -> str:
        """What a model wrote about `document`, as text."""
        return self.decode(ids)

    @abc.abstractmethod
    def save(self, folder: str, max_length: int) -> None:
        """Write the tokenizer's files beside a model whose input limit is `max_length`."""


def _within(text: str, limit: int, ids_of: Callable[[str, int], list[int]]) -> Encoded:
    """Encodes only as much of a long text as the limit can hold."""
    enough = limit + _SPARE_TOKENS
    characters = 6 * enough
    while True:
        beginning = text[:characters].encode(errors="replace").decode()  # Tokenizers refuse a lone surrogate.
        ids = ids_of(beginning, enough)
        if len(ids) == enough or characters >= len(text):
            return Encoded(ids, False) if len(ids) <= limit else Encoded(ids_of(beginning, limit), True)
        characters *= 4


class _SentencePieceCodec(Codec):
    def __init__(self, folder: str) -> None:
        self._tokenizer = Tokenizer.load(folder)
        self.fingerprint, self.size = self._tokenizer.fingerprint, self._tokenizer.size

    def _source_ids(self, text: str, limit: int) -> list[int]:
        return [*self._tokenizer.encode(text.strip())[: limit - 1], EOS]

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def summary(self, ids: Sequence[int], document: str) -> str:
        text = self.decode(ids)
        return text if self._normalized("A") == "A" else with_capitals(text, document, self._normalized)

    def _normalized(self, text: str) -> str:
        return str(self._tokenizer.processor.normalize(text)).replace(WORD_START, " ").strip()

    def save(self, folder: str, max_length: int) -> None:
        self._tokenizer.save(folder, max_length=max_length)


class TransformersCodec(Codec):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._tokenizer = _auto_tokenizer(folder)
        self._lock = threading.Lock()  # Each call changes the tokenizer's truncation.
        vocabulary = self._tokenizer.get_vocab()
        # Without its files, transformers makes a tokenizer that reads every word as unknown.
        if len(vocabulary.keys() - set(self._tokenizer.all_special_tokens)) < 8:
            raise GapsumError(f"{folder} holds no tokenizer. Save the model's tokenizer into that folder.")
        self.size = max(vocabulary.values()) + 1
        self.fingerprint = hashlib.sha256(json.dumps(sorted(vocabulary.items())).encode()).hexdigest()[:16]

    def _source_ids(self, text: str, limit: int) -> list[int]:
        return self._ids(limit, text=text)

    def _target_ids(self, text: str, limit: int) -> list[int]:
        return self._ids(limit, text_target=text)

    def _ids(self, limit: int, **text: str) -> list[int]:
        with self._lock:
            return self._tokenizer(**text, truncation=True, max_length=limit, split_special_tokens=True)["input_ids"]

    def decode(self, ids: Iterable[int]) -> str:
        with self._lock:
            return self._tokenizer.decode([number for number in ids if number < self.size], skip_special_tokens=True)

    def save(self, folder: str, max_length: int) -> None:
        with tempfile.TemporaryDirectory() as staged:
            # A fresh one, since ours would save its last truncation.
            _auto_tokenizer(self._folder, model_max_length=max_length).save_pretrained(staged)
            for name in os.listdir(staged):
                storage.copy_file(os.path.join(staged, name), storage.join(str(folder), name))


def _auto_tokenizer(folder: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, truncation_side="right", **options
        )
    except Exception as error:  # tokenizers raises bare Exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise GapsumError(f"The tokenizer in {folder} cannot be loaded: {reason}") from error


def load_codec(folder: str) -> Codec:
    """`folder` is a local model folder, or one made by `tokenizer train`."""
    folder = os.fspath(folder)
    config = os.path.join(folder, "config.json")
    is_own = not os.path.exists(config) or family_of(storage.read_json(config)).has_own_vocabulary
    return _SentencePieceCodec(folder) if is_own else TransformersCodec(folder)
