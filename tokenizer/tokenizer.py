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
from tokenizer.files import CONFIG_FILE, JSON_FILE, MODEL_FILE, Piece, damaged_error, read_model, schema
from tokenizer.ids import CONTROL_PIECES, LINE_BREAK_PIECE, MASK_SENTENCE, MASK_WORD, UNKNOWN, WORD_START


class Tokenizer:
    """Encodes with a SentencePiece vocabulary in PEGASUS's id layout. No text encodes to a control id."""

    size: int
    """This is the number of ids, and so the number of rows of the embedding matrix."""
    fingerprint: str
    """This is a digest of the pieces and their ids."""
    line_break: int | None
    """This is the id of `<n>`, or None in a vocabulary without it, where a line break counts as a space."""
    processor: SentencePieceProcessor
    """This bare SentencePiece processor gives PEGASUS's ids, but takes a line break for a space."""

    def __init__(self, model: bytes) -> None:
        """Make a tokenizer from the content of a spiece.model."""
        self._model = model
        shifted = _insert_control_pieces(model)
        self._pieces: list[str] = [piece.piece for piece in shifted.pieces]
        self.size = len(self._pieces)
        self.fingerprint = hashlib.sha256(json.dumps(self._pieces).encode()).hexdigest()[:16]
        self.line_break = self._pieces.index(LINE_BREAK_PIECE) if LINE_BREAK_PIECE in self._pieces else None
        if self.line_break is not None:
            shifted.pieces[self.line_break].type = Piece.CONTROL  # A literal <n> then stays text.
        self.processor = SentencePieceProcessor(model_proto=shifted.SerializeToString(), num_threads=1)

    @classmethod
    def load(cls, source: str) -> Self:
        """Open a tokenizer folder, a run, a transformers PEGASUS folder or a hub name."""
        source = str(source)
        model = read_model(resolve_model(source).folder, source)
        try:
            return cls(model.SerializeToString())
        except (RuntimeError, ValueError) as error:
            raise damaged_error(source, MODEL_FILE) from error

    def save(self, folder: str, *, max_length: int | None = None) -> None:
        """Write the files for `load` and AutoTokenizer. `max_length` is the input limit of the model beside them."""
        from tokenizer.export import tokenizer_config, tokenizer_json

        folder = str(folder)
        description = tokenizer_json(schema.ModelProto.FromString(self._model))
        # In this order, a folder that can be opened at all gives the right ids.
        storage.write_json(storage.join(folder, CONFIG_FILE), tokenizer_config(max_length))
        storage.write_bytes(storage.join(folder, JSON_FILE), description.encode())
        storage.write_bytes(storage.join(folder, MODEL_FILE), self._model)

    def pieces(self, ids: Iterable[int]) -> list[str]:
        """Return the name of each id, such as `▁the` or `<mask_1>`."""
        return [self._pieces[id] for id in ids]

    def word_starts(self) -> NDArray[np.bool_]:
        """Return for each id whether it begins a word. A line break or a control id is a word of its own."""
        starts = np.array([piece.startswith(WORD_START) or piece == LINE_BREAK_PIECE for piece in self._pieces])
        starts[:UNKNOWN] = True
        return starts

    def encode(self, text: str) -> list[int]:
        """Return the ids of `text`, without EOS. Each line is encoded alone, and `<n>` stands between the lines."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode each text as `encode` does, on one thread."""
        if self.line_break is None:
            return self.processor.encode([text.replace("\n", " ") for text in texts])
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
        parts: list[str] = []
        for are_masks, run in itertools.groupby(ids, lambda id: id < UNKNOWN):
            if are_masks:
                parts += self.pieces(run)
            else:
                parts.append(self.processor.decode(list(run)))
        return " ".join(parts)


def _insert_control_pieces(model: bytes) -> Any:
    """Return the ModelProto with the control pieces put in, so that SentencePiece itself gives PEGASUS's ids."""
    # Protobuf appends repeated fields when it merges, which is far quicker than inserting at the front.
    rest = schema.ModelProto.FromString(model)
    del rest.pieces[:2]
    shifted = schema.ModelProto(pieces=[Piece(piece=name, type=Piece.CONTROL) for name in CONTROL_PIECES])
    shifted.MergeFrom(rest)
    shifted.trainer_spec.unk_id = UNKNOWN
    return shifted
