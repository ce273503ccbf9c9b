import json
import unicodedata

import prose
import pytest
from transformers import AutoTokenizer

from pretrain.sharding.examples.word_cache import WordCache
from tokenizer import Tokenizer, TokenizerSettings, train_tokenizer

KEPT = [
    "明天下雨吗？带上伞，别忘了！",
    "The tank holds 10³ litres of H₂O, and the pipe is 1½ inches wide… №①™",
    "بچه\u200cها هر روز به کتاب\u200cخانه می\u200cروند.",
    "హైదరాబాద్\u200cలో ශ්\u200dරී น้ำ",
    "👨\u200d👩\u200d👧 ❤️ 1️⃣",
    "Tiếng Việt, École, 한국어, がぎ, கொடு, йод",
    "ｶﾞｽ \u0645\u0651\u064e ê\u0301",
]
CLEANED = {
    "a\xa0b\u2009c\u3000d\te\x85f \r": "a b c d e f",
    "\ufeffhy\xadphen\u200bated\x07\x9c \u200fword": "hyphenated word",
    "ﬁne oﬃce \u212b": "fine office Å",
    unicodedata.normalize("NFD", KEPT[5]): KEPT[5],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("rules")
    texts = [*prose.documents(300), *[*KEPT, *CLEANED.values()] * 30]
    corpus = prose.write_jsonl(root / "corpus.jsonl", ({"text": text} for text in texts))

    def folder(rule, kind):
        out = root / f"{rule}-{kind}"
        train_tokenizer(TokenizerSettings(corpus=corpus, out=out, vocab_size=1000, kind=kind, normalization=rule))
        return out

    return folder


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_the_default_loses_no_meaning(trained, kind):
    tokenizer = Tokenizer.load(folder := trained(None, kind))
    assert list(map(tokenizer.decode, tokenizer.encode_batch([*KEPT, *CLEANED]))) == [*KEPT, *CLEANED.values()]
    assert json.loads((folder / "training.json").read_text())["settings"]["normalization"] == "nmt_nfc"


def test_sentencepieces_rule_is_as_it_was(trained):
    tokenizer = Tokenizer.load(trained("nmt_nfkc", "bpe"))
    assert tokenizer.decode(tokenizer.encode("10³ 1½ 吗？ بچه\u200cها")) == "103 11⁄2 吗? بچه ها"


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("rule", [None, "nmt_nfkc", "nmt_nfkc_cf"])
def test_transformers_and_the_sharder_give_the_same_ids(trained, rule, kind, tmp_path):
    tokenizer, theirs = Tokenizer.load(folder := trained(rule, kind)), AutoTokenizer.from_pretrained(folder)
    texts = [*KEPT, *CLEANED, "\n".join(KEPT), "\u064e a\xa0\u200cb \u200b c"]
    expected = tokenizer.encode_batch(texts)
    assert theirs(texts, add_special_tokens=False).input_ids == expected
    theirs.save_pretrained(tmp_path)
    assert Tokenizer.load(tmp_path).encode_batch(texts) == expected
    cache = WordCache(tokenizer, drop_stop_words=False, capacity=256)
    assert [cache.encode([[text]]).tokens.tolist() for text in texts] == expected
