"""Encoding and decoding, judged by bare SentencePiece and by transformers."""

import gzip
import itertools
import json
import re
import shutil

import numpy as np
import prose
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from gapsum.runtime.errors import GapsumError
from tokenizer.ids import EOS, MASK_SENTENCE, MASK_WORD, PAD, UNKNOWN
from tokenizer.tokenizer import Tokenizer
from tokenizer.train import TokenizerSettings, train_tokenizer

TEXTS = prose.documents(50, seed=1)
AWKWARD = [
    "",
    " ",
    "\n",
    "\nba",
    "ba\n",
    "ba\n\nko",
    " ba \r\n \n\tko  mi ",
    "ba 日本語 ko",
    "ﬁne…\u00a0ba",
    "ba.....ko",
]


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def folder(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    corpus = prose.write_corpus(root / "corpus.jsonl", 400)
    train_tokenizer(TokenizerSettings(corpus=corpus, out=root / "tokenizer", vocab_size=1000, kind=request.param))
    return root / "tokenizer"


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.load(folder)


@pytest.fixture
def foreign(tmp_path):
    """A folder with a spiece.model that gapsum did not train, and that has no <n>."""
    folder = tmp_path / "foreign"
    folder.mkdir()
    bare_model(folder, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    return folder


def bare_model(folder, **options):
    lines = iter(prose.documents(200))
    with open(folder / "spiece.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=300, num_threads=1, minloglevel=2, **options
        )


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def test_ids_are_sentencepieces_shifted_by_103(folder, tokenizer):
    bare = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    lines = [*"\n".join(TEXTS).split("\n"), "ba 日本語"]
    assert tokenizer.encode_batch(lines) == [[number + 103 for number in ids] for ids in bare.encode(lines)]
    assert (bare.get_piece_size(), tokenizer.size) == (1000, 1103)
    assert tokenizer.pieces([0, 1, 2, 3, 105, 106]) == ["<pad>", "</s>", "<mask_1>", "<mask_2>", "<unk>", "<n>"]
    assert tokenizer.line_break == 106


def test_batch_equals_one_by_one(tokenizer):
    assert tokenizer.encode_batch(TEXTS + AWKWARD) == [tokenizer.encode(text) for text in TEXTS + AWKWARD]
    assert tokenizer.encode_batch([]) == []


@pytest.mark.parametrize("literal", ["<mask_1>", "<mask_2>", "</s>", "<pad>", "<unk>", "<unk_7>", "<n>"])
def test_control_names_stay_text(tokenizer, literal):
    text = f"{literal} ba{literal}ko {literal}"
    ids = tokenizer.encode(text)
    assert min(ids) > tokenizer.line_break
    assert tokenizer.decode(ids) == text


@settings(deadline=None)
@given(st.lists(st.lists(st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1)), max_size=5))
def test_ascii_and_line_breaks_survive_a_round_trip(tokenizer, lines):
    text = "\n".join(" ".join(words) for words in lines)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentence_by_sentence_equals_whole(tokenizer):
    for text in [*TEXTS, "Ba ko.\n\nMi tu. Ra.\n"]:
        sentences = re.findall(r"[^.?!]+[.?!]\n*", text)
        assert list(itertools.chain(*tokenizer.encode_batch(sentences))) == tokenizer.encode(text)


def test_decode_drops_control_ids_and_can_keep_masks(tokenizer):
    ids = [PAD, MASK_SENTENCE, *tokenizer.encode("Ba ko\n"), MASK_WORD, *tokenizer.encode("mi."), 50, EOS, PAD, -100]
    assert tokenizer.decode(ids) == "Ba ko\nmi."
    assert tokenizer.decode(np.array(ids), keep_masks=True) == "<mask_1> Ba ko\n<mask_2> mi."
    assert tokenizer.decode([tokenizer.size]).strip() == tokenizer.decode([UNKNOWN]).strip() == "⁇"


def test_word_starts_count_words_and_line_breaks(tokenizer):
    starts = tokenizer.word_starts()
    assert starts.shape == (tokenizer.size,)
    for text in TEXTS:
        assert starts[tokenizer.encode(text)].sum() == len(text.split()) + text.count("\n")


@pytest.mark.parametrize("beside_a_model", [False, True])
def test_auto_tokenizer_agrees(tokenizer, tmp_path, beside_a_model):
    if beside_a_model:
        (tmp_path / "config.json").write_text('{"model_type": "pegasus"}')
    tokenizer.save(tmp_path, max_length=512 if beside_a_model else None)
    theirs = auto_tokenizer(tmp_path)
    texts = TEXTS + AWKWARD
    expected = [[*ids, EOS] for ids in tokenizer.encode_batch(texts)]
    for line_break in ("\n", "<n>", " <n> "):
        assert theirs([text.replace("\n", line_break) for text in texts])["input_ids"] == expected
    assert theirs.batch_decode(expected[: len(TEXTS)], skip_special_tokens=True) == TEXTS
    assert theirs("<mask_1> ba")["input_ids"] == [MASK_SENTENCE, *tokenizer.encode("ba"), EOS]
    assert (theirs.pad_token_id, theirs.mask_token_id, theirs.unk_token_id) == (PAD, MASK_WORD, UNKNOWN)
    assert len(theirs) == tokenizer.size
    assert set(theirs("ba")) == {"input_ids", "attention_mask"}
    assert theirs.model_max_length == 512 if beside_a_model else theirs.model_max_length > 1e9


def test_opens_what_transformers_saved_again(folder, tokenizer, tmp_path):
    auto_tokenizer(folder).save_pretrained(tmp_path)
    (tmp_path / "spiece.model").unlink(missing_ok=True)
    rebuilt = Tokenizer.load(tmp_path)
    assert rebuilt.fingerprint == tokenizer.fingerprint
    texts = [*TEXTS, *AWKWARD, "<n> </s>"]
    assert rebuilt.encode_batch(texts) == tokenizer.encode_batch(texts)


def test_saves_to_a_remote_folder(tokenizer, tmp_path):
    tokenizer.save(f"memory://{tmp_path}")
    assert Tokenizer.load(f"memory://{tmp_path}").encode_batch(TEXTS) == tokenizer.encode_batch(TEXTS)


def test_foreign_pegasus_folders(foreign, tokenizer, tmp_path):
    from transformers import PegasusTokenizer

    theirs = PegasusTokenizer.from_pretrained(foreign)
    theirs.save_pretrained(tmp_path / "json")
    (tmp_path / "json" / "spiece.model").unlink(missing_ok=True)
    expected = [ids[:-1] for ids in theirs(TEXTS)["input_ids"]]
    ours, rebuilt = Tokenizer.load(foreign), Tokenizer.load(tmp_path / "json")
    assert ours.line_break is None
    assert ours.encode_batch(TEXTS) == rebuilt.encode_batch(TEXTS) == expected
    assert ours.fingerprint == rebuilt.fingerprint != tokenizer.fingerprint
    rebuilt.save(tmp_path / "again")
    assert auto_tokenizer(tmp_path / "again")(TEXTS, add_special_tokens=False)["input_ids"] == expected
    assert Tokenizer.load(tmp_path / "again").encode_batch(TEXTS) == expected


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.json", {"model_type": "t5"}, "model_type is t5"),
        ("tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"}, "T5Tokenizer"),
        ("tokenizer_config.json", {"tokenizer_class": "PegasusTokenizer", "offset": 0}, "offset is 0"),
        ("tokenizer.json", {"model": {"vocab": [["<pad>", 0], ["</s>", 0], ["<unk>", 0]]}}, "ids 0, 1 and 105"),
        ("tokenizer.json", {"model": {"type": "WordPiece", "vocab": {"[PAD]": 0}}}, "ids 0, 1 and 105"),
    ],
)
def test_other_layouts_are_refused(foreign, name, content, reason):
    (foreign / name).write_text(json.dumps(content))
    with pytest.raises(GapsumError, match=f"not a PEGASUS tokenizer: .*{reason}"):
        Tokenizer.load(foreign)


