"""Reads the SentencePiece model of a PEGASUS folder, from spiece.model or rebuilt from tokenizer.json."""

import base64
import math
import os
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from gapsum.io import storage
from gapsum.model.config import embedding_rows, read_non_null_values
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import warn
from tokenizer.added_tokens import is_control_name
from tokenizer.ids import CONTROL_PIECES, LINE_BREAK_PIECE, OFFSET, UNKNOWN, UNKNOWN_PIECE

MODEL_FILE = "spiece.model"
JSON_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
_ADDED_TOKENS_FILE = "added_tokens.json"

# Protobuf makes these classes at run time, so they have no static types.
schema: Any = sentencepiece_model_pb2
Piece = schema.ModelProto.SentencePiece

_FIRST_PIECES = [*CONTROL_PIECES[:2], UNKNOWN_PIECE]


class OtherLayoutError(GapsumError):
    """The vocabulary may be sound, but its ids are not PEGASUS's."""


def read_model(folder: str, source: str) -> Any:
    """Return the ModelProto in the local `folder`, with SentencePiece's own ids. Messages call the folder `source`."""
    names = storage.list_names(folder)
    if MODEL_FILE not in names and JSON_FILE not in names:
        raise MissingInputError(
            f"{source} holds no PEGASUS tokenizer: it has neither {MODEL_FILE} nor {JSON_FILE}. "
            "Give a folder made by `gapsum tokenizer train`, or a PEGASUS model.",
            source,
        )
    if JSON_FILE not in names:
        _require_pegasus_configs(folder, source)
        return _read_spiece_model(folder, source)
    from_json = _read_tokenizer_json(folder, source)
    if MODEL_FILE not in names:
        return from_json
    model = _read_spiece_model(folder, source)
    if [piece.piece for piece in model.pieces] != [piece.piece for piece in from_json.pieces]:
        raise GapsumError(
            f"{MODEL_FILE} and {JSON_FILE} in {source} hold different vocabularies. "
            "Copy the folder again, or remove the file that does not belong."
        )
    return model


class Additions(NamedTuple):
    """Holds what transformers' files say about a vocabulary beyond its SentencePiece model."""

    # These have the ids after the last piece, in this order.
    tokens: list[str]
    # This says whether `<n>` is declared so that the line after it begins with `▁`.
    encodes_lines_alone: bool


