"""Texts in memory as a corpus, and how they are told from paths."""

import pandas
import pyarrow
import pytest
from prose import documents, write_jsonl
from shards import contents, make_shards

from gapsum.cli import main
from gapsum.records import find_files, read_documents
from gapsum.runtime.errors import GapsumError
from pretrain import CorpusSettings
from tokenizer import TokenizerSettings, train_tokenizer

TEXTS = ["A long document. " * 30, "Größe\nzwei", "猫が好きです。", ".", "https://example.org/a", "Short one."]


def corpus_of(data):
    return TokenizerSettings(corpus=data, out="unused").corpus


def read(data):
    return [item.text for file in find_files(corpus_of(data)) for item in read_documents(file.path, encoding="cp1252")]


@pytest.mark.parametrize(
    "container",
    [
        list,
        tuple,
        iter,
        pandas.Series,
        pyarrow.array,
        lambda texts: pandas.Series(texts).to_numpy(),
        lambda texts: pandas.DataFrame({"id": range(len(texts)), "article": texts}),
        lambda texts: {"text": texts},
        lambda texts: ({"text": text} for text in texts),
        lambda texts: [text.encode() for text in texts],
    ],
)
def test_any_container_gives_its_texts(container):
    assert read(container(TEXTS)) == TEXTS


@pytest.mark.parametrize("texts", [["It rains."], ["猫が好き。"], ["word " * 99], [f"headline {n}" for n in range(10)]])
def test_short_and_single_texts_are_texts(texts):
    assert read(texts) == texts


@pytest.mark.parametrize(
    "paths",
    [
        "It rains.",
        ["corpsu.jsonl"],
        ["my new corpus", "記事"],
        ["My Drive/a b c d e f g h/part?"],
        ["données?"],
        ["corpsu.jsonl", "It rains."],
        [f"my part {n}.jsonl" for n in range(20)],
    ],
)
def test_a_mistyped_path_is_never_a_document(paths):
    with pytest.raises(GapsumError, match=r"does not exist|No file matches"):
        read(paths)


def test_paths_stay_paths_in_any_container(tmp_path):
    path = write_jsonl(tmp_path / "Is it a text?", [{"text": "Inside."}])
    assert read(tmp_path.iterdir()) == read(pandas.Series([str(path)])) == read([path]) == ["Inside."]
    signed = "https://example.org/a.jsonl?signature=" + "a" * 5000
    assert corpus_of([signed]) == (signed,)


def test_what_is_no_corpus_is_refused(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "Inside."}])
    for data, message in [
        (TEXTS[0], "cannot be a path"),
        ([str(path), *TEXTS * 2], "both texts and the path"),
        (["few words"], r"If it is a document, give texts in Python as \{'text'"),
        (iter([]), "is empty"),
        (pandas.Series([1, 2]), "Item 1 of the corpus is of type int"),
        (7, "not int"),
    ]:
        with pytest.raises(GapsumError, match=message):
            read(data)
    with pytest.raises(GapsumError, match="line 2"):  # A missing value is a bad record, and not the text "nan".
        list(read_documents(*corpus_of(pandas.Series(["Text.", None]))))
    assert main(["tokenizer", "train", TEXTS[0], "It rains.", f"--out={tmp_path / 'out'}"]) == 2
    assert "cannot be a path" in capsys.readouterr().err


def test_a_tokenizer_knows_its_texts_again(small_tokenizer, tmp_path, capsys):
    def train(texts):
        return train_tokenizer(TokenizerSettings(corpus=texts, out=tmp_path, vocab_size=1000))

    texts = documents(600)
    assert train(texts) == train(iter(texts))
    assert "already trained" in capsys.readouterr().err
    assert (tmp_path / "spiece.model").read_bytes() == (small_tokenizer / "spiece.model").read_bytes()
    with pytest.raises(GapsumError, match="corpus"):
        train([texts[0].swapcase(), *texts[1:]])  # These have the same size.


def test_shards_know_their_texts_again(small_tokenizer, tmp_path, capsys):
    texts = documents(30)
    make_shards(write_jsonl(tmp_path / "a.jsonl", ({"text": text} for text in texts)), small_tokenizer, tmp_path / "a")
    for data in (texts, pandas.Series(texts)):
        make_shards(data, small_tokenizer, tmp_path / "b")
    assert "already finished" in capsys.readouterr().err
    from_file, from_memory = (contents(tmp_path / name) for name in "ab")
    tars = [name for name in from_file if name.endswith(".tar")]
    assert tars and all(from_file[name] == from_memory[name] for name in tars)
    with pytest.raises(GapsumError, match="other input"):
        make_shards([texts[0].swapcase(), *texts[1:]], small_tokenizer, tmp_path / "b")
    assert CorpusSettings(inputs=texts, out="unused").inputs == corpus_of(texts)
