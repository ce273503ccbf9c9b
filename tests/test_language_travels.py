"""The language passes from each command to the next, from the corpus to the score."""

import json
import shutil
from unittest import mock

import german
import pytest
from prose import write_jsonl
from shards import in_this_process, make_shards

from cluster.recipes.recipe import recipe_stages, shipped_recipes
from finetune import (
    BaselineSettings,
    EvaluateSettings,
    FinetuneSettings,
    Summarizer,
    SummarizeSettings,
    SweepSettings,
    baseline,
    evaluate,
    finetune,
    summarize,
    sweep,
)
from finetune.evaluation.command import score_rows
from finetune.evaluation.support.checker import Checker
from gapsum import GapsumError
from gapsum.commands.command import read_toml
from gapsum.model.language import language_of_model, store_language
from gapsum.runtime.progress import reset_say_once
from gapsum.text.sentences import split_sentences
from pretrain import CorpusSettings, PretrainSettings, SelectSettings, pretrain, select
from pretrain.corpora.command import corpus_with_workers
from pretrain.shards.folder import ShardFolder
from tokenizer import TokenizerSettings, train_tokenizer

TINY = {"preset": "tiny", "layers": 1, "hidden": 16, "feed_forward": 16, "heads": 2}
QUICK = {"steps": 1, "batch_size": 2, "input_tokens": 32, "target_tokens": 8}


@pytest.fixture(autouse=True)
def fresh_messages():
    reset_say_once()


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """German text and labels, and a tokenizer, shards and a model that were made of them without any flag."""
    work = tmp_path_factory.mktemp("german")
    corpus = german.write_corpus(work / "corpus.jsonl")
    german.write_dataset(work / "data")
    train_tokenizer(TokenizerSettings(corpus=corpus, out=work / "tokenizer", vocab_size=1000, fit_vocab_size=True))
    make_shards(corpus, work / "tokenizer", work / "shards")
    pretrain(PretrainSettings(shards=work / "shards", out=work / "pretrained", snapshots=1, **TINY, **QUICK))
    return work


def language_of_test(run):
    signature = json.loads((run / "eval/test/scores.json").read_text())["signature"]
    return signature.partition("|language:")[2].partition("|")[0]


def copy_with_language(model, folder, language):
    shutil.copytree(model, folder)
    store_language(str(folder), language)
    return folder


def test_german_needs_no_flag_from_the_tokenizer_to_the_score(work, tmp_path):
    assert ShardFolder(work / "shards").language == "de"
    for model in ("tokenizer", "pretrained", "pretrained/snapshots/step-1", "pretrained/checkpoints/step-1"):
        assert language_of_model(str(work / model)).code == "de"
    finetune(FinetuneSettings(dataset=work / "data", init=work / "pretrained", out=tmp_path / "run", **QUICK))
    assert language_of_test(tmp_path / "run") == "de"
    for run in (work / "pretrained", tmp_path / "run"):
        assert '\nlanguage: "de"\n' in (run / "model/README.md").read_text().split("---")[1]
    rows = list(summarize(SummarizeSettings(model=tmp_path / "run", file=work / "data/test.jsonl")))
    assert "|language:de|" in evaluate(EvaluateSettings(file=rows))["signature"]
    assert "|language:de|" in score_rows(rows)["signature"]


def test_a_language_that_only_shard_was_given_reaches_the_score(work, tmp_path, capsys):
    make_shards(work / "corpus.jsonl", work / "tokenizer", tmp_path / "shards", language="lb")
    make_shards(work / "corpus.jsonl", work / "tokenizer", tmp_path / "shards")  # The job keeps its language.
    shards = (tmp_path / "shards", work / "shards")
    pretrain(PretrainSettings(shards=shards, out=tmp_path / "pretrained", **TINY, **QUICK))
    assert '\nlanguage: ["lb", "de"]\n' in (tmp_path / "pretrained/model/README.md").read_text()
    finetune(FinetuneSettings(dataset=work / "data", init=tmp_path / "pretrained", out=tmp_path / "run", **QUICK))
    assert language_of_test(tmp_path / "run") == "lb"
    assert "but the text reads as de. If that is right, give --language de." in capsys.readouterr().err
    assert "|language:lb|" in evaluate(EvaluateSettings(file=tmp_path / "run"))["signature"]


def test_stored_english_gives_way_to_german_text(work, tmp_path):
    english = copy_with_language(work / "pretrained/model", tmp_path / "english", "en")
    make_shards(work / "corpus.jsonl", english, tmp_path / "shards")
    assert ShardFolder(tmp_path / "shards").fingerprint == ShardFolder(work / "shards").fingerprint
    make_shards(work / "corpus.jsonl", english, tmp_path / "by-english-rules", language="en")
    assert ShardFolder(tmp_path / "by-english-rules").fingerprint != ShardFolder(work / "shards").fingerprint
    finetune(FinetuneSettings(dataset=work / "data", init=english, out=tmp_path / "run", **QUICK))
    assert language_of_test(tmp_path / "run") == "de"


def test_the_cells_of_a_sweep_share_one_language(work, tmp_path):
    models = [copy_with_language(work / "pretrained/model", tmp_path / code, code) for code in ("fr", "nl")]
    options = {"datasets": work / "data", "out": tmp_path / "sweep", "examples": 0, "target_tokens": 8}
    sweep(SweepSettings(init=models, **options))
    assert [language_of_test(cell) for cell in (tmp_path / "sweep/data").glob("*/examples-0")] == ["de", "de"]


