"""Blocks with a norm before and after each sublayer. Tensor names are those of transformers' T5Gemma."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.attention import attend
from gapsum.model.modern.architecture import NORM_FLOOR, ROTARY_BASE
from gapsum.model.packed.layers import PackedBlock, shared_dropout, stacked_weights
from gapsum.model.packed.stepwise import Cache
from gapsum.model.packing import Packed


class RMSNorm(nn.Module):
    """x / √(mean(x²) + 1e-6) * (1 + w), in fp32."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(hidden))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        return functional.rms_norm(x, self.weight.shape, 1 + self.weight.to(x.dtype), NORM_FLOOR)


def rotation_at(positions: Tensor, head_size: int) -> Tensor:
    """Dimensions i and i + d/2 turn by position * 10000^(-2i/d). Gives [2, positions, 1, 1, d], for `_rotated`."""
    rates = ROTARY_BASE ** (-torch.arange(0, head_size, 2, device=positions.device) / head_size)
    angles = positions[:, None, None, None] * rates
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])


def _rotated(x: Tensor, rotation: Tensor) -> Tensor:
    return torch.addcmul(x * rotation[0], x.roll(x.shape[-1] // 2, -1), rotation[1]).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(hidden, hidden, bias=False) for _ in range(4))

    def split(self, projected: Tensor) -> Tensor:
        """[tokens, projections, heads, head size]"""
        return projected.unflatten(-1, (-1, self.heads, self.o_proj.in_features // self.heads))

    def turned(self, projected: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of self-attention, from their three projections side by side."""
        both, value = self.split(projected).split([2, 1], dim=1)
        query, key = _rotated(both, rotation).unbind(1)
        return query, key, value.squeeze(1)


class FeedForward(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(hidden, width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(width, hidden, bias=False)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


class Block(PackedBlock):
    """An encoder block, or with `decoder` a causal one that also attends to the encoder's output."""

    def __init__(self, hidden: int, heads: int, feed_forward: int, decoder: bool) -> None:
        super().__init__()
        self.is_decoder = decoder
        self.self_attn = Attention(hidden, heads)
        self.pre_self_attn_layernorm, self.post_self_attn_layernorm = RMSNorm(hidden), RMSNorm(hidden)
        if decoder:
            self.cross_attn = Attention(hidden, heads)
            self.pre_cross_attn_layernorm, self.post_cross_attn_layernorm = RMSNorm(hidden), RMSNorm(hidden)
        self.mlp = FeedForward(hidden, feed_forward)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(hidden), RMSNorm(hidden)

    def stacked(self) -> list[Tensor]:
        own, mlp = self.self_attn, self.mlp
        weights = [stacked_weights(own.q_proj, own.k_proj, own.v_proj), stacked_weights(mlp.gate_proj, mlp.up_proj)]
        if self.is_decoder:
            weights.append(stacked_weights(self.cross_attn.k_proj, self.cross_attn.v_proj))
        return weights

    def mask_widths(self) -> list[int]:
        return [self.mlp.up_proj.out_features, *[self.mlp.up_proj.in_features] * (2 + self.is_decoder)]

    def compute(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        masks: Tensor | None,
        packed: Packed,
        dropout: float,
        memory: Tensor | None,
        source: Packed | None,
    ) -> Tensor:
        scales = [None] * 4 if masks is None else masks.split(self.mask_widths(), dim=1)
        own = self.self_attn
        assert packed.rotation is not None
        query, key, value = own.turned(functional.linear(self.pre_self_attn_layernorm(x), weights[0]), packed.rotation)
        branch = own.o_proj(attend(query, key, value, packed, packed, self.is_decoder, dropout).flatten(1))
        x = x + shared_dropout(self.post_self_attn_layernorm(branch), packed, dropout, scales[1])
        if memory is not None and source is not None:
            key, value = self.cross_attn.split(functional.linear(memory, weights[2])).unbind(1)
            branch = self.cross_attn.o_proj(
                attend(self._query(x), key, value, packed, source, False, dropout).flatten(1)
            )
            x = x + shared_dropout(self.post_cross_attn_layernorm(branch), packed, dropout, scales[3])
        wide = _gated(*functional.linear(self.pre_feedforward_layernorm(x), weights[1]).chunk(2, -1))
        branch = self.mlp.down_proj(shared_dropout(wide, packed, dropout, scales[0]))
        return x + shared_dropout(self.post_feedforward_layernorm(branch), packed, dropout, scales[2])

    def _query(self, x: Tensor) -> Tensor:
        return self.cross_attn.split(self.cross_attn.q_proj(self.pre_cross_attn_layernorm(x))).squeeze(1)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        other = self.cross_attn
        return tuple(other.split(projection(memory)).squeeze(1) for projection in (other.k_proj, other.v_proj))

    def step(self, x: Tensor, rotation: Tensor, cache: Cache) -> Tensor:
        own, mlp, normed = self.self_attn, self.mlp, self.pre_self_attn_layernorm(x)
        projected = torch.cat([projection(normed) for projection in (own.q_proj, own.k_proj, own.v_proj)], -1)
        x = x + self.post_self_attn_layernorm(own.o_proj(cache.within(*own.turned(projected, rotation))))
        x = x + self.post_cross_attn_layernorm(self.cross_attn.o_proj(cache.across(self._query(x))))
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
        x = shared_dropout(x, packed, dropout)
        for block in self.layers:
            x = block(x, packed, dropout, memory, source)
        return self.norm(x)

    def step(self, x: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        rotation = rotation_at(torch.full((1,), position, device=x.device), self._head_size)
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, Block)
            x = block.step(x, rotation, cache)
        return self.norm(x)
