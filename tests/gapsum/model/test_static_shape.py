"""Micro-batches of one static shape."""

import numpy as np
import pytest
from dense import random_pairs, shape_for
from hypothesis import given, settings
from hypothesis import strategies as st

from gapsum.model.batches.budget import MicroBatchBudget, StaticShape
from gapsum.model.batches.packing import packed_batches
from gapsum.training.tuning.benchmark import pairs_like_c4


@settings(deadline=None, max_examples=60)
@given(st.integers(1, 300), st.integers(300, 2000), st.booleans(), st.integers(0, 99))
def test_micro_batches_have_one_shape_and_hold_every_example_once(count, tokens, masked, seed):
    pairs = random_pairs(count, seed, masked)
    shape = shape_for(tokens, random_pairs(50, masked=masked))
    assert shape.source + shape.target <= tokens
    batches = packed_batches(pairs, MicroBatchBudget(tokens, shape), 0)
    found = [
        (source.tolist(), labels.tolist())
        for batch in batches
        for source, labels in zip(
            batch.source.tokens.split(batch.source.lengths), batch.labels.split(batch.target.lengths), strict=True
        )
        if labels[0] >= 0
    ]
    assert sorted(found) == sorted((pair.source.tolist(), pair.target.tolist()) for pair in pairs)
    for batch in batches:
        sizes = len(batch.source.tokens), len(batch.labels), len(batch.masked_labels)
        assert batch.static and sizes == (shape.source, shape.target, shape.masked)
        for side in (batch.source, batch.target):
            assert len(side.boundaries) == shape.examples + 1
            assert 0 < min(side.lengths) <= max(side.lengths) <= side.longest


@pytest.mark.parametrize(("examples", "passes"), [(32, 1), (128, 2), (1024, 11)])
def test_a_steady_share_takes_the_fewest_passes_and_little_padding(examples, passes):
    shares = [pairs_like_c4(examples, 200, seed) for seed in range(8)]
    sizes = [(sum(len(p.source) for p in pairs), sum(len(p.target) for p in pairs), 0, examples) for pairs in shares]
    shape = StaticShape.for_rank_loads(32_768, sizes, 8192 // examples, (512, 256))
    assert [len(list(shape.group(pairs))) for pairs in shares] == [passes] * 8
    assert passes * (shape.source + shape.target) < 1.03 * np.mean(sizes, axis=0)[:2].sum()


def test_more_ranks_get_a_wider_margin_since_any_of_them_can_hold_up_all():
    shares = np.random.default_rng(0).normal((6000, 4000, 0, 32), (300, 200, 0, 0), (2000, 4)).astype(int)
    alone, many = (StaticShape.for_rank_loads(32_768, shares, ranks, (512, 256)) for ranks in (1, 256))
    assert alone.source < many.source < 7500
    assert ((shares[:, 0] > many.source) | (shares[:, 1] > many.target)).mean() < 0.001


def test_a_budget_below_the_longest_example_has_no_shape():
    assert StaticShape.for_rank_loads(700, [(6000, 4000, 0, 32)], 1, (512, 256)) is None
