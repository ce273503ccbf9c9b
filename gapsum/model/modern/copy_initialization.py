"""This initialization lets a new model copy from its source at once. From random weights, it learns that only late.

The weights are set by hand to form an induction head, in two steps:

1. The first encoder block attends one position back, and adds that previous token to each position's state.
2. The last decoder block looks for the source position whose previous token is the one that the decoder has just
   written, and passes that position's own token on to the logits.
"""

import torch
from torch import Tensor

from gapsum.model.modern.blocks import ModernAttention, RMSNorm, rotary_embedding
from gapsum.model.packed.network import PackedNetwork

# These are the root mean squares of what is added to the residual stream.
_EMBEDDING_RMS = 2.25
_COPIED_TOKEN_RMS = 3.0
_OTHER_BRANCHES_RMS = 0.5
# All embeddings have the same value in dimension 0, which gives scores that depend on position alone. That dimension
# holds this fraction of an embedding's squared length.
_CONSTANT_FRACTION = 0.2
# These set how sharp the encoder's attention, the decoder's attention and the logits are.
_POSITION_SCORE = 7.0
_MATCH_SCALE = 1.5
_LOGIT_SCALE = 2.8


@torch.no_grad()
def initialize_for_copying(network: PackedNetwork) -> None:
    """Overwrite some weights of a newly initialized modern network, so that it copies from its source."""
    hidden = network.architecture.hidden
    network.embedding.normal_(std=_EMBEDDING_RMS / hidden**0.5)
    network.embedding[:, 0] = _EMBEDDING_RMS * (_CONSTANT_FRACTION / (1 - _CONSTANT_FRACTION)) ** 0.5
    for name, module in network.named_modules():
        if ".post_" in name:
            _set_gain(module, _OTHER_BRANCHES_RMS)

    # This matrix picks a token's embedding out of a state, without the constant dimension.
    select_token = torch.eye(hidden)
    select_token[0, 0] = 0
    # The previous token is stored in the same dimensions, but rolled, so that it does not look like the token itself.
    store_as_previous = torch.cat([select_token[:1], select_token[1:].roll(hidden // 2, 0)])
    _attend_to_previous_token(network, select_token, store_as_previous)
    _copy_token_after_match(network, select_token, store_as_previous)


def _attend_to_previous_token(network: PackedNetwork, select_token: Tensor, store_as_previous: Tensor) -> None:
    """Make the first encoder block add the previous token to each position."""
    hidden, heads = network.architecture.hidden, network.architecture.encoder_heads
    head_size = hidden // heads
    # All tokens get the same query, and the same key, which is that query rotated by one position. The score is then
    # Σ cos(frequency * (distance - 1)), which is highest for the previous token.
    rotations = rotary_embedding(torch.arange(2), head_size).flatten(2)  # [cosines and sines, 2 positions, head size]
    cosines, sines = rotations[..., head_size // 2 :]
    query, key = torch.cat([cosines, sines], 1).repeat(1, heads) * (_POSITION_SCORE * head_size**0.5) ** 0.5
    read_constant = torch.eye(hidden)[0] / (_CONSTANT_FRACTION * hidden) ** 0.5

    block = network.encoder.layers[0]
    _set_attention(
        block.self_attn,
        query=query.outer(read_constant),
        key=key.outer(read_constant),
        value=select_token,
        output=store_as_previous,
    )
    _set_gain(block.post_self_attn_layernorm, _EMBEDDING_RMS)


def _copy_token_after_match(network: PackedNetwork, select_token: Tensor, store_as_previous: Tensor) -> None:
    """Make the last decoder block fetch the source token that follows its own, and make the logits predict that."""
    hidden = network.architecture.hidden
    # The copied token is written, and the logits are read, with every other dimension negated. Otherwise the token
    # that was just written, which is in the stream too, would be the likeliest.
    signs = 1 - 2 * (torch.arange(hidden) % 2)

    block = network.decoder.layers[-1]
    _set_attention(
        block.cross_attn,
        query=_MATCH_SCALE * select_token,
        key=_MATCH_SCALE * store_as_previous.T,
        value=select_token,
        output=signs * select_token,
    )
    _set_gain(block.post_cross_attn_layernorm, _COPIED_TOKEN_RMS)

    final_norm = network.decoder.norm
    final_norm.weight.copy_(signs * _LOGIT_SCALE / hidden**0.5 - 1)
    # The constant dimension gets a gain of zero. Otherwise it would be trained as each token's bias, and would vary.
    final_norm.weight[0] = -1


def _set_gain(norm: RMSNorm, gain: float) -> None:
    norm.weight.fill_(gain - 1)


def _set_attention(attention: ModernAttention, *, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
    attention.q_proj.weight.copy_(query)
    attention.k_proj.weight.copy_(key)
    attention.v_proj.weight.copy_(value)
    attention.o_proj.weight.copy_(output)
