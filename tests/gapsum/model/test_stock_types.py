"""Every type of encoder-decoder in transformers, beside its own `generate` and its own loss."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from seq2seq_folders import generated
from specs import loss_of, their_loss
from stock_types import CONFIGS, random_model

from gapsum import GapsumError
from gapsum.io.tensor_file import stored_tensors
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.config import portable_config
from gapsum.model.device import decoding_mode
from gapsum.model.family import STOCK
from gapsum.model.resolve import resolve_model
from gapsum.model.search.beams import beam_search
from gapsum.model.search.decoding import Decoding

TESTED_ELSEWHERE = ("t5", "mt5", "bart", "mbart", "marian", "m2m_100")  # In test_stock.py and test_search.py.
RANDOM = np.random.default_rng(1)
# BigBird attends sparsely to the two long sources, and fully to the short one between them.
PAIRS = [TokenizedPair(RANDOM.integers(5, 50, source), RANDOM.integers(5, 50, 7)) for source in (45, 6, 34)]


def saved_by(spec, network, folder):
    """Save the network as a run does, and return the folder's config."""
    tensors = dict(network.named_parameters()) | dict(network.named_buffers())
    weights = {name: tensor.detach() for name, tensor in tensors.items() if name in network.state_dict()}
    folder.mkdir()
    safetensors.torch.save_file(weights, folder / "checkpoint")
    spec.save(str(folder), stored_tensors(str(folder / "checkpoint")))
    return json.loads(next(folder.glob("*config.json")).read_text())


@pytest.mark.parametrize("model_type", [name for name in CONFIGS if name not in TESTED_ELSEWHERE])
def test_outputs_and_losses_are_those_of_transformers_on_each_example_alone(model_type, tmp_path):
    random_model(model_type).save_pretrained(tmp_path)
    spec = STOCK.spec(None, str(tmp_path))
    network, outputs, losses = spec.network(), [], []
    for pair in PAIRS:
        model = random_model(model_type)  # A new one, since a short source changes BigBird for good.
        with torch.no_grad():
            losses.append(their_loss(model, pair).item())
        outputs += generated(model, [pair.source], num_beams=2, max_new_tokens=6, length_penalty=0.0)
    start = model.generation_config.decoder_start_token_id
    search = Decoding(start_token=2 if start is None else start, end_tokens=(1,), target_tokens=6, beams=2, alpha=0.0)
    with decoding_mode(network):
        assert beam_search(network.steps([pair.source for pair in PAIRS]), len(PAIRS), search) == outputs
        found = loss_of(spec, network, PAIRS).item()
    if model_type == "prophetnet":  # Its own loss also covers the streams that predict further tokens.
        (batch,) = spec.micro_batches(PAIRS[:1], UNLIMITED)
        logits = model(torch.tensor(PAIRS[0].source)[None], labels=batch.labels[None]).logits[0]
        expected = torch.nn.functional.cross_entropy(logits, batch.labels, reduction="sum")
        assert network(batch).item() == pytest.approx(expected.item(), rel=1e-5)
    else:
        assert found == pytest.approx(sum(losses), rel=1e-5)
    assert resolve_model(tmp_path).estimated_architecture().hidden == spec.footprint(64).hidden == 16


@pytest.mark.parametrize("model_type", ["fsmt", "nllb-moe"])
def test_types_that_cannot_work_are_refused(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(GapsumError, match=f"cannot run the '{model_type}' model"):
        STOCK.spec(None, str(tmp_path))


def test_a_mixture_of_experts_is_refused_on_several_ranks(tmp_path, monkeypatch):
    random_model("switch_transformers").save_pretrained(tmp_path)
    spec = STOCK.spec(None, str(tmp_path))
    spec.network_for_training(resuming=False, recompute=False)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(GapsumError, match="Train it on one"):
        spec.network_for_training(resuming=False, recompute=False)


@pytest.mark.parametrize("model_type", ["t5gemma", "t5gemma2", "encoder-decoder"])
def test_dropout_reaches_both_sides_and_their_own_rates_are_saved(model_type, tmp_path):
    rate = "hidden_dropout_prob" if model_type == "encoder-decoder" else "dropout_rate"
    random_model(model_type, **{rate: 0.1} if "gemma" in model_type else {}).save_pretrained(tmp_path)
    spec = STOCK.spec(None, str(tmp_path), dropout=0.3)
    network = spec.network()
    assert {module.p for module in network.modules() if isinstance(module, torch.nn.Dropout)} == {0.3}
    assert saved_by(spec, network, tmp_path / "saved")["decoder"][rate] == 0.1


def test_ids_that_only_the_generation_config_names_start_the_decoder(tmp_path):
    model = random_model("encoder-decoder")
    model.save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps({key: value for key, value in config.items() if not key.endswith("token_id")}))
    spec = STOCK.spec(None, str(tmp_path))
    assert loss_of(spec, spec.network(), PAIRS[:1]).item() == pytest.approx(their_loss(model, PAIRS[0]).item())


