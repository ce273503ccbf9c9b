import json
import string

import pytest
import sentencepiece
import transformers
from prose import documents

from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.models.summary import one_sentence_per_line
from gapsum.model.resolve import resolve_model
from tokenizer import TokenizerSettings, train_tokenizer
from tokenizer.loading import load_model_tokenizer
from tokenizer.model_tokenizer import TransformersTokenizer

DOCUMENT = (
    "The band from Łódź plays in Győr. Tickets cost ¥900, or ₹900 in India. Children aged ≤12 are free, and 40 came. "
    "Its founder 雷军 thanked 小米 today. We found p ≥ 5 and q ≠ 7 for ±40 fans."
)
LETTERS = [*string.ascii_letters, *string.digits, *".,ó"]


@pytest.fixture(scope="module", params=["t5", "marian", "bert", "own"])
def codec(request, tmp_path_factory, small_tokenizer):
    """Unigram, a tokenizer written in Python, WordPiece, which loses whole words, and gapsum's."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "own":
        return load_model_tokenizer(resolve_model(small_tokenizer))
    if request.param == "bert":
        names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{it}" for it in LETTERS)]
        vocabulary = {name: number for number, name in enumerate(names)}
        transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
        return BertsumTokenizer(str(folder))
    names = ["<pad>", "</s>", "<unk>", "▁", *LETTERS]
    if request.param == "t5":
        transformers.T5Tokenizer(vocab=[(name, -1.0) for name in names], extra_ids=0).save_pretrained(folder)
    else:
        lines = iter([*documents(5), " ".join(LETTERS)])
        options = {"model_type": "char", "character_coverage": 1.0, "num_threads": 1, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=folder / "m", **options)
        (folder / "v.json").write_text(json.dumps({name: number for number, name in enumerate(names)}))
        model = str(folder / "m.model")
        transformers.MarianTokenizer(model, model, str(folder / "v.json")).save_pretrained(folder)
    return TransformersTokenizer(str(folder))


def written(codec, text, document=DOCUMENT):
    return codec.decode_summary(codec.encode_target(text, 500).ids, document)


@pytest.mark.parametrize(
    "text",
    [
        "A band from Łódź is in Győr.",
        "They cost ¥900, or ₹900 in India.",
        "Those aged ≤12 and 40 more.",
        "She thanked 小米 and founder 雷军 too.",
        "So q ≠ 7 and p ≥ 5.",
    ],
)
def test_a_copy_is_spelt_as_in_the_document(codec, text):
    assert codec.unknown in codec.encode_target(text, 500).ids
    assert written(codec, text) == text


@pytest.mark.parametrize("text", ["Go to Wrocław now", "Pay ¥900 now", "A ☃ melts", "Go via Wałęsa Street"])
def test_what_the_document_does_not_settle_is_marked(codec, text):
    summary = written(codec, text)
    assert "⁇" in summary and summary.replace("⁇", "").isascii()
    assert one_sentence_per_line(summary, "en") == summary


@pytest.mark.parametrize("codec", ["t5", "marian", "own"], indirect=True)  # WordPiece leaves nothing of the word.
def test_a_skipped_unknown_token_comes_back_only_beside_the_documents_words(codec):
    assert written(codec, "All aged 12 play in Gyr for 40 fans") == "All aged ≤12 play in Győr for 40 fans"
    assert written(codec, "Only 12 sang") == "Only 12 sang"


def test_numbers_that_sentencepieces_rule_rewrites_come_back(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(documents(400)))
    settings = {"vocab_size": 1000, "kind": "bpe", "normalization": "nmt_nfkc"}
    train_tokenizer(TokenizerSettings(corpus=tmp_path / "a.txt", out=tmp_path / "out", **settings))
    text = "It holds 10³ litres and is 1½ inches wide."
    assert written(load_model_tokenizer(resolve_model(tmp_path / "out")), text, text) == text
