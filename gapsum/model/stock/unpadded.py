"""These forward passes run T5 and BART on packed batches, with the layers of the transformers model.

Only attention on a GPU sees padding, and the loss is the chunked one. As in the original T5, one dropout mask serves
all positions of an example. Decoding still goes through transformers' own forward pass.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gapsum.model.batches.packing import PackedBatch, PackedSequences
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.model.ops.dropout import shared_dropout
from gapsum.model.ops.linear import project
from gapsum.model.ops.main_grad import embedding_lookup, main_grad_of
from gapsum.model.stock.attention import PreparedAttention, prepare_attention
from gapsum.model.stock.network import BigBirdNetwork, StockNetwork


def embed(embedding: nn.Embedding, tokens: Tensor) -> Tensor:
    """Return the tokens' embeddings, [tokens, hidden], whose gradient goes to the `main_grad` if there is one."""
    if main_grad_of(embedding.weight) is None:  # ZeRO-3 gathers a weight only while its module is called.
        return embedding(tokens)
    return embedding_lookup(tokens, embedding.weight, embedding.padding_idx) * getattr(embedding, "embed_scale", 1.0)


def linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """Return the layer's output. Its weight's gradient goes to the `main_grad` if there is one."""
    (output,) = project(x, layer)
    return output


