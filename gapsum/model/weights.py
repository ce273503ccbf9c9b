"""Weights to and from a transformers folder."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import nn

from gapsum.io import storage
from gapsum.io.tensor_file import StoredTensor, copy_tensors
from gapsum.runtime.errors import GapsumError

_DISPENSABLE = re.compile(r"embed_positions|^pooler\.")


def load_pretrained(folder: str, kind: str = "AutoModelForSeq2SeqLM", **options: Any) -> Any:
    """The transformers model in a local folder, in fp32. Missing weights are an error, not a fresh start."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
        )
    except Exception as error:  # safetensors, pickle and transformers each have their own classes.
        raise GapsumError(f"The model in {folder} cannot be loaded: {str(error).splitlines()[0]}") from error
    if missing := sorted(name for name in report["missing_keys"] if not _DISPENSABLE.search(name)):
        raise GapsumError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return model


def stored_weights(folder: str, shapes: Mapping[str, torch.Size]) -> dict[str, torch.Tensor]:
    """In fp32. A file with tensors whose shapes end in these is read without the seconds that transformers takes."""
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
        if all(name in stored and stored[name].shape[-len(shape) :] == shape for name, shape in shapes.items()):
            return {name: stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}
    return load_pretrained(folder).state_dict()


def save_model(folder: str, weights: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
    """Call this last: it ends with the config, so a folder that has one is whole."""
    copy_tensors(weights, storage.join(folder, "model.safetensors"))
    storage.write_json(storage.join(folder, "config.json"), config)


def hold_frozen_weights_as_buffers(model: nn.Module) -> None:
    """So that checkpoints hold them, and ZeRO leaves them alone."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)
