"""Writes the folder of `gapsum export --format transformers`, and checks that transformers loads it."""

import os
import tempfile
from collections.abc import Mapping
from typing import Any

from finetune.models.decoding import read_decoding
from finetune.models.generation_config import config_with_decoding
from gapsum.io import formats, storage
from gapsum.io.folder import own_folder
from gapsum.io.models.fingerprint import fingerprint_of
from gapsum.io.models.model_card import CARD_FILE, save_card
from gapsum.io.models.model_source import WINNER_FILE, linked_adapters, saved_model_folder
from gapsum.io.tensor_file import stored_tensors
from gapsum.model.resolve import Model, ModelKind
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

# The export's record, which also has the fingerprint of the `weights` that it wrote.
TRANSFORMERS_RECORD = ".gapsum_export.json"
_CONFIG_FILE = "config.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")


def require_transformers_weights(model: Model) -> None:
    """Raise unless the model is a summarizer with weights that transformers reads."""
    if model.kind is ModelKind.EXPORT:
        raise GapsumError(f"{model.name} is an export for CTranslate2. Name the model that it was made from.")
    if not model.kind.is_trainable_generator and not model.kind.is_bertsum:
        raise GapsumError(f"{model.name} cannot be exported. Encoder-decoders, decoder-only models and BERTSUM's can.")


def write_transformers_folder(model: Model, out: str, settings: Mapping[str, Any]) -> None:
    """Write the model's files into `out`, with any adapters merged, and a record with these settings of the export."""
    with tempfile.TemporaryDirectory(prefix="gapsum-export-") as merged_folder:
        folder = model.folder_with_weights
        if linked_adapters(folder):
            _merge_adapters(model, merged_folder)
            folder = merged_folder
        _require_loadable(model, folder)

        files = [name for name in _model_files(folder) if name != _CONFIG_FILE] + [_CONFIG_FILE]
        record = {"settings": settings, "files": files, "weights": fingerprint_of([folder]).weights}
        with own_folder(out):
            # The record goes first, to mark the folder as an export. The config goes last, to mark it as complete.
            storage.write_json(storage.join(out, TRANSFORMERS_RECORD), formats.EXPORT.header | record)
            storage.remove(storage.join(out, _CONFIG_FILE))
            card = storage.join(model.written_folder or saved_model_folder(model.name), CARD_FILE)
            if storage.exists(card):
                save_card(out, storage.read_bytes(card).decode(errors="replace"))
            for name in files:
                storage.copy_file(os.path.join(folder, name), storage.join(out, name))


def _model_files(folder: str) -> list[str]:
    """Return the names of a local folder's files, but not the card, hidden files or a sweep's record with paths."""
    left_out = (CARD_FILE, WINNER_FILE)
    names = (name for name in storage.list_names(folder) if name not in left_out and not name.startswith("."))
    return [name for name in names if os.path.isfile(os.path.join(folder, name))]


def _merge_adapters(model: Model, out: str) -> None:
    """Write an adapter's model, merged into its base, into the local folder `out`."""
    import safetensors.torch

    from gapsum.model.weights import hold_frozen_weights_as_buffers, persistent_buffers

    folder, decoding, architecture = model.folder_with_weights, read_decoding(model), model.architecture
    for name in _model_files(folder):
        if not name.endswith(_WEIGHT_SUFFIXES):
            storage.copy_file(os.path.join(folder, name), os.path.join(out, name))

    if architecture:  # The adapter may have been trained on longer texts than its base.
        architecture = architecture.with_positions(decoding.encoder_positions, decoding.target_tokens)
    spec = model.family.spec(architecture, folder)
    network = spec.network()
    hold_frozen_weights_as_buffers(network)
    weights = {name: parameter.data for name, parameter in network.named_parameters()} | persistent_buffers(network)
    with tempfile.NamedTemporaryFile() as file:
        safetensors.torch.save_file(weights, file.name)
        spec.save(out, stored_tensors(file.name))
    config_path = os.path.join(out, _CONFIG_FILE)
    storage.write_json(config_path, config_with_decoding(storage.read_json(config_path), decoding))


def _require_loadable(model: Model, folder: str) -> None:
    """Raise unless transformers loads the tokenizer and all the weights from a local folder."""
    import transformers

    from gapsum.model.weights import load_pretrained

    if model.kind.is_bertsum:
        warn(f"{model.name} is a BERTSUM, of which transformers loads only the encoder. gapsum loads all of it.")
    generator_class = "AutoModelForCausalLM" if model.kind is ModelKind.DECODER_ONLY else "AutoModelForSeq2SeqLM"
    load_pretrained(folder, "AutoModel" if model.kind.is_bertsum else generator_class)
    try:
        transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # transformers, tokenizers and sentencepiece each raise their own classes.
        raise GapsumError(f"transformers cannot load the tokenizer of {model.name}: {error}") from error
