"""These are the blocks and stacks of the modern family. The tensors have the names of transformers' T5Gemma.

Each sublayer computes x + dropout(post_norm(f(pre_norm(x)))). It adds its branch itself, in the kernel that normalizes
that branch, so the `Residual` that it returns has nothing pending.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.modern.architecture import NORM_EPSILON, ROTARY_BASE
from gapsum.model.ops.attention import attend
from gapsum.model.ops.dropout import drop_features, drop_values, shared_dropout
from gapsum.model.packed.decoding import KVCache
from gapsum.model.packed.layers import DropoutMasks, PackedBlock, Projections, Residual, projection_for


class RMSNorm(nn.Module):
    """This norm computes x / √(mean(x²) + ε) * (1 + weight), in fp32."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return functional.rms_norm(x, self.weight.shape, 1 + self.weight.to(x.dtype), NORM_EPSILON)


def rotary_embedding(positions: Tensor, head_size: int) -> Tensor:
    """Return the cosines and the signed sines for `_rotate`, stacked as [2, positions, 1, head size].

    With the head size d, the dimensions i and i + d/2 form a pair that is rotated by position * 10000^(-2i/d).
    """
    frequencies = ROTARY_BASE ** (-torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[:, None, None] * frequencies
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Apply rotary positions to [tokens, heads, head size]: x * cosines + (x with swapped halves) * signed sines."""
    return torch.addcmul(x * rotation[0], x.roll(x.shape[-1] // 2, -1), rotation[1]).to(x.dtype)


class ModernAttention(nn.Module):
    """This module only holds the four linear layers of an attention. The block applies them."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(hidden, hidden, bias=False)
        self.k_proj = nn.Linear(hidden, hidden, bias=False)
        self.v_proj = nn.Linear(hidden, hidden, bias=False)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)


class GatedFeedForward(nn.Module):
    """This module only holds the three linear layers of a gated feed-forward network. The block applies them."""

    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden, width, bias=False)
        self.up_proj = nn.Linear(hidden, width, bias=False)
        self.down_proj = nn.Linear(width, hidden, bias=False)


def _geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


