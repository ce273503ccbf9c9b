import collections

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.shards.data_order import DataOrder


def examples(order, step, share):
    return [(s.source, index) for s in order.stretches(step, share) for index in range(s.start, s.start + s.count)]


def stream(order, steps, batch):
    return [example for step in range(1, steps + 1) for example in examples(order, step, range(batch))]


@given(
    st.lists(st.tuples(st.integers(1, 90), st.floats(0.1, 5)), min_size=1, max_size=3),
    st.integers(1, 40),
    st.integers(0, 9),
)
def test_every_example_comes_once_in_each_epoch_of_its_source(sources, batch, seed):
    sizes, weights = zip(*sources, strict=True)
    taken = stream(DataOrder(sizes, weights, batch, seed), 12, batch)
    assert len(taken) == 12 * batch
    for source, size in enumerate(sizes):
        own = [index for which, index in taken if which == source]
        assert len(own) == pytest.approx(len(taken) * weights[source] / sum(weights), abs=2)
        for start in range(0, len(own), size):
            epoch = own[start : start + size]
            assert len(set(epoch) & set(range(size))) == len(epoch)


@settings(deadline=None, max_examples=50)
@given(st.integers(1, 50), st.integers(1, 7), st.integers(1, 10**6))
def test_the_ranks_shares_make_up_the_batch(batch, ranks, step):
    order = DataOrder([77, 1_500_000_000], [1, 2], batch, 0)
    shares = [range(batch * rank // ranks, batch * (rank + 1) // ranks) for rank in range(ranks)]
    assert [example for share in shares for example in examples(order, step, share)] == examples(
        order, step, range(batch)
    )


def test_epochs_and_seeds_have_their_own_orders():
    first, second = (stream(DataOrder([1000], [1], 1000, seed), 2, 1000) for seed in (0, 1))
    assert len({tuple(first[:1000]), tuple(first[1000:]), tuple(second[:1000])}) == 3


def test_a_batch_comes_from_all_over_the_corpus():
    tenths = collections.Counter(
        index // 10**6 for _, index in examples(DataOrder([10**7], [1], 8192, 0), 1, range(8192))
    )
    assert all(400 < tenths[tenth] < 1250 for tenth in range(10))
