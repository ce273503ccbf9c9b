"""Added tokens, spaces and Google's line breaks, judged by transformers and by bare SentencePiece."""

import itertools
import json
import shutil
import string

import numpy as np
import prose
import pytest
import sentencepiece
import transformers
from sentence_pieces import google_like_model

from finetune.models.summary import one_sentence_per_line
from gapsum.model.resolve import resolve_model
from pretrain.sharding.examples.maker import ExampleMaker
from tokenizer.ids import OFFSET
from tokenizer.loading import load_model_tokenizer
from tokenizer.model_tokenizer import TransformersTokenizer
from tokenizer.spelling import detokenize_word_pieces
from tokenizer.stock import load_tokenizer
from tokenizer.tokenizer import Tokenizer

TAGS = ["<TOPIC>", "[state]"]
TAGGED = "<TOPIC> ba ko [state] mi"
LINES = ["Ba ko.\nMi tu. Ra.", "Ba.\n\nKo.\n", "Ba. \nKo.\r\nMi.\n Tu.", *prose.documents(20, seed=1)]


@pytest.fixture(scope="module")
def google(tmp_path_factory):
    """A vocabulary as Google's is made: by SentencePiece itself, with the symbol <n>."""
    folder = tmp_path_factory.mktemp("google")
    (folder / "spiece.model").write_bytes(google_like_model([*prose.documents(200), string.punctuation], 300))
    return folder


def their_ids(folder, texts):
    return transformers.AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False)["input_ids"]


def shard(tokenizer, texts):
    maker = ExampleMaker(tokenizer, window=0, language="en", strategies=["ind-orig"], drop_stop_words=False)
    return [example for (example,) in maker.make(texts)]


def test_googles_line_breaks(google, tmp_path):
    bare = sentencepiece.SentencePieceProcessor(str(google / "spiece.model"))
    expected = [[id + OFFSET for id in bare.encode(text.replace("\n", "<n>"))] for text in LINES]
    tokenizer = Tokenizer.load(google)
    tokenizer.save(tmp_path / "saved")
    transformers.PegasusTokenizer.from_pretrained(google).save_pretrained(tmp_path / "converted")
    for folder in (google, tmp_path / "saved", tmp_path / "converted"):
        assert Tokenizer.load(folder).encode_batch(LINES) == expected
    assert their_ids(tmp_path / "saved", LINES) == expected
    assert tokenizer.decode(expected[0]) == LINES[0]
    assert tokenizer.line_break not in tokenizer.encode("ba<n>ko")

    examples = shard(tokenizer, LINES)
    assert [example.tokens.tolist() for example in examples] == expected
    first, second, third = examples[0].sentences()
    assert tokenizer.decode([*third, *second]) == "Ra.\nMi tu."
    assert tokenizer.decode(first) == "Ba ko."
    spaced = shard(Tokenizer((google / "spiece.model").read_bytes()), LINES)
    for example, other in zip(examples, spaced, strict=True):
        assert np.array_equal(example.priorities["ind-orig"], other.priorities["ind-orig"])


def test_a_stored_copy_of_googles_vocabulary_keeps_its_ids(google, tmp_path):
    Tokenizer((google / "spiece.model").read_bytes(), encodes_lines_alone=True).save(tmp_path)
    stored = Tokenizer.load(tmp_path)
    assert stored.encode("ba\nko") == [*stored.encode("ba"), stored.line_break, *stored.encode("ko")]
    assert stored.fingerprint == Tokenizer.load(google).fingerprint


def stock_tokenizer(kind, **options):
    characters = [*string.ascii_letters, *string.digits, *string.punctuation]
    if kind == "t5":
        pieces = ["<pad>", "</s>", "<unk>", "▁", *characters]
        return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=2, **options)
    if kind == "mbart":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *characters]
        return transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces], **options)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "Ġ", *characters, "<mask>"]
    return transformers.BartTokenizer(vocab={piece: id for id, piece in enumerate(pieces)}, merges=[], **options)


