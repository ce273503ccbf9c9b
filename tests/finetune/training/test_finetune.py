import json
import math
import shutil
import signal

import pytest
import torch
from labelled import QUICK, rows
from padded import random_pegasus
from prose import documents, write_jsonl
from ranks import run_on_ranks
from real_sets import SAMPLES
from safetensors.torch import load_file
from tiny import TINY, assert_same_weights, flags, losses, metrics, weights
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from finetune.summarizing.summarizer import Summarizer
from finetune.training import parts
from finetune.training.command import FinetuneSettings
from finetune.training.plan import resolve
from finetune.training.tasks.base import FinetuneTask
from finetune.training.tasks.seq2seq import Seq2SeqTask
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.training.task import ValidationResult


def config(run):
    return json.loads((run / "config.json").read_text())


def predictions(run):
    return [json.loads(line) for line in (run / "eval" / "test" / "predictions.jsonl").read_text().splitlines()]


def their_loss(folder, examples, smoothing):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([row["document"] for row in examples], padding=True, return_tensors="pt")
    labels = tokenizer([row["summary"] for row in examples], padding=True, return_tensors="pt").input_ids
    labels[labels == 0] = -100
    logits = model(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask, labels=labels).logits
    return functional.cross_entropy(logits.mT, labels, label_smoothing=smoothing).item()


@pytest.mark.parametrize("start", ["pegasus", "t5", "bart"])
def test_losses_equal_transformers_and_the_export_is_the_best_model(tune, starts, start):
    run = tune(start=start, batch_size=100, dropout=0, target_tokens=64, validate_every=2, micro_batch_tokens=300)
    assert losses(run)[0] == pytest.approx(their_loss(starts / start, rows(12, 0), 0.1), abs=1e-4)
    assert min(losses(run, "validation_loss")) == pytest.approx(their_loss(run / "model", rows(5, 1), 0.0), abs=1e-4)
    assert [row["prediction"] for row in predictions(run)] == Summarizer(run)([row["document"] for row in rows(3, 2)])


def test_a_model_from_nothing_learns_a_few_examples_by_heart(tune, tmp_path, small_tokenizer):
    (tmp_path / "same").mkdir()
    for split in ("train", "validation", "test"):
        write_jsonl(tmp_path / "same" / f"{split}.jsonl", rows(4, 0))
    run = tune(
        start=None,
        dataset=tmp_path / "same",
        tokenizer=small_tokenizer,
        preset="tiny",
        steps=120,
        label_smoothing=0,
        dropout=0,
        target_tokens=64,
    )
    assert [row["prediction"] for row in predictions(run)] == [row["summary"] for row in rows(4, 0)]
    assert json.loads((run / "eval" / "test" / "scores.json").read_text())["rouge2"] == 100


def test_without_a_tokenizer_one_is_learnt_from_the_documents(tune, tmp_path):
    run = tune(
        start=None, dataset=write_jsonl(tmp_path / "one.jsonl", rows(900, 0)), preset="tiny", steps=1, test_examples=2
    )
    assert len(predictions(run)) == 2
    assert len(AutoTokenizer.from_pretrained(run / "model")) > 1103
    with pytest.raises(GapsumError, match="too little text"):
        tune("small", start=None)
    assert len(predictions(tune("small"))) == 3


def test_the_best_checkpoint_is_kept_and_patience_ends_the_run(tune, monkeypatch):
    def run_with(criteria, **settings):
        monkeypatch.setattr(
            FinetuneTask,
            "validate",
            lambda *_: ValidationResult({"validation_loss": (c := next(criteria))}, criterion=c),
        )
        return tune(validate_every=1, save_every=1, keep_checkpoints=1, warmup_steps=0, **{"patience": 3} | settings)

    run_with(iter([5, 2, 3]), steps=3)
    run = run_with(iter([4, 2]), steps=50)
    assert (config(run)["finished_steps"], config(run)["best"]) == (5, {"step": 2, "criterion": 2})
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2", "step-5"]
    two_steps = run_with(iter([2, 1]), name="two steps", steps=2)
    assert_same_weights(run, two_steps)
    assert predictions(run) == predictions(two_steps)
    assert config(run_with(iter([]), steps=99))["finished_steps"] == 5
    assert config(run_with(iter([7]), steps=99, patience=4))["finished_steps"] == 6


