"""First weights with which a new model learns to copy from its source at once. From random ones it does so late.

The first encoder block adds the token before to each position. The last decoder block looks for the position whose
token before is the one that it has just written, and passes that position's own token on to the logits.
"""

import torch

from gapsum.model.modern.blocks import RMSNorm, rotation_at
from gapsum.model.packed.network import PackedNetwork

# The sizes of what is added to the residual stream, as root mean squares.
_TOKEN, _COPIED, _OTHER_BRANCHES = 2.25, 3.0, 0.5
# Of a token's squared length, in its first dimension. All have the same there, for scores by position alone.
_CONSTANT_SHARE = 0.2
# How sharp the two attentions and the logits are.
_POSITION_SCORE, _MATCH_SCALE, _LOGIT_SCALE = 7.0, 1.5, 2.8


@torch.no_grad()
def start_copying(model: PackedNetwork) -> None:
    hidden, heads = model.shape.hidden, model.shape.encoder_heads
    model.embedding.normal_(std=_TOKEN / hidden**0.5)
    model.embedding[:, 0] = _TOKEN * (_CONSTANT_SHARE / (1 - _CONSTANT_SHARE)) ** 0.5
    for name, module in model.named_modules():
        if ".post_" in name:
            _set_gain(module, _OTHER_BRANCHES)
    token = torch.eye(hidden)
    token[0, 0] = 0
    # Where the token before is kept: in the same dimensions, shifted, so that it does not look like the token itself.
    before = torch.cat([token[:1], token[1:].roll(hidden // 2, 0)])

    first, size = model.encoder.layers[0], hidden // heads
    # With equal queries, and keys that are turned one position on, the score is Σ cos(angle * (distance - 1)).
    cosines, sines = rotation_at(torch.arange(2), size).flatten(2)[..., size // 2 :]
    query, key = torch.cat([cosines, sines], 1).repeat(1, heads) * (_POSITION_SCORE * size**0.5) ** 0.5
    constant = torch.eye(hidden)[0] / (_CONSTANT_SHARE * hidden) ** 0.5
    _set_attention(first.self_attn, query.outer(constant), key.outer(constant), token, before)
    _set_gain(first.post_self_attn_layernorm, _TOKEN)

    # The logits read every other dimension negated, or the token that was just written would be the likeliest.
    last, signs = model.decoder.layers[-1], 1 - 2 * (torch.arange(hidden) % 2)
    _set_attention(last.cross_attn, _MATCH_SCALE * token, _MATCH_SCALE * before.T, token, signs * token)
    _set_gain(last.post_cross_attn_layernorm, _COPIED)
    model.decoder.norm.weight.copy_(signs * _LOGIT_SCALE / hidden**0.5 - 1)
    model.decoder.norm.weight[0] = -1  # Or the constant would serve as each token's bias, and not stay one.


def _set_gain(norm: RMSNorm, gain: float) -> None:
    norm.weight.fill_(gain - 1)


def _set_attention(attention: torch.nn.Module, *matrices: torch.Tensor) -> None:
    """Those of the queries, keys, values and output."""
    for weights, matrix in zip(attention.parameters(), matrices, strict=True):
        weights.copy_(matrix)