@pytest.mark.parametrize("model_type", ["t5gemma2", "encoder-decoder"])
def test_lora_leaves_out_the_head_and_the_image_encoder(model_type, tmp_path):
    """The heads are named `out_proj` and `decoder`, as other modules of these models are."""
    (model := random_model(model_type)).save_pretrained(tmp_path / "base")
    spec = STOCK.spec(None, str(tmp_path / "base"), lora=2)
    network = spec.network_for_training(resuming=False, recompute=False).eval()
    for name, weights in network.named_parameters():
        assert "vision" not in name
        weights.data.normal_(std=0.05)
    loss = loss_of(spec, network, PAIRS).item()
    assert loss != pytest.approx(sum(their_loss(model, pair) for pair in PAIRS).item(), rel=1e-4)
    for name in ("adapter", "model"):
        saved_by(spec, network, tmp_path / name)
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "model")
    for theirs in (merged, peft.PeftModel.from_pretrained(model, tmp_path / "adapter")):
        assert sum(their_loss(theirs, pair) for pair in PAIRS).item() == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("model_type", "version", "has_own_head"),
    [
        ("t5", 1.0, False),
        ("t5", 1.1, True),
        ("mt5", 1.1, True),
        ("mt5", 1.1, False),
        ("umt5", 1.1, True),
        ("longt5", 1.1, True),
    ],
)
def test_a_t5_is_saved_so_that_transformers_4_computes_the_same_logits(model_type, version, has_own_head, tmp_path):
    """There, a tied T5 scales its logits and ignores `lm_head.weight`, and an untied one needs that tensor."""
    model = random_model(model_type, tie_word_embeddings=version == 1.0)
    if has_own_head:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)  # Marked as tied, as are the folders of gapsum's first release.
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    spec = STOCK.spec(None, str(tmp_path))
    saved = tmp_path / "saved"
    assert saved_by(spec, spec.network(), saved)["tie_word_embeddings"] == (version == 1.0)
    weights = safetensors.torch.load_file(saved / "model.safetensors")
    assert weights["shared.weight"].equal(model.shared.weight)
    assert version == 1.0 or weights["lm_head.weight"].equal(model.lm_head.weight)
    for folder in (tmp_path, saved):
        again = STOCK.spec(None, str(folder))
        assert loss_of(again, again.network(), PAIRS[:1]).item() == pytest.approx(
            their_loss(model, PAIRS[0]).item(), rel=1e-5
        )


def test_rotary_bases_and_capped_attention_are_saved_where_transformers_4_reads_them(tmp_path):
    side = CONFIGS["t5gemma"]["encoder"] | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
    random_model("t5gemma", encoder=side).save_pretrained(tmp_path)
    spec = STOCK.spec(None, str(tmp_path))
    config = saved_by(spec, spec.network(), tmp_path / "saved")
    assert (config["encoder"]["rope_theta"], config["decoder"]["rope_theta"]) == (50, 10_000)
    assert config["attn_implementation"] == "eager"
    modern_bert = transformers.ModernBertConfig(global_rope_theta=7.0, local_rope_theta=3.0).to_diff_dict()
    assert portable_config(modern_bert).items() >= {"global_rope_theta": 7, "local_rope_theta": 3}.items()
