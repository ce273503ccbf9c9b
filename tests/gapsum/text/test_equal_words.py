"""Texts that a reader takes for the same have the same words, wherever words are compared."""

import unicodedata

import pytest

from finetune.evaluation.analyses import Analyses
from finetune.evaluation.oracle import oracle
from finetune.evaluation.support.checker import Checker
from gapsum.text.rouge import rouge_f1
from gapsum.text.words import TEXT_END, count_dictionary_words, words, words_of_all
from pretrain.gaps.scoring import score_sentences

SAME = [
    ("tr", "IRMAK TAŞTI, İKİ KÖY ISLANDI", "ırmak taştı, iki köy ıslandı"),
    ("tr", "KAPI ACIK", "kapı acık"),
    ("az", unicodedata.normalize("NFD", "İKİ QIZ GƏLDİ"), "iki qız gəldi"),
    ("de", "In İzmir ist die STRASSE", "in izmir ist die Straße"),
    ("el", "Ο ΔΡΌΜΟΣ ΜΑΣ", "ο δρόμος μας"),
    ("en", "The Mid\xadland rail\u2060way o\u200bpened in 19\u200e05", "the Midland railway opened in 1905"),
    ("ar", "وصل الـــوزير \u200fاليوم", "وصل الوزير اليوم"),
    ("fa", "کتاب\u200cها را می\u200cخوانم", "کتابها را میخوانم"),
    ("hi", "क्\u200dषमा करें", "क्षमा करें"),
    ("ja", "葛\U000e0100飾区か\u3099好き❤\ufe0f", "葛飾区が好き"),
    ("vi", unicodedata.normalize("NFD", "Mưa lớn ≠ bão"), "mưa lớn ≠ bão"),
]


@pytest.mark.parametrize(("language", "first", "second"), SAME)
def test_equal_texts(language, first, second):
    assert words_of_all([first], language) == [*words(second, language), TEXT_END]
    assert set(rouge_f1(first, [second], language).values()) == {100}
    assert oracle(["x", first], second, 1, language) == [1]
    assert score_sentences([first, second], "ind-orig", language=language).tolist() == [1, 1]

    analyses = Analyses(language)
    analyses.add([first], None, second)
    measures = analyses.result()["predictions"]
    assert (measures["novel_1grams"], measures.get("absent_names", 0), measures.get("absent_numbers", 0)) == (0, 0, 0)
    (checked,) = Checker("words", language=language).check([(second, first)])
    assert checked["support"] == 1


@pytest.mark.parametrize(
    ("language", "first", "second"),
    [("tr", "sınır", "SİNİR"), ("fa", "بچه\u200cها می\u200cخوابند", "قیمت\u200cها می\u200cریزد")],
)
def test_other_words_stay_apart(language, first, second):
    assert rouge_f1(first, [second], language)["rouge1"] == 0


def test_dictionary_words_are_counted():
    assert count_dictionary_words("図書館の本、GPU 2台。") == 6
