"""These functions load and save the weights in a transformers folder, and keep frozen weights out of ZeRO."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import nn

from gapsum.io import storage
from gapsum.io.models.model_source import is_export, linked_adapters
from gapsum.io.tensor_file import StoredTensor, copy_tensors
from gapsum.model.config import portable_config
from gapsum.runtime.errors import GapsumError, first_line, require_extra

# A folder may lack these weights: sinusoidal positions are computed, and BERT's pooler is not used.
_OPTIONAL_WEIGHTS = re.compile(r"embed_positions|^pooler\.")


def load_pretrained(folder: str, auto_class: str = "AutoModelForSeq2SeqLM", **options: Any) -> Any:
    """Return the transformers model in a local folder, with any LoRA adapters of the folder merged into it.

    The weights are in fp32 unless `options` has a `dtype`. Missing weights are an error, and are never made up.
    """
    import transformers

    if is_export(folder):
        raise GapsumError(f"{folder} is an export, which can only summarize. Name the model that it was made from.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options.setdefault("dtype", torch.float32)
    options["use_kernels"] = False  # On a GPU, transformers would download kernels from the hub, and run their code.
    try:
        model, loading_info = getattr(transformers, auto_class).from_pretrained(
            folder, output_loading_info=True, trust_remote_code=False, **options
        )
    except Exception as error:  # safetensors, pickle and transformers each raise their own classes.
        raise GapsumError(f"The model in {folder} cannot be loaded: {first_line(error)}.") from error

    missing = sorted(name for name in loading_info["missing_keys"] if not _OPTIONAL_WEIGHTS.search(name))
    if missing:
        raise GapsumError(
            f"The model in {folder} lacks {len(missing)} weights, such as {missing[0]}. "
            "Check that the folder is complete, and that it holds the kind of model that this command needs."
        )
    for adapter_folder in linked_adapters(folder):
        model = _merge_adapter(model, adapter_folder)
    return model


def _merge_adapter(model: Any, adapter_folder: str) -> Any:
    """Return the model with a LoRA adapter added into its weights."""
    require_extra("peft", "lora", "An adapter")
    import peft

    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    try:
        model = peft.PeftModel.from_pretrained(model, adapter_folder, torch_device="cpu").merge_and_unload()
    except Exception as error:
        reason = first_line(error)
        raise GapsumError(f"The adapter in {os.path.realpath(adapter_folder)} cannot be loaded: {reason}.") from error
    for name, parameter in model.named_parameters():  # peft has frozen them all.
        parameter.requires_grad_(name in trainable)
    return model


def read_state_dict(folder: str, expected_shapes: Mapping[str, torch.Size]) -> dict[str, torch.Tensor]:
    """Return the weights of the model in a local folder, in fp32 and under transformers' names.

    If `model.safetensors` has every expected tensor, it is read directly, which saves the seconds that transformers
    takes. An expected shape may leave out leading dimensions, which may then have any size.
    """
    if not linked_adapters(folder):
        with contextlib.suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
            is_complete = all(
                name in stored and stored[name].shape[-len(shape) :] == shape for name, shape in expected_shapes.items()
            )
            if is_complete:
                return {name: stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}
    return load_pretrained(folder).state_dict()


def save_model(folder: str, weights: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> None:
    """Write the weights and the config. Write all other files first, since the config marks the folder as complete."""
    copy_tensors(weights, storage.join(folder, "model.safetensors"))
    storage.write_json(storage.join(folder, "config.json"), portable_config(config))


def hold_frozen_weights_as_buffers(model: nn.Module, *, in_checkpoints: bool = True) -> None:
    """Turn the parameters that need no gradient into buffers, so that ZeRO leaves them alone.

    Without `in_checkpoints`, they are left out of the state dict, and so are all other buffers of the model.
    """
    # Tied weights stay one tensor where that changes no checkpoint.
    shared_data = {} if in_checkpoints else {weight: weight.data for weight in model.parameters()}
    for module in model.modules():
        frozen = {name: weight for name, weight in module.named_parameters(recurse=False) if not weight.requires_grad}
        tensors = {name: shared_data.get(weight, weight.data) for name, weight in frozen.items()}
        if not in_checkpoints:
            tensors.update(module.named_buffers(recurse=False))
        for name, tensor in tensors.items():
            delattr(module, name)
            module.register_buffer(name, tensor, persistent=in_checkpoints)


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that are part of the model's state dict."""
    state_dict = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state_dict}
