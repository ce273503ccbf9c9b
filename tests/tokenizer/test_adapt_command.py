"""`gapsum tokenizer adapt` as a command: its choice, its folder, and the commands that take its model."""

import json
import shutil
import string

import pytest
import torch
import transformers
from adaptable import save_adaptable
from encoders import save_encoder
from prose import documents, write_jsonl
from shards import make_shards

from gapsum.cli import main
from gapsum.model.language import language_of_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.defaults import max_default_learning_rate
from tokenizer import AdaptSettings, adapt_tokenizer

ENGLISH_LETTERS = documents(150, seed=3)
WITH_UMLAUT = [text.replace("B", "Ö") for text in ENGLISH_LETTERS]
CYRILLIC = str.maketrans(string.ascii_lowercase, "абцдефгхийклмнопярстувшщыз")
OTHER_SCRIPT = [text.lower().translate(CYRILLIC) for text in documents(900)]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_adaptable("t5", tmp_path_factory.mktemp("t5"))


def corpus_of(texts, folder):
    return write_jsonl(folder / "corpus.jsonl", ({"text": text} for text in texts))


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize(
    ("texts", "method", "reason"),
    [
        (ENGLISH_LETTERS, "trim", "can write the corpus's letters"),
        (WITH_UMLAUT, "extend", "lacks letters that it uses (Ö)"),
        (OTHER_SCRIPT[:100], "extend", "too small to train a new one"),
        (OTHER_SCRIPT, "replace", "has no piece for"),
    ],
)
def test_without_a_method_it_chooses_one_and_says_why(texts, method, reason, t5, tmp_path, capsys):
    assert run("tokenizer", "adapt", t5, corpus_of(texts, tmp_path), "--out", tmp_path / "out") == 0
    printed = capsys.readouterr().out
    assert f"Method: {method}." in printed and reason in printed
    assert all(word in printed for word in ("copied", "averaged", "drawn"))


def test_by_default_a_model_that_reads_the_corpus_gets_only_the_characters_that_it_lacks(t5, tmp_path):
    adapt_tokenizer(AdaptSettings(model=t5, corpus=[*WITH_UMLAUT, "Ba ko 5 €."], out=tmp_path))
    before, after = (transformers.AutoTokenizer.from_pretrained(folder).get_vocab() for folder in (t5, tmp_path))
    assert after.keys() - before.keys() == {"Ö", "5", "€"}


def test_a_corpus_that_is_too_small_for_its_method_is_named(t5, tmp_path, capsys):
    for name, texts in {"small": ENGLISH_LETTERS[:1], "large": ENGLISH_LETTERS}.items():
        adapt_tokenizer(AdaptSettings(model=t5, corpus=texts, out=tmp_path / name, method="trim", language="de"))
        assert ("small to trim by" in capsys.readouterr().err) == (name == "small")
    with pytest.raises(GapsumError, match=r"More text is needed.*--method extend"):
        adapt_tokenizer(AdaptSettings(model=t5, corpus=WITH_UMLAUT[:1], out=tmp_path / "out", method="replace"))


def test_a_model_that_must_shrink_and_lacks_a_letter_is_trimmed_and_gets_the_letter(t5, tmp_path):
    before = transformers.AutoTokenizer.from_pretrained(t5).get_vocab()
    report = adapt_tokenizer(AdaptSettings(model=t5, corpus=WITH_UMLAUT, out=tmp_path, vocab_size=len(before) - 20))
    after = transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()
    assert after.keys() - before.keys() == {"Ö"} and len(after) == len(before) - 20
    assert (report.method, report.lost_rate) == ("trim", 0)


def test_a_t5_whose_rows_are_mostly_random_may_be_trained_faster(tmp_path):
    start = save_adaptable("t5", tmp_path / "start", d_model=264)
    other_script = ["".join(chr(0x4E00 + ord(letter)) for letter in text) for text in ENGLISH_LETTERS[:50]]
    for name, texts in {"other": other_script, "umlaut": WITH_UMLAUT}.items():
        adapt_tokenizer(AdaptSettings(model=start, corpus=texts, out=tmp_path / name, language="de"))
    rates = [max_default_learning_rate(str(tmp_path / name), "adafactor") for name in ("start", "umlaut", "other")]
    assert rates == [0.003, 0.003, 0.01]


