"""This forward pass runs Llama, and the models that have its blocks, on packed batches with the model's own layers.

It computes only what the loss depends on: no padding, the opening that all prompts share only once, and the last
block's output only where a label follows. The loss is the chunked one.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gapsum.model.batches.packing import PackedBatch, PackedSequences, packed_groups
from gapsum.model.batches.pair import TokenizedPair, Tokens
from gapsum.model.causal.attention import CausalAttention, compare_fused_with_plain
from gapsum.model.causal.cache import PromptCache, UnpaddedSteps
from gapsum.model.causal.network import CausalNetwork
from gapsum.model.causal.sequences import join, pack_with_shared_opening, without_repeated_opening
from gapsum.model.ops.dropout import draw_masks, drop_values
from gapsum.model.ops.linear import matmul_dtype, project
from gapsum.model.search.beams import DecoderState
from gapsum.model.stock.unpadded import LossHead, embed, linear

# The tests compare each of these types with transformers.
_TYPES_WITH_LLAMA_BLOCKS = {"llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma", "gemma3_text"}
# A model with one of these settings needs its own forward pass.
_UNSUPPORTED_SETTINGS = ("final_logit_softcapping", "use_bidirectional_attention")
# Before decoding, the network reads this many tokens of the prompts at a time.
_PROMPT_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}

# This takes the queries, keys and values, each [tokens, heads, head size], and the size of any sliding window.
_Attend = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]
# These are the cosines and the signed sines of the rotary positions, each [tokens, 1, head size].
_Rotation = tuple[Tensor, Tensor]


def has_llama_blocks(config: Any) -> bool:
    """Return whether `UnpaddedCausalNetwork` can run a model with this transformers config."""
    has_unsupported_setting = any(getattr(config, name, None) for name in _UNSUPPORTED_SETTINGS)
    return config.model_type in _TYPES_WITH_LLAMA_BLOCKS and not has_unsupported_setting


class UnpaddedCausalNetwork(CausalNetwork):
    """This network replaces the forward pass and the cache of a model that `has_llama_blocks`."""

    beams_share_source = True
    # The tuner turns FlashAttention on, once `check_fused_attention` has passed.
    fused_attention = False

    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(model, label_smoothing)
        self.head = LossHead(model.lm_head.weight)
        self._uses_checkpointing = False

    def enable_checkpointing(self) -> None:
        """Turn activation checkpointing on."""
        self._uses_checkpointing = True

    def check_fused_attention(self, batch: PackedBatch) -> None:
        """Raise if FlashAttention differs from plain attention, with this model's heads and this batch's lengths."""
        whole, _ = join(batch)
        distinct, _ = without_repeated_opening(whole, batch.shared_opening)
        config, layers = self.model.config, [block.self_attn for block in self.model.model.layers]
        heads = config.num_attention_heads, config.num_key_value_heads
        for queries, window in itertools.product((distinct, batch.target), set(map(_sliding_window, layers))):
            compare_fused_with_plain(queries, whole, window, *heads, layers[0].head_dim)

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each label without a gradient."""
        return self.head(self._predicting_states(batch), batch, self._active_smoothing, None)

    def _predicting_states(self, batch: PackedBatch, caches: Sequence[PromptCache] = ()) -> Tensor:
        """Return the final state before each label, [target tokens, hidden], and fill any `caches`."""
        whole, predicting = join(batch)
        distinct, distinct_indices = whole, None
        if batch.shared_opening:
            distinct, distinct_indices = without_repeated_opening(whole, batch.shared_opening)
            predicting = distinct_indices[predicting]

        def attend(
            attention: CausalAttention, index: int, query: Tensor, key: Tensor, value: Tensor, window: int | None
        ) -> Tensor:
            if distinct_indices is not None:
                key, value = key.index_select(0, distinct_indices), value.index_select(0, distinct_indices)
            if caches:
                caches[index].store(whole, key, value)
            return attention(query, key, value, window)

        run_block: Callable[..., Tensor] = _run_block
        if self._uses_checkpointing and torch.is_grad_enabled():
            run_block = functools.partial(checkpoint, _run_block, use_reentrant=False)
        x, rotations = self._embed(distinct.tokens, distinct.positions)
        *blocks, last_block = self.model.model.layers
        attention = CausalAttention(distinct, whole, fused=self.fused_attention)
        for index, block in enumerate(blocks):
            x = run_block(block, x, rotations[index], functools.partial(attend, attention, index))
        attention = CausalAttention(batch.target, whole, fused=self.fused_attention)
        x = run_block(last_block, x, rotations[-1], functools.partial(attend, attention, len(blocks)), predicting)
        return self.model.model.norm(x)

    def _embed(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, list[_Rotation]]:
        """Return the residual stream, [tokens, hidden] in fp32, and each block's rotation for these positions."""
        stack, config = self.model.model, self.model.config
        x = embed(stack.embed_tokens, tokens).float()

        @functools.cache
        def rotation(*layer_type: str) -> _Rotation:
            tables = stack.rotary_emb(x, positions[None], *layer_type)
            cos, sin = (table[0, :, None].to(matmul_dtype(x)) for table in tables)
            first_half, second_half = sin.chunk(2, dim=-1)
            return cos, torch.cat([-first_half, second_half], dim=-1)

        if config.model_type == "gemma3_text":  # Its sliding layers have frequencies of their own.
            return x, [rotation(layer_type) for layer_type in config.layer_types]
        return x, [rotation()] * len(stack.layers)

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> DecoderState:
        """Read the prompts into the caches, a few at a time, and return the decoder that continues them."""
        device = next(self.parameters()).device
        prompts = PackedSequences.of(sources).to(device)
        caches = [PromptCache(prompts) for _ in self.model.model.layers]
        # With a target of one token, the only state that predicts a label is that of the prompt's last token.
        pairs = [TokenizedPair(np.asarray(source), np.zeros(1, np.int64)) for source in sources]
        batches = map(pack_with_shared_opening, packed_groups(pairs, _PROMPT_BATCH_TOKENS[device.type]))
        states = torch.cat([self._predicting_states(batch.to(device), caches) for batch in batches])
        return UnpaddedSteps(prompts, caches, self.model.lm_head(states), self._next_logits)

    def _next_logits(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[PromptCache], padding_mask: Tensor
    ) -> Tensor:
        """Run the network on each beam's newest token, and return [beams, vocabulary]."""
        x, rotations = self._embed(tokens, positions)
        for block, rotation, cache in zip(self.model.model.layers, rotations, caches, strict=True):
            x = _run_block(block, x, rotation, functools.partial(cache.attend, padding_mask=padding_mask))
        return self.model.lm_head(self.model.model.norm(x))

    def kv_cache_values_per_token(self) -> int:
        """Return how many values the key-value cache holds for one token, over all layers."""
        return sum(2 * block.self_attn.k_proj.out_features for block in self.model.model.layers)