def test_folders_without_a_pegasus_model_are_refused(tmp_path):
    with pytest.raises(GapsumError, match="holds no PEGASUS tokenizer"):
        Tokenizer.load(tmp_path)
    bare_model(tmp_path)
    with pytest.raises(GapsumError, match="does not begin with <pad>"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("name", ["spiece.model", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 2000])
def test_cut_off_files_are_named(folder, tmp_path, name, kept):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(GapsumError, match=f"{name} is damaged"):
        Tokenizer.load(tmp_path)


def test_files_of_two_vocabularies_are_refused(folder, foreign):
    shutil.copy(folder / "tokenizer.json", foreign)
    with pytest.raises(GapsumError, match="different vocabularies"):
        Tokenizer.load(foreign)


@pytest.mark.realdata
@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_auto_tokenizer_agrees_on_c4(real_data, tmp_path, kind):
    corpus = real_data / "unlabelled" / "c4_en_train.jsonl.gz"
    report = train_tokenizer(TokenizerSettings(corpus=corpus, out=tmp_path, vocab_size=4000, kind=kind, sample_mb=1))
    assert 1.2 < report.tokens_per_word < 2
    assert report.unknown_rate < 0.002
    with gzip.open(corpus) as file:
        texts = [json.loads(line)["text"] for line in itertools.islice(file, 300)]
    theirs = auto_tokenizer(tmp_path)(texts, add_special_tokens=False)["input_ids"]
    ours = Tokenizer.load(tmp_path).encode_batch(texts)
    assert sum(a == b for a, b in zip(ours, theirs, strict=True)) >= 298