def test_a_job_that_summarizes_with_a_model_without_a_language_stores_the_detected_one(work, tmp_path):
    shutil.copytree(work / "pretrained/model", tmp_path / "stock", ignore=shutil.ignore_patterns("decoding.json"))
    options = {"model": tmp_path / "stock", "out": tmp_path / "out.jsonl", "target_tokens": 4, "workers": 1}
    for _ in range(2):
        assert len(list(summarize(SummarizeSettings(file=work / "data/test.jsonl", **options)))) == 3
    write_jsonl(tmp_path / "out.jsonl", [{"prediction": "Autos", "reference": "Auto"}])  # This is too little to detect.
    assert evaluate(EvaluateSettings(file=tmp_path / "out.jsonl"))["rouge1"] == 0


def test_select_and_baseline_detect_the_language(work):
    assert len(split_sentences(german.ONE_SENTENCE, "en")) > 1
    assert next(select(SelectSettings(file=work / "corpus.jsonl")))["sentences"][0] == german.ONE_SENTENCE
    rows = baseline(BaselineSettings(system="lead", file=work / "data/test.jsonl", sentences=1))
    assert next(rows)["prediction"] == german.ONE_SENTENCE
    assert "|language:de|" in rows.scores()["signature"]


def test_a_tokenizer_keeps_its_language(work):
    options = {"corpus": work / "corpus.jsonl", "out": work / "tokenizer", "vocab_size": 1000, "fit_vocab_size": True}
    assert train_tokenizer(TokenizerSettings(**options)) == train_tokenizer(TokenizerSettings(**options, language="de"))
    with pytest.raises(GapsumError, match="language: de there, fr now"):
        train_tokenizer(TokenizerSettings(**options, language="fr"))


def test_corpus_names_the_language_that_it_drops_and_passes_on_the_one_that_it_keeps(work, tmp_path, capsys):
    def build(inputs, name, **options):
        settings = CorpusSettings(inputs=inputs, out=tmp_path / name, min_words=1, keep_duplicates=True, **options)
        return corpus_with_workers(settings, in_this_process)

    with pytest.raises(GapsumError, match=r"removed are in de \(60\)\. --language de keeps"):
        build(work / "corpus.jsonl", "empty")
    write_jsonl(tmp_path / "one.jsonl", [{"text": "The council met on Tuesday to decide what should become of it."}])
    manifest = build((work / "corpus.jsonl", tmp_path / "one.jsonl"), "english")
    assert manifest["removed"]["language"]["languages"] == {"de": 60}
    assert "Warning: Only pages in en are kept, and those removed are in de (60)." in capsys.readouterr().err

    french = copy_with_language(work / "tokenizer", tmp_path / "french", "fr")
    for kept, expected in (("de", "de"), ("any", "fr")):
        build(work / "corpus.jsonl", kept, language=kept)
        make_shards(tmp_path / kept, french, tmp_path / f"shards-{kept}")
        assert ShardFolder(tmp_path / f"shards-{kept}").language == expected


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_a_recipes_language_reaches_every_stage_that_cannot_inherit_it(recipe):
    contents = read_toml(shipped_recipes()[recipe])
    variables, optional = contents["variables"], contents.get("optional", [])
    required = [f"{name}=x" for name, value in variables.items() if value in ("", []) and name not in optional]
    stages = recipe_stages(recipe, "/out", [*required, "language=de"])
    given = {stage.name for stage in stages if getattr(stage.settings, "language", None) == "de"}
    assert given
    for stage in stages:  # The stages are in order, so a stage that inherits passes the language on in turn.
        if given.intersection(stage.after):
            given.add(stage.name)
        elif hasattr(stage.settings, "language") and stage.settings.language != "any":
            assert stage.name in given
    if "language" in optional:
        for unset in (required, [*required, "language="]):
            assert not any(
                "--language=" in word for stage in recipe_stages(recipe, "/out", unset) for word in stage.arguments
            )


def test_select_folds_case_by_the_detected_language(tmp_path):
    sentences = [
        "IRMAK KIYISI ISLAK KALDI.",
        "Dünkü yağmurdan sonra ırmak taştı, kıyısı günlerce ıslak kaldı çünkü güneş hiç görünmedi.",
        "Belediye bu sabah şehir merkezinde yeni bir kütüphane açtı ve çocuklara hiç görülmemiş kitaplar dağıttı.",
    ]
    write_jsonl(tmp_path / "text.jsonl", [{"text": " ".join(sentences)}])
    write_jsonl(tmp_path / "split.jsonl", [{"sentences": sentences}])

    def selected(name, **options):
        return next(select(SelectSettings(file=tmp_path / name, ratio=0.67, **options)))["selected"]

    assert selected("text.jsonl") == selected("split.jsonl") == [0, 1]
    assert selected("split.jsonl", language="en") == [1, 2]


def test_english_stop_words_are_not_dropped_from_german_in_silence(work, tmp_path, capsys):
    warning = "knows only English stop words, and the language is de."
    next(select(SelectSettings(file=work / "corpus.jsonl", drop_stop_words=True)))
    assert warning in capsys.readouterr().err
    reset_say_once()
    make_shards(german.documents(5), work / "tokenizer", tmp_path / "shards", drop_stop_words=True)
    assert warning in capsys.readouterr().err


def test_a_model_without_a_language_works_in_the_detected_one(work, tmp_path, capsys):
    shutil.copytree(work / "pretrained/model", tmp_path / "stock", ignore=shutil.ignore_patterns("decoding.json"))
    options = {"model": tmp_path / "stock", "target_tokens": 4}
    list(summarize(SummarizeSettings(file=work / "data/test.jsonl", **options)))
    assert "from the text: language de" in capsys.readouterr().err

    checked_in = []
    check = Checker.check
    with mock.patch.object(
        Checker, "check", lambda self, pairs: checked_in.append(self.language) or check(self, pairs)
    ):
        Summarizer(**options, candidates=2, choose="support", checker="words")(german.documents(2))
    assert set(checked_in) == {"de"}
