import itertools
import json
import os
import random
import unicodedata
from pathlib import Path

import prose
import pytest
import sentencex
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.tokenizers import DefaultTokenizer

from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import check_language, spaced_sentences, split_sentences
from gapsum.text.words import TEXT_END, words, words_of_all
from gapsum.text.wrapping import join_wrapped_lines


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's 3.5km, snake_case!", "it s 3 5km snake case"),
        ("Bär BÖR Straße “don’t”", "bär bör strasse don t"),
        ("Привет, МИР ΟΔΟΣ οδος", "привет мир οδοσ οδοσ"),
        ("हिन्दी भाषा। cafe\u0301", "हिन्दी भाषा café"),
        ("我爱GPU。コーヒーabcです", "我 爱 gpu コ ー ヒ ー abc で す"),
        ("น้ำ๏ 한국어 ١٢٣", "น้ำ 한국어 ١٢٣"),
        ("ฝนตกที่เชียงใหม่ปี๒๕๖๐ซื้อGPUใหม่", "ฝน ตก ที่ เชียงใหม่ ปี ๒๕๖๐ ซื้อ gpu ใหม่"),
        ("ຂ້ອຍກິນເຂົ້າ", "ຂ້ອຍ ກິນເຂົ້າ"),
        ("ថ្ងៃនេះមានភ្លៀង\u200bនៅភ្នំពេញ។", "ថ្ងៃនេះ មាន ភ្លៀង នៅ ភ្នំពេញ"),
        ("ကျွန်တော်ထမင်းစားမယ်။", "ကျွန်တော် ထမင်းစား မယ်"),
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
    visible = unicodedata.normalize("NFC", text.replace("\xad", "").replace("\u034f", ""))
    folded = unicodedata.normalize("NFC", visible.casefold().replace("i\u0307", "i"))
    spaced = "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in folded)
    runs = ("".join(itertools.dropwhile(lambda c: unicodedata.category(c)[0] == "M", run)) for run in spaced.split())
    assert words(text) == list(filter(None, runs))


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


@pytest.mark.parametrize(
    "text",
    [
        "Steps for the move:\n|1. Pack the kitchen.\n|2. Label every box.\n|10. Call the van company.",
        "1. Pack it. |2. Label it. |3. Go.",
        "Steps: |1. Pack the cups |2. Label every box |3. Call the van.",
        "2.1. Methods\n|IV. Results\n|## 3. Costs\n|- 4. Fees\n|(5). Taxes\n|**6.** Tolls\n|iii. Rents\n|A.1. Proofs",
        "Chapter 1. The Storm\n|Step 2. Stir well.\n|Figure 3. A map of the bay.",
        "Chapter 1.\n|The storm came.",
        "I have 1. |You have 2. |It ended in 2011. |Final score: 1. |Nobody cheered.",
        "How many came? 12.\n|That was all.",
        "Music of the '80s is back. |Shops sell tapes again. |The collectors' fair opens in May.",
        "Music of the ‘80s is back. |Shops sell tapes. |The collectors’ fair opens.",
        "Bad game :( we lost. |Next time will be better :) see you.",
        "Get 'em now. |Shops close. |They were goin' home.",
        "He said 'go home. |Nobody went. |The kids' fair was on.",
        'The 27" screen is nice. |It is cheap. |The 32" one is not.',
        "The 27'' screen is nice. |It is cheap. |The 32'' one is not.",
        "He is 6'2\" tall. |She is 5'4\" tall. |Both play.",
        'It has a 5" blade. |He said "Buy it. Now." |Then he left.',
        "He said “go home. |We slept. |Then “no” was all he said.",
        "He said 'Go home. Sleep well.' |Then he left.",
        'She said "I am 27" and left. |He said "Wait. Stop." |She went on.',
        "Okafor et al. [2011] measured the tides. |Their result is given in Eq. 2 below.",
        "See Eqs. (2) and (3), Figs. 4 and 5, Tab. 2, Ref. [3], Vol. II, Thm. 3.1, App. B and Eq. S2. |It holds.",
        "Lee et al. [3, 4] and Kim et al. (2011) agree. |So do Ito et al. |The rest do not.",
        "It takes approx. five days, incl. travel. |See Suppl. Table 2 and J. Biol. Chem. 12.",
        "Open the app. |Then close the tab. |It is a prop. |I like it.",
        "วันนี้ฝนตกหนักในกรุงเทพ |ถนนหลายสายมีน้ำท่วม |โรงเรียนประกาศหยุดเรียนหนึ่งวัน",
        "ดร. สมชาย ใจดี เกิดเมื่อปี พ.ศ. 2500 ที่จังหวัดเชียงใหม่ |เด็ก ๆ ไปโรงเรียนทุกวัน และกลับบ้านตอนเย็น",
        "ມື້ນີ້ຝົນຕົກໜັກຢູ່ວຽງຈັນ |ຖະໜົນຫຼາຍສາຍມີນ້ຳຖ້ວມ",
        "ມື້ນີ້ຝົນຕົກໜັກ ຢູ່ນະຄອນຫຼວງວຽງຈັນ. |ຖະໜົນຫຼາຍສາຍມີນ້ຳຖ້ວມ.",
        "ថ្ងៃនេះមានភ្លៀង នៅភ្នំពេញ។ |ខ្ញុំទិញត្រី សាច់ ។ល។ នៅផ្សារ។ |គាត់មក។",
        "ကျွန်တော်၏ အိမ်သွားမယ်၊ စားမယ်။ |သူလာမယ်။",
    ],
)
def test_sentences_end_at_the_bars(text):
    assert spaced_sentences(text.replace("|", "")) == text.split("|")


