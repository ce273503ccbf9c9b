import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pretrain.gaps.example import Example
from pretrain.gaps.masking import Masker, MaskingObjective

WORD_STARTS = np.arange(2000) % 2 == 0


def example_of(lengths, priorities=None):
    priorities = np.arange(len(lengths)) if priorities is None else priorities
    tokens = np.arange(200, 200 + sum(lengths), dtype=np.int32)
    return Example(tokens, np.array(lengths, np.int32), {"ind-orig": np.array(priorities, float)})


def masked(example, seed=0, windowed=True, **objective):
    objective = MaskingObjective(**{"strategy": "ind-orig", "ratios": (0.3,)} | objective)
    return Masker(objective, WORD_STARTS)(example, windowed, np.random.default_rng(seed))


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=12),
    st.sampled_from([0.125, 0.25, 0.5, 1.0]),
    st.booleans(),
    st.integers(2, 40),
    st.integers(2, 20),
)
def test_masking_equals_a_plain_reading_of_the_method(sentences, ratio, windowed, input_tokens, target_tokens):
    lengths, priorities = zip(*sentences, strict=True)
    example = example_of(lengths, priorities)
    parts = [part.tolist() for part in np.split(example.tokens, np.cumsum(lengths)[:-1])]
    wanted = sorted(range(len(parts)), key=lambda i: (priorities[i], i), reverse=True)[
        : max(1, math.floor(len(parts) * ratio))
    ]
    gaps = list(wanted)
    while windowed and len(gaps) > 1 and sum(lengths[i] for i in gaps) >= target_tokens:
        gaps.pop()
    source = [token for i, part in enumerate(parts) for token in ([2] if i in gaps else part)]
    target = [token for i in sorted(gaps) for token in parts[i]]

    result = masked(example, windowed=windowed, ratios=(ratio,), input_tokens=input_tokens, target_tokens=target_tokens)
    assert result.pair.source.tolist() == [*source[: input_tokens - 1], 1]
    assert result.pair.target.tolist() == [*target[: target_tokens - 1], 1]
    assert (result.gaps, result.gaps_left_out) == (len(gaps), len(wanted) - len(gaps))
    assert result.cut_tokens == len(source[input_tokens - 1 :]) + len(target[target_tokens - 1 :])


def test_lead_takes_the_first_and_random_takes_any():
    example = example_of([1] * 10)
    assert masked(example, strategy="lead").pair.target.tolist() == [200, 201, 202, 1]
    taken = collections.Counter(
        t for seed in range(1000) for t in masked(example, seed, strategy="random").pair.target[:-1]
    )
    assert all(250 < taken[token] < 350 for token in range(200, 210))


def test_kept_gaps_stay_in_both_input_and_target():
    results = [masked(example_of([1] * 100), seed, ratios=(0.5,), kept_share=0.2).pair for seed in range(100)]
    assert all(pair.target[:-1].tolist() == list(range(250, 300)) for pair in results)
    assert np.mean([np.isin(pair.target[:-1], pair.source).mean() for pair in results]) == pytest.approx(0.2, abs=0.02)


def test_a_ratio_range_is_drawn_evenly():
    gaps = [masked(example_of([1] * 100), seed, ratios=(0.15, 0.45)).gaps for seed in range(1000)]
    assert (min(gaps), max(gaps)) == (15, 44)
    assert np.mean(gaps) == pytest.approx(29.5, abs=1)


def test_score_noise_has_the_given_spread():
    example = example_of([1, 1], [1.0, 1.04])
    upsets = np.mean([masked(example, seed, score_noise=0.04).pair.target[0] == 200 for seed in range(3000)])
    assert upsets == pytest.approx(0.5 * math.erfc(1 / math.hypot(1, 1.04) / math.sqrt(2)), abs=0.025)


def test_word_masking_takes_whole_words_of_the_other_sentences():
    example, fates = example_of([20] * 10), collections.Counter()
    for seed in range(400):
        plain, pair = (
            masked(example, seed, kept_share=0.5).pair,
            masked(example, seed, kept_share=0.5, word_mask_ratio=0.15).pair,
        )
        assert pair.masked_labels.tolist() == plain.source[pair.masked_positions].tolist()
        assert np.array_equal(
            np.delete(pair.source, pair.masked_positions), np.delete(plain.source, pair.masked_positions)
        )
        assert set(pair.masked_labels) <= set(range(200, 340))
        assert set(pair.masked_labels) == set(pair.masked_labels ^ 1)  # A word here is an even token and the next.
        for token, label in zip(pair.source[pair.masked_positions], pair.masked_labels, strict=True):
            fates["mask" if token == 3 else "same" if token == label else "random"] += 1
    assert fates.total() / (400 * 140) == pytest.approx(0.15, abs=0.01)
    assert [fates[fate] / fates.total() for fate in ("mask", "random", "same")] == pytest.approx(
        [0.8, 0.1, 0.1], abs=0.02
    )
