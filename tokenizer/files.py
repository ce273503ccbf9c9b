"""Reads the SentencePiece model of a PEGASUS folder, from spiece.model or rebuilt from tokenizer.json."""

import base64
import os
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import warn
from tokenizer.ids import CONTROL_PIECES, LINE_BREAK_PIECE, OFFSET, UNKNOWN, UNKNOWN_PIECE

MODEL_FILE = "spiece.model"
JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"

# Protobuf makes these classes at run time, so they have no static types.
schema: Any = sentencepiece_model_pb2
Piece = schema.ModelProto.SentencePiece

_FIRST_PIECES = [*CONTROL_PIECES[:2], UNKNOWN_PIECE]


def read_model(folder: str, source: str) -> Any:
    """The ModelProto in the local `folder`, with SentencePiece's own ids. Messages call the folder `source`."""
    names = storage.list_names(folder)
    if MODEL_FILE not in names and JSON_FILE not in names:
        raise MissingInputError(
            f"{source} holds no PEGASUS tokenizer: it has neither {MODEL_FILE} nor {JSON_FILE}. "
            "Give a folder made by `gapsum tokenizer train`, or a PEGASUS model.",
            source,
        )
    if JSON_FILE not in names:
        _require_pegasus_configs(folder, source)
        return _parsed(folder, source)
    described = _rebuilt(folder, source)
    if MODEL_FILE not in names:
        return described
    model = _parsed(folder, source)
    if [piece.piece for piece in model.pieces] != [piece.piece for piece in described.pieces]:
        raise GapsumError(
            f"{MODEL_FILE} and {JSON_FILE} in {source} hold different vocabularies. "
            "Copy the folder again, or remove the file that does not belong."
        )
    return model


class OtherLayoutError(GapsumError):
    """The vocabulary may be sound, but its ids are not PEGASUS's."""


def _not_pegasus(source: str, reason: str) -> GapsumError:
    return OtherLayoutError(
        f"{source} is not a PEGASUS tokenizer: {reason}. "
        "Give a PEGASUS model, or make a tokenizer with `gapsum tokenizer train`."
    )


def damaged(source: str, name: str) -> GapsumError:
    return GapsumError(f"{storage.join(source, name)} is damaged. Copy or download it again.")


def _require_pegasus_configs(folder: str, source: str) -> None:
    """T5's spiece.model looks just like PEGASUS's. Only the files beside it tell whether its ids are shifted."""
    for name, key in (("config.json", "model_type"), (CONFIG_FILE, "tokenizer_class")):
        path = os.path.join(folder, name)
        config = storage.read_json(path) if storage.exists(path) else {}
        if not isinstance(config, dict):
            raise damaged(source, name)
        if not str(config.get(key) or "pegasus").lower().startswith(("pegasus", "pretrainedtokenizer")):
            raise _not_pegasus(source, f"its {key} is {config[key]}")
        if config.get("offset", OFFSET) != OFFSET:
            raise _not_pegasus(source, f"its offset is {config['offset']}, not {OFFSET}")


def _parsed(folder: str, source: str) -> Any:
    try:
        model = schema.ModelProto.FromString(storage.read_bytes(os.path.join(folder, MODEL_FILE)))
    except DecodeError as error:
        raise damaged(source, MODEL_FILE) from error
    if not model.HasField("normalizer_spec"):  # It comes last, so a file that is cut off between pieces lacks it.
        raise damaged(source, MODEL_FILE)
    if [piece.piece for piece in model.pieces[:3]] != _FIRST_PIECES:
        raise _not_pegasus(source, f"{MODEL_FILE} does not begin with {', '.join(_FIRST_PIECES)}")
    return model


def _rebuilt(folder: str, source: str) -> Any:
    description = storage.read_json(os.path.join(folder, JSON_FILE))
    try:
        return _model_of(description, source)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(source, JSON_FILE) from error


def agrees_with_json(model: Any, folder: str, source: str) -> bool:
    """In what decides the ids beside the pieces: a Unigram model's scores, and the normalization."""
    both = model, _rebuilt(folder, source) if storage.exists(os.path.join(folder, JSON_FILE)) else model
    has_scores = model.trainer_spec.model_type != schema.TrainerSpec.BPE
    scores = {tuple(piece.score for piece in it.pieces[2:] if has_scores) for it in both}
    return len(scores) == len({it.normalizer_spec.precompiled_charsmap for it in both}) == 1


def _model_of(description: dict[str, Any], source: str) -> Any:
    vocabulary = description["model"]["vocab"]
    is_bpe = isinstance(vocabulary, dict)
    if is_bpe:  # SentencePiece numbers BPE pieces in the order of merging, and merges the highest score first.
        vocabulary = [(piece, -number) for piece, number in sorted(vocabulary.items(), key=lambda item: item[1])]
    names = [piece for piece, _ in vocabulary]
    if names[:2] + names[UNKNOWN : UNKNOWN + 1] != _FIRST_PIECES:
        raise _not_pegasus(source, f"its ids 0, 1 and {UNKNOWN} are not {', '.join(_FIRST_PIECES)}")
    if added := [token["content"] for token in description.get("added_tokens", ()) if token["id"] >= len(names)]:
        warn(f"gapsum does not use the tokens that were added to {source}, such as {added[0]}.")

    model = schema.ModelProto()
    types = dict.fromkeys(CONTROL_PIECES[:2], Piece.CONTROL)
    types |= {UNKNOWN_PIECE: Piece.UNKNOWN, LINE_BREAK_PIECE: Piece.USER_DEFINED}
    for piece, score in vocabulary[:2] + vocabulary[UNKNOWN:]:
        model.pieces.add(piece=piece, score=score, type=types.get(piece, Piece.NORMAL))
    kind = schema.TrainerSpec.BPE if is_bpe else schema.TrainerSpec.UNIGRAM
    model.trainer_spec.CopyFrom(
        schema.TrainerSpec(model_type=kind, vocab_size=len(model.pieces), pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    )
    model.normalizer_spec.precompiled_charsmap = _character_map(description.get("normalizer") or {})
    return model


def _character_map(normalizer: dict[str, Any]) -> bytes:
    if normalizer.get("type") == "Precompiled":
        return base64.b64decode(normalizer["precompiled_charsmap"] or "")
    return next(filter(None, map(_character_map, normalizer.get("normalizers", ()))), b"")
