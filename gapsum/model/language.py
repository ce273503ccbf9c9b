"""Reads and writes the language in the folder of a model or a tokenizer. Needs no torch."""

import os
from typing import Any

from gapsum.io import formats, storage
from gapsum.model.resolve import Model, resolve_model
from gapsum.model.search.decoding import DECODING_FILE, PARTIAL_KEY
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import StoredLanguage
from gapsum.text.sentences import check_language

# The record of `gapsum tokenizer train`.
TOKENIZER_RECORD_FILE = "training.json"


def language_of_model(model: Model | str) -> StoredLanguage | None:
    """Return the language that a model or a tokenizer has stored, or None if it has none, as a stock model does."""
    if isinstance(model, str):
        model = resolve_model(model)
    if model.is_endpoint:
        return None
    folder = model.folder
    try:
        code = _read_code(folder)
        if code is not None:
            check_language(code)
    except (GapsumError, AttributeError, KeyError, TypeError) as error:
        raise GapsumError(f"The settings in {folder} cannot be used: {error}") from error
    return StoredLanguage(code, model.name) if code else None


def _read_code(folder: str) -> str | None:
    """Return the language in a local folder's decoding.json, or else in its record of `tokenizer train`."""
    decoding_path, record_path = os.path.join(folder, DECODING_FILE), os.path.join(folder, TOKENIZER_RECORD_FILE)
    if os.path.exists(decoding_path):
        return formats.DECODING.read(decoding_path).get("language")
    if formats.TOKENIZER.peek(record_path):
        return formats.TOKENIZER.read(record_path)["settings"]["language"]
    return None


def store_language(folder: str, language: str) -> None:
    """Store the language in the folder of a model or a tokenizer. Its other decoding options stay as they are."""
    path = storage.join(folder, DECODING_FILE)
    options: dict[str, Any] = formats.DECODING.header | {PARTIAL_KEY: True}
    if storage.exists(path):
        options = formats.DECODING.read(path)
    storage.write_json(path, options | {"language": language})