def test_a_stop_during_the_test_keeps_what_was_decoded(tune, monkeypatch):
    decoded, original = [], Seq2SeqTask.predict

    def predict(system, model, documents):
        decoded.extend(documents)
        if len(decoded) == 2:
            signal.raise_signal(signal.SIGTERM)
        return original(system, model, documents)

    monkeypatch.setitem(parts._ITEMS_PER_RANK, "cpu", 1)
    monkeypatch.setattr(Seq2SeqTask, "predict", predict)
    with pytest.raises(GapsumError, match="Stopped after 2 test documents"):
        tune()
    resumed = tune()
    assert decoded == [row["document"] for row in rows(3, 2)]
    assert predictions(resumed) == predictions(tune("whole"))


def test_positions_extend_and_cutting_is_reported(tune, tmp_path, capsys):
    long = [row | {"document": " ".join(documents(n + 1, n, 12) * 3)} for n, row in enumerate(rows(10, 0))]
    run = tune(
        dataset=write_jsonl(tmp_path / "long.jsonl", long), input_tokens=1024, target_tokens=3, steps=1, batch_size=8
    )
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert AutoModelForSeq2SeqLM.from_pretrained(run / "model").config.max_position_embeddings == 1024
    cut = config(run)["derived"]["cut"]
    assert (
        0
        < sum(split["inputs"] for split in cut.values())
        == sum(len(tokenizer(r["document"]).input_ids) > 1024 for r in long)
    )
    assert f"train: 8 examples; cut: {cut['train']['inputs']} inputs and 8 targets" in capsys.readouterr().err
    with pytest.raises(GapsumError, match="has 128 positions"):
        tune("bart", start="bart", input_tokens=1024)


def test_few_examples_are_nested_and_zero_only_tests(tune, starts):
    def ids(run):
        return json.loads((run / "train_ids.json").read_text())

    two, five = tune("2", examples=2, cap_validation=True, steps=1), tune("5", examples=5, steps=1)
    assert set(ids(two)) < set(ids(five))
    assert ids(five) != ids(tune("other", examples=5, seed=1, steps=1))
    assert config(two)["derived"]["cut"]["validation"]["of"] == 2
    zero = tune("0", examples=0)
    assert metrics(zero) == []
    assert torch.equal(
        weights(zero)["model.shared.weight"], load_file(starts / "pegasus" / "model.safetensors")["model.shared.weight"]
    )
    with pytest.raises(GapsumError, match="has 12 to train on"):
        tune("13", examples=13)


def test_only_the_weights_asked_for_stay(tune):
    for keep, left in {"model": {"model"}, "none": set()}.items():
        run = tune(keep, keep_weights=keep, steps=1)
        assert {path.name for path in run.iterdir()} & {"model", "checkpoints"} == left
        assert len(predictions(tune(keep, keep_weights=keep, steps=1))) == 3
        with pytest.raises(GapsumError, match="to continue from"):
            tune(keep, keep_weights=keep, steps=2)


def test_ranks_stages_and_resuming_give_the_lone_result(tune, data, starts, tmp_path):
    same = QUICK | {
        "dropout": 0,
        "validate_every": 2,
        "select_by": "rouge",
        "warmup_steps": 0,
        "micro_batch_tokens": 100,
    }
    same |= {"batch_size": 2, "beams": 2}
    layouts = [("pegasus", 3, {}), ("bart", 2, {"chunk_tokens": 16}), ("t5", 3, {"lora": 2})]
    commands = [
        [
            "finetune",
            data,
            "--init",
            starts / start,
            "--out",
            tmp_path / f"ranks-{number}",
            *flags(**same | more | {"steps": steps}, zero_stage=stage),
        ]
        for number, (start, stage, more) in enumerate(layouts)
        for steps in (2, 4)
    ]
    run_on_ranks(3, commands)
    for number, (start, _, more) in enumerate(layouts):
        lone, ranks = tune(f"lone-{number}", start, **same | more), tmp_path / f"ranks-{number}"
        for key in ("loss", "validation_loss", "validation_rouge1"):
            assert losses(ranks, key) == pytest.approx(losses(lone, key), abs=1e-4)
        assert predictions(ranks) == predictions(lone)
        assert_same_weights(ranks, lone, tolerance=1e-4)


