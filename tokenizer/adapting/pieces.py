"""Holds a vocabulary of any kind in one form that can be edited: its pieces, with their scores or merges."""

import dataclasses
import functools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from tokenizer.ids import WORD_START

# A vocabulary with byte fallback, such as Gemma's, spells the characters that it lacks with these pieces.
BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")

Merge = tuple[str, str]


@dataclass(frozen=True)
class Vocabulary:
    """A Unigram or BPE vocabulary. A piece's id is its position in `pieces`."""

    pieces: Sequence[str]
    # Each piece's log-probability in a Unigram vocabulary. BPE ignores them.
    scores: Sequence[float]
    # BPE's merges, in the order in which they apply, or None in a Unigram vocabulary.
    merges: Sequence[Merge] | None
    unknown: str | None
    # The pieces that every method keeps, since they are no ordinary text: special tokens, and those that were added.
    reserved: frozenset[str]
    # The rest of tokenizer.json, which says how text is normalized, divided into words and decoded.
    pipeline: Mapping[str, Any]
    # For PEGASUS's id layout, a ModelProto with the same normalization. It is None for any other layout.
    sentencepiece: Any = None

    @classmethod
    def from_json(cls, content: str, sentencepiece: Any = None) -> Self:
        """Return the vocabulary in the content of a tokenizer.json. Its added tokens are reserved."""
        description = json.loads(content)
        model = description["model"]
        if model["type"] == "Unigram":
            names = {id: piece for id, (piece, _) in enumerate(model["vocab"])}
            scores = {id: score for id, (_, score) in enumerate(model["vocab"])}
            merges, unknown = None, names.get(model["unk_id"])
        else:
            names = {id: piece for piece, id in model["vocab"].items()}
            scores = {}
            merges, unknown = [(left, right) for left, right in model["merges"]], model["unk_token"]
        added = {token["id"]: token["content"] for token in description["added_tokens"]}
        names |= added
        ids = range(max(names) + 1)
        lowest_score = min(scores.values(), default=0.0)
        model_options = {key: value for key, value in model.items() if key not in ("vocab", "merges")}
        return cls(
            pieces=[names.get(id, f"<unused_{id}>") for id in ids],
            scores=[scores.get(id, lowest_score) for id in ids],
            merges=merges,
            unknown=unknown,
            reserved=frozenset(added.values()),
            pipeline=description
            | {"model": model_options, "post_processor": None, "truncation": None, "padding": None},
            sentencepiece=sentencepiece,
        )

    def __len__(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def ids(self) -> dict[str, int]:
        """The id of each piece."""
        return {piece: id for id, piece in enumerate(self.pieces)}

    # Editing

    def keeping(self, kept: Collection[str]) -> Self:
        """Return the vocabulary with only these pieces, in their present order."""
        ids = [id for id, piece in enumerate(self.pieces) if piece in kept]
        merges = self.merges
        if merges is not None:
            merges = [
                (left, right) for left, right in merges if left in kept and right in kept and left + right in kept
            ]
        return dataclasses.replace(
            self, pieces=[self.pieces[id] for id in ids], scores=[self.scores[id] for id in ids], merges=merges
        )

    def adding(self, scores: Mapping[str, float], merges: Sequence[Merge] = ()) -> Self:
        """Return the vocabulary with further pieces at its end, and with merges that apply after all present ones."""
        return dataclasses.replace(
            self,
            pieces=[*self.pieces, *scores],
            scores=[*self.scores, *scores.values()],
            # A merge that was listed twice would get the later rank.
            merges=None if self.merges is None else list(dict.fromkeys([*self.merges, *merges])),
        )

    # Encoding

    @functools.cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        """A tokenizer with this vocabulary, which puts no special tokens around a text."""
        model = dict(self.pipeline["model"])
        if self.merges is None:
            model["vocab"] = list(zip(self.pieces, self.scores, strict=True))
            model["unk_id"] = self.ids[self.unknown] if self.unknown else None
        else:
            model |= {"vocab": self.ids, "merges": self.merges}
        added_tokens = [
            token | {"id": self.ids[token["content"]]}
            for token in self.pipeline["added_tokens"]
            if token["content"] in self.ids
        ]
        return tokenizers.Tokenizer.from_str(
            json.dumps({**self.pipeline, "model": model, "added_tokens": added_tokens})
        )

    @functools.cached_property
    def is_byte_level(self) -> bool:
        """Whether pieces are strings of bytes, as BART's are, in which one letter stands for each byte."""
        return '"ByteLevel"' in json.dumps(self.pipeline["pre_tokenizer"])

    @property
    def spells_all_text(self) -> bool:
        """Whether a character without a piece is spelt in bytes. Otherwise it becomes the unknown token."""
        return self.is_byte_level or bool(self.pipeline["model"].get("byte_fallback"))

    def spell(self, text: str) -> str:
        """Return a part of a word as the pieces write it. A space before it is kept, and none is added."""
        spelling = text.lstrip(" ")
        if self.encoder.normalizer:
            spelling = self.encoder.normalizer.normalize_str(spelling).strip(" " + WORD_START)
        if text.startswith(" "):
            spelling = " " + spelling
        if not self.is_byte_level:
            return spelling.replace(" ", WORD_START)
        to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return "".join(part for part, _ in to_bytes.pre_tokenize_str(spelling))

    def split(self, spelling: str) -> list[int]:
        """Return the ids of the pieces that make up a spelling, without the unknown token."""
        if spelling in self.ids:
            return [self.ids[spelling]]
        ids = (token.id for token in self.encoder.model.tokenize(spelling))
        return [id for id in ids if self.pieces[id] != self.unknown]

    def characters_without_a_piece(self, characters: Mapping[str, int]) -> Counter[str]:
        """Return the counts of those characters that have no piece of their own, after they are normalized."""
        missing: Counter[str] = Counter()
        for character, count in characters.items():
            if character.isspace():
                continue
            spelling = self.spell(character)
            if self.is_byte_level:
                lacked = [character] if spelling and spelling not in self.ids else []
            else:
                lacked = [normalized for normalized in spelling if normalized not in self.ids]
            missing.update(dict.fromkeys(lacked, count))
        return missing


def count_characters(texts: Iterable[str], vocabulary: Vocabulary) -> Counter[str]:
    """Return how often each character occurs. A letter and its accent count as one if the vocabulary composes them."""
    composes = vocabulary.spell("e\u0301") == vocabulary.spell("é")
    counts: Counter[str] = Counter()
    for text in texts:
        counts.update(unicodedata.normalize("NFC", text) if composes else text)
    return counts
