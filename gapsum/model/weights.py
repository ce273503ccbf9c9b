"""Weights to and from a transformers folder."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import nn

from gapsum.io import storage
from gapsum.io.model_source import adapters_in, is_export
from gapsum.io.tensor_file import StoredTensor, copy_tensors
from gapsum.model.portable_config import portable_config
from gapsum.runtime.errors import GapsumError, require_extra

_DISPENSABLE = re.compile(r"embed_positions|^pooler\.")


def load_pretrained(folder: str, kind: str = "AutoModelForSeq2SeqLM", **options: Any) -> Any:
    """The transformers model in a local folder, in fp32. Missing weights are an error, not a fresh start."""
    import transformers

    if is_export(folder):
        raise GapsumError(f"{folder} is an export, which can only summarize. Name the model that it was made from.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, report = getattr(transformers, kind).from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, **{"dtype": torch.float32} | options
        )
    except Exception as error:  # safetensors, pickle and transformers each have their own classes.
        raise GapsumError(f"The model in {folder} cannot be loaded: {str(error).splitlines()[0]}") from error
    if missing := sorted(name for name in report["missing_keys"] if not _DISPENSABLE.search(name)):
        raise GapsumError(f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}.")
    return functools.reduce(_merged, adapters_in(folder), model)


def _merged(model: Any, adapter: str) -> Any:
    require_extra("peft", "lora", "An adapter")
    import peft

    trained = {name for name, it in model.named_parameters() if it.requires_grad}
    try:
        model = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()
    except Exception as error:
        reason = str(error).splitlines()[0]
        raise GapsumError(f"The adapter in {os.path.realpath(adapter)} cannot be loaded: {reason}") from error
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained)
    return model


def stored_weights(folder: str, shapes: Mapping[str, torch.Size]) -> dict[str, torch.Tensor]:
    """In fp32. A file with tensors whose shapes end in these is read without the seconds that transformers takes."""
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        stored = {} if adapters_in(folder) else safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
        if all(name in stored and stored[name].shape[-len(shape) :] == shape for name, shape in shapes.items()):
            return {name: stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}
    return load_pretrained(folder).state_dict()


def save_model(folder: str, weights: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
    """Call this last: it ends with the config, so a folder that has one is whole."""
    copy_tensors(weights, storage.join(folder, "model.safetensors"))
    storage.write_json(storage.join(folder, "config.json"), portable_config(config))


def hold_frozen_weights_as_buffers(model: nn.Module, *, in_checkpoints: bool = True) -> None:
    """So that ZeRO leaves them alone. `in_checkpoints` is for the model's other buffers too."""
    for module in model.modules():
        frozen = {name: it.data for name, it in module.named_parameters(recurse=False) if not it.requires_grad}
        for name, tensor in (frozen | ({} if in_checkpoints else dict(module.named_buffers(recurse=False)))).items():
            delattr(module, name)
            module.register_buffer(name, tensor, persistent=in_checkpoints)


def stored_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}
