import collections
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import TINY, flags, losses

from gapsum.cli import main
from pretrain.gaps.example import Example
from pretrain.gaps.masking import Masker, MaskingObjective
from tokenizer.ids import MASK_SENTENCE, UNKNOWN

RANKS = {"▁the": 1, ",": 2, "s": 3, "<n>": 4, "▁of": 5, "▁plan": 400, "▁gas": 900, "▁pipe": 2000, "▁713": 2500}
PIECES = ["▁x"] * 3000
for piece, rank in RANKS.items():
    PIECES[UNKNOWN + rank] = piece


def masked(sentences, **objective):
    tokens = np.array([UNKNOWN + RANKS[piece] for sentence in sentences for piece in sentence], np.int32)
    example = Example(tokens, np.array([len(sentence) for sentence in sentences], np.int32), {})
    masker = Masker(
        MaskingObjective(strategy="key-phrase", ratios=(1.0,), **objective), np.ones(len(PIECES), bool), PIECES
    )
    pair = masker(example, True, np.random.default_rng(0)).pair
    gaps = masker.choose_gaps([example], [True], [np.random.default_rng(0)])
    assert masker.sizes(gaps).tolist() == [[len(pair.source), len(pair.target)]]
    return [
        ["<mask>" if it == MASK_SENTENCE else PIECES[it] for it in side[:-1]] for side in (pair.source, pair.target)
    ]


@pytest.mark.parametrize(
    ("sentences", "phrase"),
    [
        (["▁the ▁gas ▁pipe s , ▁of ▁the"], "▁gas ▁pipe s"),
        (["▁the ▁plan ▁of ▁the ▁pipe ▁gas"], "▁pipe ▁gas"),
        (["▁the ▁pipe <n>", "▁pipe ▁the"], "▁pipe"),
        (["▁713 ▁713 ▁of ▁plan"], "▁plan"),
        (["▁the"], "▁the"),
    ],
)
def test_the_phrase_is_whole_rare_words_of_one_sentence(sentences, phrase):
    source, target = masked([sentence.split() for sentence in sentences])
    assert target == phrase.split()
    assert " ".join(source) == " ".join(sentences).replace(phrase, "<mask>", 1)


WORDS = st.sampled_from(["▁the", "▁of", "▁plan", "▁gas", "▁pipe"])


@given(st.lists(st.lists(WORDS, min_size=1, max_size=9), min_size=1, max_size=5), st.integers(1, 5))
def test_no_phrase_scores_higher(sentences, most):
    words = [word for sentence in sentences for word in sentence]
    counts, owner = collections.Counter(words), [n for n, sentence in enumerate(sentences) for _ in sentence]

    def score(start, end):
        rarity = {word: min(max(math.log(RANKS[word] / 150), 0), 3) for word in counts}
        return sum(rarity[words[n]] * min(counts[words[n]], 3) / (1 + n / 40) - 0.3 for n in range(start, end))

    spans = [(a, b + 1) for a in range(len(words)) for b in range(a, a + most) if owner[b : b + 1] == [owner[a]]]
    source, target = masked(sentences, phrase_words=most)
    chosen = source.index("<mask>"), source.index("<mask>") + len(target)
    assert chosen in spans
    assert score(*chosen) == pytest.approx(max(score(*span) for span in spans))
    assert masked(sentences, phrase_words=most, kept_share=1.0) == [words, target]


def test_any_shards_train_on_key_phrases(small_shards, tmp_path):
    settings = flags(**TINY, out=tmp_path, steps=1, strategy="key-phrase", phrase_words=2)
    assert main(["pretrain", str(small_shards), *settings]) == 0
    assert losses(tmp_path, "gaps") == [TINY["batch_size"]]