def read_additions(folder: str, source: str, first_id: int) -> Additions:
    """Return the additions in the local `folder`, whose SentencePiece model has the ids below `first_id`."""
    name = JSON_FILE if storage.exists(os.path.join(folder, JSON_FILE)) else CONFIG_FILE
    try:
        declared = _read_added_tokens(folder, name)
        names = {id: token["content"] for id, token in declared.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged_error(source, name) from error

    rows = embedding_rows(read_non_null_values(folder, "config.json")) or math.inf
    added_ids = [id for id, token in names.items() if id >= first_id and not is_control_name(token)]
    if without_row := [names[id] for id in added_ids if id >= rows]:
        warn(
            f"{source} has no embedding for added tokens such as {without_row[0]}, so they are read as ordinary text. "
            "To use them, call resize_token_embeddings on the model and save it."
        )
    last_id = max((id for id in added_ids if id < rows), default=0)
    tokens = [names.get(id, f"<unk_{id}>") for id in range(first_id, last_id + 1)]
    strips_line_break = any(token["content"] == LINE_BREAK_PIECE and token.get("rstrip") for token in declared.values())
    return Additions(tokens, strips_line_break)


def _read_added_tokens(folder: str, name: str) -> dict[int, dict[str, Any]]:
    """Return transformers' description of each added token by its id, from tokenizer.json or the older files."""
    description = read_non_null_values(folder, name)
    if name == JSON_FILE:
        return {int(token["id"]): token for token in description.get("added_tokens", ())}
    listed = {int(id): {"content": token} for token, id in read_non_null_values(folder, _ADDED_TOKENS_FILE).items()}
    return listed | {int(id): token for id, token in description.get("added_tokens_decoder", {}).items()}


def agrees_with_json(model: Any, folder: str, source: str) -> bool:
    """Tell whether tokenizer.json has the model's normalization and Unigram scores, which also decide the ids."""
    if not storage.exists(os.path.join(folder, JSON_FILE)):
        return True
    from_json = _read_tokenizer_json(folder, source)
    if model.normalizer_spec.precompiled_charsmap != from_json.normalizer_spec.precompiled_charsmap:
        return False
    if model.trainer_spec.model_type == schema.TrainerSpec.BPE:
        return True
    return [piece.score for piece in model.pieces[2:]] == [piece.score for piece in from_json.pieces[2:]]


def damaged_error(source: str, name: str) -> GapsumError:
    """Return the error for a file of the folder `source` that cannot be read."""
    return GapsumError(f"{storage.join(source, name)} is damaged. Copy or download it again.")


def _not_pegasus_error(source: str, reason: str) -> GapsumError:
    return OtherLayoutError(
        f"{source} is not a PEGASUS tokenizer: {reason}. "
        "Give a PEGASUS model, or make a tokenizer with `gapsum tokenizer train`."
    )


def _require_pegasus_configs(folder: str, source: str) -> None:
    """Raise if the config files name another kind of model.

    T5's spiece.model looks just like PEGASUS's, and only the files beside it tell whether its ids are shifted.
    """
    for name, key in (("config.json", "model_type"), (CONFIG_FILE, "tokenizer_class")):
        path = os.path.join(folder, name)
        config = storage.read_json(path) if storage.exists(path) else {}
        if not isinstance(config, dict):
            raise damaged_error(source, name)
        if config.get(key) and not str(config[key]).lower().startswith(("pegasus", "pretrainedtokenizer")):
            raise _not_pegasus_error(source, f"its {key} is {config[key]}")
        if config.get("offset", OFFSET) != OFFSET:
            raise _not_pegasus_error(source, f"its offset is {config['offset']}, not {OFFSET}")


def _read_spiece_model(folder: str, source: str) -> Any:
    try:
        model = schema.ModelProto.FromString(storage.read_bytes(os.path.join(folder, MODEL_FILE)))
    except DecodeError as error:
        raise damaged_error(source, MODEL_FILE) from error
    if not model.HasField("normalizer_spec"):  # This field comes last, so a file cut off between pieces lacks it.
        raise damaged_error(source, MODEL_FILE)
    if [piece.piece for piece in model.pieces[:3]] != _FIRST_PIECES:
        raise _not_pegasus_error(source, f"{MODEL_FILE} does not begin with {', '.join(_FIRST_PIECES)}")
    return model


def _read_tokenizer_json(folder: str, source: str) -> Any:
    description = storage.read_json(os.path.join(folder, JSON_FILE))
    try:
        return _rebuild_model(description, source)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged_error(source, JSON_FILE) from error


def _rebuild_model(description: dict[str, Any], source: str) -> Any:
    """Return the ModelProto that the content of a tokenizer.json describes."""
    vocabulary = description["model"]["vocab"]
    is_bpe = isinstance(vocabulary, dict)
    if is_bpe:  # SentencePiece numbers BPE pieces in the order of merging, and merges the highest score first.
        vocabulary = [(piece, -vocabulary[piece]) for piece in sorted(vocabulary, key=vocabulary.__getitem__)]
    names = [piece for piece, _ in vocabulary]
    if names[:2] + names[UNKNOWN : UNKNOWN + 1] != _FIRST_PIECES:
        raise _not_pegasus_error(source, f"its ids 0, 1 and {UNKNOWN} are not {', '.join(_FIRST_PIECES)}")

    model = schema.ModelProto()
    types = dict.fromkeys(CONTROL_PIECES[:2], Piece.CONTROL)
    types |= {UNKNOWN_PIECE: Piece.UNKNOWN, LINE_BREAK_PIECE: Piece.USER_DEFINED}
    for piece, score in vocabulary[:2] + vocabulary[UNKNOWN:]:
        model.pieces.add(piece=piece, score=score, type=types.get(piece, Piece.NORMAL))
    kind = schema.TrainerSpec.BPE if is_bpe else schema.TrainerSpec.UNIGRAM
    model.trainer_spec.CopyFrom(
        schema.TrainerSpec(model_type=kind, vocab_size=len(model.pieces), pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    )
    model.normalizer_spec.precompiled_charsmap = _find_character_map(description.get("normalizer") or {})
    return model


def _find_character_map(normalizer: dict[str, Any]) -> bytes:
    """Return SentencePiece's character map from a normalizer of tokenizer.json or those inside it; b"" for none."""
    if normalizer.get("type") == "Precompiled":
        return base64.b64decode(normalizer["precompiled_charsmap"] or "")
    for inner in normalizer.get("normalizers", ()):
        if character_map := _find_character_map(inner):
            return character_map
    return b""
