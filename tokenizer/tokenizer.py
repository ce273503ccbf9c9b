"""Turns text into PEGASUS's ids and back."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from gapsum.io import storage
from gapsum.model.resolve import resolve_model
from tokenizer.added_tokens import is_control_name, pattern_of, restore_spaces_around
from tokenizer.files import CONFIG_FILE, JSON_FILE, MODEL_FILE, Piece, damaged_error, read_additions, read_model, schema
from tokenizer.ids import (
    CONTROL_PIECES,
    LINE_BREAK_PIECE,
    MASK_SENTENCE,
    MASK_WORD,
    OFFSET,
    SCORE_STEP,
    UNKNOWN,
    WORD_START,
)

# So many of the first pieces tell who trained a vocabulary. Later ones may have been appended.
_TELLING_PIECES = 100


class Tokenizer:
    """Encodes with a SentencePiece vocabulary in PEGASUS's id layout. No text encodes to a control id."""

    size: int
    """This is the number of ids, and so the number of rows of the embedding matrix."""
    fingerprint: str
    """This is a digest of the pieces and their ids."""
    line_break: int | None
    """This is the id of `<n>`, or None in a vocabulary without it, where a line break counts as a space."""
    encodes_lines_alone: bool
    """This says whether a line begins with `▁` after `<n>`, as in gapsum's vocabularies and unlike in Google's."""
    added_tokens: tuple[str, ...]
    """These were added by the model's owner, and have the last ids. They are read in texts and written in summaries."""
    processor: SentencePieceProcessor
    """This bare SentencePiece processor gives PEGASUS's ids. It knows no added tokens, and may ignore line breaks."""

    def __init__(self, model: bytes, added_tokens: Sequence[str] = (), *, encodes_lines_alone: bool = True) -> None:
        """Make a tokenizer from the content of a spiece.model."""
        self._model = model
        shifted = _insert_control_pieces(model)
        pieces: list[str] = [piece.piece for piece in shifted.pieces]
        self.line_break = pieces.index(LINE_BREAK_PIECE) if LINE_BREAK_PIECE in pieces else None
        self.encodes_lines_alone = encodes_lines_alone or self.line_break is None
        if self.line_break is not None:  # Either change keeps a literal <n> as text.
            piece = shifted.pieces[self.line_break]
            if self.encodes_lines_alone:
                piece.type = Piece.CONTROL
            else:  # Google writes <n> for each line break, and lets SentencePiece match that symbol.
                piece.piece, piece.type = "\n", Piece.USER_DEFINED
        self.processor = SentencePieceProcessor(model_proto=shifted.SerializeToString(), num_threads=1)

        self.added_tokens = tuple(added_tokens)
        self._first_added = len(pieces)
        self._added_ids = {name: id for id, name in enumerate(added_tokens, len(pieces)) if not is_control_name(name)}
        self._any_added = pattern_of(self._added_ids)
        self._pieces = [*pieces, *added_tokens]
        self.size = len(self._pieces)
        self.fingerprint = _fingerprint(self._pieces)

    @classmethod
    def load(cls, source: str) -> Self:
        """Open a tokenizer folder, a run, a transformers PEGASUS folder or a hub name."""
        source = str(source)
        folder = resolve_model(source).folder
        model = read_model(folder, source)
        additions = read_additions(folder, source, first_id=len(model.pieces) + OFFSET)
        # Shards and models keep the way that their tokenizer.json declares, whoever trained the vocabulary.
        encodes_lines_alone = additions.encodes_lines_alone or _was_trained_by_gapsum(model)
        try:
            return cls(model.SerializeToString(), additions.tokens, encodes_lines_alone=encodes_lines_alone)
        except (RuntimeError, ValueError) as error:
            raise damaged_error(source, MODEL_FILE) from error

    def extends(self, fingerprint: str) -> bool:
        """Return whether this is the vocabulary with that fingerprint, apart from its own added tokens."""
        return fingerprint == _fingerprint(self._pieces[: self._first_added])

    def save(self, folder: str, *, max_length: int | None = None) -> None:
        """Write the files for `load` and AutoTokenizer. `max_length` is the input limit of the model beside them."""
        from tokenizer.export import tokenizer_config, tokenizer_json

        folder = str(folder)
        model = schema.ModelProto.FromString(self._model)
        description = tokenizer_json(model, self.added_tokens, encodes_lines_alone=self.encodes_lines_alone)
        # In this order, a folder that can be opened at all gives the right ids.
        storage.write_json(storage.join(folder, CONFIG_FILE), tokenizer_config(max_length))
        storage.write_bytes(storage.join(folder, JSON_FILE), description.encode())
        storage.write_bytes(storage.join(folder, MODEL_FILE), self._model)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return the name of each id, such as `▁the` or `<mask_1>`."""
        return [self._pieces[id] for id in ids]

    def word_starts(self) -> NDArray[np.bool_]:
        """Return for each id whether it begins a word. Line breaks, control ids and added tokens do."""
        starts = np.array([piece.startswith(WORD_START) or piece == LINE_BREAK_PIECE for piece in self._pieces])
        starts[:UNKNOWN] = starts[self._first_added :] = True
        return starts

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without EOS. `<n>` stands between the lines."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode each text as `encode` does, on one thread."""
        encoded = self._encode_pieces(texts)
        for index, text in enumerate(texts if self._added_ids else ()):
            if self._any_added.search(text):
                encoded[index] = self._encode_with_added_tokens(text)
        return encoded

    def _encode_with_added_tokens(self, text: str) -> list[int]:
        """Encode the parts between the added tokens alone, as transformers does."""
        parts = self._any_added.split(text)
        ids, *after_tokens = self._encode_pieces(parts[::2])
        for token, after_token in zip(parts[1::2], after_tokens, strict=True):
            ids += [self._added_ids[token], *after_token]
        return ids

    def _encode_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode each text with SentencePiece's pieces alone."""
        if self.line_break is None:
            return self.processor.encode([text.replace("\n", " ") for text in texts])
        if not self.encodes_lines_alone:
            return self.processor.encode(list(texts))
        lines = iter(self.processor.encode("\n".join(texts).split("\n")))

        def join_next_lines(text: str) -> list[int]:
            ids = next(lines)
            for line in itertools.islice(lines, text.count("\n")):
                ids += [self.line_break, *line]
            return ids

        return [join_next_lines(text) if "\n" in text else next(lines) for text in texts]

    def decode(self, ids: Iterable[int], *, keep_masks: bool = False) -> str:
        """Return the text of `ids`, without control ids. An id beyond the vocabulary reads as an unknown piece."""
        masks = (MASK_SENTENCE, MASK_WORD) if keep_masks else ()
        lines: list[list[int]] = [[]]
        for id in map(int, ids):
            if id == self.line_break:
                lines.append([])
            elif id >= UNKNOWN or id in masks:
                lines[-1].append(id if id < self.size else UNKNOWN)
        return "\n".join(map(self._decode_line, lines))

    def _decode_line(self, ids: list[int]) -> str:
        """Return the text of pieces, masks and added tokens."""
        text, added = "", []
        for are_pieces, run in itertools.groupby(ids, lambda id: UNKNOWN <= id < self._first_added):
            if are_pieces:
                text += " " * bool(text) + self.processor.decode(list(run))
                continue
            for id in run:
                name = self._pieces[id]
                if id < UNKNOWN:
                    text += " " * bool(text) + name
                elif name in self._added_ids:
                    text += name
                    added.append(name)
        return restore_spaces_around(dict.fromkeys(added), text)


def _fingerprint(pieces: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps(pieces).encode()).hexdigest()[:16]


def _was_trained_by_gapsum(model: Any) -> bool:
    """Return whether a ModelProto has gapsum's rounded scores, which no other Unigram vocabulary has."""
    return all(piece.score % SCORE_STEP == 0 for piece in model.pieces[:_TELLING_PIECES])


def _insert_control_pieces(model: bytes) -> Any:
    """Return the ModelProto with the control pieces put in, so that SentencePiece itself gives PEGASUS's ids."""
    # Protobuf appends repeated fields when it merges, which is far quicker than inserting at the front.
    rest = schema.ModelProto.FromString(model)
    del rest.pieces[:2]
    shifted = schema.ModelProto(pieces=[Piece(piece=name, type=Piece.CONTROL) for name in CONTROL_PIECES])
    shifted.MergeFrom(rest)
    shifted.trainer_spec.unk_id = UNKNOWN
    return shifted
