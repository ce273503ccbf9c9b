import gzip
import json
import random

import brute_force
import numba
import prose
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import words
from pretrain.gaps.command import select_gaps
from pretrain.gaps.compiled import compiled
from pretrain.gaps.example import SCORED_STRATEGIES, gap_count, rank_order
from pretrain.gaps.scoring import score_sentences


def documents(vocabulary):
    """So few words make ties, repeats and sentences without words common."""
    return st.lists(st.lists(st.sampled_from(vocabulary.split()), max_size=8).map(" ".join), max_size=9)


def test_gap_count_is_exact():
    for percent in range(1, 101):
        for count in [*range(300), 10**6, 10**7 - 1]:
            assert gap_count(count, percent / 100) == min(count, max(1, count * percent // 100))


def test_the_later_sentence_wins_a_tie():
    assert rank_order([0.5, 0.7, 0.5, 0.1] * 10).tolist()[:12] == [*range(37, 0, -4), 38, 36]


@pytest.mark.parametrize("strategy", SCORED_STRATEGIES)
@settings(deadline=None)
@given(documents("the The cat dog, sat ! Мир мир 中文 文 é"), st.booleans())
def test_priorities_equal_a_brute_force(strategy, sentences, drop):
    expected = brute_force.priorities(
        sentences, strategy, lambda text: [word for word in words(text) if not (drop and word == "the")]
    )
    assert score_sentences(sentences, strategy, drop).tolist() == expected


@pytest.mark.parametrize("strategy", SCORED_STRATEGIES)
def test_a_long_document_equals_a_brute_force(strategy):
    rng = random.Random(1)
    sentences = [prose.sentence(rng) for _ in range(45)]
    assert score_sentences(sentences, strategy).tolist() == brute_force.priorities(sentences, strategy)


@settings(deadline=None, max_examples=50)
@given(documents("a b B c, it's 42 -"))
def test_rouge_score_agrees_on_orig(sentences):
    scorer = RougeScorer(["rouge1"])

    def judged(chosen):
        rest = (sentence for number, sentence in enumerate(sentences) if number not in chosen)
        return scorer.score(" ".join(rest), " ".join(sentences[number] for number in chosen))["rouge1"].fmeasure

    numbers = range(len(sentences))
    assert score_sentences(sentences, "ind-orig").tolist() == pytest.approx([judged([number]) for number in numbers])
    chosen = []
    for taken in rank_order(score_sentences(sentences, "seq-orig")):
        assert taken == max((round(judged([*chosen, n]), 9), n) for n in numbers if n not in chosen)[1]
        chosen.append(taken)


def test_stop_words_can_match():
    assert all(words(word) == [word] for word in STOP_WORDS)


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])

    def double(number):
        return 2 * number

    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert compiled(double)(21) == 42


@pytest.mark.realdata
def test_choices_equal_those_of_the_original_code(real_data):
    cases = 0
    with gzip.open(real_data / "gap_selection.jsonl.gz") as lines:
        for record in map(json.loads, lines):
            for strategy, by_ratio in record["expected"].items():
                for ratio, expected in by_ratio.items():
                    assert select_gaps(record["sentences"], strategy, float(ratio)) == expected
                    cases += 1
    assert cases == 2083
