"""These are the pre-norm Transformer blocks and stacks of PEGASUS. The tensors have transformers' names.

Each sublayer computes x + dropout(f(norm(x))). It returns the two terms as a `Residual`, and the next one adds them.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.ops.attention import attend
from gapsum.model.ops.dropout import drop_features, drop_values, shared_dropout
from gapsum.model.packed.decoding import KVCache
from gapsum.model.packed.layers import DropoutMasks, PackedBlock, Projections, Residual, projection_for

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swish": functional.silu,
}


class Fp32LayerNorm(nn.LayerNorm):
    """This norm computes in the dtype of the residual stream, which stays fp32 when the weights are in bf16."""

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight.to(input.dtype), self.bias.to(input.dtype)
        return functional.layer_norm(input, self.normalized_shape, weight, bias)


class PegasusAttention(nn.Module):
    """This module only holds the four linear layers of an attention. The block applies them."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.q_proj = nn.Linear(hidden, hidden)
        self.k_proj = nn.Linear(hidden, hidden)
        self.v_proj = nn.Linear(hidden, hidden)
        self.out_proj = nn.Linear(hidden, hidden)
        # A key bias cancels in the softmax. It is frozen, since Adafactor would amplify its gradient's rounding noise.
        del self.k_proj.bias
        self.k_proj.register_buffer("bias", torch.zeros(hidden))