class ModernBlock(PackedBlock):
    """This is an encoder's block, or with `decoder` a causal one that also attends to the encoder's states."""

    def __init__(self, hidden: int, heads: int, feed_forward: int, decoder: bool) -> None:
        super().__init__(hidden, heads, feed_forward, decoder)
        self.self_attn = ModernAttention(hidden)
        self.pre_self_attn_layernorm = RMSNorm(hidden)
        self.post_self_attn_layernorm = RMSNorm(hidden)
        if decoder:
            self.cross_attn = ModernAttention(hidden)
            self.pre_cross_attn_layernorm = RMSNorm(hidden)
            self.post_cross_attn_layernorm = RMSNorm(hidden)
        self.mlp = GatedFeedForward(hidden, feed_forward)
        self.pre_feedforward_layernorm = RMSNorm(hidden)
        self.post_feedforward_layernorm = RMSNorm(hidden)

    def projections(self, packed: PackedSequences, source: PackedSequences | None) -> Projections:
        """Prepare the linear layers that the sublayers call."""
        self_attn, mlp = self.self_attn, self.mlp
        projections = {
            "self_qkv": projection_for(packed, self_attn.q_proj, self_attn.k_proj, self_attn.v_proj),
            "self_out": projection_for(packed, self_attn.o_proj),
            "gate_and_up": projection_for(packed, mlp.gate_proj, mlp.up_proj),
            "down": projection_for(packed, mlp.down_proj),
        }
        if source is not None:
            cross_attn = self.cross_attn
            projections["cross_q"] = projection_for(packed, cross_attn.q_proj)
            projections["cross_kv"] = projection_for(source, cross_attn.k_proj, cross_attn.v_proj)
            projections["cross_out"] = projection_for(packed, cross_attn.o_proj)
        return projections

    def self_attention(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Attend within each example, with rotary positions, and causally in a decoder."""
        assert packed.rotation is not None
        x = residual.total(packed)  # [tokens, hidden]
        qkv = projections["self_qkv"](self.pre_self_attn_layernorm(x))
        query, key, value = map(self.split_heads, qkv)  # each [tokens, heads, head size]
        query, key = _rotate(query, packed.rotation), _rotate(key, packed.rotation)
        value = drop_values(value, masks.self_attention_values)
        attended = attend(query, key, value, packed, packed, causal=self.is_decoder)
        (branch,) = projections["self_out"](attended.flatten(1))
        branch = drop_features(self.post_self_attn_layernorm(branch), packed, masks.self_attention_output)
        return Residual(x + branch)

    def cross_attention(
        self,
        residual: Residual,
        projections: Projections,
        masks: DropoutMasks,
        packed: PackedSequences,
        encoder_states: Tensor,
        source: PackedSequences,
    ) -> Residual:
        """Attend from each target to the encoder's states of its source. Positions play no part here."""
        x = residual.total(packed)
        (query,) = map(self.split_heads, projections["cross_q"](self.pre_cross_attn_layernorm(x)))
        key, value = map(self.split_heads, projections["cross_kv"](encoder_states))
        value = drop_values(value, masks.cross_attention_values)
        attended = attend(query, key, value, packed, source, causal=False)
        (branch,) = projections["cross_out"](attended.flatten(1))
        branch = drop_features(self.post_cross_attn_layernorm(branch), packed, masks.cross_attention_output)
        return Residual(x + branch)

    def feed_forward(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Apply the gated feed-forward network to each token."""
        x = residual.total(packed)
        inner = _geglu(*projections["gate_and_up"](self.pre_feedforward_layernorm(x)))  # [tokens, feed-forward width]
        (branch,) = projections["down"](drop_features(inner, packed, masks.activation))
        branch = drop_features(self.post_feedforward_layernorm(branch), packed, masks.feed_forward_output)
        return Residual(x + branch)

    def cross_attention_keys_and_values(self, encoder_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values that decoding caches, each [source tokens, heads, head size]."""
        keys = self.split_heads(self.cross_attn.k_proj(encoder_states))
        values = self.split_heads(self.cross_attn.v_proj(encoder_states))
        return keys, values

    def step(self, x: Tensor, rotation: Tensor, cache: KVCache) -> Tensor:
        """Run a decoder's block on the newest token of each beam, [beams, hidden]."""
        normed = self.pre_self_attn_layernorm(x)
        query = self.split_heads(self.self_attn.q_proj(normed))
        key = self.split_heads(self.self_attn.k_proj(normed))
        value = self.split_heads(self.self_attn.v_proj(normed))
        attended = cache.self_attention(_rotate(query, rotation), _rotate(key, rotation), value)
        x = x + self.post_self_attn_layernorm(self.self_attn.o_proj(attended))

        query = self.split_heads(self.cross_attn.q_proj(self.pre_cross_attn_layernorm(x)))
        attended = cache.cross_attention(query)
        x = x + self.post_cross_attn_layernorm(self.cross_attn.o_proj(attended))

        normed = self.pre_feedforward_layernorm(x)
        inner = _geglu(self.mlp.gate_proj(normed), self.mlp.up_proj(normed))
        return x + self.post_feedforward_layernorm(self.mlp.down_proj(inner))


class ModernStack(nn.Module):
    """A stack is the encoder or the decoder. It runs the blocks, and applies a final norm."""

    def __init__(self, layers: int, hidden: int, heads: int, feed_forward: int, decoder: bool) -> None:
        super().__init__()
        self._head_size = hidden // heads
        self.layers = nn.ModuleList(ModernBlock(hidden, heads, feed_forward, decoder) for _ in range(layers))
        self.norm = RMSNorm(hidden)

    def forward(
        self,
        embedded: Tensor,
        packed: PackedSequences,
        dropout: float,
        encoder_states: Tensor | None = None,
        source: PackedSequences | None = None,
    ) -> Tensor:
        """Turn the tokens' embeddings into their states, both [tokens, hidden]. Only a decoder gets the last two."""
        packed = dataclasses.replace(packed, rotation=rotary_embedding(packed.positions, self._head_size))
        residual = Residual(shared_dropout(embedded, packed, dropout))
        for block in self.layers:
            residual = block(*residual, packed, dropout, encoder_states, source)
        return self.norm(residual.total(packed))

    def step(self, embedded: Tensor, position: int, caches: Sequence[KVCache]) -> Tensor:
        """Run the decoder on the newest token of each beam, [beams, hidden]."""
        rotation = rotary_embedding(torch.full((1,), position, device=embedded.device), self._head_size)
        x = embedded
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, ModernBlock)
            x = block.step(x, rotation, cache)
        return self.norm(x)
