"""Stand-ins with which a CPU can follow the fast paths."""

import numpy as np
import torch

from gapsum.model.batches.budget import StaticShape
from gapsum.model.batches.pair import TokenizedPair


def random_pairs(count, seed=0, masked=False):
    rng = np.random.default_rng(seed)
    sizes = [(rng.integers(2, 33), rng.integers(2, 17)) for _ in range(count)]
    return [
        TokenizedPair(
            *(rng.integers(1, 301, n) for n in (s, t)),
            np.arange(s // 8 * masked),
            rng.integers(1, 301, s // 8 * masked),
        )
        for s, t in sizes
    ]


def dense_attention(query, key, value, queries, keys, causal):
    """Reads only what the flash kernel reads: the boundaries."""
    rows, columns = (torch.arange(len(side), device=side.device) for side in (query, key))
    visible = (rows[:, None] >= queries.boundaries).sum(1)[:, None] == (columns[:, None] >= keys.boundaries).sum(1)
    visible = visible & (rows[:, None] >= columns) if causal else visible
    scores = torch.einsum("qhd,khd->hqk", query, key) * query.shape[-1] ** -0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value)


def shape_for(tokens, pairs):
    share = [sum(len(getattr(pair, side)) for pair in pairs) for side in ("source", "target", "masked_labels")]
    return StaticShape.for_rank_loads(tokens, [(*share, len(pairs))], 1, (32, 16))
