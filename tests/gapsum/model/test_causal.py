"""Decoder-only models of many types against transformers: the loss, gradients, generated tokens and saved folders."""

import functools
import json

import pytest
import safetensors.torch
import torch
import transformers

from gapsum.io.tensor_file import stored_tensors
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.causal.unpadded import UnpaddedCausalNetwork
from gapsum.model.family import CAUSAL
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.searcher import TorchSearcher
from gapsum.model.weights import load_pretrained, persistent_buffers
from tests.support.causal_types import (
    TYPES,
    UNPADDED,
    VOCABULARY,
    prompted_pairs,
    reference_losses,
    reference_outputs,
    save_causal_model,
)

PAIRS = prompted_pairs()
PROMPTS = [pair.source.tolist() for pair in PAIRS]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Give the folder of a type's model, and that model."""

    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return str(folder), save_causal_model(model_type, folder)

    return save


def token_losses(spec, network, pairs=PAIRS):
    """Return the summed loss, and the tokens' losses in the order of their size, since a spec may sort the pairs."""
    (batch,) = spec.micro_batches(pairs, UNLIMITED)
    total, losses = network.losses(batch)
    return total, losses.sort().values


def save_network(spec, network, folder):
    weights = {name: weight.data for name, weight in network.named_parameters()} | persistent_buffers(network)
    path = f"{folder}.safetensors"
    safetensors.torch.save_file({name: weight.clone() for name, weight in weights.items()}, path)
    spec.save(str(folder), stored_tensors(path))


@pytest.mark.parametrize("model_type", TYPES)
def test_the_loss_and_gradients_are_those_of_transformers(saved, model_type):
    folder, theirs = saved(model_type)
    assert resolve_model(folder).family is CAUSAL
    spec = CAUSAL.spec(None, folder, label_smoothing=0.1)
    network = spec.network_for_training(resuming=False, recompute=model_type in ("qwen3", "gemma2")).train()
    assert isinstance(network, UnpaddedCausalNetwork) == (model_type in UNPADDED)
    if model_type == "rwkv":  # It rescales its weights for inference.
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).train()

    total, losses = token_losses(spec, network)
    expected = reference_losses(theirs, PAIRS, smoothing=0.1)
    torch.testing.assert_close(losses, expected.detach().sort().values, atol=1e-4, rtol=1e-4)
    (total + network(PackedBatch.filler())).backward()
    expected.sum().backward()
    gradients = {name: weight.grad for name, weight in network.model.named_parameters()}
    expected_gradients = {name: weight.grad for name, weight in theirs.named_parameters() if weight.grad is not None}
    torch.testing.assert_close(gradients, expected_gradients, atol=2e-4, rtol=1e-3)
    assert resolve_model(folder).estimated_architecture().parameters == sum(map(torch.numel, gradients.values()))


@pytest.mark.parametrize("model_type", TYPES)
def test_a_batch_generates_what_transformers_does_for_each_prompt(saved, model_type):
    folder, theirs = saved(model_type)
    network = CAUSAL.spec(None, folder).network()
    # With this end token the documents finish at different steps.
    end = reference_outputs(theirs, PROMPTS[:1], end=0, max_new_tokens=2)[0][-1]
    for beams in (1, 3):
        decoding = Decoding(
            beams=beams,
            target_tokens=7,
            end_tokens=(end,),
            alpha=1.0,
            length_penalty="transformers",
            early_stopping=False,
        )
        options = {"use_cache": False} if model_type == "rwkv" else {}
        expected = reference_outputs(theirs, PROMPTS, end, num_beams=beams, max_new_tokens=7, **options)
        assert TorchSearcher(network, VOCABULARY, decoding).generate(PROMPTS, 0) == expected


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma3", "gpt2", "gpt_neox", "mixtral"])
def test_a_saved_model_is_the_stock_one_with_its_own_dropout(saved, model_type, tmp_path):
    folder, theirs = saved(model_type)
    spec = CAUSAL.spec(None, folder, dropout=0.3)
    network = spec.network_for_training(resuming=False, recompute=False)
    assert token_losses(spec, network.train())[0] != token_losses(spec, network.eval())[0]

    save_network(spec, network, tmp_path / "model")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    config = json.loads((tmp_path / "model" / "config.json").read_text())
    assert config.items() >= resolve_model(folder).config.items()


@pytest.mark.parametrize("model_type", ["llama", "gemma3", "gpt2", "mixtral", "mamba"])
def test_adapters_load_in_peft_and_merged(saved, model_type, tmp_path):
    import peft

    folder, _ = saved(model_type)
    spec = CAUSAL.spec(None, folder, lora=2)
    network = spec.network_for_training(resuming=False, recompute=False).eval()
    before, _ = token_losses(spec, network)
    with torch.no_grad():
        for weight in network.parameters():
            weight.normal_(std=0.05)
    total, losses = token_losses(spec, network)
    assert abs(total - before) > 0.01

    save_network(spec, network, tmp_path / "adapter")
    save_network(spec, network, tmp_path / "merged")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    in_peft = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert isinstance(in_peft, peft.PeftModelForCausalLM)
    by_name = [load_pretrained(resolve_model(tmp_path / name).folder_with_weights) for name in ("adapter", "merged")]
    for model in (in_peft, *by_name):
        torch.testing.assert_close(reference_losses(model, PAIRS).detach().sort().values, losses, atol=1e-4, rtol=1e-4)