def test_a_finished_folder_is_kept_and_other_settings_are_refused(t5, tmp_path):
    settings = {"model": t5, "corpus": WITH_UMLAUT, "out": tmp_path / "out", "language": "de"}
    report = adapt_tokenizer(AdaptSettings(**settings))
    weights = tmp_path / "out/model.safetensors"
    written = weights.stat().st_mtime_ns, weights.read_bytes()
    assert language_of_model(str(tmp_path / "out")).code == "de"
    assert 'language: "de"' in (tmp_path / "out/README.md").read_text()

    assert adapt_tokenizer(AdaptSettings(**settings | {"language": None})) == report
    for change in ({"method": "extend"}, {"corpus": ENGLISH_LETTERS}, {"vocab_size": 900}, {"model": tmp_path / "out"}):
        with pytest.raises(GapsumError, match="other settings"):
            adapt_tokenizer(AdaptSettings(**settings | change))
    assert (weights.stat().st_mtime_ns, weights.read_bytes()) == written

    # A job that was stopped before its last file makes the same model again.
    (tmp_path / "out/config.json").unlink()
    assert adapt_tokenizer(AdaptSettings(**settings)) == report
    assert weights.read_bytes() == written[1] and (tmp_path / "out/config.json").exists()


def test_a_model_that_has_changed_is_not_taken_for_the_one_that_was_adapted(t5, tmp_path):
    start = shutil.copytree(t5, tmp_path / "start")
    settings = AdaptSettings(model=start, corpus=WITH_UMLAUT[:5], out=tmp_path / "out", language="de")
    report = adapt_tokenizer(settings)
    save_adaptable("t5", start, torch.bfloat16)
    with pytest.raises(GapsumError, match="has changed since it was adapted"):
        adapt_tokenizer(settings)
    shutil.rmtree(start)
    assert adapt_tokenizer(settings) == report


def test_bad_input_is_refused_and_nothing_is_written(t5, small_tokenizer, tmp_path, capsys):
    corpus, before = corpus_of(WITH_UMLAUT, tmp_path), {path: path.read_bytes() for path in t5.iterdir()}
    blank = write_jsonl(tmp_path / "blank.jsonl", [{"text": " "}])
    cases = [
        ([t5, corpus, "--out", t5], "holds other files"),
        ([save_encoder(tmp_path / "bert", "distilbert"), corpus, "--out", tmp_path / "out"], "not an encoder-decoder"),
        ([small_tokenizer, corpus, "--out", tmp_path / "out"], "not a model"),
        ([t5, corpus, "--out", tmp_path / "out", "--method", "extend", "--vocab-size", 100], "counts all ids"),
        ([t5, blank, "--out", tmp_path / "out"], "text"),
    ]
    for arguments, message in cases:
        assert run("tokenizer", "adapt", *arguments) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in t5.iterdir()} == before
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(("kind", "method"), [("mt5-untied", "trim"), ("mbart", "replace"), ("t5gemma", "extend")])
def test_the_new_model_goes_through_sharding_pretraining_and_fine_tuning(kind, method, tmp_path):
    corpus, start = corpus_of(WITH_UMLAUT, tmp_path), save_adaptable(kind, tmp_path / "start")
    report = adapt_tokenizer(
        AdaptSettings(model=start, corpus=corpus, out=tmp_path / "new", method=method, language="de")
    )
    make_shards(corpus, tmp_path / "new", tmp_path / "shards")
    rows = ({"document": text, "summary": text[:30]} for text in WITH_UMLAUT[:20])
    labels = write_jsonl(tmp_path / "labels.jsonl", rows)

    brief = ["--steps", 2, "--batch-size", 4, "--input-tokens", 48, "--target-tokens", 12, "--validation-examples", 0]
    assert run("pretrain", tmp_path / "shards", "--init", tmp_path / "new", "--out", tmp_path / "pre", *brief) == 0
    assert run("finetune", labels, "--init", tmp_path / "pre", "--out", tmp_path / "tuned", *brief) == 0
    assert run("export", tmp_path / "tuned", "--format", "transformers", "--out", tmp_path / "export") == 0

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert len(tokenizer) == len(model.get_output_embeddings().weight) == report.size
    assert tokenizer.get_vocab() == transformers.AutoTokenizer.from_pretrained(tmp_path / "new").get_vocab()
    assert json.loads((tmp_path / "export/decoding.json").read_text())["language"] == "de"
