"""`PackedBlock` is the base of a family's Transformer block. It draws the dropout masks, compiles and checkpoints."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.ops.dropout import draw_masks, drop_features, feature_mask_shape, value_mask_shape
from gapsum.model.ops.linear import Projection, matmul_dtype

# These are a block's linear layers, prepared for one call, under names that the family chooses.
Projections = dict[str, Projection]

# With these, one kernel computes all gradients of a norm and of the sum before it, where two would read the same
# tensors. By default the compiler stops at 10 inputs, and at micro-batches just larger than those of 256 ranks.
_COMPILER_OPTIONS: dict[str, Any] = {
    "triton.mix_order_reduction_max_reads": 16,
    "triton.mix_order_reduction_non_strict_mode": True,
}


class DropoutMasks(NamedTuple):
    """A block's dropout masks are named after what they are applied to. Only a decoder's block has the last two."""

    activation: Tensor | None  # [examples, feed-forward width]
    feed_forward_output: Tensor | None  # [examples, hidden]
    self_attention_output: Tensor | None  # [examples, hidden]
    self_attention_values: Tensor | None  # [tokens, heads, 1]
    cross_attention_output: Tensor | None = None  # [examples, hidden]
    cross_attention_values: Tensor | None = None  # [source tokens, heads, 1]


class Residual(NamedTuple):
    """This is the residual stream, with the last sublayer's output as a `branch` that may still have to be added.

    Leaving that sum to the next sublayer lets one compiled kernel add and normalize, so the stream is read only once.
    """

    stream: Tensor  # [tokens, hidden], in fp32
    branch: Tensor | None = None  # [tokens, hidden]
    branch_mask: Tensor | None = None  # [examples, hidden], the branch's dropout

    def total(self, packed: PackedSequences) -> Tensor:
        """Return stream + dropout(branch)."""
        if self.branch is None:
            return self.stream
        return self.stream + drop_features(self.branch, packed, self.branch_mask)


class PackedBlock(nn.Module, ABC):
    """A block runs self-attention, then in a decoder cross-attention, and then the feed-forward network.

    A family defines these three sublayers, and each is compiled on its own. In their arguments, `packed` describes
    the tokens that pass through the block: the sources in the encoder, and the targets in the decoder.
    """

    # The block reads its layers' weights without calling those modules, so ZeRO must gather them all before it begins.
    needs_all_weights_gathered = True
    # If set, the block uses activation checkpointing.
    recompute = False

    def __init__(self, hidden: int, heads: int, feed_forward_width: int, is_decoder: bool) -> None:
        super().__init__()
        self.hidden = hidden
        self.heads = heads
        self.feed_forward_width = feed_forward_width
        self.is_decoder = is_decoder

    def forward(
        self,
        stream: Tensor,
        branch: Tensor | None,
        branch_mask: Tensor | None,
        packed: PackedSequences,
        dropout: float,
        encoder_states: Tensor | None,
        source: PackedSequences | None,
    ) -> Residual:
        """Run the block. Only a decoder's block gets `source` and `encoder_states`, which is [source tokens, hidden].

        The `Residual` is passed as its three fields. ZeRO-3 would not see tensors inside a tuple, and would free the
        weights too early.
        """
        residual = Residual(stream, branch, branch_mask)
        # The masks are drawn outside the compiled code, so that it can be compared with eager code on the same masks.
        masks = self._draw_masks(packed, source, dropout)
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(self._run_sublayers, residual, masks, packed, encoder_states, source, use_reentrant=False)
        return self._run_sublayers(residual, masks, packed, encoder_states, source)

    def _run_sublayers(
        self,
        residual: Residual,
        masks: DropoutMasks,
        packed: PackedSequences,
        encoder_states: Tensor | None,
        source: PackedSequences | None,
    ) -> Residual:
        projections = self.projections(packed, source)

        def run(sublayer: Callable[..., Residual], residual: Residual, *encoder_inputs: Any) -> Residual:
            if packed.compiled:
                sublayer = _compiled(sublayer)
            return sublayer(self, residual, projections, masks, packed, *encoder_inputs)

        # The sublayers are taken from the class, so that all its blocks share one compiled function for each.
        block_class = type(self)
        residual = run(block_class.self_attention, residual)
        if source is not None:
            residual = run(block_class.cross_attention, residual, encoder_states, source)
        return run(block_class.feed_forward, residual)

    def _draw_masks(self, packed: PackedSequences, source: PackedSequences | None, rate: float) -> DropoutMasks:
        activation = feature_mask_shape(packed, self.feed_forward_width)
        output = feature_mask_shape(packed, self.hidden)
        # The shapes are in the order of the fields of `DropoutMasks`.
        shapes = [activation, output, output, value_mask_shape(packed, self.heads)]
        if source is not None:
            shapes += [output, value_mask_shape(source, self.heads)]
        dtype = matmul_dtype(next(self.parameters()))
        return DropoutMasks(*draw_masks(shapes, rate, dtype, packed.tokens.device))

    @abstractmethod
    def projections(self, packed: PackedSequences, source: PackedSequences | None) -> Projections:
        """Prepare the linear layers that the sublayers call."""

    @abstractmethod
    def self_attention(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Attend within each example, causally in a decoder."""

    @abstractmethod
    def cross_attention(
        self,
        residual: Residual,
        projections: Projections,
        masks: DropoutMasks,
        packed: PackedSequences,
        encoder_states: Tensor,
        source: PackedSequences,
    ) -> Residual:
        """Attend from each target to the encoder's states of its source."""

    @abstractmethod
    def feed_forward(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Apply the feed-forward network to each token."""

    @abstractmethod
    def cross_attention_keys_and_values(self, encoder_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values that decoding caches, each [source tokens, heads, head size]."""

    def split_heads(self, x: Tensor) -> Tensor:
        """Turn [tokens, hidden] into [tokens, heads, head size]."""
        return x.unflatten(-1, (self.heads, -1))


def projection_for(packed: PackedSequences, *layers: nn.Linear) -> Projection:
    """Prepare linear layers that are applied together to all tokens of `packed`."""
    return Projection.of(*layers, tokens=len(packed.tokens), compiled=packed.compiled)


@functools.cache
def _compiled(sublayer: Callable[..., Residual]) -> Callable[..., Residual]:
    """Compile a sublayer for fixed shapes, since only batches of one `StaticShape` use the compiled code."""
    from torch._inductor import list_options

    known_options = set(list_options())  # They differ between torch's releases.
    options = {name: value for name, value in _COMPILER_OPTIONS.items() if name in known_options}
    return torch.compile(sublayer, dynamic=False, options=options)


def stop_fusing_norm_gradients() -> bool:
    """Make this process compile everything anew without the fusion of norm gradients. Return whether that was on."""
    from torch._inductor import config

    if not config.triton.mix_order_reduction:
        return False
    config.triton.mix_order_reduction = False
    torch.compiler.reset()
    return True


def enable_checkpointing(model: nn.Module) -> None:
    """Turn activation checkpointing on for every `PackedBlock` in the model."""
    for module in model.modules():
        if isinstance(module, PackedBlock):
            module.recompute = True
