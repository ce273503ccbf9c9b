"""Pre-norm Transformer blocks over packed tokens. Tensor names are those of transformers' PEGASUS."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gapsum.model.attention import attend
from gapsum.model.loss import compute_type
from gapsum.model.packing import Packed

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swish": functional.silu,
}


class _ScaleByExample(torch.autograd.Function):
    """x * scale[example], without keeping the expanded scale for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, example: Tensor) -> Tensor:
        ctx.save_for_backward(scale, example)
        return scale.index_select(0, example).mul_(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        scale, example = ctx.saved_tensors
        return scale.index_select(0, example).mul_(gradient), None, None


def shared_dropout(x: Tensor, packed: Packed, rate: float, scale: Tensor | None = None) -> Tensor:
    """Dropout with one mask for all positions of an example, as in the original PEGASUS. `scale` is such a mask."""
    if not rate:
        return x
    if scale is None:
        scale = functional.dropout(x.new_ones(len(packed.boundaries) - 1, x.shape[-1]), rate)
    if packed.compiled:  # The compiler fuses the look-up into its neighbours.
        return x * scale[packed.example]
    return _ScaleByExample.apply(x, scale, packed.example)


class _Stacked(torch.autograd.Function):
    """Matrices that follow each other in memory, as one matrix."""

    @staticmethod
    def forward(ctx: Any, *matrices: Tensor) -> Tensor:
        ctx.count, (rows, columns) = len(matrices), matrices[0].shape
        return matrices[0].detach().as_strided((ctx.count * rows, columns), (columns, 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.chunk(ctx.count)


def stacked_weights(*projections: nn.Linear) -> Tensor:
    """Without a copy where the weights are neighbours in a flat buffer, as the engines keep them."""
    weights = [projection.weight for projection in projections]
    first = weights[0]
    neighbours = all(
        weight.untyped_storage() is first.untyped_storage()
        and weight.storage_offset() == first.storage_offset() + index * first.numel()
        for index, weight in enumerate(weights)
    )
    return _Stacked.apply(*weights) if neighbours else torch.cat(weights)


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


class Block(nn.Module):
    """An encoder block, or with `decoder` a causal one that also attends to the encoder's output."""

    # ZeRO-3 must gather the block's weights together, as `Attention.project` reads them outside their modules.
    gathered_whole = True

    def __init__(self, hidden: int, heads: int, feed_forward: int, activation: str, decoder: bool) -> None:
        super().__init__()
        self.is_decoder = decoder
        self.recompute = False
        self.activation = _ACTIVATIONS[activation]
        self.self_attn_layer_norm = Norm(hidden)
        self.self_attn = Attention(hidden, heads)
        if decoder:
            self.encoder_attn_layer_norm = Norm(hidden)
            self.encoder_attn = Attention(hidden, heads)
        self.final_layer_norm = Norm(hidden)
        self.fc1 = nn.Linear(hidden, feed_forward)
        self.fc2 = nn.Linear(feed_forward, hidden)

    def forward(
        self, x: Tensor, packed: Packed, dropout: float, memory: Tensor | None, source: Packed | None
    ) -> Tensor:
        own = self.self_attn
        weights = [stacked_weights(own.q_proj, own.k_proj, own.v_proj)]
        if self.is_decoder:
            weights.append(stacked_weights(self.encoder_attn.k_proj, self.encoder_attn.v_proj))
        # Drawn outside the compiled code, so that it can be held to the plain result with the same masks.
        masks = self._masks(x, packed, dropout) if packed.static and dropout else None
        compute = _compiled() if packed.compiled else Block._compute
        given = self, x, weights, masks, packed, dropout, memory, source
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(compute, *given, use_reentrant=False)
        return compute(*given)

    def _mask_widths(self) -> list[int]:
        return [self.fc1.out_features, *[self.fc1.in_features] * (2 + self.is_decoder)]

    def _masks(self, x: Tensor, packed: Packed, dropout: float) -> Tensor:
        ones = x.new_ones(len(packed.boundaries) - 1, sum(self._mask_widths()), dtype=compute_type(self.fc1.weight))
        return functional.dropout(ones, dropout)

    def _compute(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        masks: Tensor | None,
        packed: Packed,
        dropout: float,
        memory: Tensor | None,
        source: Packed | None,
    ) -> Tensor:
        scales = [None] * 4 if masks is None else masks.split(self._mask_widths(), dim=1)
        branch = self.self_attn.within(self.self_attn_layer_norm(x), weights[0], packed, self.is_decoder, dropout)
        x = x + shared_dropout(branch, packed, dropout, scales[1])
        if memory is not None and source is not None:
            normed = self.encoder_attn_layer_norm(x)
            branch = self.encoder_attn.across(normed, weights[1], packed, memory, source, dropout)
            x = x + shared_dropout(branch, packed, dropout, scales[3])
        wide = shared_dropout(self.activation(self.fc1(self.final_layer_norm(x))), packed, dropout, scales[0])
        return x + shared_dropout(self.fc2(wide), packed, dropout, scales[2])


def initialize_linears(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)


def hold_frozen_weights_as_buffers(model: nn.Module) -> None:
    """So that checkpoints hold them, and ZeRO leaves them alone."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data)


def recompute_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Block):
            module.recompute = True


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    """All blocks of a kind share a graph, and only batches of one static shape come here."""
    return torch.compile(Block._compute, dynamic=False)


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
