"""T5 and BART over packed batches, with the layers of the transformers model.

Only attention on a GPU sees padding. As in the original T5, one dropout mask serves all positions of an example.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gapsum.model.batches.packing import Packed, PackedBatch
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.model.ops.dropout import shared_dropout
from gapsum.model.ops.main_grad import look_up, main_grad_of
from gapsum.model.ops.projection import project
from gapsum.model.stock.attending import Attending, attending
from gapsum.model.stock.network import BigBirdNetwork, StockNetwork


def _embedded(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    if main_grad_of(embedding.weight) is None:  # ZeRO-3 gathers a weight only while its module is called.
        return embedding(tokens)
    return look_up(tokens, embedding.weight, embedding.padding_idx) * getattr(embedding, "embed_scale", 1.0)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return project(x, layer)[0]


class _Head(nn.Module):
    """A module of its own, so that ZeRO-3 has the table gathered for the loss."""

    def __init__(self, table: nn.Parameter) -> None:
        super().__init__()
        self.table = table

    def forward(
        self, states: Tensor, batch: PackedBatch, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return (batch.objective or summed_loss)(states, self.table, batch.labels, smoothing, bias)


class UnpaddedNetwork(StockNetwork):
    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(model, label_smoothing)
        self.head, self._recomputes = _Head(model.lm_head.weight), False

    def recompute_blocks(self) -> None:
        self._recomputes = True

    @abstractmethod
    def _stack(self, stack: Any, packed: Packed, memory: Tensor | None, across: Attending | None) -> Tensor:
        """The encoder's or, with its output as `memory`, the decoder's."""

    def encode(self, source: Packed) -> Tensor:
        return self._stack(self.model.get_encoder(), source, None, None)

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        memory, across = self.memory_of(batch.source), attending(batch.target.facing_source(), batch.source)
        states = self._stack(self.model.get_decoder(), batch.target, memory, across)
        if getattr(self.model.config, "scale_decoder_outputs", False):
            states = states * states.shape[-1] ** -0.5
        bias = self.model.final_logits_bias[0] if hasattr(self.model, "final_logits_bias") else None
        return self.head(states, batch, self._smoothing * self.training, bias)

    def _through(self, blocks: Iterable[nn.Module], compute: Callable[..., Tensor], x: Tensor, *given: Any) -> Tensor:
        if self._recomputes and torch.is_grad_enabled():
            compute = functools.partial(checkpoint, compute, use_reentrant=False)
        for block in blocks:
            x = compute(block, x, *given)
        return x


class T5Network(UnpaddedNetwork):
    def _stack(self, stack: Any, packed: Packed, memory: Tensor | None, across: Attending | None) -> Tensor:
        rate, longest = self.model.config.dropout_rate * self.training, packed.longest
        bias = stack.block[0].layer[0].SelfAttention.compute_bias(longest, longest, packed.tokens.device)
        within = attending(packed, packed, memory is not None, bias)
        # The residual stream grows beyond what bf16 holds exactly.
        x = shared_dropout(_embedded(stack.embed_tokens, packed.tokens).float(), packed, rate)
        x = self._through(stack.block, self._block, x, within, memory, across, rate)
        return shared_dropout(stack.final_layer_norm(x), packed, rate)

    @staticmethod
    def _block(
        block: Any, x: Tensor, within: Attending, memory: Tensor | None, across: Attending | None, rate: float
    ) -> Tensor:
        def attended(own: Any, attend: Attending, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            mixed = attend(query, key, value, own.n_heads, 1.0, rate)
            return shared_dropout(_linear(own.o, mixed), packed, rate)

        packed, (first, *_, last) = within.queries, block.layer
        own = first.SelfAttention
        x = x + attended(own, within, *project(first.layer_norm(x), own.q, own.k, own.v))
        if across and memory is not None:
            cross, normed = block.layer[1].EncDecAttention, block.layer[1].layer_norm(x)
            x = x + attended(cross, across, _linear(cross.q, normed), *project(memory, cross.k, cross.v))
        dense, normed = last.DenseReluDense, last.layer_norm(x)
        if hasattr(dense, "wi"):
            wide = dense.act(_linear(dense.wi, normed))
        else:
            gate, up = project(normed, dense.wi_0, dense.wi_1)
            wide = dense.act(gate) * up
        return x + shared_dropout(_linear(dense.wo, shared_dropout(wide, packed, rate)), packed, rate)


class BartNetwork(UnpaddedNetwork):
    """BART norms after each branch. mBART norms before, and once more at the end."""

    def _stack(self, stack: Any, packed: Packed, memory: Tensor | None, across: Attending | None) -> Tensor:
        positions = stack.embed_positions(packed.tokens.new_empty(1, packed.longest))[0]
        x = stack.layernorm_embedding(_embedded(stack.embed_tokens, packed.tokens) + positions[packed.positions])
        x = shared_dropout(x, packed, stack.dropout * self.training)
        within, norms_before = attending(packed, packed, memory is not None), hasattr(stack, "layer_norm")
        x = self._through(stack.layers, self._block, x, within, memory, across, norms_before)
        return stack.layer_norm(x) if norms_before else x

    @staticmethod
    def _block(
        block: Any, x: Tensor, within: Attending, memory: Tensor | None, across: Attending | None, norms_before: bool
    ) -> Tensor:
        packed, training = within.queries, block.training

        def with_branch(x: Tensor, norm: nn.Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
            x = x + shared_dropout(branch(norm(x) if norms_before else x), packed, block.dropout * training)
            return x if norms_before else norm(x)

        def attended(own: Any, attend: Attending, keys: Tensor | None, x: Tensor) -> Tensor:
            if keys is None:  # In the order in which their weights lie in memory.
                key, value, query = project(x, own.k_proj, own.v_proj, own.q_proj)
            else:
                (key, value), query = project(keys, own.k_proj, own.v_proj), _linear(own.q_proj, x)
            mixed = attend(query, key, value, own.num_heads, own.scaling, own.dropout * training)
            return _linear(own.out_proj, mixed)

        def feed_forward(x: Tensor) -> Tensor:
            wide = block.activation_fn(_linear(block.fc1, x))
            return _linear(block.fc2, shared_dropout(wide, packed, block.activation_dropout * training))

        x = with_branch(x, block.self_attn_layer_norm, functools.partial(attended, block.self_attn, within, None))
        if across:
            to_source = functools.partial(attended, block.encoder_attn, across, memory)
            x = with_branch(x, block.encoder_attn_layer_norm, to_source)
        return with_branch(x, block.final_layer_norm, feed_forward)


def network_of(model: Any, label_smoothing: float = 0.0) -> StockNetwork:
    kinds = {
        "t5": T5Network,
        "mt5": T5Network,
        "bart": BartNetwork,
        "mbart": BartNetwork,
        "bigbird_pegasus": BigBirdNetwork,
    }
    return kinds.get(model.config.model_type, StockNetwork)(model, label_smoothing)
