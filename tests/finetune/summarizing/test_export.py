"""Exports, against the models that they were made from."""

import json

import ctranslate2
import pytest
import torch
from ctranslate2.converters import TransformersConverter
from labelled import QUICK, rows
from seq2seq_folders import BEGIN, END, random_seq2seq, save_with_letters
from small_models import TEXTS, bare, own_model, rows_in, snippet_of
from specs import PAIRS
from transformers import AutoModelForSeq2SeqLM

from finetune import FinetuneSettings, Summarizer, finetune
from gapsum.cli import main
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.family import family_of
from gapsum.model.shrinking import kept_layers
from gapsum.runtime.errors import GapsumError

KINDS = ["pegasus", "modern", "bart", "t5", "mt5"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, small_tokenizer, pegasus):
    folder = tmp_path_factory.mktemp("models")
    bart = random_seq2seq("bart", eagerness=2.0, decoder_attention_heads=2)
    forced = {"forced_bos_token_id": BEGIN, "forced_eos_token_id": END, "min_length": 5, "no_repeat_ngram_size": 3}
    t5, gated = random_seq2seq("t5", 64), random_seq2seq("mt5", 64)  # With more rows than tokens, as the real ones.
    for name, weights in gated.named_parameters():  # T5 does not scale its attention, which so magnifies rounding.
        weights.data *= 0.5 if ".q." in name else 1
    t5.config.task_specific_params = {"summarization": {"prefix": "ab ", "min_length": 3}, "translation": {}}
    return {
        "pegasus": pegasus,
        "modern": own_model(folder / "modern", small_tokenizer, "modern"),
        "bart": save_with_letters(bart, folder / "bart", max_length=14, **forced),
        "t5": save_with_letters(t5, folder / "t5", max_length=12, suppress_tokens=[3, 60, 61, 62, 63]),
        "mt5": save_with_letters(gated, folder / "mt5", max_length=12, suppress_tokens=[3, 60, 61, 62, 63]),
    }


def export(model, out, *flags, expect=0):
    assert main(["export", str(model), f"--out={out}", "--format=ctranslate2", *flags]) == expect
    return out


