"""A `CausalArchitecture` counts the parameters, the FLOPs and the memory of any decoder-only model."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from gapsum.model.architecture import TRAINING_FLOPS_PER_MULTIPLY_ADD
from gapsum.model.causal.unpadded import has_llama_blocks
from gapsum.model.memory import MemoryFootprint
from gapsum.model.stock.estimate import ApproximateArchitecture
from gapsum.runtime.errors import GapsumError, first_line

# Configs give the number of experts that a token passes under one of these keys.
_ACTIVE_EXPERTS_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
# These models are deep, so larger micro-batches would cost a CPU much memory for little speed.
_MAX_CPU_TOKENS = 768


@dataclass(frozen=True, kw_only=True)
class CausalArchitecture(ApproximateArchitecture):
    """This describes a decoder-only model. Sources and targets pass the same blocks, so both stacks have its sizes."""

    feed_forward_matmuls = 3

    # A token is multiplied by so many weights in all blocks. The experts that it does not choose do not count.
    active_block_weights: int = 0
    # Whether gapsum's own forward pass runs the model, with its chunked loss and its fused attention.
    is_unpadded: bool = False

    @property
    def activations_per_block(self) -> int:
        """Return how many values a block saves for the backward pass, per token."""
        per_feature = 10 if self.is_unpadded else 16
        return per_feature * self.hidden + 4 * self.decoder_feed_forward

    def training_flops(self, source_length: float, target_length: float) -> float:
        """Return the FLOPs of the forward and the backward pass for one example. Only its target has logits."""
        blocks = (source_length + target_length) * self.active_block_weights
        logits = target_length * self.hidden * self.vocab_size
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * (blocks + logits) + self.attention_flops(source_length, target_length)

    def attention_flops(self, source_length: float, target_length: float) -> float:
        """Return the part of `training_flops` that goes into attention, in which a token sees half the sequence."""
        scores = self.decoder_layers * (source_length + target_length) ** 2 / 2
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * 2 * self.hidden * scores

    def block_matrix_shapes(self) -> list[tuple[int, int]]:
        """Return the shapes of all attention and feed-forward matrices, each with its shorter side first."""
        attention = [(self.hidden, self.hidden)] * 4
        feed_forward = [(min(self.hidden, self.decoder_feed_forward), max(self.hidden, self.decoder_feed_forward))] * 3
        return (attention + feed_forward) * self.decoder_layers

    def footprint(self, source_length: float | None = None) -> MemoryFootprint:
        """Return the sizes from which the memory of training is estimated."""
        length = int(source_length or self.positions)
        return MemoryFootprint(
            parameters=self.parameters,
            embedding_parameters=self.vocab_size * self.hidden,
            blocks=self.decoder_layers,
            hidden=self.hidden,
            activations_per_block=self.activations_per_block,
            # gapsum's own forward pass saves no attention weights, even where its attention is not fused.
            attention_weights=0 if self.is_unpadded else 2 * self.decoder_heads * length,
            # Up to a third of the tokens are targets, and only those have logits.
            logits_per_token=0 if self.is_unpadded else self.vocab_size // 3,
            can_fuse_attention=self.is_unpadded,
            max_cpu_tokens=_MAX_CPU_TOKENS,
        )


@functools.cache
def estimate_causal_architecture(folder: str, model_name: str) -> CausalArchitecture:
    """Build the model in a folder without its weights, and return its sizes."""
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModelForCausalLM.from_config(config)
    except (AttributeError, KeyError, OSError, ValueError) as error:
        raise GapsumError(f"The cost of {model_name} cannot be estimated: {first_line(error)}.") from error
    freeze_other_modalities(model)
    return architecture_of(model)


def freeze_other_modalities(model: Any) -> None:
    """Freeze the parts of a model that read images or sound, since text gives them no gradient."""
    if model.config.get_text_config() is model.config:
        return
    model.requires_grad_(False)
    model.get_decoder().requires_grad_(True)
    model.get_output_embeddings().requires_grad_(True)


def architecture_of(model: Any) -> CausalArchitecture:
    """Return the sizes of a model from `AutoModelForCausalLM`. Its frozen weights do not count."""
    config = model.config.get_text_config()
    vocab_size, hidden = model.get_input_embeddings().weight.shape
    layers, heads = config.num_hidden_layers, getattr(config, "num_attention_heads", None) or 1
    block_weights = _count_active_block_weights(model, config)
    # This is the width of a gated feed-forward network beside attention whose keys are half as wide as its queries.
    feed_forward = max((block_weights // layers - 3 * hidden * hidden) // (3 * hidden), 1)
    return CausalArchitecture(
        vocab_size=vocab_size,
        hidden=hidden,
        encoder_layers=layers,
        decoder_layers=layers,
        encoder_heads=heads,
        decoder_heads=heads,
        encoder_feed_forward=feed_forward,
        decoder_feed_forward=feed_forward,
        exact_parameters=model.num_parameters(only_trainable=True),
        active_block_weights=block_weights,
        is_unpadded=has_llama_blocks(model.config),
    )


def _count_active_block_weights(model: Any, config: Any) -> int:
    """Return the weights of all matrices that a token passes before the LM head."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    embeddings.add(model.get_output_embeddings().weight)
    counts = (getattr(config, key, None) for key in _ACTIVE_EXPERTS_KEYS)
    active_experts = next((count for count in counts if isinstance(count, int)), None)
    total = 0
    for name, weight in model.named_parameters():
        if weight.dim() < 2 or weight in embeddings or not weight.requires_grad:
            continue
        if active_experts and weight.dim() == 3 and "experts" in name:  # The experts' matrices are stacked.
            total += active_experts * weight[0].numel()
        else:
            total += weight.numel()
    return total
