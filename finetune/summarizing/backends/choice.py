"""Which kind of model a name stands for."""

import os

from finetune.models.bertsum.design import Design
from finetune.summarizing.backends.base import Backend
from finetune.summarizing.backends.chat import ChatBackend
from finetune.summarizing.backends.endpoint import EndpointBackend
from finetune.summarizing.backends.exported import ExportedBackend
from finetune.summarizing.backends.network import NetworkBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.io import storage
from gapsum.io.model_source import is_export, local_folder, read_config, require_newest
from gapsum.runtime.errors import GapsumError

_SIGNS_OF_TWO_SIDES = ("is_encoder_decoder", "decoder_layers", "num_decoder_layers", "decoder")


def backend_of(settings: ModelSettings) -> Backend:
    """Checked, and not yet loaded."""
    if settings._is_remote:
        return EndpointBackend(settings)
    require_newest(settings.model)
    folder = local_folder(settings.model, weights=False)
    config = read_config(folder, settings.model)
    if is_export(folder):
        return ExportedBackend(settings)
    if isinstance(config, dict):
        has_two_sides = "model_type" in config and any(map(config.get, _SIGNS_OF_TWO_SIDES))
        if Design.of_config(config, settings.model) or has_two_sides:
            return NetworkBackend(settings)
        if _has_chat_template(folder):
            return ChatBackend(settings)
    raise GapsumError(
        f"{settings.model} is not an encoder-decoder model, such as PEGASUS, BART or T5, "
        "nor a BERTSUM, nor a model with a chat template."
    )


def _has_chat_template(folder: str) -> bool:
    if os.path.exists(os.path.join(folder, "chat_template.jinja")):
        return True
    return os.path.exists(path := os.path.join(folder, "tokenizer_config.json")) and bool(
        storage.read_json(path).get("chat_template")
    )