class PegasusBlock(PackedBlock):
    """This is an encoder's block, or with `decoder` a causal one that also attends to the encoder's states."""

    def __init__(self, hidden: int, heads: int, feed_forward: int, activation: str, decoder: bool) -> None:
        super().__init__(hidden, heads, feed_forward, decoder)
        self.activation = _ACTIVATIONS[activation]
        self.self_attn_layer_norm = Fp32LayerNorm(hidden)
        self.self_attn = PegasusAttention(hidden)
        if decoder:
            self.encoder_attn_layer_norm = Fp32LayerNorm(hidden)
            self.encoder_attn = PegasusAttention(hidden)
        self.final_layer_norm = Fp32LayerNorm(hidden)
        self.fc1 = nn.Linear(hidden, feed_forward)
        self.fc2 = nn.Linear(feed_forward, hidden)

    def projections(self, packed: PackedSequences, source: PackedSequences | None) -> Projections:
        """Prepare the linear layers that the sublayers call."""
        self_attn = self.self_attn
        projections = {
            "self_qkv": projection_for(packed, self_attn.q_proj, self_attn.k_proj, self_attn.v_proj),
            "self_out": projection_for(packed, self_attn.out_proj),
            "fc1": projection_for(packed, self.fc1),
            "fc2": projection_for(packed, self.fc2),
        }
        if source is not None:
            cross_attn = self.encoder_attn
            projections["cross_q"] = projection_for(packed, cross_attn.q_proj)
            projections["cross_kv"] = projection_for(source, cross_attn.k_proj, cross_attn.v_proj)
            projections["cross_out"] = projection_for(packed, cross_attn.out_proj)
        return projections

    def self_attention(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Attend within each example, causally in a decoder."""
        x = residual.total(packed)  # [tokens, hidden]
        qkv = projections["self_qkv"](self.self_attn_layer_norm(x))
        query, key, value = map(self.split_heads, qkv)  # each [tokens, heads, head size]
        value = drop_values(value, masks.self_attention_values)
        attended = attend(query, key, value, packed, packed, causal=self.is_decoder)
        (branch,) = projections["self_out"](attended.flatten(1))
        return Residual(x, branch, masks.self_attention_output)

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
        x = residual.total(packed)
        (query,) = map(self.split_heads, projections["cross_q"](self.encoder_attn_layer_norm(x)))
        key, value = map(self.split_heads, projections["cross_kv"](encoder_states))
        value = drop_values(value, masks.cross_attention_values)
        attended = attend(query, key, value, packed, source, causal=False)
        (branch,) = projections["cross_out"](attended.flatten(1))
        return Residual(x, branch, masks.cross_attention_output)

    def feed_forward(
        self, residual: Residual, projections: Projections, masks: DropoutMasks, packed: PackedSequences
    ) -> Residual:
        """Apply the feed-forward network to each token."""
        x = residual.total(packed)
        (inner,) = projections["fc1"](self.final_layer_norm(x))  # [tokens, feed-forward width]
        inner = drop_features(self.activation(inner), packed, masks.activation)
        (branch,) = projections["fc2"](inner)
        return Residual(x, branch, masks.feed_forward_output)

    def cross_attention_keys_and_values(self, encoder_states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and the values that decoding caches, each [source tokens, heads, head size]."""
        keys = self.split_heads(self.encoder_attn.k_proj(encoder_states))
        values = self.split_heads(self.encoder_attn.v_proj(encoder_states))
        return keys, values

    def step(self, x: Tensor, cache: KVCache) -> Tensor:
        """Run a decoder's block on the newest token of each beam, [beams, hidden]."""
        normed = self.self_attn_layer_norm(x)
        query = self.split_heads(self.self_attn.q_proj(normed))
        key = self.split_heads(self.self_attn.k_proj(normed))
        value = self.split_heads(self.self_attn.v_proj(normed))
        x = x + self.self_attn.out_proj(cache.self_attention(query, key, value))

        query = self.split_heads(self.encoder_attn.q_proj(self.encoder_attn_layer_norm(x)))
        x = x + self.encoder_attn.out_proj(cache.cross_attention(query))

        return x + self.fc2(self.activation(self.fc1(self.final_layer_norm(x))))


def initialize_linears(model: nn.Module) -> None:
    """Give every linear layer of the model Xavier-uniform weights and zero biases."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            nn.init.zeros_(module.bias)


def sinusoids(positions: int, hidden: int) -> Tensor:
    """Return the position embeddings, [positions, hidden], laid out as in transformers so that exports agree.

    The row of position p holds sin(p / 10000^(2i / hidden)) for each i, followed by the cosines.
    """
    frequencies = 10000 ** (-torch.arange(0, hidden, 2, dtype=torch.float64) / hidden)
    angles = torch.arange(positions, dtype=torch.float64)[:, None] * frequencies
    return torch.cat([angles.sin(), angles[:, : hidden // 2].cos()], dim=1).float()


class SinusoidalPositions(nn.Module):
    """These embeddings are not trained. They are stored with the weights, since a pretrained model may have its own."""

    weight: Tensor

    def __init__(self, positions: int, hidden: int) -> None:
        super().__init__()
        self.register_buffer("weight", sinusoids(positions, hidden))


class PegasusStack(nn.Module):
    """A stack is the encoder or the decoder. It adds the positions, runs the blocks, and applies a final norm."""

    def __init__(self, blocks: list[PegasusBlock], hidden: int, positions: int) -> None:
        super().__init__()
        self.embed_positions = SinusoidalPositions(positions, hidden)
        self.layers = nn.ModuleList(blocks)
        self.layer_norm = Fp32LayerNorm(hidden)

    def forward(
        self,
        embedded: Tensor,
        packed: PackedSequences,
        dropout: float,
        encoder_states: Tensor | None = None,
        source: PackedSequences | None = None,
    ) -> Tensor:
        """Turn the tokens' embeddings into their states, both [tokens, hidden]. Only a decoder gets the last two."""
        residual = Residual(shared_dropout(embedded + self.embed_positions.weight[packed.positions], packed, dropout))
        for block in self.layers:
            residual = block(*residual, packed, dropout, encoder_states, source)
        return self.layer_norm(residual.total(packed))

    def step(self, embedded: Tensor, position: int, caches: Sequence[KVCache]) -> Tensor:
        """Run the decoder on the newest token of each beam, [beams, hidden]."""
        x = embedded + self.embed_positions.weight[position]
        for block, cache in zip(self.layers, caches, strict=True):
            assert isinstance(block, PegasusBlock)
            x = block.step(x, cache)
        return self.layer_norm(x)
