"""`resolve_model` says what any model is, and fetches no more of it than is asked for."""

import json
import subprocess
import sys

import pytest

from gapsum.io import formats
from gapsum.io.models import model_source
from gapsum.model.resolve import ModelKind, resolve_model
from gapsum.runtime.errors import GapsumError, MissingInputError

T5 = {"model_type": "t5", "is_encoder_decoder": True}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}


def folder_with(folder, config, **other_files):
    """Writes a config.json, and a JSON file for each keyword."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, values in {"config": config, **other_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def bertsum(extracts):
    return {"model_type": "bert", "bertsum": formats.BERTSUM.header | {"extracts": extracts}}


@pytest.mark.parametrize(
    ("kind", "config", "other_files"),
    [
        (ModelKind.OWN_FAMILY, {"model_type": "pegasus"}, {}),
        (ModelKind.STOCK_ENCODER_DECODER, T5, {}),
        (ModelKind.STOCK_ENCODER_DECODER, T5, {"tokenizer_config": {"chat_template": "{{ messages }}"}}),
        (ModelKind.STOCK_ENCODER_DECODER, {"model_type": "bart", "decoder_layers": 2}, {}),
        (ModelKind.BERTSUM_EXTRACTOR, bertsum(True), {}),
        (ModelKind.BERTSUM_ABSTRACTOR, bertsum(False), {}),
        (ModelKind.DECODER_ONLY, LLAMA, {"tokenizer_config": {"chat_template": "{{ messages }}"}}),
        (ModelKind.DECODER_ONLY, LLAMA, {}),
        (ModelKind.ENCODER, {"model_type": "roberta", "architectures": ["RobertaForCausalLM"]}, {}),
        (ModelKind.ENCODER, {"model_type": "t5", "is_encoder_decoder": False, "num_decoder_layers": 2}, {}),
        (ModelKind.EXPORT, T5, {"gapsum_export": formats.EXPORT.header}),
    ],
)
def test_the_files_decide_the_kind(tmp_path, kind, config, other_files):
    assert resolve_model(folder_with(tmp_path, config, **other_files)).kind is kind


def test_a_model_on_a_server_has_one_name_and_no_files():
    prefixed, bare = resolve_model("openai:big"), resolve_model("big", on_server=True)
    assert {(model.kind, model.canonical_name) for model in (prefixed, bare)} == {(ModelKind.ENDPOINT, "openai:big")}
    with pytest.raises(GapsumError, match="openai:big is on a server"):
        _ = prefixed.config


def test_a_run_stands_for_its_model_or_else_for_its_adapter_over_the_base(tmp_path):
    base, run = folder_with(tmp_path / "base", T5), folder_with(tmp_path / "run", formats.RUN.header)
    with pytest.raises(MissingInputError, match="has no model yet"):
        _ = resolve_model(run).kind
    (run / "metrics.jsonl").touch()
    with pytest.raises(MissingInputError, match="has no model yet"):
        _ = resolve_model(run).kind

    (run / "adapter").mkdir()
    (run / "adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    (run / "adapter/trained_with.json").write_text(json.dumps(formats.TRAINED_WITH.header | {"optimizer": "adamw"}))
    assert (resolve_model(run).config, resolve_model(run).last_optimizer) == (T5, "adamw")

    folder_with(run / "model", {"model_type": "pegasus"})
    model = resolve_model(run)
    assert (model.folder, model.family.name, model.last_optimizer) == (str(run / "model"), "pegasus", None)


def test_a_hub_model_is_fetched_once_and_its_weights_only_on_request(tmp_path, monkeypatch):
    folder, asked_for_weights = folder_with(tmp_path / "cache", T5), []
    (folder / "model.safetensors").write_bytes(b"12345")
    monkeypatch.setattr(
        model_source, "_download_from_hub", lambda _, weights: asked_for_weights.append(weights) or str(folder)
    )
    model = resolve_model("lab/model")
    assert (model.canonical_name, asked_for_weights) == ("lab/model", [])
    assert (model.kind, model.model_type, model.architecture) == (ModelKind.STOCK_ENCODER_DECODER, "t5", None)
    assert asked_for_weights == [False]
    assert (model.weight_bytes(), asked_for_weights) == (5, [False, True])


def test_what_is_no_model_says_so_only_when_it_is_read(tmp_path):
    missing = resolve_model(tmp_path / "later")
    missing.require_newest()
    with pytest.raises(MissingInputError, match="does not exist"):
        _ = missing.kind
    assert not resolve_model(tmp_path).has_config
    with pytest.raises(MissingInputError, match=r"has no config\.json"):
        _ = resolve_model(tmp_path).kind
    with pytest.raises(GapsumError, match="holds no JSON object"):
        _ = resolve_model(folder_with(tmp_path, [])).kind


def test_only_models_that_write_text_pass_as_trainable_ones(tmp_path):
    resolve_model(folder_with(tmp_path / "t5", T5)).require_trainable()
    resolve_model(folder_with(tmp_path / "llama", LLAMA)).require_trainable()
    for name, cause in (
        ("openai:big", "is on a server, and cannot be trained"),
        (folder_with(tmp_path / "export", T5, gapsum_export={}), "is an export, which cannot be trained"),
        (folder_with(tmp_path / "bert", {"model_type": "bert"}), r"'bert' model, which is not an .*\. Do this\.$"),
    ):
        with pytest.raises(GapsumError, match=cause):
            resolve_model(name).require_trainable("Do this.")


def test_neither_a_kind_nor_a_decoding_needs_torch(tmp_path):
    program = (
        "import sys, gapsum.model.search.decoding; from gapsum.model.resolve import resolve_model; "
        f"assert resolve_model({str(folder_with(tmp_path, T5))!r}).kind; "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-P", "-c", program], check=True)
