from types import SimpleNamespace

import pytest
import transformers
from encoders import CLS, PIECES, SEP
from tokenizers.normalizers import BertNormalizer

from finetune.models.bertsum.extraction import best_sentences
from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.training.tasks.oracle_labels import OracleLabels
from tokenizer.spelling import detokenize_word_pieces


def test_documents_are_cut_inside_the_last_sentence(encoders):
    codec, (ba, be, stop) = BertsumTokenizer(str(encoders / "bert")), map(PIECES.index, ("ba", "be", "."))
    assert codec.encode_source("Ba be. Be ba be.", 9).ids == [CLS, ba, be, stop, SEP, CLS, be, ba, SEP]
    assert [codec.encode_source("Ba be. Be.", limit).cut for limit in (7, 8, 9)] == [True, True, False]
    assert codec.encode_target("Ba.\nBe", 9).ids == [ba, stop, CLS, be, SEP]
    assert codec.encode_source("Ba [SEP] [CLS] be", 99).ids.count(CLS) == 1


def test_a_sentence_that_repeats_a_trigram_is_passed_over():
    sentences = ["Last of all.", "The Red fox ran.", "See the red fox!", "A red fox"]
    assert best_sentences(sentences, [0.1, 0.8, 0.9, 0.2], 3, True) == [0, 2, 3]
    assert best_sentences(sentences, [0.1, 0.8, 0.9, 0.2], 3, False) == [1, 2, 3]


@pytest.mark.parametrize(
    ("pieces", "document", "expected"),
    [
        (
            "the u. s. paid $ 3. 5 to muller ' s co - op.",
            "So the U.S. and Müller.",
            "The U.S. paid $3.5 to Müller's co-op.",
        ),
        ('he said, " don \' t ( yet ) ". 1, 000 or 1, 2', "Nothing.", 'He said, "don\'t (yet)". 1,000 or 1, 2'),
        ("£4. 5m at 10 : 30pm, 1, 200km", "None.", "£4.5m at 10:30pm, 1,200km"),
        ("he told us of the us", "The US said so.", "He told us of the US"),
        ("the us told us", "The US told us", "The US told us"),
        ("o ' brien rose 5 % - a record", "None.", "O'brien rose 5% - a record"),
        ("##ing a - b", "all small, a - b", "ing a - b"),
        ("iphone 北 京 。", "An iPhone", "iPhone 北京。"),
    ],
)
def test_word_pieces_become_ordinary_text(pieces, document, expected):
    assert detokenize_word_pieces(pieces, document, BertNormalizer().normalize_str) == expected


def test_labels_that_were_cached_for_other_sentences_are_not_read(encoders, tmp_path):
    example = SimpleNamespace(row=0, references=["ba be"])
    assert OracleLabels(str(tmp_path), 1, "en").of(example, ["1.", "Ba be.", "Bo bu."]) == [1]
    (cache,) = tmp_path.iterdir()
    cache.rename(tmp_path / cache.name.replace("oracle-3-", "oracle-1-"))
    sentences = BertsumTokenizer(str(encoders / "bert")).sentences("1. Ba be. Bo bu.")
    assert OracleLabels(str(tmp_path), 1, "en").of(example, sentences) == [0]


def test_trigrams_are_compared_in_the_language():
    assert best_sentences(["ILIK SU AKTI.", "Ilık su aktı.", "Kar yağdı."], [0.9, 0.8, 0.1], 2, True, "tr") == [0, 2]


def test_added_special_tokens_are_read_and_written(encoders, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(encoders / "bert")
    theirs.add_special_tokens({"additional_special_tokens": ["<TOPIC>"]})
    theirs.save_pretrained(tmp_path)
    codec, summary = BertsumTokenizer(str(tmp_path)), "<TOPIC> ba be <TOPIC> be."
    ids = codec.encode_target(summary, 99).ids
    assert ids == theirs(summary)["input_ids"][1:]
    assert codec.decode_summary(ids, "The ba be.") == summary
    assert codec.encode_source("Ba <TOPIC> [SEP] be. Ba [CLS] be.", 99).ids.count(CLS) == 2