def _run_block(block: Any, x: Tensor, rotation: _Rotation, attend: _Attend, outputs: Tensor | None = None) -> Tensor:
    """Run a block on [tokens, hidden]. With `outputs`, only the tokens at those indices have queries and a result."""
    attended = _self_attention(block.self_attn, block.input_layernorm(x), rotation, attend, outputs)
    if outputs is not None:
        x = x.index_select(0, outputs)
    if hasattr(block, "pre_feedforward_layernorm"):  # Gemma 3 also normalizes the output of each sublayer.
        x = x + block.post_attention_layernorm(attended)
        return x + block.post_feedforward_layernorm(_feed_forward(block.mlp, block.pre_feedforward_layernorm(x)))
    x = x + attended
    return x + _feed_forward(block.mlp, block.post_attention_layernorm(x))


def _self_attention(layer: Any, x: Tensor, rotation: _Rotation, attend: _Attend, outputs: Tensor | None) -> Tensor:
    def of_queries(values: Tensor) -> Tensor:
        return values if outputs is None else values.index_select(0, outputs)

    x = x.to(matmul_dtype(x))
    projections = linear(layer.q_proj, of_queries(x)), *project(x, layer.k_proj, layer.v_proj)
    query, key, value = (projection.unflatten(1, (-1, layer.head_dim)) for projection in projections)
    if hasattr(layer, "q_norm"):
        query, key = layer.q_norm(query).to(value.dtype), layer.k_norm(key).to(value.dtype)
    if getattr(layer, "use_rope", True):  # SmolLM3 has blocks without positions.
        query, key = _rotate(query, *map(of_queries, rotation)), _rotate(key, *rotation)
    if layer.scaling != layer.head_dim**-0.5:  # The attention itself divides by the root of the head size.
        query = query * (layer.scaling * layer.head_dim**0.5)
    dropout = layer.attention_dropout if layer.training else 0.0
    (mask,) = draw_masks([(*value.shape[:2], 1)], dropout, value.dtype, value.device)
    window = _sliding_window(layer)
    return linear(layer.o_proj, attend(query, key, drop_values(value, mask), window).flatten(1))


def _sliding_window(attention: Any) -> int | None:
    """Return how many keys a query sees in this attention layer, or None if it sees all."""
    owner = attention.config if attention.config.model_type == "mistral" else attention
    return getattr(owner, "sliding_window", None)


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Rotate each pair of features that lie half a head apart."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), signed_sin)


def _feed_forward(mlp: Any, x: Tensor) -> Tensor:
    gate, up = project(x, mlp.gate_proj, mlp.up_proj)
    return linear(mlp.down_proj, mlp.act_fn(gate) * up)