@pytest.mark.parametrize("language", ["en", "de", "fr"])
@pytest.mark.parametrize(
    "text",
    [
        "We moved to .NET today. |ASP.NET and VB.Net stay. |.NET is fast. |So is C#/.NET.",
        "Amazon.COM and amazon.COM use Node.JS, Vue.Js and Socket.IO. |Hill.TV is at www.Example.org.",
        "Edit .gitignore, the .Rprofile and .DS_Store files. |Send report.PDF, IMG_001.JPG and *.TXT.",
        "The index .DJI rose, and DSY.PA fell. |Call Console.WriteLine(text) or use .Net Core.",
        "It is on президент.рф now. |SEE EXAMPLE.COM TODAY.",
        "It ended.|The next began in Paris.|Nobody came in 2019.|Net income rose.|Then it fell .|Anna left.",
        "It ended.|NASA said so on Monday.|US officials agreed.|TV crews left Texas.|Gov Lee stayed.",
        "IT ENDED.|THE NEXT BEGAN .|NOBODY CAME. |Anna came in .|The rest waited...|NET results followed.",
    ],
)
def test_the_dot_of_a_name_ends_no_sentence_but_a_full_stop_without_a_space_does(text, language):
    assert spaced_sentences(text.replace("|", ""), language) == text.split("|")


def test_french_apostrophes_change_no_sentence():
    text = "L'élu l'a dit. |C'est \"l'été. Il pleut\" qu'on lit. |J'y vais."
    quoted = f"{text} |Il dit 'Viens. J'attends.' |C'est tout."
    for example in (text, quoted):
        assert spaced_sentences(example.replace("|", ""), "fr") == example.split("|")


def test_common_han_and_kana_give_the_same_words_beside_a_rare_character():
    characters = map(chr, [*range(0x3001, 0x3099), *range(0x309B, 0x3100), *range(0x4DFF, 0xA001, 16), 0x9FFF])
    for character in [*characters, *"，：；？！（）“”…—"]:
        text = f"X1{character}{character}語b"
        assert words(text) == words(f"{text}★"), character


def examples_by_language():
    lines = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
    examples = [line.split(" ", 1) for line in lines if line and not line.startswith("#")]
    return [pytest.param(*example, id=f"{number}-{example[0]}") for number, example in enumerate(examples)]


@pytest.mark.parametrize(("language", "text"), examples_by_language())
def test_sentences_of_many_languages_end_at_the_bars(language, text):
    assert spaced_sentences(text.replace("|", ""), language) == text.split("|")


def test_a_text_without_capitals_still_has_sentences():
    assert split_sentences("vi så på tv. det var gøy. han kom på 3. plass.", "no") == [
        "vi så på tv.",
        "det var gøy.",
        "han kom på 3. plass.",
    ]


@pytest.mark.parametrize("text", ["Do this:\n1.\nPack it.\n2.\r\n\r\nGo.", "Do this:  1.\nPack it. 2. Go."])
def test_a_number_on_the_line_above_goes_with_its_item(text):
    assert split_sentences(text) == ["Do this:", "1. Pack it.", "2. Go."]


def test_a_number_a_wrapped_line_and_an_abbreviation_stay_in_one_sentence():
    text = "1. The harbour board met on Monday to discuss the dredging of the\nchannel in Eq. 2 below."
    assert split_sentences(text) == [text.replace("\n", " ")]


@pytest.mark.realdata
def test_boundaries_in_the_english_web_treebank():
    def ends(sentences):
        return set(list(itertools.accumulate(len("".join(sentence.split())) for sentence in sentences))[:-1])

    rows = map(json.loads, Path(os.environ["GAPSUM_REAL_DATA"], "sentences/ewt_dev.jsonl").read_bytes().splitlines())
    pairs = [(ends(split_sentences(row["text"])), ends(row["sentences"])) for row in rows]
    assert 2 * sum(len(a & b) for a, b in pairs) / sum(len(a) + len(b) for a, b in pairs) > 0.873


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
    st.text(st.sampled_from("aA1 \n\r\t.!?\"'“”()。中\u00a0\u2028-:Iд说と」د।།ཀ፡") | st.characters(codec="utf-8")),
    st.sampled_from([1, 1, 300]),
    st.sampled_from(["en", "de", "zh", "el", "ar", "hi", "ja", "sv", "tr"]),
)
def test_no_character_is_lost_and_no_sentence_is_blank(text, repeats, language):
    sentences = spaced_sentences(text * repeats, language)
    assert "".join("".join(sentences).split()) == "".join(join_wrapped_lines(text * repeats).split())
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
    text = unit * (30_000 // len(unit)) + ". A"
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
