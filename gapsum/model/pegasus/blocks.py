"""Pre-norm Transformer blocks over packed tokens. Tensor names are those of transformers' PEGASUS."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.attention import attend
from gapsum.model.packed.layers import PackedBlock, shared_dropout, stacked_weights
from gapsum.model.packed.stepwise import Cache
from gapsum.model.packing import Packed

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
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(hidden, hidden) for _ in range(4))
        # A key bias cancels in the softmax. Trained, it would be rounding noise that Adafactor amplifies.
        del self.k_proj.bias
        self.k_proj.register_buffer("bias", torch.zeros(hidden))

    def project(self, x: Tensor, weight: Tensor, *projections: nn.Linear) -> tuple[Tensor, ...]:
        """Several projections in one product with their stacked `weight`, each [..., heads, head size]."""
        biases = [torch.zeros_like(self.v_proj.bias) if p is self.k_proj else p.bias for p in projections]
        bias = torch.cat(biases) if len(biases) > 1 else biases[0]
        return functional.linear(x, weight, bias).unflatten(-1, (len(projections), self.heads, -1)).unbind(-3)

    def within(self, x: Tensor, weight: Tensor, packed: Packed, causal: bool, dropout: float) -> Tensor:
        query, key, value = self.project(x, weight, self.q_proj, self.k_proj, self.v_proj)
        return self.out_proj(attend(query, key, value, packed, packed, causal, dropout).flatten(1))

    def across(self, x: Tensor, weight: Tensor, packed: Packed, memory: Tensor, source: Packed, rate: float) -> Tensor:
        query = self.q_proj(x).unflatten(-1, (self.heads, -1))
        key, value = self.project(memory, weight, self.k_proj, self.v_proj)
        return self.out_proj(attend(query, key, value, packed, source, False, rate).flatten(1))


class Block(PackedBlock):
    """An encoder block, or with `decoder` a causal one that also attends to the encoder's output."""

    def __init__(self, hidden: int, heads: int, feed_forward: int, activation: str, decoder: bool) -> None:
        super().__init__()
        self.is_decoder = decoder
        self.activation = _ACTIVATIONS[activation]
        self.self_attn_layer_norm = Norm(hidden)
        self.self_attn = Attention(hidden, heads)
        if decoder:
            self.encoder_attn_layer_norm = Norm(hidden)
            self.encoder_attn = Attention(hidden, heads)
        self.final_layer_norm = Norm(hidden)
        self.fc1 = nn.Linear(hidden, feed_forward)
        self.fc2 = nn.Linear(feed_forward, hidden)

    def stacked(self) -> list[Tensor]:
        own = self.self_attn
        weights = [stacked_weights(own.q_proj, own.k_proj, own.v_proj)]
        if self.is_decoder:
            weights.append(stacked_weights(self.encoder_attn.k_proj, self.encoder_attn.v_proj))
        return weights

    def mask_widths(self) -> list[int]:
        return [self.fc1.out_features, *[self.fc1.in_features] * (2 + self.is_decoder)]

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
        branch = self.self_attn.within(self.self_attn_layer_norm(x), weights[0], packed, self.is_decoder, dropout)
        x = x + shared_dropout(branch, packed, dropout, scales[1])
        if memory is not None and source is not None:
            normed = self.encoder_attn_layer_norm(x)
            branch = self.encoder_attn.across(normed, weights[1], packed, memory, source, dropout)
            x = x + shared_dropout(branch, packed, dropout, scales[3])
        wide = shared_dropout(self.activation(self.fc1(self.final_layer_norm(x))), packed, dropout, scales[0])
        return x + shared_dropout(self.fc2(wide), packed, dropout, scales[2])

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        projections = self.encoder_attn.k_proj, self.encoder_attn.v_proj
        return self.encoder_attn.project(memory, stacked_weights(*projections), *projections)

    def step(self, x: Tensor, cache: Cache) -> Tensor:
        own, other, normed = self.self_attn, self.encoder_attn, self.self_attn_layer_norm(x)
        projected = (it(normed).unflatten(-1, (own.heads, -1)) for it in (own.q_proj, own.k_proj, own.v_proj))
        x = x + own.out_proj(cache.within(*projected))
        query = other.q_proj(self.encoder_attn_layer_norm(x)).unflatten(-1, (other.heads, -1))
        x = x + other.out_proj(cache.across(query))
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
        x = shared_dropout(x + self.embed_positions.weight[packed.positions], packed, dropout)
        for block in self.layers:
            x = block(x, packed, dropout, memory, source)
        return self.layer_norm(x)

    def step(self, x: Tensor, position: int, caches: Sequence[Cache]) -> Tensor:
        x = x + self.embed_positions.weight[position]
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, Block)
            x = block.step(x, cache)
        return self.layer_norm(x)
