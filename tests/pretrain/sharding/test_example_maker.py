import gzip
import itertools
import json
import random
import string

import brute_force
import numpy as np
import prose
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_pieces import google_like_model

from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import spaced_sentences, split_sentences
from pretrain.gaps.example import SCORED_STRATEGIES
from pretrain.gaps.scoring import score_sentences
from pretrain.sharding.examples.maker import ExampleMaker
from pretrain.sharding.examples.word_cache import WordCache
from pretrain.sharding.examples.word_keys import SENTENCE_END, cut_keys
from tokenizer.tokenizer import Tokenizer

TEXTS = prose.documents(300)
CHINESE = "猫吃鱼。天黑了！猫爱鱼。鱼怕猫？"
ODD = 'aB1 \n\r\t.?"“”。猫鱼é\u0301\u00a0\u200b\ufeff\u2028\u3000\x00\x1f▁ﬁ´🙂'


def train(texts, size=500, **options):
    lines = (line for text in texts for line in text.split("\n"))
    return Tokenizer(google_like_model(lines, size, **options))


@pytest.fixture(scope="module")
def tokenizer():
    return train([*TEXTS, *CHINESE, *ODD.replace("\0", "")])


@pytest.fixture(scope="module")
def whole(tokenizer):
    return maker(tokenizer, 0)


def maker(tokenizer, window, drop_stop_words=False):
    return ExampleMaker(
        tokenizer, window=window, language="en", strategies=SCORED_STRATEGIES, drop_stop_words=drop_stop_words
    )


def joined(examples):
    return [token for example in examples for token in example.tokens.tolist()]


def sentences_of(example, tokenizer):
    return [tokenizer.decode(ids).strip() for ids in np.split(example.tokens, np.cumsum(example.sentence_lengths)[:-1])]


def plain(examples):
    return [
        (e.tokens.tolist(), e.sentence_lengths.tolist(), {name: row.tolist() for name, row in e.priorities.items()})
        for e in examples
    ]


def without_leading_breaks(ids, tokenizer):
    return list(itertools.dropwhile(lambda token: token == tokenizer.line_break, ids))


@pytest.mark.parametrize("window", [0, 2, 9, 40, 512])
def test_windows_fit_lose_nothing_and_are_scored_alone(tokenizer, window):
    texts = [*TEXTS[:25], CHINESE * 3, "ba " * 700, "猫鱼" * 400, "A.B.C.Da ba.Ko\n\n\nLa"]
    for text, examples in zip(texts, maker(tokenizer, window).make(texts), strict=True):
        assert tokenizer.decode(joined(examples)) == tokenizer.decode(tokenizer.encode(text))
        assert window or len(examples) == 1
        for example in examples:
            assert example.tokens.dtype == example.sentence_lengths.dtype == np.int32
            assert example.sentence_lengths.min() >= 1
            assert example.sentence_lengths.sum() == len(example.tokens) < (window or np.inf)
            sentences = sentences_of(example, tokenizer)
            for strategy, row in example.priorities.items():
                assert row.tolist() == brute_force.priorities(sentences, strategy)


def test_sentences_are_those_of_select(tokenizer):
    texts = [*TEXTS[:50], "猫吃鱼。天黑了。猫爱鱼。"]
    for text, examples in zip(texts, maker(tokenizer, 100).make(texts), strict=True):
        assert [sentence for e in examples for sentence in sentences_of(e, tokenizer)] == split_sentences(text)
        assert joined(examples) == tokenizer.encode(text)
        assert all(example.tokens[0] != tokenizer.line_break for example in examples)


@pytest.mark.parametrize(("count", "sizes"), [(10, [10]), (11, [5, 6]), (21, [7, 7, 7]), (30, [10, 10, 10])])
def test_windows_are_few_and_even(tokenizer, count, sizes):
    line = "Ba ko la.\n"
    (examples,) = maker(tokenizer, 10 * len(tokenizer.encode(line)) + 1).make([line * count])
    assert sorted(len(example.sentence_lengths) for example in examples) == sizes


def test_a_long_sentence_is_divided_between_words_into_several_parts_a_window(tokenizer):
    text = " ".join(prose.sentence(random.Random(seed))[:-1].lower() for seed in range(100))
    (examples,) = maker(tokenizer, 128).make([text])
    assert " ".join(part for example in examples for part in sentences_of(example, tokenizer)) == text
    assert min(len(example.sentence_lengths) for example in examples) >= 3


def test_text_without_tokens_is_left_out(tokenizer, whole):
    *empty, (example,), last = whole.make(["", " \n ", "\u200b\n\u200b", "\ufeff\nBa.\n\u200b\nKo.", ""])
    assert empty == [[], [], []] and last == [] and whole.make([]) == [] and whole.make([""]) == [[]]
    assert example.sentence_lengths.tolist() == [len(tokenizer.encode(text)) for text in ("Ba.\n\n", "Ko.")]


def test_stop_words_leave_the_scores_but_not_the_text(tokenizer):
    text = "The ba.\nThe ko.\nBa la."
    ((example,),) = maker(tokenizer, 0, drop_stop_words=True).make([text])
    assert example.priorities["ind-orig"].tolist() == [0.5, 0, 0.5]
    assert example.tokens.tolist() == tokenizer.encode(text)


