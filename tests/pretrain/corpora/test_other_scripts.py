"""The corpus's rules, and those for labelled splits, on text in other scripts."""

import json
import unicodedata

import numpy as np
import pytest

from finetune.data.split import find_groups
from finetune.data.split_rules import SplitRules
from finetune.data.store import write_splits
from gapsum.io import formats
from gapsum.labelled.rows import LabelledExample
from gapsum.records import read_records
from gapsum.text.sketches import duplicate_keys, word_hashes
from gapsum.text.words import words
from pretrain.corpora.c4 import apply_c4_rules
from pretrain.corpora.overlap import OverlapIndex, build_overlap_index
from pretrain.corpora.pages import Page
from pretrain.corpora.rules import PageFilter, PageRules

KEPT_LINES = [
    "آج صبح شہر میں بہت تیز بارش ہوئی۔",
    "Այսօր քաղաքում շատ ուժեղ անձրև եկավ։",
    "Այսօր քաղաքում շատ ուժեղ անձրև եկավ:",
    "ዛሬ ጠዋት በከተማው ከባድ ዝናብ ዘነበ።",
    "শহরের গ্রন্থাগার এক মাস বন্ধ থাকবে৷",
    "නගර පුස්තකාලය මාසයක් සඳහා වසා තබනු ඇත෴",
    "Πότε θα ανοίξει πάλι η γέφυρα;",
    "Le maire a dit : « Le pont rouvrira demain. »",
    "Er sagte: „Die Brücke bleibt bis Montag zu.“",
    "Er nannte den Plan am Montag »völlig verfehlt«",
    "市長は「橋は明日から通れるようになります」",
    "הגשר ייפתח שוב ביום שני בבוקר.\u200f",
    "วันนี้ฝนตกหนักในเมืองตั้งแต่เช้าจนถึงเย็น",
    "今天早上城里下了很大的雨。" * 100,
]
DROPPED_LINES = [
    "Lire la suite de cet article »",
    "Hier sind die Themen des Tages:",
    "お問い合わせ。",
    "今天早上城里下了很大的雨。。。",
    "หน้าแรก",
    "It is in brackets (and so it ends.)",
    "One word here is too long " + "é" * 1001 + ".",
]


def test_c4s_line_rules():
    text, _ = apply_c4_rules("\n".join(DROPPED_LINES + KEPT_LINES), "en")
    assert text.split("\n") == KEPT_LINES


@pytest.mark.parametrize(
    "ruby",
    [
        "<ruby>図書<rt>としょ</rt>館<rt>かん</rt></ruby>",
        "<RUBY><rb>図書</rb><rb>館</rb><rp>（</rp><rt>としょかん</rt><rp>）</rp></RUBY>",
        "<ruby>\n  <rb>図書<rt>としょ<rb>館<rt>かん<rtc>library</ruby>",
        "<ruby> 図書 <rp>(</rp><rt>としょ</rt><rp>)</rp> 館 <rp>(</rp><rt>かん</rt><rp>)</rp> </ruby>",
        "<ruby><ruby>図書館<rt><b>としょかん</b></rt></ruby><rt>library</rt></ruby>",
    ],
)
def test_readings_do_not_enter_the_text(ruby, tmp_path):
    sentences = "町の{0}は来月から休みになります。{0}の本は駅の前の箱に返すことができます。"
    html = f"<html><body><article><p>{sentences.format(ruby)}</p></article></body></html>"
    rules = PageRules(language="any", min_words=1, c4_rules=False, domains=None, bad_words=())
    assert PageFilter(rules)(Page(html.encode())).text == sentences.format("図書館")

    mail = tmp_path / "ruby.eml"
    mail.write_text(f"From: a@example.org\nSubject: Notice\nContent-Type: text/html; charset=utf-8\n\n{html}")
    (record,) = read_records(str(mail))
    assert any(str(value).strip() == sentences.format("図書館") for value in record.fields.values())


TURKISH = "Irmak taştı, iki köy su altında kaldı ve yaşlılar sabaha karşı komşu ilçedeki okula taşındı. " * 2


@pytest.mark.parametrize(
    "copy",
    [unicodedata.normalize("NFD", TURKISH), TURKISH.replace("a", "a\xad"), TURKISH.replace("i", "İ").upper()],
)
def test_equivalent_texts_are_copies(copy, tmp_path):
    original_hashes, copy_hashes = word_hashes(words(TURKISH)), word_hashes(words(copy))
    assert np.array_equal(duplicate_keys(original_hashes), duplicate_keys(copy_hashes))
    assert OverlapIndex(build_overlap_index([TURKISH]))(copy_hashes)

    rows = [LabelledExample(str(row), text, (str(row),), row) for row, text in enumerate([TURKISH, "Başka.", copy])]
    assert find_groups(rows).by_all_links().tolist() == [0, 1, 0]
    written = write_splits(str(tmp_path), zip(("train", "validation", "test"), rows, strict=True), {}, SplitRules())
    assert written.seen_in_training == {"validation": [], "test": ["2"]}


@pytest.mark.parametrize(("language", "keeps_work"), [("en", True), ("vi", False), ("any", False)])
def test_work_under_earlier_rules_is_kept_only_in_english(language, keeps_work, tmp_path):
    job = {"inputs": [], "settings": {"language": language, "bad_words": None}, "valid_files_pattern": None}
    (tmp_path / "job.json").write_text(json.dumps(job | formats.CORPUS.header | {"format_version": 3}))
    assert (formats.CORPUS.read(str(tmp_path / "job.json"))["valid_files_pattern"] is None) == keeps_work
