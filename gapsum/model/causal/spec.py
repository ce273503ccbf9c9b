"""`CausalSpec` loads, feeds and saves a decoder-only model, which always starts from a transformers folder."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from gapsum.io.models.model_source import local_folder, read_config
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch, packed_groups, padded_groups
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.causal.estimate import architecture_of, freeze_other_modalities
from gapsum.model.causal.network import CausalNetwork
from gapsum.model.causal.sequences import pack_with_shared_opening
from gapsum.model.causal.unpadded import UnpaddedCausalNetwork, has_llama_blocks
from gapsum.model.config import dropout_options, with_original_dropout
from gapsum.model.memory import MemoryFootprint
from gapsum.model.stock.network import TransformersNetwork
from gapsum.model.stock.spec import TransformersSpec
from gapsum.model.weights import load_pretrained, save_model
from gapsum.runtime.errors import GapsumError

_READS_BOTH_WAYS = "its tokens also see those that follow them"
# gapsum cannot run these types of model, each for the given reason.
_UNSUPPORTED_TYPES = {
    "cpmant": _READS_BOTH_WAYS,
    "xlm": _READS_BOTH_WAYS,
    "xlnet": _READS_BOTH_WAYS,
}


class CausalSpec(TransformersSpec):
    """This spec takes the arguments of `Family.spec`. The family has no `Architecture`, so the first is None."""

    peft_task_type = "CAUSAL_LM"

    def __init__(
        self,
        architecture: None,
        pretrained: str,
        dropout: float,
        label_smoothing: float,
        decoder_layers: int | None = None,
        *,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Load the model. Another `dtype` is only for summarizing, where it spares the host a copy in fp32."""
        assert not decoder_layers, "Only the decoder of an encoder-decoder can be shrunk."
        folder = local_folder(pretrained, weights=True)
        config = read_config(folder, pretrained)
        _require_supported(config, pretrained)
        options = dropout_options(config, dropout)
        if dropout and not options:
            raise GapsumError(f"{pretrained} has no dropout in its config.json. Leave out --dropout.")
        model = load_pretrained(folder, "AutoModelForCausalLM", dtype=dtype, **options)
        freeze_other_modalities(model)
        self._architecture = architecture_of(model)
        self._names_in_file = _names_in_file(model)
        network_class = UnpaddedCausalNetwork if has_llama_blocks(model.config) else CausalNetwork
        super().__init__(network_class(model, label_smoothing), _config_to_save(model, config))

    def network_for_training(self, *, resuming: bool, recompute: bool) -> TransformersNetwork:
        """Return the loaded network, prepared for training."""
        if getattr(self._network.model, "is_quantized", False):
            raise GapsumError("gapsum cannot train quantized weights. Give --init the model that they were made from.")
        return super().network_for_training(resuming=resuming, recompute=recompute)

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write a checkpoint's weights as a model that transformers loads."""
        renamed = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, {self._names_in_file.get(name, name): renamed[name] for name in renamed}, self._saved_config)

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Split the examples into micro-batches. Where the network will pad them, the padding counts in the budget."""
        if self._architecture.is_unpadded:
            return [pack_with_shared_opening(group) for group in packed_groups(pairs, budget.tokens)]
        return [PackedBatch.of(group) for group in padded_groups(pairs, budget.tokens)]

    def training_flops(self, source_length: int, target_length: int) -> float:
        """Return the FLOPs of training on one example alone, which shares no opening with others."""
        return self._architecture.training_flops(source_length, target_length)

    def footprint(self, input_tokens: int) -> MemoryFootprint:
        """Return the sizes from which memory is estimated, for prompts of up to `input_tokens` tokens."""
        return self._architecture.footprint(input_tokens)


def _require_supported(config: Mapping[str, Any], model_name: str) -> None:
    """Raise if the config shows that gapsum cannot run the model."""
    model_type = config.get("model_type", "")
    if model_type in _UNSUPPORTED_TYPES:
        raise GapsumError(
            f"gapsum cannot run the '{model_type}' model {model_name}, since {_UNSUPPORTED_TYPES[model_type]}. "
            "Name another decoder-only model, such as a Llama, a Qwen or a Gemma."
        )


def _names_in_file(model: Any) -> dict[str, str]:
    """Return the name under which `save_pretrained` writes each tensor, which is the one that other programs read.

    If it also splits tensors, such as a mixture's stacked experts, no name changes. transformers reads both layouts.
    """
    tensors = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    names = {tensor: name for name, tensor in revert_weight_conversion(model, dict(tensors)).items()}
    if names.keys() != set(tensors.values()):
        return {}
    return {name: names[tensor] for name, tensor in tensors.items()}


def _config_to_save(model: Any, original: Mapping[str, Any]) -> dict[str, Any]:
    """Return the loaded model's config with the original's dropout. It says that the weights are in fp32."""
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    if "text_config" in original and "text_config" not in config:  # transformers has loaded the text model alone.
        original = original["text_config"]
    return with_original_dropout(_with_older_keys(config, original), original)


def _with_older_keys(config: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Put back the original's keys that transformers 5 renames on loading, such as Llama 3's `rope_scaling`.

    transformers 4, and the programs that read configs as it does, would silently use their defaults instead.
    """
    result = {key: value for key, value in original.items() if key != "torch_dtype"} | dict(config)
    if isinstance(original.get("text_config"), dict):
        result["text_config"] = _with_older_keys(config["text_config"], original["text_config"])
    return result