@settings(deadline=None, max_examples=300, derandomize=True)
@given(st.lists(st.text(st.sampled_from(ODD), max_size=30), max_size=4))
def test_odd_text_gives_the_tokenizers_ids_whatever_stands_around_it(tokenizer, whole, texts):
    for text, examples in zip(texts, whole.make(texts), strict=True):
        assert joined(examples) == without_leading_breaks(tokenizer.encode(text.lstrip()), tokenizer)
        assert plain(examples) == plain(whole.make([text])[0])


@pytest.mark.parametrize("capacity", [2, 256])
def test_a_full_cache_changes_nothing_and_does_not_grow(tokenizer, capacity):
    small, large = maker(tokenizer, 64), maker(tokenizer, 64)
    small._cache = WordCache(tokenizer, False, capacity)
    texts = [*TEXTS[:60], "ba" * 5000, " ".join(TEXTS)]
    assert [plain(small.make([text])[0]) for text in texts] == list(map(plain, large.make(texts)))
    assert len(small._cache._slots) == 2 * capacity


def test_long_words_with_one_code_are_told_apart(tokenizer):
    one, other = "b", "k"
    for _ in range(10):  # Thue and Morse's pair, which no polynomial modulo 2**64 separates.
        one, other = one + other, other + one
    text = np.frombuffer(f"{one} {other}".encode() + bytes([SENTENCE_END]), np.uint8)
    assert len(set(cut_keys(text, np.array([0, 1]), True, True, False)[2])) == 1
    made = maker(tokenizer, 0).make([one, other, one])
    assert list(map(joined, made)) == tokenizer.encode_batch([one, other, one])


def test_a_failed_call_leaves_the_cache_sound(tokenizer, monkeypatch):
    made = maker(tokenizer, 0)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(tokenizer, "encode_batch", lambda texts: 1 / 0)
        made.make(TEXTS[:1])
    assert joined(made.make(TEXTS[:2])[0]) == tokenizer.encode(TEXTS[0])


@pytest.mark.parametrize(
    "options",
    [{"split_by_whitespace": False}, {"add_dummy_prefix": False}, {"model_type": "bpe"}, {"user_defined_symbols": []}],
    ids=str,
)
def test_other_vocabularies(options):
    other = train(TEXTS, **options)
    for text, examples in zip(TEXTS[:30], maker(other, 0).make(TEXTS[:30]), strict=True):
        assert joined(examples) == [token for sentence in spaced_sentences(text) for token in other.encode(sentence)]


MARKED = "Xan said,Xan’s well-known (said). “Said” said—x:\n\nq? Q! said... é, 1, said\u200c, said'  said;\r\nx"


@pytest.mark.parametrize(
    ("corpus", "symbols", "added_tokens", "is_cut"),
    [
        (MARKED + string.ascii_letters, [], [], True),
        (MARKED + string.ascii_letters, ["id,"], [], False),
        (MARKED + string.ascii_letters, [], ["said"], False),
        ("", [], [], False),
    ],
    ids=["usual", "a piece spans a mark", "an added token", "unknown letters and marks"],
)
def test_words_are_cached_apart_from_marks_only_where_the_ids_stay_the_same(corpus, symbols, added_tokens, is_cut):
    texts = [text.replace("Q", "").replace("!", "") for text in TEXTS[:100]]
    trained = train([*texts, corpus + '"' * bool(corpus)], 300, user_defined_symbols=["<n>", *symbols])
    other = Tokenizer(trained._model, added_tokens)
    made = maker(other, 0)
    assert made._cache._at_marks == is_cut
    ((example,),) = made.make([MARKED])
    assert example.tokens.tolist() == other.encode(MARKED)
    assert example.priorities["ind-orig"].tolist() == score_sentences(split_sentences(MARKED), "ind-orig").tolist()


def test_a_piece_that_spans_a_sentence_end_adds_no_space():
    text = "猫吃鱼。“天黑了。”"
    other = train([*TEXTS, *text], user_defined_symbols=["<n>", "。“"])
    ((example,),) = maker(other, 0).make([text])
    assert sentences_of(example, other) == ["猫吃鱼。", "“天黑了。”"]
    assert other.decode(example.tokens) == text


def test_a_whole_document_of_100_000_sentences_is_ordered_fully(whole):
    rng = random.Random(0)
    ((example,),) = whole.make(["\n".join(rng.choices([prose.sentence(rng) for _ in range(3000)], k=100_000))])
    for strategy in ("seq-orig", "seq-uniq"):
        assert np.array_equal(np.sort(example.priorities[strategy]), np.arange(1, 100_001))


@pytest.mark.parametrize("wrong", [{"window": 1}, {"language": "xx"}, {"strategies": ["lead"]}])
def test_wrong_settings_are_refused(tokenizer, wrong):
    with pytest.raises(GapsumError):
        ExampleMaker(tokenizer, **{"window": 0, "language": "en", "strategies": [], "drop_stop_words": False} | wrong)


@pytest.mark.realdata
def test_real_text_gives_the_tokenizers_ids(real_data):
    texts = []
    for name in ("c4_en_train", "news_allsides-00"):
        with gzip.open(real_data / "unlabelled" / f"{name}.jsonl.gz") as lines:
            texts += [json.loads(line)["text"].strip() for line in itertools.islice(lines, 400)]
    real = train(texts[::4], 3000)
    differing = 0
    for expected, examples in zip(real.encode_batch(texts), maker(real, 512).make(texts), strict=True):
        ids = joined(examples)
        assert real.decode(ids) == real.decode(expected)
        differing += sorted(ids) != sorted(expected)  # A tie gives the same pieces in another order, as in "....".
    assert differing <= len(texts) // 100
