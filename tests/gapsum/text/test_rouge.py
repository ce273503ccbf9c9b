import gzip
import json
import random
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from gapsum.text.rouge import ROUGE_TYPES, rouge, split_summary

JUDGE = RougeScorer(ROUGE_TYPES, use_stemmer=True)
ENGLISH = ["the", "The", "cats", "cat's", "running", "runs", "“dying”", "—", "U.S.", "3,000", "£5", "a_b", "\n", "\n"]


def ours(prediction, *references, **options):
    return rouge(prediction.split("\n"), [reference.split("\n") for reference in references], **options)


def judged(prediction, *references):
    scores = JUDGE.score_multi(references, prediction)
    return [tuple(scores[kind]) for kind in ROUGE_TYPES]


texts = st.lists(st.sampled_from(ENGLISH), max_size=25).map(" ".join) | st.text(st.characters(max_codepoint=127))


@settings(max_examples=200, deadline=None)
@given(texts, st.lists(texts, min_size=1, max_size=3))
def test_precision_recall_and_f1_equal_rouge_scores(prediction, references):
    assert ours(prediction, *references) == judged(prediction, *references)


def test_ties_between_subsequences_fall_as_in_rouge_score():
    rng = random.Random(0)
    for _ in range(1500):
        alphabet = "abcdef"[: rng.randint(2, 6)] + "\n"
        prediction, reference = (" ".join(rng.choices(alphabet, k=rng.randint(0, 24))) for _ in range(2))
        assert ours(prediction, reference) == judged(prediction, reference)


def test_sentences_longer_than_a_machine_word():
    rng = random.Random(1)
    prediction, reference = ("\n".join(" ".join(rng.choices("abcdefgh", k=90)) for _ in range(2)) for _ in range(2))
    assert ours(prediction, reference) == judged(prediction, reference)


@pytest.mark.parametrize("name", ["José Müller", "İlkay", "Straße", "Путин", "北京", "2½ ﬁlms", "Jose\u0301"])
def test_english_with_a_foreign_name_equals_rouge_score(name):
    prediction, reference = f"It’s said that {name} left the café.", f"{name} has left the club after “years”."
    assert ours(prediction, reference) == judged(prediction, reference)


@pytest.mark.parametrize(
    ("prediction", "reference", "rouge1"),
    [
        ("Кошка спит дома", "кошка спит дома", 1),
        ("Кошка спит", "Собака спит", 0.5),
        ("猫在睡觉", "狗在睡觉", 0.75),
        ("बिल्ली सो रही है", "कुत्ता सो रहा है", 0.5),
        ("Bär", "Bör", 0),
        ("Der Bär war in dem Wald und er sah uns", "Der Bör war in dem Wald und er sah uns", 0.9),
        ("café", unicodedata.normalize("NFD", "CAFÉ"), 1),
        ("Новый iPhone вышел", "iPhone", 0.5),
    ],
)
def test_other_languages_are_compared_by_whole_words(prediction, reference, rouge1):
    for language in ("en", "de"):
        assert ours(prediction, reference, language=language)[0].f1 == pytest.approx(rouge1)


def test_only_english_is_stemmed():
    assert ours("Autos", "Auto")[0].f1 == 1
    assert ours("Autos", "Auto", language="de")[0].f1 == 0


def test_limited_scores_equal_those_of_a_prediction_cut_by_hand():
    prediction = "x a b\nc d e f\ng"
    assert ours(prediction, "a b c\nd e", limited=True) == judged("x a b\nc d", "a b c\nd e")
    assert [score.recall for score in ours(prediction, "e f", "a b c y", limited=True)] == [0.75, 2 / 3, 0.75, 0.75]


def test_a_text_is_split_only_where_it_has_no_line_breaks():
    assert split_summary("Dr. Li came. She left.\n") == ["Dr. Li came.", "She left."]
    assert split_summary("One came. Two left.\n\nThree") == ["One came. Two left.", "Three"]
    assert split_summary(" \n") == []


@pytest.mark.realdata
def test_real_news_equals_rouge_score(real_data):
    with gzip.open(real_data / "xsum/test.jsonl.gz") as file:
        records = [json.loads(line) for line in file]
    pairs = [("\n".join(split_summary(record["document"][:400])), record["summary"]) for record in records]
    # A few of the articles are Welsh.
    pairs = [pair for pair in pairs if not "".join(pair).isascii() and " the " in " ".join(pair)]
    assert len(pairs) > 50
    for pair in pairs:
        assert ours(*pair) == judged(*pair)


@pytest.mark.parametrize("mark", ["<q>", "<n>", " <n> "])
def test_presumms_and_pegasuss_marks_end_sentences(mark):
    prediction = "trains resume on friday\nthe bridge was repaired overnight\nfares stay the same"
    reference = "the bridge has been repaired\nfares will not change\ntrains resume friday"
    wanted = JUDGE.score(reference, prediction)
    predicted, referred = (split_summary(text.replace("\n", mark)) for text in (prediction, reference))
    assert rouge(predicted, [referred]) == [pytest.approx(tuple(wanted[kind])) for kind in ROUGE_TYPES]


@pytest.mark.parametrize("language", ["th", "en"])
def test_thai_is_compared_by_its_words(language):
    gold, swimming = "ราคาทองคำเพิ่มขึ้นในตลาดโลกวันนี้", "นักเรียนชนะการแข่งขันว่ายน้ำที่เชียงใหม่"
    assert [score.f1 for score in rouge([gold], [[swimming]], language)] == [0] * 4
    assert rouge(["ราคาทองคำ"], [["ราคาข้าว"]], language)[0].f1 == 0.5  # The price of gold, and of rice.
