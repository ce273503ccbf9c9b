import json
import random
import shutil
import subprocess

import prose
import pytest
from commands import gapsum

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, JobFailedError
from tokenizer import train as tokenizer_train
from tokenizer.ids import UNKNOWN
from tokenizer.tokenizer import Tokenizer
from tokenizer.train import COMMAND, TokenizerSettings, train_tokenizer
from tokenizer.vocabulary import VocabularySizeError

KINDS = pytest.mark.parametrize("kind", ["unigram", "bpe"])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return prose.write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", 400)


def train(corpus, out, **settings):
    return train_tokenizer(TokenizerSettings(corpus=corpus, out=out, **{"vocab_size": 1000} | settings))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_reports_true_figures_without_noise(corpus, tmp_path):
    (tmp_path / "sentencepiece.py").write_text("raise SystemExit('a file of the user was imported')")
    result = gapsum("tokenizer", "train", corpus, "--out", "out", "--vocab-size", 1000, cwd=tmp_path)
    lines = "\n".join(prose.documents(400)).split("\n")
    tokens = sum(map(len, Tokenizer.load(tmp_path / "out").encode_batch(lines)))
    assert f"Tokens per word       {tokens / len(' '.join(lines).split()):.3f}" in result.stdout
    assert "Unknown rate          0.0000%" in result.stdout
    assert "training text" in result.stdout
    assert len(result.stderr.splitlines()) == 1


def test_figures_come_from_held_out_text_when_there_is_enough(tmp_path):
    # Each document has a character of its own, and the vocabulary has room for few of them.
    texts = [f"{text} {chr(0x4E00 + n)}" for n, text in enumerate(prose.documents(400, most_sentences=150))]
    corpus = prose.write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in texts))
    report = train(corpus, tmp_path / "out", sample_mb=1, kind="bpe")
    assert report.measured_on_held_out
    assert 0 < report.measured_bytes < 20_000
    assert 990_000 < report.trained_bytes + report.measured_bytes <= 1_000_000
    assert 0 < report.unknown_rate < 0.01


@KINDS
def test_the_same_seed_gives_the_same_bytes(corpus, tmp_path, kind):
    train(corpus, tmp_path / "a", kind=kind)
    train(corpus, tmp_path / "b", kind=kind)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_one_long_line_is_learned_from(tmp_path):
    text = " ".join(prose.documents(400)).replace("\n", " ") + " \u2585 \0" + " ünïque" * 200
    train(prose.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text}]), tmp_path / "out")
    tokenizer = Tokenizer.load(tmp_path / "out")
    assert tokenizer.pieces(tokenizer.encode("ünïque")) == ["▁ünïque"]


@KINDS
def test_the_size_suggested_for_a_small_corpus_works(corpus, tmp_path, kind):
    with pytest.raises(VocabularySizeError, match="too small for 96,000 pieces") as caught:
        train(corpus, tmp_path, vocab_size=96_000, kind=kind)
    size = caught.value.working_size
    assert f"--vocab-size {size}" in str(caught.value)
    assert train(corpus, tmp_path, vocab_size=size, kind=kind).size == size + 103 > 1103
    assert train(corpus, tmp_path / "fitted", vocab_size=96_000, kind=kind, fit_vocab_size=True).size == size + 103


@KINDS
@pytest.mark.parametrize("text", ["One short sentence.", "a", "\x01\x02"])
def test_a_tiny_corpus_needs_more_text(tmp_path, kind, text):
    with pytest.raises(VocabularySizeError, match="More text is needed") as caught:
        train(prose.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text}]), tmp_path / "out", kind=kind)
    assert caught.value.working_size is None


@KINDS
def test_the_size_suggested_for_a_large_alphabet_works(tmp_path, kind):
    rng = random.Random(0)
    words = ["".join(chr(0x4E00 + rng.randrange(1500)) for _ in range(2)) for _ in range(2000)]
    texts = ["".join(rng.choices(words, k=100)) + "。" for _ in range(200)]
    corpus = prose.write_jsonl(tmp_path / "corpus.jsonl", ({"text": text} for text in texts))
    with pytest.raises(VocabularySizeError, match="single characters") as caught:
        train(corpus, tmp_path / "out", kind=kind)
    train(corpus, tmp_path / "out", kind=kind, vocab_size=caught.value.working_size)
    ids = Tokenizer.load(tmp_path / "out").encode("".join(texts))
    assert ids.count(UNKNOWN) / len(ids) < 0.002


def test_bad_records_are_skipped_and_listed(corpus, tmp_path):
    lines = corpus.read_text().splitlines(keepends=True)
    lines[6] = '{"text": "cut off\n'
    (tmp_path / "corpus.jsonl").write_text("".join(lines))
    assert train(tmp_path / "corpus.jsonl", tmp_path / "out").rejected_records == 1
    listed = json.loads((tmp_path / "out" / "rejected.jsonl").read_text())
    assert (listed["file"], listed["line"]) == (str(tmp_path / "corpus.jsonl"), 7)


def test_a_finished_folder_is_kept(corpus, tmp_path, monkeypatch):
    shutil.copy(corpus, tmp_path)
    out = tmp_path / "tokenizer"  # Inside the corpus's folder.
    report = train(tmp_path, out)
    before = contents(out)
    monkeypatch.delattr(tokenizer_train, "sample_corpus")
    assert train(tmp_path, out) == train(corpus, out) == report
    with pytest.raises(GapsumError, match="vocab_size: 1000 there, 1100 now"):
        COMMAND.check(TokenizerSettings(corpus=tmp_path, out=out, vocab_size=1100))
    prose.write_corpus(tmp_path / "more.jsonl", 10)
    with pytest.raises(GapsumError, match="corpus: 1 file"):
        train(tmp_path, out)
    assert contents(out) == before


def test_a_folder_with_other_files_is_refused(corpus, tmp_path):
    (tmp_path / "spiece.model").write_text("someone's")
    with pytest.raises(GapsumError, match="holds other files"):
        train(corpus, tmp_path)
    assert contents(tmp_path) == {"spiece.model": b"someone's"}


@pytest.mark.parametrize("name", ["training.json", "tokenizer_config.json", "tokenizer.json", "spiece.model"])
def test_a_run_that_ends_between_files_leaves_no_half_tokenizer(corpus, tmp_path, monkeypatch, name):
    write_bytes = storage.write_bytes

    def interrupted(path, data):
        if path.endswith(f"/{name}"):
            raise KeyboardInterrupt
        write_bytes(path, data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "write_bytes", interrupted)
        train(corpus, tmp_path)
    try:
        left = Tokenizer.load(tmp_path).encode_batch(prose.documents(20))
    except GapsumError:
        left = None
    train(corpus, tmp_path)
    assert (tmp_path / "spiece.model").exists()
    assert left in (None, Tokenizer.load(tmp_path).encode_batch(prose.documents(20)))


def test_a_killed_trainer_is_explained(corpus, tmp_path, monkeypatch):
    class Killed(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.kill()

    monkeypatch.setattr(subprocess, "Popen", Killed)
    with pytest.raises(JobFailedError, match="Lower --sample-mb"):
        train(corpus, tmp_path)
    assert contents(tmp_path) == {}


def test_trains_into_a_remote_folder(corpus, tmp_path):
    out = f"memory://{tmp_path}"
    assert train(corpus, out).fingerprint == Tokenizer.load(out).fingerprint
