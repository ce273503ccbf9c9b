"""Gap sentences for models that transformers builds, and gaps like given summaries."""

import json
import shutil

import pytest
import torch
import transformers
from prose import documents, write_corpus, write_jsonl
from ranks import run_on_ranks
from seq2seq_folders import random_seq2seq
from shards import make_shards
from tiny import assert_same_weights, flags, losses
from tokenizers import ByteLevelBPETokenizer, SentencePieceUnigramTokenizer

from gapsum import GapsumError
from gapsum.commands.settings import FROM_PRESET
from pretrain import PretrainSettings, ShardFolder, pretrain
from pretrain.shards.stream import ExampleStream
from pretrain.training.command import plan_job
from pretrain.training.objective import masker_of
from pretrain.training.plan import resolve
from tokenizer.stock import load_tokenizer

QUICK = {"steps": 2, "batch_size": 3, "log_every": 1, "dropout": 0, "warmup_steps": 0, "learning_rate": 0.01}
QUICK |= {"input_tokens": 60, "target_tokens": 40, "validation_examples": 2, "kept_share": 0}


def tokenizer_of(kind, texts):
    if kind == "bart":
        bytes_ = ByteLevelBPETokenizer()
        bytes_.train_from_iterator(texts, 400, special_tokens=["<pad>", "</s>", "<s>", "<unk>", "<mask>"])
        model = json.loads(bytes_.to_str())["model"]
        return transformers.BartTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    first = ["<s>", "<pad>", "</s>", "<unk>"] if kind == "mbart" else ["<pad>", "</s>", "<unk>"]
    unigram = SentencePieceUnigramTokenizer()
    unigram.train_from_iterator(texts, 200, special_tokens=first, unk_token="<unk>", show_progress=False)
    vocabulary = list(map(tuple, json.loads(unigram.to_str())["model"]["vocab"]))
    return (transformers.MBartTokenizer if kind == "mbart" else transformers.T5Tokenizer)(vocab=vocabulary)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A model and shards for each kind."""
    folder, texts = tmp_path_factory.mktemp("adapting"), documents(40, 0, 5)
    corpus = write_corpus(folder / "corpus.jsonl", 40)
    for kind in ("t5", "bart", "mbart"):
        (tokenizer := tokenizer_of(kind, texts)).save_pretrained(folder / kind)
        model = random_seq2seq(kind, rows=len(tokenizer))
        model.config.update({"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id})
        if kind == "t5":
            model.config.task_specific_params = {"summarization": {"prefix": "Ba. "}}
        model.save_pretrained(folder / kind)
        make_shards(corpus, folder / kind, folder / f"{kind}-shards", window=50, language="de")
    return folder


def settings_for(made, kind, out, **more):
    return PretrainSettings(shards=[made / f"{kind}-shards"], init=made / kind, out=out, **QUICK | more)


@pytest.mark.parametrize(
    ("kind", "opening", "mask", "ending"),
    [("t5", "Ba.", "<extra_id_0>", "</s>"), ("bart", "<s>", "<mask>", "</s>"), ("mbart", "", "<mask>", "</s>de_DE")],
)
def test_each_family_has_its_own_marks_and_the_loss_of_transformers(made, kind, opening, mask, ending, tmp_path):
    settings, shards = settings_for(made, kind, tmp_path), ShardFolder(made / f"{kind}-shards")
    masker = masker_of(resolve(settings).settings, load_tokenizer(shards.tokenizer_folder, "de"))
    pairs = [it.pair for it in ExampleStream([shards], (), masker, 3, 0, 2).training(1, range(3))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrain(settings))
    for source, target in ((tokenizer.decode(it.source), tokenizer.decode(it.target)) for it in pairs):
        assert source.startswith(opening) and mask in source
        assert source.replace(" ", "").endswith(ending) and target.replace(" ", "").endswith(ending)

    def loss(folder):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        sides = ((torch.tensor(it.source)[None], torch.tensor(it.target)[None]) for it in pairs)
        return sum(model(source, labels=target).loss.item() * target.numel() for source, target in sides)

    assert losses(tmp_path)[0] == pytest.approx(loss(made / kind) / sum(len(it.target) for it in pairs), abs=1e-4)
    assert loss(tmp_path / "model") < loss(made / kind)


def test_ranks_that_resume_give_the_lone_result(made, tmp_path):
    layouts = [("t5", 1, {}), ("mbart", 3, {}), ("bart", 2, {"lora": 2})]
    commands = [
        ["pretrain", made / f"{kind}-shards", *flags(**QUICK | more | given, init=made / kind, out=tmp_path / kind)]
        for kind, stage, more in layouts
        for given in ({"steps": 1, "zero_stage": stage}, {"steps": 2, "zero_stage": stage})
    ]
    run_on_ranks(2, commands)
    for kind, _, more in layouts:
        pretrain(settings_for(made, kind, lone := tmp_path / f"lone-{kind}", **more))
        assert losses(tmp_path / kind) == pytest.approx(losses(lone), abs=1e-4)
        assert_same_weights(tmp_path / kind, lone, tolerance=2e-3)


@pytest.mark.parametrize(("init", "message"), [(None, "Give that model as --init"), ("bart", "another tokenizer")])
def test_shards_of_another_vocabulary_are_refused(made, init, message, tmp_path):
    with pytest.raises(GapsumError, match=message):
        pretrain(PretrainSettings(shards=[made / "t5-shards"], init=init and made / init, out=tmp_path))


@pytest.mark.parametrize(
    ("kind", "hidden", "given", "rate"),
    [
        ("t5", 512, {}, 3e-3),
        ("t5", 512, {"optimizer": "adamw"}, 3e-4),
        ("t5", 512, {"preset": "modern-tiny"}, 3e-4),
        ("bart", 768, {"preset": "mixed"}, 1e-3),
        ("bart", 768, {"optimizer": "adamw"}, 3e-5),
        ("bart", 768, {"learning_rate": 0.03}, 0.03),
    ],
)
def test_trained_weights_get_a_rate_that_suits_them(made, kind, hidden, given, rate, tmp_path):
    start = shutil.copytree(made / kind, tmp_path / "start")
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"d_model": hidden}))
    given = {"learning_rate": FROM_PRESET, "input_tokens": 60, "target_tokens": 40} | given
    settings = PretrainSettings(shards=[made / f"{kind}-shards"], init=start, out=tmp_path / "run", **given)
    assert plan_job(settings).settings.learning_rate == rate


@pytest.mark.parametrize("given", [{"phrase_words": 6}, {"strategy": "key-phrase", "ratio": 0.4}])
def test_a_flag_of_another_kind_of_gap_is_refused(made, given, tmp_path):
    with pytest.raises(GapsumError, match="does not apply to --strategy"):
        pretrain(settings_for(made, "t5", tmp_path, **given))


@pytest.mark.parametrize(
    ("words", "given", "expected"),
    [
        (3, {}, {"strategy": "key-phrase", "phrase_words": 3, "kept_share": 0.6}),
        (3, {"kept_share": 0.5}, {"strategy": "key-phrase", "kept_share": 0.5}),
        (3, {"strategy": "lead"}, {"strategy": "lead", "ratio": (0.05,)}),
        (3, {"phrase_words": 6}, {"strategy": "key-phrase", "phrase_words": 6}),
        (20, {"phrase_words": 4}, {"strategy": "key-phrase", "phrase_words": 4}),
        (3, {"strategy": "ind-orig"}, {"strategy": "ind-orig", "ratio": (0.05,)}),
        (3, {"ratio": 0.3}, {"strategy": "ind-orig", "ratio": (0.3,)}),
        (20, {"preset": "mixed"}, {"strategy": "ind-orig", "ratio": (0.2,), "kept_share": 0.1}),
    ],
)
def test_gaps_follow_the_summaries(words, given, expected, tmp_path):
    labels = write_jsonl(tmp_path / "labels.jsonl", [{"document": "ba " * 100, "summary": "do " * words}])
    settings = resolve(PretrainSettings(shards=["s"], out="o", gaps_like=labels, **given)).settings
    assert {name: getattr(settings, name) for name in expected} == expected


def test_gaps_follow_japanese_summaries_by_their_words_and_not_their_characters(tmp_path):
    # Twenty words of two characters each, beside a window that holds 0.75 * 200 words.
    labels = write_jsonl(tmp_path / "labels.jsonl", [{"document": "東京、" * 1000, "summary": "大阪、" * 20}])
    settings = resolve(PretrainSettings(shards=["s"], out="o", gaps_like=labels, input_tokens=200)).settings
    assert settings.ratio == (0.13,)
