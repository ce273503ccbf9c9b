"""No command works on with a model that has changed, or takes a run's older weights for its newest."""

import functools
import json
import shutil
from pathlib import Path

import pytest
import torch
from prose import write_jsonl
from safetensors.torch import load_file, save_file
from small_models import TEXTS, bare, snippet_of
from stopping import stopping_after
from transformers import AutoModelForSeq2SeqLM

from cluster.jobs.status import folder_progress
from finetune import Summarizer
from gapsum.io.models import model_source
from gapsum.io.models.model_source import model_fingerprint

TRAINING = ["--batch-size=4", "--target-tokens=8", "--learning-rate=0.01", "--validation-size=0", "--test-size=2"]


@pytest.fixture
def gapsum(pegasus, run_line):
    """Runs a command line in a folder that has the model `base`, labelled `data.jsonl` and `in.jsonl`."""
    shutil.copytree(pegasus, "base")
    return functools.partial(run_line, TRAINING)


def nudge(path):
    """Changes one number of the weights."""
    is_pickle = str(path).endswith(".bin")
    weights = torch.load(path) if is_pickle else {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights[max(weights)].view(-1)[-1] += 1
    torch.save(weights, path) if is_pickle else save_file(weights, path, {"format": "pt"})


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def test_an_extended_run_means_its_newest_checkpoint_and_keeps_the_notes_in_its_card(gapsum, small_shards):
    gapsum("finetune data.jsonl --init=base --out=run --steps=1")
    gapsum("finetune data.jsonl --init=run --out=child --steps=0")
    gapsum("summarize run in.jsonl --out=begun.jsonl")
    card = Path("run/model/README.md")
    card.write_text(card.read_text() + "My note.\n")
    with stopping_after(3):
        gapsum("finetune data.jsonl --init=base --out=run --steps=4", expect=75)
    for line in (
        "summarize run in.jsonl",
        "export run --out=exported",
        "finetune data.jsonl --init=run --out=tuned --steps=0",
        "calibrate data.jsonl --init=run --out=calibrated --steps=0 --validation-size=0 --test-size=2",
        "sweep data.jsonl --init=run --out=swept --examples=0",
        f"pretrain {small_shards} --init=run --out=pretrained --steps=0",
    ):
        assert f"its newest checkpoint is used: {Path('run/checkpoints/step-3').resolve()}" in gapsum(line)
    gapsum("summarize run/model in.jsonl")
    write_jsonl(Path("more.jsonl"), [{"text": text} for text in TEXTS[:2]])
    assert "2 rows are in" in gapsum("summarize run more.jsonl --out=begun.jsonl")
    assert "is finished" in gapsum("finetune data.jsonl --init=run --out=child --steps=0")

    gapsum("finetune data.jsonl --init=base --out=run --steps=4")
    gapsum("summarize run in.jsonl")
    assert "for 4 steps" in (text := card.read_text()) and "for 1 steps" not in text and text.endswith("My note.\n")
    assert text.count("| This model") == 1 and bare(snippet_of(card.parent)(TEXTS[1])) == bare(
        Summarizer("run")(TEXTS[1])
    )
    gapsum("finetune data.jsonl --init=base --out=run --steps=5 --keep-weights=none")
    assert "--keep-weights none" in gapsum("summarize run in.jsonl", expect=2)


def test_changes_to_an_adapter_and_to_its_base_are_noticed(gapsum):
    train = "finetune data.jsonl --init=base --out=run --lora=2"
    gapsum(f"{train} --steps=1")
    lines = ["summarize run/adapter in.jsonl --out=out.jsonl", "export run/adapter --out=export"]
    for line in lines:
        gapsum(line)
    # The release noted no fingerprint of an adapter.
    shutil.copytree("export", "older")
    record = json.loads(Path("older/gapsum_export.json").read_text())
    del record["files"], record["settings"]["init_weights"], record["settings"]["init_settings"]
    Path("older/gapsum_export.json").write_text(json.dumps(record))
    assert "is finished" in gapsum("export run/adapter --out=older")

    gapsum(f"{train} --steps=2 --keep-weights=none")
    for line in (*lines, "export run/adapter --out=older"):
        assert "run/adapter has changed" in gapsum(line, expect=2)
    assert model_fingerprint("run") == model_fingerprint("run/adapter") != model_fingerprint("run/model")

    before = model_fingerprint("run/adapter")
    shutil.move("base", "moved")
    edit("run/adapter/adapter_config.json", base_model_name_or_path=str(Path("moved").resolve()))
    assert model_fingerprint("run/adapter") == before
    nudge("moved/model.safetensors")
    assert model_fingerprint("run/adapter").weights != before.weights
    assert "moved has changed" in gapsum("summarize run/adapter in.jsonl", expect=2)


@pytest.mark.parametrize("changed", ["model.safetensors", "decoding.json"])
def test_no_work_goes_on_with_a_changed_model(gapsum, changed):
    Path("base/decoding.json").write_text('{"format": "gapsum-decoding", "format_version": 1, "target_tokens": 8}')
    lines = ["summarize base in.jsonl --out=out.jsonl", "export base --out=export"]
    lines += ["finetune data.jsonl --init=base --out=run --steps=0"]
    for line in lines:
        gapsum(line)
    nudge(f"base/{changed}") if changed == "model.safetensors" else edit(f"base/{changed}", beams=2)
    for line in lines:
        assert "base has changed" in gapsum(line, expect=2)


def test_a_sweep_does_not_join_cells_of_two_models(gapsum, monkeypatch):
    for slow_part in ("write_report_page", "_write_plots"):
        monkeypatch.setattr(f"finetune.reports.sweep_files.{slow_part}", lambda *_: None)
    gapsum("sweep data.jsonl --init=base --out=sweep --examples=0")
    nudge("base/model.safetensors")
    assert "base has changed" in gapsum("sweep data.jsonl --init=base --out=sweep --examples=4 --steps=1", expect=2)


@pytest.mark.parametrize("layout", ["safetensors", "shards", "bin"])
def test_a_fingerprint_covers_all_weights_and_settings_and_nothing_else(gapsum, layout):
    if layout != "safetensors":
        model = AutoModelForSeq2SeqLM.from_pretrained("base")
        Path("base/model.safetensors").unlink()
        if layout == "bin":
            torch.save(model.state_dict(), "base/pytorch_model.bin")
        else:
            model.save_pretrained("base", max_shard_size="20KB")
    first = model_fingerprint("base")
    for name in ("README.md", "results.json", "training_args.bin"):
        Path("base", name).write_text("{}")
    edit("base/config.json")
    assert model_fingerprint(str(shutil.copytree("base", "copy"))) == first
    nudge(max([*Path("base").glob("*.safetensors"), *Path("base").glob("pytorch_model.bin")]))
    seen = [model_fingerprint("base")]
    assert seen[0].weights != first.weights and seen[0].settings == first.settings
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"):
        edit(f"base/{name}", changed=True)
        seen.append(model_fingerprint("base"))
    assert len({found.settings for found in seen}) == 5 and len({found.weights for found in seen}) == 1


def test_a_revision_on_the_hub_counts_if_it_changes_the_model(gapsum, tmp_path, monkeypatch, request):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    request.addfinalizer(model_source._download_from_hub.cache_clear)

    def publish(digit):
        repository = tmp_path / "hub/models--lab--model"
        shutil.copytree("base", repository / "snapshots" / (digit * 40))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(digit * 40)
        model_source._download_from_hub.cache_clear()

    for digit in "12":
        publish(digit)
        gapsum("summarize lab/model in.jsonl --out=out.jsonl")
    nudge("base/model.safetensors")
    publish("3")
    assert "lab/model has changed" in gapsum("summarize lab/model in.jsonl --out=out.jsonl", expect=2)


def test_a_cut_off_export_is_written_again(gapsum):
    gapsum("export base --out=export")
    card = Path("export/README.md")
    card.write_text(card.read_text() + "\nMy note.\n")
    whole = {path: path.read_bytes() for path in Path("export").iterdir()}
    for name in ("model.bin", "shared_vocabulary.json", "spiece.model", "config.json", "decoding.json"):
        path = Path("export", name)
        path.unlink() if name == "decoding.json" else path.write_bytes(whole[path][:-9])
        assert "is not whole" in gapsum("export base --out=export")
        assert {path: path.read_bytes() for path in Path("export").iterdir()} == whole
    assert "is finished" in gapsum("export base --out=export") and Summarizer("export")(TEXTS[0])
    assert folder_progress("export").finish_mark is not None
    Path("export/config.json").unlink()  # A kill came before the last file.
    assert folder_progress("export").finish_mark is None
