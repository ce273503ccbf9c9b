import json
import shutil

import prose
import pytest
from shards import make_shards
from transformers import AutoTokenizer

from gapsum.cli import main
from gapsum.model.resolve import resolve_model
from tokenizer import Tokenizer
from tokenizer.loading import load_model_tokenizer

TEXT = "Bako met NATO's chief.\nThe iPhone, he said, is in Paris."


def train(corpus, out, *more):
    return main(["tokenizer", "train", str(corpus), f"--out={out}", "--vocab-size=1000", *more])


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    root = tmp_path_factory.mktemp("folded")
    assert train(prose.write_corpus(root / "corpus.jsonl", 400), root / "out", "--normalization=nmt_nfkc_cf") == 0
    return root / "out"


def test_capitals_do_not_change_the_ids_here_in_transformers_or_in_shards(folded, tmp_path):
    ids = Tokenizer.load(folded).encode(TEXT.lower())
    assert Tokenizer.load(folded).encode(TEXT) == ids
    assert AutoTokenizer.from_pretrained(folded)(TEXT).input_ids == [*ids, 1]
    shards = make_shards(prose.write_jsonl(tmp_path / "one.jsonl", [{"text": TEXT}]), folded, tmp_path / "shards")
    assert [example.tokens.tolist() for example in shards.read("train", 0, 1)] == [ids]


def test_a_summary_gets_the_documents_capitals(folded, small_tokenizer):
    def summary(folder, text):
        return load_model_tokenizer(resolve_model(folder)).decode_summary(Tokenizer.load(folder).encode(text), TEXT)

    assert summary(folded, "THE chief of nato's  iphone (paris)\nwho") == "The chief of NATO's iPhone (Paris)\nWho"
    assert summary(small_tokenizer, "the nato") == "the nato"


def test_a_vocabulary_that_records_no_rule_has_sentencepieces(small_tokenizer, tmp_path, capsys):
    record = shutil.copytree(small_tokenizer, tmp_path / "old") / "training.json"
    stored = json.loads(record.read_text())
    del stored["settings"]["normalization"]
    record.write_text(json.dumps(stored))
    corpus = small_tokenizer.parent / "corpus.jsonl"
    assert train(corpus, record.parent) == train(corpus, record.parent, "--normalization=nmt_nfkc") == 0
    assert train(corpus, record.parent, "--normalization=nmt_nfc") == 2
    assert train(corpus, record.parent, "--normalization=nmt_nfkc_cf") == 2
    assert "normalization: nmt_nfkc there" in capsys.readouterr().err.replace('"', "").replace("'", "")
