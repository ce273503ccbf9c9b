"""The vocabulary of T5, BART or another transformers model, in its own ids, with the methods of `Tokenizer`."""

import functools
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.io import storage
from gapsum.model.config import special_token_ids
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError, MissingInputError
from tokenizer.files import CONFIG_FILE, JSON_FILE, MODEL_FILE, OtherLayoutError, agrees_with_json, damaged, read_model
from tokenizer.ids import WORD_START
from tokenizer.special_tokens import Frame, Marks, language_codes, special_tokens, with_end_token
from tokenizer.tokenizer import Tokenizer
from tokenizer.transformers4 import portable_tokenizer_config

# What opens a word in a vocabulary of bytes, such as BART's.
_SPACE_AS_BYTE = "Ġ"


class StockTokenizer:
    line_break = None

    def __init__(self, folder: str, language: str | None = None) -> None:
        """`folder` is local. `language` chooses among a model's language tokens."""
        self._folder, self.auto = folder, _auto_tokenizer(folder)
        self._ids: dict[str, int] = self.auto.get_vocab()
        # Without its files, transformers makes a tokenizer that reads every word as unknown.
        if len(self._ids.keys() - set(self.auto.all_special_tokens)) < 8:
            raise GapsumError(f"{folder} holds no tokenizer. Save the model's tokenizer into that folder.")
        self.size = max(self._ids.values()) + 1
        self.fingerprint = hashlib.sha256(json.dumps(sorted(self._ids.items())).encode()).hexdigest()[:16]
        self.source, target = special_tokens(self.auto, language)
        self.target = with_end_token(target, self.auto, special_token_ids(folder))
        self.unknown: int | None = self.auto.unk_token_id
        self.special = {number for number, token in self.auto.added_tokens_decoder.items() if token.special}
        self.special.update(self.auto.all_special_ids, self.target.before, self.target.after)

    def save(self, folder: str, *, max_length: int | None = None) -> None:
        names = ("src_lang", "tgt_lang") if language_codes(self.auto) else ()
        options = {name: getattr(self.auto, name) for name in names}
        options |= {"model_max_length": max_length} if max_length else {}
        with tempfile.TemporaryDirectory() as staged:
            # A fresh one, since a tokenizer saves the options that it was made with.
            fresh = _auto_tokenizer(self._folder, **options)
            fresh.save_pretrained(staged)
            config_path = os.path.join(staged, CONFIG_FILE)
            storage.write_json(config_path, portable_tokenizer_config(storage.read_json(config_path), fresh))
            for name in os.listdir(staged):
                storage.copy_file(os.path.join(staged, name), storage.join(str(folder), name))

    @functools.cached_property
    def _word_start(self) -> str:
        return _SPACE_AS_BYTE if self.auto.tokenize(" a")[0].startswith(_SPACE_AS_BYTE) else WORD_START

    @functools.cached_property
    def _first_space(self) -> str:
        """T5's tokenizer puts a space before a text by itself. BART's and Gemma's must be given one."""
        return "" if self.auto.tokenize("a")[0].startswith(WORD_START) else " "

    def pieces(self, ids: Iterable[int]) -> list[str]:
        return [(name or "").replace(self._word_start, WORD_START) for name in self.auto.convert_ids_to_tokens([*ids])]

    def word_starts(self) -> NDArray[np.bool_]:
        return np.array([piece.startswith(WORD_START) for piece in self.pieces(range(self.size))])

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """One space stands before each word, so that a sentence has the same ids wherever it is moved."""
        spaced = [self._first_space * bool(words) + " ".join(words) for words in map(str.split, texts)]
        encoded = self.auto(spaced, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
        # A Unigram vocabulary spells </s> as one piece, which must not end the text.
        return [[(self.unknown or 0) if it in self.special else it for it in ids] for ids in encoded]

    def decode(self, ids: Iterable[int], *, keep_masks: bool = False) -> str:
        hidden = () if keep_masks else self.special - {self.unknown}
        return str(self.auto.decode([it for it in map(int, ids) if it < self.size and it not in hidden])).strip()

    def marks(self, prefix: str, rows: int) -> Marks:
        """T5 numbers its gaps, and BART has one mask. A model without a row for that gets the unknown token."""
        if not self.target.after:
            raise GapsumError(
                f"The tokenizer in {self._folder} has no end token. Name one as eos_token in the model's "
                "tokenizer_config.json, and shard again."
            )
        sentinels = (f"<extra_id_{number}>" for number in itertools.count())
        numbered = (self._ids.get(name, self._ids.get(WORD_START + name)) for name in sentinels)
        for ids in (itertools.takewhile(bool, numbered), [self.auto.mask_token_id], [self.unknown]):
            if gaps := tuple(it for it in ids if it is not None and it < rows):
                source = Frame(self.source.before + self.encode(prefix), self.source.after)
                return Marks(source, self.target, gaps)
        raise GapsumError(f"The tokenizer in {self._folder} has no token that could mark a gap.")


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


AnyTokenizer = Tokenizer | StockTokenizer


def load_tokenizer(source: str, language: str | None = None) -> AnyTokenizer:
    """Of a tokenizer folder, a run, a transformers folder or a hub name."""
    folder = resolve_model(source).folder
    try:
        return Tokenizer.load(source)
    except (OtherLayoutError, MissingInputError) as error:
        if isinstance(error, MissingInputError) and not os.path.exists(os.path.join(folder, "config.json")):
            raise
    stock = StockTokenizer(folder, language)
    if not stock.word_starts().any():
        raise GapsumError(f"{source} is not the tokenizer of a PEGASUS, a T5 or a BART: it marks no starts of words.")
    return stock


def require_intact(source: str, fingerprint: str) -> None:
    """For a folder that `save` wrote. The fingerprint vouches for the pieces, and `tokenizer.json` for the rest."""
    folder = resolve_model(source).folder
    if isinstance(tokenizer := load_tokenizer(folder), StockTokenizer):
        if tokenizer.fingerprint != fingerprint:
            raise damaged(source, JSON_FILE)
    elif tokenizer.fingerprint != fingerprint or not agrees_with_json(read_model(folder, source), folder, source):
        raise damaged(source, MODEL_FILE)
