"""Blocks with a norm before and after each sublayer. Tensor names are those of transformers' T5Gemma."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.batches.packing import Packed
from gapsum.model.modern.architecture import NORM_FLOOR, ROTARY_BASE
from gapsum.model.ops.attention import attend
from gapsum.model.ops.dropout import drop_features, drop_values, shared_dropout
from gapsum.model.packed.layers import Masks, PackedBlock, Projections, Residual, projection_for
from gapsum.model.packed.stepwise import Cache


class RMSNorm(nn.Module):
    """x / √(mean(x²) + 1e-6) * (1 + w), in fp32."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return functional.rms_norm(x, self.weight.shape, 1 + self.weight.to(x.dtype), NORM_FLOOR)


def rotation_at(positions: Tensor, head_size: int) -> Tensor:
    """Dimensions i and i + d/2 turn by position * 10000^(-2i/d). Gives [2, positions, 1, d], for `_rotated`."""
    rates = ROTARY_BASE ** (-torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[:, None, None] * rates
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    return torch.addcmul(x * rotation[0], x.roll(x.shape[-1] // 2, -1), rotation[1]).to(x.dtype)


class Attention(nn.Module):
    """Holds the four projections."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden, width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(width, hidden, bias=False)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


class Block(PackedBlock):
    """An encoder block, or with `decoder` a causal one that also attends to the encoder's output.

    Each sublayer adds its own branch, in the kernel that normalizes it.
    """

    def __init__(self, hidden: int, heads: int, feed_forward: int, decoder: bool) -> None:
        super().__init__(hidden, heads, feed_forward, decoder)
        self.self_attn = Attention(hidden)
        self.pre_self_attn_layernorm, self.post_self_attn_layernorm = RMSNorm(hidden), RMSNorm(hidden)
        if decoder:
            self.cross_attn = Attention(hidden)
            self.pre_cross_attn_layernorm, self.post_cross_attn_layernorm = RMSNorm(hidden), RMSNorm(hidden)
        self.mlp = FeedForward(hidden, feed_forward)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(hidden), RMSNorm(hidden)

    def projections(self, packed: Packed, source: Packed | None) -> Projections:
        own, mlp = self.self_attn, self.mlp
        projections = {
            "self_qkv": projection_for(packed, own.q_proj, own.k_proj, own.v_proj),
            "self_out": projection_for(packed, own.o_proj),
            "gate_and_up": projection_for(packed, mlp.gate_proj, mlp.up_proj),
            "down": projection_for(packed, mlp.down_proj),
        }
        if source is not None:
            cross = self.cross_attn
            projections["cross_q"] = projection_for(packed, cross.q_proj)
            projections["cross_kv"] = projection_for(source, cross.k_proj, cross.v_proj)
            projections["cross_out"] = projection_for(packed, cross.o_proj)
        return projections

    def self_attention(self, residual: Residual, projections: Projections, masks: Masks, packed: Packed) -> Residual:
        x = residual.total(packed)
        assert packed.rotation is not None
        query, key, value = map(self.split_heads, projections["self_qkv"](self.pre_self_attn_layernorm(x)))
        query, key = _rotated(query, packed.rotation), _rotated(key, packed.rotation)
        attended = attend(query, key, drop_values(value, masks.own_values), packed, packed, causal=self.is_decoder)
        (branch,) = projections["self_out"](attended.flatten(1))
        return Residual(x + drop_features(self.post_self_attn_layernorm(branch), packed, masks.self_attention))

    def cross_attention(
        self, residual: Residual, projections: Projections, masks: Masks, packed: Packed, memory: Tensor, source: Packed
    ) -> Residual:
        x = residual.total(packed)
        (query,) = map(self.split_heads, projections["cross_q"](self.pre_cross_attn_layernorm(x)))
        key, value = map(self.split_heads, projections["cross_kv"](memory))
        attended = attend(query, key, drop_values(value, masks.source_values), packed, source, causal=False)
        (branch,) = projections["cross_out"](attended.flatten(1))
        return Residual(x + drop_features(self.post_cross_attn_layernorm(branch), packed, masks.cross_attention))

    def feed_forward(self, residual: Residual, projections: Projections, masks: Masks, packed: Packed) -> Residual:
        x = residual.total(packed)
        wide = _gated(*projections["gate_and_up"](self.pre_feedforward_layernorm(x)))
        (branch,) = projections["down"](drop_features(wide, packed, masks.activation))
        return Residual(x + drop_features(self.post_feedforward_layernorm(branch), packed, masks.feed_forward))

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        return self.split_heads(self.cross_attn.k_proj(memory)), self.split_heads(self.cross_attn.v_proj(memory))

    def step(self, x: Tensor, rotation: Tensor, cache: Cache) -> Tensor:
        own, cross, mlp, normed = self.self_attn, self.cross_attn, self.mlp, self.pre_self_attn_layernorm(x)
        query, key, value = (self.split_heads(layer(normed)) for layer in (own.q_proj, own.k_proj, own.v_proj))
        attended = cache.within(_rotated(query, rotation), _rotated(key, rotation), value)
        x = x + self.post_self_attn_layernorm(own.o_proj(attended))
        query = self.split_heads(cross.q_proj(self.pre_cross_attn_layernorm(x)))
        x = x + self.post_cross_attn_layernorm(cross.o_proj(cache.across(query)))
        normed = self.pre_feedforward_layernorm(x)
        return x + self.post_feedforward_layernorm(mlp.down_proj(_gated(mlp.gate_proj(normed), mlp.up_proj(normed))))


class Stack(nn.Module):
    def __init__(self, layers: int, hidden: int, heads: int, feed_forward: int, decoder: bool) -> None:
        super().__init__()
        self._head_size = hidden // heads
        self.layers = nn.ModuleList(Block(hidden, heads, feed_forward, decoder) for _ in range(layers))
        self.norm = RMSNorm(hidden)

    def forward(
        self, x: Tensor, packed: Packed, dropout: float, memory: Tensor | None = None, source: Packed | None = None
    ) -> Tensor:
        packed = dataclasses.replace(packed, rotation=rotation_at(packed.positions, self._head_size))
        residual = Residual(shared_dropout(x, packed, dropout))
        for block in self.layers:
            residual = block(*residual, packed, dropout, memory, source)
        return self.norm(residual.total(packed))

    def step(self, x: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        rotation = rotation_at(torch.full((1,), position, device=x.device), self._head_size)
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, Block)
            x = block.step(x, rotation, cache)
        return self.norm(x)