class LossHead(nn.Module):
    """This computes the loss in a module that holds the LM head's weight, so that ZeRO-3 gathers that weight for it."""

    def __init__(self, lm_head_weight: nn.Parameter) -> None:
        super().__init__()
        self.table = lm_head_weight  # This name is in the state dict.

    def forward(
        self, states: Tensor, batch: PackedBatch, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if batch.custom_loss is not None:
            return batch.custom_loss(states, self.table, batch.labels, smoothing, bias)
        return summed_loss(states, self.table, batch.labels, smoothing, bias)


class UnpaddedNetwork(StockNetwork):
    """This network replaces the forward pass of a transformers model. A subclass runs one stack of its kind."""

    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(model, label_smoothing)
        self.head = LossHead(model.lm_head.weight)
        self._uses_checkpointing = False

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each label without a gradient."""
        encoder_states = self.encode_with_chunking(batch.source)
        cross_attention = prepare_attention(batch.target.as_cross_attention_queries(), batch.source)
        states = self._run_stack(self.model.get_decoder(), batch.target, encoder_states, cross_attention)
        if getattr(self.model.config, "scale_decoder_outputs", False):
            states = states * states.shape[-1] ** -0.5
        bias = self.model.final_logits_bias[0] if hasattr(self.model, "final_logits_bias") else None
        return self.head(states, batch, self._active_smoothing, bias)

    def encode(self, source: PackedSequences) -> Tensor:
        """Run the encoder on each whole example, and return [source tokens, hidden]."""
        return self._run_stack(self.model.get_encoder(), source, encoder_states=None, cross_attention=None)

    @abstractmethod
    def _run_stack(
        self,
        stack: Any,
        packed: PackedSequences,
        encoder_states: Tensor | None,
        cross_attention: PreparedAttention | None,
    ) -> Tensor:
        """Embed the tokens and run a stack on them, which gives [tokens, hidden]. Only a decoder gets the last two."""

    def enable_checkpointing(self) -> None:
        """Turn activation checkpointing on."""
        self._uses_checkpointing = True

    def _run_blocks(
        self, run_block: Callable[..., Tensor], blocks: Iterable[nn.Module], x: Tensor, *args: Any
    ) -> Tensor:
        """Pass `x` through `run_block(block, x, *args)` for each block, with activation checkpointing if it is on."""
        if self._uses_checkpointing and torch.is_grad_enabled():
            run_block = functools.partial(checkpoint, run_block, use_reentrant=False)
        for block in blocks:
            x = run_block(block, x, *args)
        return x


class T5Network(UnpaddedNetwork):
    """T5 is pre-norm. Its positions are a bias on the scores of self-attention, which all blocks of a stack share."""

    def _run_stack(
        self,
        stack: Any,
        packed: PackedSequences,
        encoder_states: Tensor | None,
        cross_attention: PreparedAttention | None,
    ) -> Tensor:
        dropout = self.model.config.dropout_rate if self.training else 0.0
        first_attention = stack.block[0].layer[0].SelfAttention
        position_bias = first_attention.compute_bias(packed.longest, packed.longest, packed.tokens.device)
        self_attention = prepare_attention(packed, packed, causal=encoder_states is not None, bias=position_bias)
        # The residual stream is in fp32, since it grows beyond what bf16 holds exactly.
        x = shared_dropout(embed(stack.embed_tokens, packed.tokens).float(), packed, dropout)
        x = self._run_blocks(self._run_block, stack.block, x, self_attention, encoder_states, cross_attention, dropout)
        return shared_dropout(stack.final_layer_norm(x), packed, dropout)

    @staticmethod
    def _run_block(
        block: Any,
        x: Tensor,
        self_attention: PreparedAttention,
        encoder_states: Tensor | None,
        cross_attention: PreparedAttention | None,
        dropout: float,
    ) -> Tensor:
        packed = self_attention.queries

        def attend_to_self(sublayer: Any, x: Tensor) -> Tensor:
            attention = sublayer.SelfAttention
            query, key, value = project(sublayer.layer_norm(x), attention.q, attention.k, attention.v)
            attended = self_attention(query, key, value, attention.n_heads, scale=1.0, dropout=dropout)
            return linear(attention.o, attended)

        def attend_to_source(sublayer: Any, x: Tensor) -> Tensor:
            assert cross_attention is not None and encoder_states is not None
            attention = sublayer.EncDecAttention
            query = linear(attention.q, sublayer.layer_norm(x))
            key, value = project(encoder_states, attention.k, attention.v)
            attended = cross_attention(query, key, value, attention.n_heads, scale=1.0, dropout=dropout)
            return linear(attention.o, attended)

        def feed_forward(sublayer: Any, x: Tensor) -> Tensor:
            dense = sublayer.DenseReluDense
            if hasattr(dense, "wi"):
                inner = dense.act(linear(dense.wi, sublayer.layer_norm(x)))
            else:  # From version 1.1 on, the feed-forward network is gated.
                gate, up = project(sublayer.layer_norm(x), dense.wi_0, dense.wi_1)
                inner = dense.act(gate) * up
            return linear(dense.wo, shared_dropout(inner, packed, dropout))

        x = x + shared_dropout(attend_to_self(block.layer[0], x), packed, dropout)
        if cross_attention is not None:
            x = x + shared_dropout(attend_to_source(block.layer[1], x), packed, dropout)
        return x + shared_dropout(feed_forward(block.layer[-1], x), packed, dropout)


class BartNetwork(UnpaddedNetwork):
    """BART normalizes after each sublayer. mBART normalizes before each, and once more at the end of a stack."""

    def _run_stack(
        self,
        stack: Any,
        packed: PackedSequences,
        encoder_states: Tensor | None,
        cross_attention: PreparedAttention | None,
    ) -> Tensor:
        # This module reads only the shape of its input.
        positions = stack.embed_positions(packed.tokens.new_empty(1, packed.longest))[0]  # [longest, hidden]
        x = stack.layernorm_embedding(embed(stack.embed_tokens, packed.tokens) + positions[packed.positions])
        x = shared_dropout(x, packed, stack.dropout if self.training else 0.0)
        self_attention = prepare_attention(packed, packed, causal=encoder_states is not None)
        pre_norm = hasattr(stack, "layer_norm")
        x = self._run_blocks(
            self._run_block, stack.layers, x, self_attention, encoder_states, cross_attention, pre_norm
        )
        return stack.layer_norm(x) if pre_norm else x

    @staticmethod
    def _run_block(
        block: Any,
        x: Tensor,
        self_attention: PreparedAttention,
        encoder_states: Tensor | None,
        cross_attention: PreparedAttention | None,
        pre_norm: bool,
    ) -> Tensor:
        packed = self_attention.queries

        def if_training(dropout: float) -> float:
            return dropout if block.training else 0.0

        def attend_to_self(x: Tensor) -> Tensor:
            attention = block.self_attn
            # The weights lie in memory in this order, so they are stacked without a copy.
            key, value, query = project(x, attention.k_proj, attention.v_proj, attention.q_proj)
            dropout = if_training(attention.dropout)
            attended = self_attention(query, key, value, attention.num_heads, attention.scaling, dropout)
            return linear(attention.out_proj, attended)

        def attend_to_source(x: Tensor) -> Tensor:
            assert cross_attention is not None and encoder_states is not None
            attention = block.encoder_attn
            key, value = project(encoder_states, attention.k_proj, attention.v_proj)
            query = linear(attention.q_proj, x)
            dropout = if_training(attention.dropout)
            attended = cross_attention(query, key, value, attention.num_heads, attention.scaling, dropout)
            return linear(attention.out_proj, attended)

        def feed_forward(x: Tensor) -> Tensor:
            inner = block.activation_fn(linear(block.fc1, x))
            return linear(block.fc2, shared_dropout(inner, packed, if_training(block.activation_dropout)))

        def add_sublayer(x: Tensor, sublayer: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
            dropout = if_training(block.dropout)
            if pre_norm:
                return x + shared_dropout(sublayer(norm(x)), packed, dropout)
            return norm(x + shared_dropout(sublayer(x), packed, dropout))

        x = add_sublayer(x, attend_to_self, block.self_attn_layer_norm)
        if cross_attention is not None:
            x = add_sublayer(x, attend_to_source, block.encoder_attn_layer_norm)
        return add_sublayer(x, feed_forward, block.final_layer_norm)


_NETWORK_CLASSES = {
    "t5": T5Network,
    "mt5": T5Network,
    "bart": BartNetwork,
    "mbart": BartNetwork,
    "bigbird_pegasus": BigBirdNetwork,
}


def wrap_transformers_model(model: Any, label_smoothing: float = 0.0) -> StockNetwork:
    """Wrap a transformers model in the network that suits its type."""
    network_class = _NETWORK_CLASSES.get(model.config.model_type, StockNetwork)
    return network_class(model, label_smoothing)
