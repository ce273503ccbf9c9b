"""A decoder-only model goes through the same commands as the others, and transformers agrees with the result."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers
from chat_models import chat_model, conversation_ids
from labelled import rows
from prose import documents, write_jsonl
from shards import make_shards
from small_models import bare, rows_in, snippet_of
from stopping import stopping_after

from finetune import Summarizer, SweepSettings, sweep
from finetune.training.winner.record import mean_rouge
from gapsum.cli import main
from gapsum.model.causal.sequences import pack_with_shared_opening
from gapsum.model.search.decoding import DEFAULT_PROMPT
from gapsum.model.weights import load_pretrained
from gapsum.training.run import RunFolder

PROMPT = "Name it:"
SPLITS = {"train": rows(12, 1), "validation": rows(4, 2), "test": rows(4, 3)}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("llama"), positions=512)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, split in SPLITS.items():
        write_jsonl(folder / f"{name}.jsonl", split)
    return folder


def finetune(data, init, out, *flags):
    quick = ["--batch-size=4", "--steps=4", "--target-tokens=96", "--optimizer=adamw", "--learning-rate=0.01"]
    return main(["finetune", str(data), f"--init={init}", f"--out={out}", f"--prompt={PROMPT}", *quick, *flags])


@pytest.fixture(scope="module")
def run(llama, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    assert finetune(data, llama, out) == 0
    return out


def loss_in_transformers(model, tokenizer, examples):
    """The mean loss of the summaries and their end tokens."""
    total = count = 0
    for row in examples:
        question = f"{PROMPT}\n\n{row['document']}"
        prompt, ids = conversation_ids(tokenizer, question), conversation_ids(tokenizer, question, row["summary"])[:-1]
        labels = [-100] * len(prompt) + ids[len(prompt) :]
        with torch.no_grad():
            loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        total, count = total + loss.item() * (len(ids) - len(prompt)), count + len(ids) - len(prompt)
    return total / count


def predictions_of(run):
    return [row["prediction"] for row in rows_in(run / "eval/test/predictions.jsonl")]


def test_the_saved_model_has_the_loss_that_validation_measured(run, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    before, after = (
        loss_in_transformers(transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer, SPLITS["validation"])
        for folder in (llama, run / "model")
    )
    assert after == pytest.approx(RunFolder(str(run)).best_criterion, abs=1e-4) and after < before - 0.1
    assert RunFolder(str(run)).settings["dropout"] == 0


def test_the_test_and_summarize_and_the_card_write_the_same_with_the_stored_prompt(run):
    texts, tested = [row["document"] for row in SPLITS["test"]], predictions_of(run)
    assert all(tested) and Summarizer(run)(texts) == tested
    assert [bare(snippet_of(run / "model")(text)) for text in texts] == list(map(bare, tested))
    assert Summarizer(run, prompt=DEFAULT_PROMPT)(texts) != tested


def test_a_stock_model_is_greedy_whatever_its_generation_config_says(llama, tmp_path):
    texts = [row["document"] for row in SPLITS["test"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    assert main(["summarize", str(llama), str(source), "--target-tokens=6", f"--out={tmp_path / 'out.jsonl'}"]) == 0
    for text, row in zip(texts, rows_in(tmp_path / "out.jsonl"), strict=True):
        ids = torch.tensor([conversation_ids(tokenizer, f"{DEFAULT_PROMPT}\n\n{text}")])
        written = model.generate(ids, max_new_tokens=6, do_sample=False, repetition_penalty=1.0)[0, ids.shape[1] :]
        assert bare(row["prediction"]) == bare(tokenizer.decode(written, skip_special_tokens=True))
        assert row["problem"] == "the answer was cut off"


def test_a_chat_model_whose_config_names_no_causal_head_summarizes_and_is_exported(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["architectures"]
    (folder / "config.json").write_text(json.dumps(config))
    assert Summarizer(folder, target_tokens=4)("It rained.") == Summarizer(llama, target_tokens=4)("It rained.")
    assert main(["export", str(folder), "--format=transformers", f"--out={tmp_path / 'export'}"]) == 0


def test_in_bf16_the_weights_never_exist_in_fp32(llama):
    with mock.patch("gapsum.model.causal.spec.load_pretrained", wraps=load_pretrained) as load:
        assert Summarizer(llama, precision="bf16", target_tokens=3)("It rained.")
    assert load.call_args.kwargs["dtype"] == torch.bfloat16


def test_a_stopped_run_ends_with_the_same_weights(run, llama, data, tmp_path):
    with stopping_after(2):
        assert finetune(data, llama, tmp_path) == 75
    assert Summarizer(tmp_path)._backend._decoding.prompt == PROMPT  # Its checkpoint is a model too.
    assert main(["finetune", f"--out={tmp_path}"]) == 0
    whole, resumed = (safetensors.torch.load_file(folder / "model/model.safetensors") for folder in (run, tmp_path))
    torch.testing.assert_close(resumed, whole)


def test_lora_ends_as_an_adapter_that_peft_loads(llama, data, tmp_path):
    out = tmp_path / "run"
    assert finetune(data, llama, out, "--lora=2") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter")
    loss = loss_in_transformers(model, tokenizer, SPLITS["validation"])
    assert loss == pytest.approx(RunFolder(str(out)).best_criterion, abs=1e-4)
    texts = [row["document"] for row in SPLITS["test"]]
    assert Summarizer(out / "adapter")(texts) == predictions_of(out)
    assert main(["export", str(out / "adapter"), "--format=transformers", f"--out={tmp_path / 'merged'}"]) == 0
    assert Summarizer(tmp_path / "merged")(texts) == predictions_of(out)


def test_folds_score_every_row(llama, tmp_path):
    table = write_jsonl(tmp_path / "rows.jsonl", SPLITS["train"])
    assert finetune(table, llama, tmp_path / "run", "--folds=2", "--steps=1", "--target-tokens=8") == 0
    assert len(predictions_of(tmp_path / "run")) == 12 and Summarizer(tmp_path / "run")("It rained.")


def test_prompt_and_answer_share_the_positions(tmp_path, capfd):
    summarizer = Summarizer(chat_model(tmp_path, positions=128), prompt=PROMPT, target_tokens=80)
    summarizer(" ".join(documents(20)))
    assert "have over 48 tokens" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--prefix=summarize: ", "Give --prompt instead"),
        ("--chunk-tokens=64", "Raise --input-tokens instead"),
        ("--decoder-layers=1", "is decoder-only"),
        ("--input-tokens=500", "512 positions for prompt and answer together"),
        ("--input-tokens=8", "no room for a document"),
    ],
)
def test_what_does_not_suit_the_model_is_refused_before_any_work(llama, data, tmp_path, capfd, flag, message):
    assert finetune(data, llama, tmp_path / "run", flag) == 2
    assert message in capfd.readouterr().err and not (tmp_path / "run").exists()


def test_calibration_and_a_prompt_for_another_model_are_refused(run, pegasus, data, tmp_path, capfd):
    assert main(["calibrate", str(data), f"--init={run}", f"--out={tmp_path / 'run'}"]) == 2
    assert "is decoder-only" in capfd.readouterr().err
    assert finetune(data, pegasus, tmp_path / "run") == 2
    assert "Give --prefix" in capfd.readouterr().err


def test_pretraining_learns_the_gaps_under_the_prompt_that_it_stores(llama, data, tmp_path, capfd):
    shards, out = make_shards(documents(60), llama, tmp_path / "shards", window=128).path, tmp_path / "run"
    lengths = ["--input-tokens=192", "--target-tokens=64", "--steps=6", "--validate-every=3", "--batch-size=4"]
    line = ["pretrain", shards, f"--init={llama}", f"--out={out}", f"--prompt={PROMPT}", "--kept-share=0", *lengths]
    assert main(["plan", "--", *line]) == 0
    with mock.patch("gapsum.model.causal.spec.pack_with_shared_opening", wraps=pack_with_shared_opening) as pack:
        assert main([*line, f"--probe={data}", "--probe-examples=4"]) == 0
    decode = transformers.AutoTokenizer.from_pretrained(llama).decode
    sources = [decode(pair.source) for call in pack.call_args_list for pair in call.args[0]]
    assert sources and all(source.startswith(f"<s><turn>user\n{PROMPT}\n\n") for source in sources)
    samples = re.findall("input: .*", capfd.readouterr().err)
    assert samples and not any("turn>" in sample for sample in samples)
    first, last = (line for line in RunFolder(str(out)).logged_metrics if "probe_bits_per_byte" in line)
    assert last["probe_bits_per_byte"] < first["probe_bits_per_byte"]
    assert json.loads((out / "model/decoding.json").read_text())["prompt"] == PROMPT

    line = ["finetune", str(data), f"--init={out}", f"--out={tmp_path / 'tuned'}", "--steps=1", "--target-tokens=4"]
    assert main(line) == 0
    assert json.loads((tmp_path / "tuned/model/decoding.json").read_text())["prompt"] == PROMPT


def test_one_sweep_races_it_against_an_encoder_decoder_and_keeps_the_better(llama, pegasus, data, tmp_path):
    flags = {"prompt": PROMPT, "prefix": "Sum: ", "dropout": 0.1, "steps": 2, "input_tokens": 64, "target_tokens": 8}
    result = sweep(SweepSettings(datasets=[data], init=[llama, pegasus], examples=4, seed=0, out=tmp_path, **flags))
    of_llama, of_pegasus = (RunFolder(str(next(tmp_path.glob(f"*/{model.name}/ex*")))) for model in (llama, pegasus))
    assert [of_llama.settings[name] for name in ("prompt", "prefix", "dropout")] == [PROMPT, None, 0.1]
    assert [of_pegasus.settings[name] for name in ("prompt", "prefix", "dropout")] == [None, "Sum: ", 0.1]
    better = max((of_llama, of_pegasus), key=lambda run: mean_rouge(run.validation_scores))
    (winner,) = result.winners.values()
    assert Summarizer(winner)([row["document"] for row in SPLITS["test"]]) == predictions_of(Path(better.path))