def assert_same_log_probabilities(model, exported):
    family = family_of(config := json.loads((model / "config.json").read_text()))
    spec = family.spec(family.read_architecture(config, ""), str(model))
    network, translator = spec.network().eval(), ctranslate2.Translator(str(exported))
    tokens = json.loads((exported / "shared_vocabulary.json").read_text())
    for pair in PAIRS:
        ours = -network.losses(spec.micro_batches([pair], UNLIMITED)[0])[1][: len(pair.target)]
        (theirs,) = translator.score_batch(*([[tokens[it] for it in side]] for side in (pair.source, pair.target)))
        torch.testing.assert_close(torch.tensor(theirs.log_probs[:-1]), ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_has_the_log_probabilities_and_the_summaries_of_its_model(kind, models, tmp_path):
    out = export(models[kind], tmp_path / "export")
    assert_same_log_probabilities(models[kind], out)
    ours, exported = Summarizer(models[kind]), Summarizer(out)
    assert len(set(expected := ours(TEXTS))) > 2
    assert exported(TEXTS) == expected
    assert [bare(snippet_of(out)(text)) for text in TEXTS[1:2]] == [bare(expected[1])]
    for penalty in ("paper", "transformers"):
        beams = {"beams": 3, "length_penalty": penalty}
        assert sum(map(str.__eq__, exported(TEXTS, **beams), ours(TEXTS, **beams))) >= 7


@pytest.mark.parametrize("kind", KINDS[:4])
def test_a_shrunken_model_has_its_layers_a_true_card_and_suits_the_stock_converter(kind, models, tmp_path):
    model = (run := tmp_path / "run") / "model"
    whole = AutoModelForSeq2SeqLM.from_pretrained(models[kind])
    given = {"decoder_layers": 2 if kind == "modern" else 1, "steps": 0, "beams": 3, "alpha": 2.0, "input_tokens": 20}
    given |= {"length_penalty": "paper", "dataset": rows(30, 0), "init": models[kind], "out": run, "cut": True}
    scores = finetune(FinetuneSettings(**QUICK | given))
    shrunken, report = AutoModelForSeq2SeqLM.from_pretrained(model, output_loading_info=True)
    assert not any(report.values())
    before, after = (getattr(it := m.get_decoder(), "layers", None) or it.block for m in (whole, shrunken))
    assert len(after) < len(before)
    for old, new in zip((0, 2), after, strict=False):
        torch.testing.assert_close(new.state_dict(), before[old].state_dict())

    tested, summarize = rows_in(run / "eval/test/predictions.jsonl"), snippet_of(model)
    assert [bare(summarize(row["document"])) for row in tested] == [bare(row["prediction"]) for row in tested]
    card, interval = (model / "README.md").read_text(), "({:.2f} to {:.2f})".format(*scores["intervals"]["rouge1"])
    assert interval in card and "24 labelled examples" in card and str(tmp_path.parent) not in card
    (task,) = json.loads((model / "config.json").read_text())["task_specific_params"].values()
    assert (task["prefix"], task["max_length"], task["min_length"]) == ("ab " * (kind == "t5"), 25, 0)

    TransformersConverter(str(model)).convert(str(tmp_path / "stock"))
    assert_same_log_probabilities(model, tmp_path / "stock")
    assert interval in (export(run, tmp_path / "export") / "README.md").read_text()


def test_layers_are_those_of_the_paper():
    published = {(12, 3): (0, 6, 11), (16, 3): (0, 8, 15), (6, 3): (0, 2, 5), (12, 6): (0, 2, 4, 7, 9, 11)}
    published |= {(16, 4): (0, 5, 10, 15), (16, 6): (0, 3, 6, 9, 12, 15), (6, 2): (0, 5), (6, 1): (0,)}
    assert {depths: kept_layers(*depths) for depths in published} == published


def test_an_export_is_smaller_in_int8_and_keeps_to_what_it_can_do(models, pegasus, tmp_path, capfd):
    small, whole = export(pegasus, tmp_path / "int8", "--quantize=int8"), export(pegasus, tmp_path / "fp32")
    assert (small / "model.bin").stat().st_size < (whole / "model.bin").stat().st_size * 0.6
    assert all(Summarizer(small)(TEXTS))
    export(pegasus, small, "--quantize=int8")
    with pytest.raises(GapsumError, match="Give the same limit to `gapsum export`"):
        Summarizer(small, input_tokens=600)
    longer, text = export(pegasus, tmp_path / "longer", "--input-tokens=600"), " ".join(TEXTS * 9)
    assert Summarizer(longer)(text) == Summarizer(pegasus, input_tokens=600)(text)
    with pytest.raises(GapsumError, match="is an export"):
        finetune(FinetuneSettings(dataset=rows(30, 0), init=small, out=tmp_path / "run"))
    with pytest.raises(GapsumError, match="has only 2"):
        finetune(FinetuneSettings(dataset=rows(30, 0), init=models["t5"], out=tmp_path / "run", decoder_layers=3))
    for model, out, cause in (
        (pegasus, small, "quantize: int8 there"),
        (pegasus, pegasus, "holds other files"),
        (save_with_letters(random_seq2seq("bart"), tmp_path / "odd"), tmp_path / "again", "equally many heads"),
        (small, tmp_path / "again", "is an export already"),
    ):
        capfd.readouterr()
        export(model, out, expect=2)
        assert cause in capfd.readouterr().err


def test_the_recipe_goes_from_text_to_an_export_and_compares_the_three(models, tmp_path, capfd):
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(20, 0)))
    values = {"corpus": data, "dataset": data, "teacher": models["t5"], "decoder_layers": 1}
    flags = [f"--set={name}={value}" for name, value in values.items()]
    command = ["run", "distil", "--scale=laptop", f"--out={tmp_path / 'out'}", *flags]
    assert main([*command, "--set=decoder_layers=3"]) == 2 and not (tmp_path / "out").exists()  # Before any label.
    assert main(command) == 0
    teacher, student, exported = (line.split() for line in capfd.readouterr().out.splitlines()[-5:-2])
    assert (teacher[0], student[0], exported[0]) == ("teacher", "student", "int8")
    assert teacher[-1] == "1.00" and "Systems compared" in (tmp_path / "out/report.html").read_text()
    labelled, tested = (rows_in(tmp_path / "out" / name) for name in ("pseudo-labels.jsonl", "test.jsonl"))
    assert len(labelled) == 16 and not {row["document"] for row in labelled} & {row["document"] for row in tested}
    labels = sum(bool(row["prediction"]) for row in rows_in(tmp_path / "out/pseudo-labels.jsonl"))
    assert f"{labels} labelled examples of `pseudo-labels`" in (tmp_path / "out/int8/README.md").read_text()
