"""Wraps the tokenizer of T5, BART or another transformers model, and loads a tokenizer of either kind."""

import functools
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.io import storage
from gapsum.model.config import embedding_rows, read_non_null_values, special_token_ids
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError, MissingInputError, first_line
from tokenizer.added_tokens import is_control_name, pattern_of, restore_spaces_around
from tokenizer.files import (
    CONFIG_FILE,
    JSON_FILE,
    MODEL_FILE,
    OtherLayoutError,
    agrees_with_json,
    damaged_error,
    read_model,
)
from tokenizer.ids import CONTROL_PIECES, MASK_SENTENCE, WORD_START
from tokenizer.special_tokens import (
    PretrainingTokens,
    SpecialTokens,
    find_special_tokens,
    language_codes,
    with_end_token,
)
from tokenizer.tokenizer import Tokenizer

# This opens a word in a byte-level vocabulary, such as BART's.
_SPACE_AS_BYTE = "Ġ"
# In transformers 4 these classes ignore the special tokens that tokenizer.json adds, and follow two flags instead.
_CLASSES_WITH_TOKEN_FLAGS = ("GemmaTokenizer", "LlamaTokenizer")


class StockTokenizer:
    """Gives a transformers tokenizer the methods of `Tokenizer`. The ids stay its own."""

    line_break = None
    encodes_lines_alone = True

    def __init__(self, folder: str, language: str | None = None) -> None:
        """Load the tokenizer in the local `folder`. `language` chooses among a model's language tokens."""
        self._folder = folder
        self.auto = _load_auto_tokenizer(folder)
        self._ids: dict[str, int] = self.auto.get_vocab()
        # Without its files, transformers makes a tokenizer that reads every word as unknown.
        if len(self._ids.keys() - set(self.auto.all_special_tokens)) < 8:
            raise GapsumError(f"{folder} holds no tokenizer. Save the model's tokenizer into that folder.")
        self.size = max(self._ids.values()) + 1
        self.fingerprint = hashlib.sha256(json.dumps(sorted(self._ids.items())).encode()).hexdigest()[:16]
        self.source, target = find_special_tokens(self.auto, language)
        self.target = with_end_token(target, self.auto, special_token_ids(folder))
        self.unknown: int | None = self.auto.unk_token_id
        self._added = dict(self.auto.added_tokens_decoder)
        marked_special = {id for id, token in self._added.items() if token.special} | set(self.auto.all_special_ids)
        rows = embedding_rows(read_non_null_values(folder, "config.json")) or self.size
        all_tags = self._find_tags(marked_special)
        # These are the names, by id, of the special tokens that the model's owner has added. They count as text.
        self.tags = {id: name for id, name in all_tags.items() if id < rows}
        # These have no embedding, and are spelled out. A copy of the tokenizer without its model cannot know that.
        self.tags_without_row = all_tags.keys() - self.tags.keys()
        self._any_tag = pattern_of(self.tags.values())
        # These are the control tokens, to which no text encodes.
        self.special = (marked_special - self.tags.keys()) | {*self.target.before, *self.target.after}

    def _find_tags(self, special_ids: Iterable[int]) -> dict[int, str]:
        """Return those special tokens that have no role in the model."""
        auto = self.auto
        with_role = {auto.bos_token_id, auto.eos_token_id, auto.pad_token_id, auto.mask_token_id, self.unknown}
        with_role.update(self.source.before, self.source.after, self.target.before, self.target.after)
        with_role.update(getattr(auto, "lang_code_to_id", {}).values())
        # An owner may add a separator for use in texts. One that came with the vocabulary is a control token.
        with_role.update(id for id in (auto.sep_token_id, auto.cls_token_id) if id is not None and id < auto.vocab_size)
        names = {id: auto.convert_ids_to_tokens(id) for id in special_ids if id not in with_role}
        chat_template = str(auto.chat_template or "")  # Its tokens begin and end the turns.
        return {id: name for id, name in names.items() if not is_control_name(name) and name not in chat_template}

    def save(self, folder: str, *, max_length: int | None = None) -> None:
        """Write the files for AutoTokenizer. `max_length` is the input limit of the model beside them."""
        options: dict[str, Any] = {}
        if language_codes(self.auto):
            options.update(src_lang=self.auto.src_lang, tgt_lang=self.auto.tgt_lang)
        if max_length:
            options["model_max_length"] = max_length
        with tempfile.TemporaryDirectory() as staged:
            # A tokenizer saves the options that it was made with, so a fresh one is loaded.
            fresh = _load_auto_tokenizer(self._folder, **options)
            fresh.save_pretrained(staged)
            config_path = os.path.join(staged, CONFIG_FILE)
            storage.write_json(config_path, _portable_config(storage.read_json(config_path), fresh))
            for name in os.listdir(staged):
                path = os.path.join(staged, name)
                if os.path.isfile(path):  # A folder has further chat templates, for tools.
                    storage.copy_file(path, storage.join(str(folder), name))

    @functools.cached_property
    def _word_start(self) -> str:
        """This character opens a word in the vocabulary's pieces."""
        return _SPACE_AS_BYTE if self.auto.tokenize(" a")[0].startswith(_SPACE_AS_BYTE) else WORD_START

    @functools.cached_property
    def leading_space(self) -> str:
        """This goes before a text. T5's tokenizer adds a space by itself, but BART's and Gemma's must be given one."""
        return "" if self.auto.tokenize("a")[0].startswith(WORD_START) else " "

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return the name of each id, with `▁` at the start of a word."""
        return [(name or "").replace(self._word_start, WORD_START) for name in self.auto.convert_ids_to_tokens([*ids])]

    def word_starts(self) -> NDArray[np.bool_]:
        """Return for each id whether its piece begins a word."""
        return np.array([piece.startswith(WORD_START) for piece in self.pieces(range(self.size))])

    def unspaced_ids(self) -> dict[int, int]:
        """Map each piece that begins a word to the same piece without its space, where the vocabulary has that."""
        unspaced = {id: self._ids.get(name[1:]) for name, id in self._ids.items() if name.startswith(self._word_start)}
        return {id: other for id, other in unspaced.items() if other is not None and other not in self._added}

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without special tokens."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode each text. Each word gets one space before it, so a sentence has the same ids wherever it stands."""
        spaced = [self.leading_space + " ".join(words) if words else "" for words in map(str.split, texts)]
        return self.encode_verbatim(spaced)

    def encode_verbatim(self, texts: list[str], *, as_target: bool = False) -> list[list[int]]:
        """Encode texts with their spaces as they are. The owner's tags are tokens, and a literal `</s>` stays text."""

        def ids_of(texts: list[str], *, match_special: bool = False) -> list[list[int]]:
            inputs = {"text_target" if as_target else "text": texts}
            only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
            encoded = self.auto(
                **inputs, **only_ids, add_special_tokens=False, split_special_tokens=not match_special, verbose=False
            )
            return encoded["input_ids"] if match_special else list(map(self.replace_special, encoded["input_ids"]))

        def spelled_out(id: int) -> list[int]:
            if id not in self.special or id == self.unknown:
                return [id]
            takes_space = id in self._added and self._added[id].lstrip
            return ids_of([" " * takes_space + self.auto.convert_ids_to_tokens(id)])[0]

        encoded = ids_of(texts)
        # transformers matches all special tokens or none, so beside a tag the control tokens are turned back into text.
        for index, text in enumerate(texts if self.tags else ()):
            if self._any_tag.search(text):
                (with_special,) = ids_of([text], match_special=True)
                encoded[index] = [piece for id in with_special for piece in spelled_out(id)]
        return encoded

    def replace_special(self, ids: Iterable[int]) -> list[int]:
        """Return a text's ids with the unknown token in place of any control token.

        A Unigram vocabulary spells a literal `</s>` or `<extra_id_0>` as one piece, which must not act as that token.
        """
        unknown = self.unknown or 0
        return [unknown if id in self.special else id for id in ids]

    def decode(self, ids: Iterable[int], *, keep_masks: bool = False) -> str:
        """Return the text of `ids`. Control tokens other than the unknown one are left out, unless `keep_masks`."""
        hidden = () if keep_masks else self.special - {self.unknown}
        shown = [id for id in map(int, ids) if id < self.size and id not in hidden]
        text = self.auto.decode(shown, clean_up_tokenization_spaces=False)
        return self.restore_spaces(text, shown).strip()

    def restore_spaces(self, text: str, ids: Iterable[int]) -> str:
        """Return the decoded `text` of `ids`, with the spacing around added tokens that this tokenizer loses."""
        added = [self._added[id].content for id in sorted(self._added.keys() & ids) if id not in self.special]
        return restore_spaces_around(filter(self._loses_spaces_around, added), text)

    def _loses_spaces_around(self, token: str) -> bool:
        spaced, unspaced = self.encode_verbatim([f"{token} a", f"{token}a"])
        return spaced == unspaced

    def marks(self, prefix: str, rows: int) -> PretrainingTokens:
        """Return the special tokens to pretrain a model with `rows` embeddings, whose inputs begin with `prefix`."""
        if not self.target.after:
            raise GapsumError(
                f"The tokenizer in {self._folder} has no end token. Name one as eos_token in the model's "
                "tokenizer_config.json, and shard again."
            )
        gaps = self._gap_tokens(rows)
        source = SpecialTokens(self.source.before + self.encode(prefix), self.source.after)
        return PretrainingTokens(source, self.target, gaps)

    def _gap_tokens(self, rows: int) -> tuple[int, ...]:
        """Return T5's numbered sentinels, or else PEGASUS's or BART's mask token, or else the unknown token.

        Only tokens for which the model has an embedding count.
        """
        names = (f"<extra_id_{number}>" for number in itertools.count())
        sentinels = itertools.takewhile(bool, (self._ids.get(name, self._ids.get(WORD_START + name)) for name in names))
        sentence_mask = self._ids.get(CONTROL_PIECES[MASK_SENTENCE])  # PEGASUS's `mask_token` stands for a word.
        for candidates in (sentinels, [sentence_mask], [self.auto.mask_token_id], [self.unknown]):
            if tokens := tuple(id for id in candidates if id is not None and id < rows):
                return tokens
        raise GapsumError(
            f"The tokenizer in {self._folder} has no token that could mark a gap, which pretraining and --gap-marks "
            "need. Name one as mask_token in the model's tokenizer_config.json."
        )


