"""PEGASUS to and from a transformers folder."""

import os
import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from gapsum.io import storage
from gapsum.io.model_source import local_folder
from gapsum.io.tensor_file import StoredTensor, copy_tensors
from gapsum.model.pegasus.architecture import Architecture
from gapsum.model.pegasus.blocks import sinusoids
from gapsum.model.pegasus.network import Pegasus
from gapsum.runtime.errors import GapsumError

_DISPENSABLE = re.compile(r"embed_positions|^pooler\.")


def transformers_name(name: str) -> str:
    return {"embedding": "model.shared.weight", "final_logits_bias": name}.get(name, f"model.{name}")


def load_pretrained(folder: str, kind: str = "AutoModelForSeq2SeqLM", **options: Any) -> Any:
    """The transformers model in a local folder, in fp32. Missing weights are an error, not a fresh start."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, **options
        )
    except Exception as error:  # safetensors, pickle and transformers each have their own classes.
        raise GapsumError(f"The model in {folder} cannot be loaded: {str(error).splitlines()[0]}") from error
    if missing := sorted(name for name in report["missing_keys"] if not _DISPENSABLE.search(name)):
        raise GapsumError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def _complete_weights(folder: str, model: Pegasus) -> dict[str, torch.Tensor] | None:
    """The weights of a folder like gapsum's own, read without the seconds that importing transformers takes."""
    try:
        stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
    except (OSError, safetensors.SafetensorError):
        return None
    for name, wanted in model.state_dict().items():
        tensor = stored.get(transformers_name(name))
        compared = slice(1 if "embed_positions" in name else 0, None)
        if tensor is None or tensor.shape[compared] != wanted.shape[compared]:
            return None
    return {name: stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}


def load_pegasus(folder: str, shape: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> Pegasus:
    """`shape` may have more positions than the folder's model; the new ones are sinusoids."""
    with torch.device("meta"):
        model = Pegasus(shape, dropout, label_smoothing)
    stored = _complete_weights(folder, model) or load_pretrained(os.fspath(folder)).state_dict()
    weights = {name: stored[transformers_name(name)] for name in model.state_dict()}
    for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
        weights[name] = torch.cat([weights[name], sinusoids(shape.positions, shape.hidden)[len(weights[name]) :]])
    model.load_state_dict(weights, assign=True)
    return model


def pegasus_to_train(
    shape: Architecture, init: str | None, resuming: bool, dropout: float, label_smoothing: float = 0.0
) -> Pegasus:
    """New, or from the model `init`. When resuming it is left empty, for a checkpoint to fill."""
    if resuming:
        with torch.device("meta"):
            model = Pegasus(shape, dropout, label_smoothing)
        return model.to_empty(device="cpu")
    if init:
        return load_pegasus(local_folder(init, weights=True), shape, dropout, label_smoothing)
    return Pegasus(shape, dropout, label_smoothing)


def save_pegasus(folder: str, weights: Mapping[str, StoredTensor], shape: Architecture, dropout: float) -> None:
    if shape.shared:
        encoder = {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
        weights = {name.replace("encoder", "decoder", 1): tensor for name, tensor in encoder.items()} | dict(weights)
    save_model(folder, {transformers_name(name): tensor for name, tensor in weights.items()}, shape.to_config(dropout))


def save_model(folder: str, weights: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
    """Call this last: it ends with the config, so a folder that has one is whole."""
    copy_tensors(weights, storage.join(folder, "model.safetensors"))
    storage.write_json(storage.join(folder, "config.json"), config)