def save_with_tags(kind, google, folder, *, resized=True):
    theirs = transformers.PegasusTokenizer.from_pretrained(google) if kind == "pegasus" else stock_tokenizer(kind)
    rows = len(theirs)
    theirs.add_special_tokens({"additional_special_tokens": TAGS})
    if kind == "t5":
        theirs.sep_token = TAGS[1]
    theirs.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(theirs) if resized else rows)
    config.update({"scale_embedding": True, "activation_function": "relu"})
    config.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize("kind", ["t5", "bart", "mbart", "pegasus"])
def test_added_special_tokens_are_text(kind, google, tmp_path):
    theirs = save_with_tags(kind, google, tmp_path / "model")
    tag_ids = theirs.convert_tokens_to_ids(TAGS)
    tokenizer = load_model_tokenizer(resolve_model(str(tmp_path / "model")))
    for encode in (tokenizer.encode_source, tokenizer.encode_target):
        ids = encode(TAGGED, 100).ids
        assert [id for id in ids if id in tag_ids] == tag_ids
        assert tokenizer.decode_summary(ids, "ba").strip() == TAGGED

    load_tokenizer(str(tmp_path / "model")).save(str(tmp_path / "copy"))
    copy = load_tokenizer(str(tmp_path / "copy"))
    assert copy.fingerprint == tokenizer.fingerprint
    (expected,) = their_ids(tmp_path / "copy", [getattr(copy, "leading_space", "") + TAGGED])
    assert shard(copy, [TAGGED])[0].tokens.tolist() == copy.encode(TAGGED) == expected

    controls = ["</s>", "<pad>", "<extra_id_0>", "<mask>", "<mask_1>", "de_DE"]
    control_ids = set(theirs.convert_tokens_to_ids(controls)) - {theirs.unk_token_id}
    for control, tag in itertools.product(controls, ["", TAGS[0]]):
        ids = copy.encode(f"ba {control} ko {tag}")
        assert control_ids.isdisjoint(ids)
        assert (tag_ids[0] in ids) == bool(tag)


@pytest.mark.parametrize("kind", ["t5", "pegasus"])
def test_a_token_without_an_embedding_is_spelled_out(kind, google, tmp_path):
    theirs = save_with_tags(kind, google, tmp_path, resized=False)
    assert max(load_tokenizer(str(tmp_path)).encode(TAGGED)) < len(theirs) - len(TAGS)


def test_added_tokens_beside_a_bare_spiece_model(google, tmp_path):
    shutil.copytree(google, tmp_path, dirs_exist_ok=True)
    base = Tokenizer.load(google)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<TOPIC>": base.size + 1}))
    extended = Tokenizer.load(tmp_path)
    assert extended.encode("ba <TOPIC>") == [*base.encode("ba"), base.size + 1]
    assert extended.fingerprint != base.fingerprint
    assert extended.extends(base.fingerprint)
    extended.save(tmp_path / "saved")
    assert Tokenizer.load(tmp_path / "saved").fingerprint == extended.fingerprint


@pytest.mark.parametrize(
    ("written", "document", "expected"),
    [
        ("it runs on .NET at .5 cents", "", None),
        ("Quoi ? Non ! he said 'so' and ... left", "", None),
        ("we do n't", "", None),
        ("then run git add . to stage", "First git add . and commit.", None),
        ("he left , and won .", "He left, and won.", "he left, and won."),
    ],
)
def test_only_lone_stops_lose_their_space(written, document, expected, tmp_path):
    stock_tokenizer("t5", clean_up_tokenization_spaces=True).save_pretrained(tmp_path)
    tokenizer = TransformersTokenizer(str(tmp_path))
    assert tokenizer.decode_summary(tokenizer.encode_target(written, 100).ids, document) == (expected or written)


@pytest.mark.parametrize(
    "lines", ["It moved to .NET today.\nASP.NET and Node.JS stay.", "下雨了!\n天黑了。\nGPU坏了。"]
)
def test_no_line_of_a_summary_ends_inside_a_word(lines):
    text = lines.replace("\n", " " if lines.isascii() else "")
    assert one_sentence_per_line(text, "en" if lines.isascii() else "zh") == lines


def test_word_pieces_of_japanese_get_no_spaces():
    assert detokenize_word_pieces("図 書 館 は 3 月 に 休 み 。", "別の文書", str) == "図書館は3月に休み。"