def test_known_sets_bring_their_presets():
    def values(dataset, **settings):
        made = resolve(FinetuneSettings(dataset=dataset, out="o", **settings), is_estimate=True).settings
        return made.batch_size, made.learning_rate, made.steps

    assert values("cnn_dailymail", init="m") == (256, 1e-3, 210_000)
    assert values("xsum=files", init="m", examples=100) == (256, 5e-4, 2000)
    assert values("xsum") == (256, 0.01, 30_000)


@pytest.mark.realdata
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.dataset)
def test_every_real_sample_takes_a_step(tune, real_data, tmp_path, sample):
    dataset = sample.training_argument(real_data, tmp_path)
    run = tune(dataset=dataset, examples=1, steps=1, validation_examples=1, test_examples=1, beams=1)
    assert math.isfinite(*losses(run))
    assert not torch.equal(weights(run)["model.shared.weight"], random_pegasus(rows=1103).model.shared.weight)


def stored_settings(run):
    return json.loads((run / "config.json").read_text())["settings"]


def test_a_modern_model_is_tuned_with_its_optimizer_and_summarizes_as_in_transformers(tune, small_shards, tmp_path):
    start, options = tmp_path / "start", flags(**TINY, preset="modern-tiny", steps=3, decoder_layers=2)
    assert main(["pretrain", str(small_shards), "--out", str(start), *options]) == 0
    run = tune(init=start, min_tokens=6, target_tokens=7, schedule="cosine", clip_norm=1)
    assert stored_settings(run)["optimizer"] == "muon"
    assert losses(run, "epoch") == pytest.approx([step / 3 for step in range(1, 5)], abs=1e-6)
    model, reader = AutoModelForSeq2SeqLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    assert (type(model).__name__, model.config.decoder.num_hidden_layers) == ("T5GemmaForConditionalGeneration", 2)
    text = rows(1, 7)[0]["document"]
    expected = reader.decode(model.generate(**reader(text, return_tensors="pt"))[0], skip_special_tokens=True)
    assert expected and Summarizer(run)(text).split() == expected.split()
    shutil.rmtree(start)
    assert len(losses(tune(init=start, min_tokens=6, target_tokens=7, schedule="cosine", clip_norm=1, steps=5))) == 5


def test_a_model_is_fine_tuned_with_the_optimizer_that_trained_it(tune, data):
    start = tune(optimizer="adamw", learning_rate=1e-4)
    assert resolve(FinetuneSettings(dataset=data, init=start, out="unused")).settings.optimizer == "adamw"


def test_a_modern_model_from_nothing_cools_down_in_a_branch(tune, small_tokenizer):
    settings = {"start": None, "tokenizer": small_tokenizer, "preset": "modern-tiny", "warmup_steps": 1}
    settings |= {"schedule": "wsd", "validate_every": 2, "save_every": 2}
    stable = tune("stable", **settings, steps=5)
    branch = tune("branch", **settings, cool_down_from=stable / "checkpoints" / "step-2", cool_down_steps=2)
    assert metrics(branch) == metrics(tune("planned", **settings, steps=4, cool_down_steps=2))
    assert (branch / "eval" / "test" / "scores.json").exists()


def test_a_cool_down_divides_the_data_as_the_run_that_it_branches_from(tune):
    quick = {"validation_examples": 0, "test_examples": 0}
    stable = tune("stable", steps=1, split_rules=1, **quick)
    branch = tune("branch", cool_down_from=stable / "checkpoints" / "step-1", **quick)
    assert config(branch)["identity"]["split_rules"] == 1


@pytest.mark.parametrize("start", ["t5", "bart"])
def test_muon_leaves_tables_and_the_output_layer_to_adamw(tune, start):
    (part,) = (tune(start=start, optimizer="muon") / "checkpoints" / "step-4").glob("part-*")
    stored = load_file(part)
    with_muon = {name.partition("/")[2] for name in stored if name.startswith("momentum/")}
    matrices = {name.partition("/")[2] for name, it in stored.items() if name.startswith("weights/") and it.dim() == 2}
    tables = ("shared", "embed_", "lm_head", "relative_attention_bias", "final_logits_bias")
    assert with_muon == {name for name in matrices if not any(word in name for word in tables)} != set()