def _portable_config(saved: Mapping[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Rewrite the tokenizer_config.json that transformers 5 has saved, so that transformers 4.57 reads it alike."""
    config = dict(saved)
    # In transformers 4, `extra_special_tokens` is a dictionary, and a list crashes it.
    extra = [*config.pop("extra_special_tokens", ()), *config.get("model_specific_special_tokens", {}).values()]
    if extra:
        config["additional_special_tokens"] = extra
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if config["tokenizer_class"] in _CLASSES_WITH_TOKEN_FLAGS:
        source, _ = find_special_tokens(tokenizer)
        config |= {"add_bos_token": bool(source.before), "add_eos_token": bool(source.after)}
    if config["tokenizer_class"] == "T5Tokenizer":
        # With this key, transformers 4 converts spiece.model anew, which transformers 5 does not save.
        config.pop("add_prefix_space", None)
    # The defaults differ: transformers 4 would add `token_type_ids`, which `generate` refuses.
    config["model_input_names"] = list(tokenizer.model_input_names)
    config["clean_up_tokenization_spaces"] = tokenizer.clean_up_tokenization_spaces
    return config


def _load_auto_tokenizer(folder: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, truncation_side="right", **options
        )
    except Exception as error:  # tokenizers raises bare Exceptions.
        raise GapsumError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}.") from error


AnyTokenizer = Tokenizer | StockTokenizer


def load_tokenizer(source: str, language: str | None = None) -> AnyTokenizer:
    """Load the tokenizer of a tokenizer folder, a run, a transformers folder or a hub name."""
    folder = resolve_model(source).folder
    try:
        return Tokenizer.load(source)
    except OtherLayoutError:
        pass
    except MissingInputError:
        if not os.path.exists(os.path.join(folder, "config.json")):  # A model may have other tokenizer files.
            raise
    stock = StockTokenizer(folder, language)
    if not stock.word_starts().any():
        raise GapsumError(f"{source} is not the tokenizer of a model that writes text: it marks no starts of words.")
    return stock


def require_intact_tokenizer(source: str, fingerprint: str) -> None:
    """Raise if a tokenizer that `save` wrote is damaged.

    The fingerprint vouches for the pieces, and `tokenizer.json` for the rest.
    """
    folder = resolve_model(source).folder
    tokenizer = load_tokenizer(folder)
    if isinstance(tokenizer, StockTokenizer):
        if tokenizer.fingerprint != fingerprint:
            raise damaged_error(source, JSON_FILE)
    elif tokenizer.fingerprint != fingerprint or not agrees_with_json(read_model(folder, source), folder, source):
        raise damaged_error(source, MODEL_FILE)
