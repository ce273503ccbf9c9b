"""What the blocks of all packed networks share: their dropout masks, compiling and recomputing."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gapsum.model.batches.packing import Packed
from gapsum.model.ops.autocast import compute_type
from gapsum.model.ops.dropout import draw_masks, drop_features, feature_mask_shape, value_mask_shape
from gapsum.model.ops.projection import Projection

# A block's projections, by names of its own choice.
Projections = dict[str, Projection]

# With these, one kernel computes all gradients of a norm and of the sum before it, where two would read the same
# tensors. By default the compiler stops at 10 inputs, and at micro-batches just larger than those of 256 ranks.
_COMPILER_OPTIONS: dict[str, Any] = {
    "triton.mix_order_reduction_max_reads": 16,
    "triton.mix_order_reduction_non_strict_mode": True,
}


class Masks(NamedTuple):
    """A block's dropout masks, by what they are applied to. Only a decoder's block has the last two."""

    activation: Tensor | None
    feed_forward: Tensor | None
    self_attention: Tensor | None
    own_values: Tensor | None
    cross_attention: Tensor | None = None
    source_values: Tensor | None = None


class Residual(NamedTuple):
    """The residual stream, whose latest branch may still have to be added.

    Leaving that to the next sublayer lets one kernel add and normalize, so the stream is read once and not twice.
    """

    stream: Tensor
    branch: Tensor | None = None
    mask: Tensor | None = None  # the branch's dropout

    def total(self, packed: Packed) -> Tensor:
        return self.stream if self.branch is None else self.stream + drop_features(self.branch, packed, self.mask)


class PackedBlock(nn.Module, ABC):
    """A family defines the three sublayers. Each is compiled on its own, and gives the residual for the next."""

    # The block reads its layers' weights outside their modules, so all must have been gathered when it begins.
    gathered_whole = True
    recompute = False

    def __init__(self, hidden: int, heads: int, feed_forward: int, is_decoder: bool) -> None:
        super().__init__()
        self.hidden, self.heads, self.wide, self.is_decoder = hidden, heads, feed_forward, is_decoder

    def forward(
        self,
        stream: Tensor,
        branch: Tensor | None,
        branch_mask: Tensor | None,
        packed: Packed,
        dropout: float,
        memory: Tensor | None,
        source: Packed | None,
    ) -> Residual:
        """A decoder's block gets the encoder's output as `memory`.

        The `Residual` comes in its parts. ZeRO-3 would not see tensors inside a tuple, and free the weights too early.
        """
        # The masks are drawn outside the compiled code, so that it can be held to the plain result with the same ones.
        masks = self._masks(packed, source, dropout)
        arguments = Residual(stream, branch, branch_mask), masks, packed, memory, source
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._sublayers, *arguments, use_reentrant=False)
        return self._sublayers(*arguments)

    def _sublayers(
        self, residual: Residual, masks: Masks, packed: Packed, memory: Tensor | None, source: Packed | None
    ) -> Residual:
        def run(sublayer: Callable[..., Residual], residual: Residual, *more: Any) -> Residual:
            sublayer = _compiled(sublayer) if packed.compiled else sublayer
            return sublayer(self, residual, projections, masks, packed, *more)

        family, projections = type(self), self.projections(packed, source)
        residual = run(family.self_attention, residual)
        if source is not None:
            residual = run(family.cross_attention, residual, memory, source)
        return run(family.feed_forward, residual)

    def _masks(self, packed: Packed, source: Packed | None, rate: float) -> Masks:
        branch = feature_mask_shape(packed, self.hidden)
        shapes = [feature_mask_shape(packed, self.wide), branch, branch, value_mask_shape(packed, self.heads)]
        if source is not None:
            shapes += [branch, value_mask_shape(source, self.heads)]
        any_weight = next(self.parameters())
        return Masks(*draw_masks(shapes, rate, compute_type(any_weight), packed.tokens.device))

    @abstractmethod
    def projections(self, packed: Packed, source: Packed | None) -> Projections:
        """Prepare the linear layers that the sublayers use."""

    @abstractmethod
    def self_attention(
        self, residual: Residual, projections: Projections, masks: Masks, packed: Packed
    ) -> Residual: ...

    @abstractmethod
    def cross_attention(
        self, residual: Residual, projections: Projections, masks: Masks, packed: Packed, memory: Tensor, source: Packed
    ) -> Residual: ...

    @abstractmethod
    def feed_forward(self, residual: Residual, projections: Projections, masks: Masks, packed: Packed) -> Residual: ...

    @abstractmethod
    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Return those of a decoder's attention to the source, each [tokens, heads, head size]."""

    def split_heads(self, x: Tensor) -> Tensor:
        """Turn [tokens, hidden] into [tokens, heads, head size]."""
        return x.unflatten(-1, (self.heads, -1))


def projection_for(side: Packed, *layers: nn.Linear) -> Projection:
    """Prepare layers that read all tokens of the source or of the target."""
    return Projection.of(*layers, tokens=len(side.tokens), compiled=side.compiled)


@functools.cache
def _compiled(sublayer: Callable[..., Residual]) -> Callable[..., Residual]:
    """All blocks of a kind share a graph, and only batches of one static shape come here."""
    from torch._inductor import list_options

    known = set(list_options())  # They differ between torch's releases.
    options = {name: value for name, value in _COMPILER_OPTIONS.items() if name in known}
    return torch.compile(sublayer, dynamic=False, options=options)


def stop_fusing_norm_gradients() -> bool:
    """Make this process compile everything anew without that fusion. Return whether it was in use."""
    from torch._inductor import config

    if not config.triton.mix_order_reduction:
        return False
    config.triton.mix_order_reduction = False
    torch.compiler.reset()
    return True


def recompute_blocks(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PackedBlock):
            module.recompute = True
