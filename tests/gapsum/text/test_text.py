import random
import unicodedata

import prose
import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.tokenizers import DefaultTokenizer

from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import TEXT_END, check_language, spaced_sentences, split_sentences, words, words_of_all


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's 3.5km, snake_case!", "it s 3 5km snake case"),
        ("Bär BÖR Straße “don’t”", "bär bör strasse don t"),
        ("Привет, МИР ΟΔΟΣ οδος", "привет мир οδοσ οδοσ"),
        ("हिन्दी भाषा। cafe\u0301", "हिन्दी भाषा cafe\u0301"),
        ("我爱GPU。コーヒーabcです", "我 爱 gpu コ ー ヒ ー abc で す"),
        ("น้ำ๏ 한국어 ١٢٣", "น \u0e49 \u0e33 한국어 ١٢٣"),
        ("… — 🙂 a\ud800b\u00a0c", "a b c"),
    ],
)
def test_words_in_any_script(text, expected):
    assert words(text) == expected.split()


@settings(deadline=None)
@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_words_are_those_of_rouge_score(text):
    assert words(text) == DefaultTokenizer().tokenize(text)


@settings(deadline=None)
@given(st.text(st.characters(max_codepoint=0x52F)))
def test_words_are_runs_of_letters_marks_and_digits(text):
    spaced = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text.casefold())
    assert words(text) == spaced.split()


@settings(deadline=None)
@given(st.lists(st.text(st.sampled_from("aA1 \n’‘“”—–…\xa0ÿß中\udcff") | st.characters())))
def test_the_words_of_many_texts_are_those_of_each(texts):
    assert words_of_all(texts) == [word for text in texts for word in (*words(text), TEXT_END)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Lee left. Why?  Nobody knows", ["Dr. Lee left.", "Why?", "Nobody knows"]),
        ("\n Title\nfirst\r\n\r\nsecond\rthird\u2028last \n", ["Title", "first", "second", "third", "last"]),
        ("你好。“再见！”", ["你好。", "“再见！”"]),
        ("यह एक है। वह दो है।", ["यह एक है।", "वह दो है।"]),
        ('so it ends." Then more.', ['so it ends."', "Then more."]),
        (".@Lee said so. @Kim did not.", [".@Lee said so.", "@Kim did not."]),
        (" \n\t", []),
        ("", []),
    ],
)
def test_sentences(text, expected):
    assert split_sentences(text) == expected


def test_the_language_decides_the_rules():
    text = "Er kam am 3. Mai an."
    assert split_sentences(text, "de") == [text]
    assert len(split_sentences(text, "en")) == 2


@pytest.mark.parametrize(("code", "remedy"), [("english", "ISO 639-1"), ("", "ISO 639-1"), ("de_DE", "Use 'de'")])
def test_an_unknown_language_is_refused(code, remedy):
    with pytest.raises(GapsumError, match=f"--language '{code}'.*{remedy}"):
        check_language(code)


@settings(deadline=None)
@given(
    st.text(st.sampled_from("aA1 \n\r\t.!?\"'“”()。中\u00a0\u2028") | st.characters(codec="utf-8")),
    st.sampled_from([1, 1, 300]),
    st.sampled_from(["en", "de", "zh", "el"]),
)
def test_no_character_is_lost_and_no_sentence_is_blank(text, repeats, language):
    sentences = spaced_sentences(text * repeats, language)
    assert "".join(sentences) == (text * repeats).lstrip()
    assert all(sentence and not sentence[0].isspace() for sentence in sentences)


def test_a_long_line_is_split_where_its_sentences_end():
    rng = random.Random(0)
    sentences = [f"Dr. Lee {prose.sentence(rng)[:-1]} ending{rng.choice('.?')}" for _ in range(600)]
    sentences[300] = "Long " + "word " * 2000 + "end."
    assert split_sentences(" ".join(sentences)) == sentences


@pytest.mark.parametrize("unit", ["你好。", "« ", "“a. ", "a", ".", "a" * 520 + ". A" + " b" * 900])
def test_sentencex_sees_short_stretches_and_each_character_a_few_times(unit, monkeypatch):
    seen, segment = [], sentencex.segment
    monkeypatch.setattr(sentencex, "segment", lambda language, text: seen.append(len(text)) or segment(language, text))
    text = unit * (30_000 // len(unit))
    assert "".join(spaced_sentences(text)) == text
    assert max(seen) <= 2048
    assert sum(seen) <= 4 * len(text)


def test_text_is_kept_if_sentencex_drops_some(monkeypatch):
    monkeypatch.setattr(sentencex, "segment", lambda language, text: ["One. "])
    assert split_sentences("One. Two.") == ["One. Two."]


@pytest.mark.parametrize("parts", [["One. ", " Two."], ["One.", "  Two."], ["One.  ", "", "Two."]])
def test_spaces_go_to_the_sentence_before_wherever_sentencex_cuts(parts, monkeypatch):
    monkeypatch.setattr(sentencex, "segment", lambda language, text: parts)
    assert spaced_sentences("One.  Two.") == ["One.  ", "Two."]


def test_a_panic_in_sentencex_leaves_the_line_whole(monkeypatch):
    def segment(language, text):
        raise type("PanicException", (BaseException,), {})

    monkeypatch.setattr(sentencex, "segment", segment)
    assert split_sentences("One. Two.\nThree.") == ["One. Two.", "Three."]


@pytest.mark.parametrize("space", ["\x85", "\xa0", "\u2009", "\u3000"])
def test_wide_spaces_split_as_plain_ones_do(space, capfd):
    text = "It is plan A . By J. K. Lee. Yes."
    expected = [sentence.replace(" ", space) for sentence in split_sentences(text)]
    assert split_sentences(text.replace(" ", space)) == expected
    assert len(expected) > 1
    assert not capfd.readouterr().err
