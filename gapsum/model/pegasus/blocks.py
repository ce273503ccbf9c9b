"""Pre-norm Transformer blocks over packed tokens. Tensor names are those of transformers' PEGASUS."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.batches.packing import Packed
from gapsum.model.ops.attention import attend
from gapsum.model.ops.dropout import drop_features, drop_values, shared_dropout
from gapsum.model.packed.layers import Masks, PackedBlock, Projections, Residual, projection_for
from gapsum.model.packed.stepwise import Cache

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swish": functional.silu,
}


class Norm(nn.LayerNorm):
    """Works in fp32 whatever the weights' type, since the residual stream stays in fp32."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.layer_norm(
            input, self.normalized_shape, self.weight.to(input.dtype), self.bias.to(input.dtype)
        )


class Attention(nn.Module):
    """Holds the four projections."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(hidden, hidden) for _ in range(4))
        # A key bias cancels in the softmax. Trained, it would be rounding noise that Adafactor amplifies.
        del self.k_proj.bias
        self.k_proj.register_buffer("bias", torch.zeros(hidden))


class Block(PackedBlock):
    """An encoder block, or with `decoder` a causal one that also attends to the encoder's output."""

    def __init__(self, hidden: int, heads: int, feed_forward: int, activation: str, decoder: bool) -> None:
        super().__init__(hidden, heads, feed_forward, decoder)
        self.activation = _ACTIVATIONS[activation]
        self.self_attn_layer_norm = Norm(hidden)
        self.self_attn = Attention(hidden)
        if decoder:
            self.encoder_attn_layer_norm = Norm(hidden)
            self.encoder_attn = Attention(hidden)
        self.final_layer_norm = Norm(hidden)
        self.fc1 = nn.Linear(hidden, feed_forward)
        self.fc2 = nn.Linear(feed_forward, hidden)

    def projections(self, packed: Packed, source: Packed | None) -> Projections:
        own = self.self_attn
        projections = {
            "self_qkv": projection_for(packed, own.q_proj, own.k_proj, own.v_proj),
            "self_out": projection_for(packed, own.out_proj),
            "fc1": projection_for(packed, self.fc1),
            "fc2": projection_for(packed, self.fc2),
        }
        if source is not None:
            cross = self.encoder_attn
            projections["cross_q"] = projection_for(packed, cross.q_proj)
            projections["cross_kv"] = projection_for(source, cross.k_proj, cross.v_proj)
            projections["cross_out"] = projection_for(packed, cross.out_proj)
        return projections

    def self_attention(self, residual: Residual, projections: Projections, masks: Masks, packed: Packed) -> Residual:
        x = residual.total(packed)
        query, key, value = map(self.split_heads, projections["self_qkv"](self.self_attn_layer_norm(x)))
        attended = attend(query, key, drop_values(value, masks.own_values), packed, packed, causal=self.is_decoder)
        (branch,) = projections["self_out"](attended.flatten(1))
        return Residual(x, branch, masks.self_attention)

    def cross_attention(
        self, residual: Residual, projections: Projections, masks: Masks, packed: Packed, memory: Tensor, source: Packed
    ) -> Residual:
        x = residual.total(packed)
        (query,) = map(self.split_heads, projections["cross_q"](self.encoder_attn_layer_norm(x)))
        key, value = map(self.split_heads, projections["cross_kv"](memory))
        attended = attend(query, key, drop_values(value, masks.source_values), packed, source, causal=False)
        (branch,) = projections["cross_out"](attended.flatten(1))
        return Residual(x, branch, masks.cross_attention)

    def feed_forward(self, residual: Residual, projections: Projections, masks: Masks, packed: Packed) -> Residual:
        x = residual.total(packed)
        (wide,) = projections["fc1"](self.final_layer_norm(x))
        (branch,) = projections["fc2"](drop_features(self.activation(wide), packed, masks.activation))
        return Residual(x, branch, masks.feed_forward)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        return self.split_heads(self.encoder_attn.k_proj(memory)), self.split_heads(self.encoder_attn.v_proj(memory))

    def step(self, x: Tensor, cache: Cache) -> Tensor:
        own, cross, normed = self.self_attn, self.encoder_attn, self.self_attn_layer_norm(x)
        projected = (self.split_heads(layer(normed)) for layer in (own.q_proj, own.k_proj, own.v_proj))
        x = x + own.out_proj(cache.within(*projected))
        query = self.split_heads(cross.q_proj(self.encoder_attn_layer_norm(x)))
        x = x + cross.out_proj(cache.across(query))
        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


def initialize_linears(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)


def sinusoids(positions: int, hidden: int) -> Tensor:
    """[sin(p / 10000^(2i / hidden)) for each i], then the cosines: transformers' table, so that exports agree."""
    rates = 10000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * rates
    return torch.cat([angles.sin(), angles[:, : hidden // 2].cos()], dim=1).float()


class Positions(nn.Module):
    """A fixed table. It is stored with the weights, since a starting model may bring its own."""

    weight: Tensor

    def __init__(self, positions: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("weight", sinusoids(positions, hidden))


class Stack(nn.Module):
    def __init__(self, blocks: list[Block], hidden: int, positions: int) -> None:
        super().__init__()
        self.embed_positions = Positions(positions, hidden)
        self.layers = nn.ModuleList(blocks)
        self.layer_norm = Norm(hidden)

    def forward(
        self, x: Tensor, packed: Packed, dropout: float, memory: Tensor | None = None, source: Packed | None = None
    ) -> Tensor:
        residual = Residual(shared_dropout(x + self.embed_positions.weight[packed.positions], packed, dropout))
        for block in self.layers:
            residual = block(*residual, packed, dropout, memory, source)
        return self.layer_norm(residual.total(packed))

    def step(self, x: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        x = x + self.embed_positions.weight[position]
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, Block)
            x = block.step(x, cache)
        return self.layer_norm(x)
