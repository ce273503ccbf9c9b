"""Decoder-only models of many types against transformers: the loss, gradients, generated tokens and saved folders."""

import dataclasses
import functools
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from causal_types import (
    TYPES,
    UNPADDED,
    VOCABULARY,
    prompted_pairs,
    reference_losses,
    reference_outputs,
    save_causal_model,
)
from chat_models import conversation_ids
from torch.utils.flop_counter import FlopCounterMode

from gapsum.io.tensor_file import stored_tensors
from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.causal.unpadded import UnpaddedCausalNetwork
from gapsum.model.family import CAUSAL, family_of
from gapsum.model.memory import HardwareLayout
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.searcher import TorchSearcher
from gapsum.model.weights import load_pretrained, persistent_buffers
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim.muon import hidden_matrices
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import ParameterGroup

PAIRS = prompted_pairs()
PROMPTS = [pair.source.tolist() for pair in PAIRS]
like_generate = functools.partial(Decoding, prompt="", alpha=1.0, length_penalty="transformers", early_stopping=False)
load_causal = functools.partial(load_pretrained, auto_class="AutoModelForCausalLM")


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
    for beams, penalty in ((1, 1.0), (3, 1.5 if model_type in ("qwen2", "gpt2") else 1.0)):
        decoding = like_generate(beams=beams, repetition_penalty=penalty, target_tokens=7, end_tokens=(end,))
        options = {"use_cache": model_type != "rwkv", "penalty": penalty}
        expected = reference_outputs(theirs, PROMPTS, end, num_beams=beams, max_new_tokens=7, **options)
        assert TorchSearcher(network, VOCABULARY, decoding).generate(PROMPTS, 0) == expected


@pytest.mark.parametrize("rule", [{"repetition_penalty": 100.0}, {"blocked_ngram": 1}])
def test_the_start_token_of_the_search_does_not_count_as_written(saved, rule):
    folder, theirs = saved("llama")
    ((first,),) = reference_outputs(theirs, PROMPTS[:1], max_new_tokens=1)
    decoding = like_generate(start_token=first, target_tokens=1, **rule)
    assert TorchSearcher(CAUSAL.spec(None, folder).network(), VOCABULARY, decoding).generate(PROMPTS[:1], 0) == [
        [first]
    ]


LLAMA3_SCALING = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_SCALING |= {"original_max_position_embeddings": 16}
GEMMA3_ROTARY = {
    "rope_theta": 50.0,
    "rope_local_base_freq": 5.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"rope_theta": 50.0, "rope_scaling": LLAMA3_SCALING}),
        ("gemma3", GEMMA3_ROTARY),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    ],
)
def test_a_saved_config_keeps_the_rotary_keys_that_transformers_4_reads(saved, model_type, keys, tmp_path):
    folder = shutil.copytree(saved(model_type)[0], tmp_path / "older")
    config = json.loads((folder / "config.json").read_text()) | {"torch_dtype": "bfloat16"}
    text_config = config.get("text_config", config)
    del text_config["rope_parameters"]
    text_config |= keys
    (folder / "config.json").write_text(json.dumps(config))
    spec = CAUSAL.spec(None, str(folder))
    save_network(spec, spec.network(), tmp_path / "model")

    config = json.loads((tmp_path / "model/config.json").read_text())
    assert config.get("text_config", config).items() >= keys.items() and "torch_dtype" not in config
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(reference_losses(loaded, PAIRS), reference_losses(load_causal(str(folder)), PAIRS))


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
    original = resolve_model(folder).config
    assert config.get("text_config", config).items() >= original.get("text_config", original).items()
    if model_type != "mixtral":  # Its experts stay stacked.
        names = (stored_tensors(f"{path}/model.safetensors").keys() for path in (folder, tmp_path / "model"))
        assert next(names) == next(names)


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
    by_name = [load_causal(resolve_model(tmp_path / name).folder_with_weights) for name in ("adapter", "merged")]
    for model in (in_peft, *by_name):
        torch.testing.assert_close(reference_losses(model, PAIRS).detach().sort().values, losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_only_targets_have_logits_and_their_parts_are_summed(saved, model_type):
    folder, theirs = saved(model_type)
    spec = CAUSAL.spec(None, folder)
    network = spec.network()
    network.loss_parts = 2
    pairs = [dataclasses.replace(pair, parts=np.arange(len(pair.target)) % 3) for pair in PAIRS]
    (batch,) = spec.micro_batches(pairs, UNLIMITED)
    shapes = []
    head = network.head if model_type == "llama" else network.model.lm_head
    head.register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape[:-1].numel()))

    expected, parts = reference_losses(theirs, pairs), np.concatenate([pair.parts for pair in pairs])
    sums = torch.stack([expected.sum(), expected[parts == 1].sum(), expected[parts == 2].sum()])
    torch.testing.assert_close(network(batch), sums)
    assert shapes == [len(parts)]


@pytest.mark.parametrize("opening", [0, 4])
def test_a_shared_opening_is_computed_once_and_an_engine_gets_the_same_gradients(saved, opening):
    folder, _ = saved("llama")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    pairs = prompted_pairs(opening=opening)
    pairs.append(pairs[1])  # Two prompts are the same, and with an opening they have only one token more.
    spec = CAUSAL.spec(None, folder)
    network = spec.network_for_training(resuming=False, recompute=False)
    tokens = []
    network.model.model.layers[0].input_layernorm.register_forward_hook(lambda *call: tokens.append(len(call[2])))
    engine = engine_of(network)

    engine.forward_backward(*spec.micro_batches(pairs, UNLIMITED), 1.0, last=True)
    assert tokens == [sum(len(pair.source) + len(pair.target) - 1 for pair in pairs) - opening * (len(pairs) - 1)]
    reference_losses(theirs, pairs).sum().backward()
    for piece in engine.partitions[0].slices:
        expected = theirs.get_parameter(spec.transformers_name(piece.name)).grad
        torch.testing.assert_close(piece.of(engine.gradients[0]), expected.flatten(), atol=1e-4, rtol=1e-3)


def engine_of(network, device="cpu", bf16=False):
    groups = [ParameterGroup(dict(network.named_parameters()), InverseSqrtSchedule(0.01))]
    layout = HardwareLayout(device, 0, 1, 0, bf16, False, False, "adamw")
    return PlainEngine(network, groups, World(RankInfo(), torch.device(device)), layout, 0.0)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt2"])
def test_training_and_decoding_on_the_gpu_are_close_to_the_cpu(saved, model_type):
    folder, theirs = saved(model_type)
    spec = CAUSAL.spec(None, folder)
    network = spec.network()
    engine = engine_of(network, "cuda", bf16=True)
    (batch,) = spec.micro_batches(PAIRS, UNLIMITED)
    if model_type in UNPADDED:
        network.check_fused_attention(batch.to(engine.world.device))
        network.fused_attention = True
    loss = engine.forward_backward(batch.pinned(), 1.0, last=True)
    assert loss.item() == pytest.approx(reference_losses(theirs, PAIRS).sum().item(), rel=0.02)

    network.fused_attention = False  # The weights are in fp32.
    found = TorchSearcher(network, VOCABULARY, Decoding(target_tokens=3)).generate(PROMPTS, 0)
    assert found == reference_outputs(theirs, PROMPTS, max_new_tokens=3)


def test_bf16_keeps_the_rotary_frequencies_and_the_tie_of_frozen_embeddings(saved):
    folder, theirs = saved("llama")
    network = CAUSAL.spec(None, folder, lora=2).network().bfloat16()
    assert network.model.model.rotary_emb.inv_freq.equal(theirs.model.rotary_emb.inv_freq)
    embedding = network.model.get_input_embeddings().weight
    assert embedding.dtype == torch.bfloat16 and embedding is network.model.lm_head.weight is network.head.table


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_muon_takes_the_matrices_of_the_blocks_alone(saved, model_type):
    network = CAUSAL.spec(None, saved(model_type)[0]).network()
    matrices = {name: weight for name, weight in network.named_parameters() if weight.dim() == 2}
    assert hidden_matrices(network) == {
        weight for name, weight in matrices.items() if ".layers." in name or ".h." in name
    }


def test_beams_that_copy_the_prompt_make_batches_smaller(saved):
    def batch_size(model_type, beams):
        network = CAUSAL.spec(None, saved(model_type)[0]).network()
        with mock.patch("gapsum.model.searcher.usable_memory", return_value=8 * 12 * 10**6 * 256):
            return TorchSearcher(network, VOCABULARY, Decoding(beams=beams, target_tokens=1)).max_batch_size(999_000)

    # In both models, a token's keys and values take 256 bytes.
    assert [batch_size("llama", 1), batch_size("llama", 4), batch_size("gpt2", 1), batch_size("gpt2", 4)] == [
        12,
        12,
        12,
        3,
    ]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_the_estimate_counts_the_flops_of_the_matmuls(saved, model_type):
    folder, _ = saved(model_type)
    shape = resolve_model(folder).estimated_architecture()
    assert shape.hidden == resolve_model(folder).hidden_size == 16
    options = {"experts_implementation": "eager"} if model_type == "mixtral" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(30)[None], logits_to_keep=10).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    matmul_flops = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    assert shape.training_flops(20, 10) - shape.attention_flops(20, 10) == matmul_flops


@pytest.mark.parametrize(
    ("config", "is_causal"),
    [
        ({"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": {}}, True),
        ({"model_type": "modernbert-decoder", "architectures": ["ModernBertDecoderForCausalLM"]}, True),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, False),
        ({"model_type": "electra", "architectures": ["ElectraForCausalLM"], "type_vocab_size": 2}, False),
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_decoder_layers": 2}, False),
        ({"model_type": "llama", "architectures": ["LlamaForSequenceClassification"]}, False),
    ],
)
def test_the_config_tells_the_family(config, is_causal):
    assert (family_of(config) is CAUSAL) == is_causal


def test_a_text_model_beside_a_vision_tower_is_loaded_and_saved_alone(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=TYPES["qwen3_5_text"], vision_config=vision)
    theirs = transformers.AutoModelForImageTextToText.from_config(config).eval()
    theirs.save_pretrained(tmp_path / "both")
    spec = CAUSAL.spec(None, str(tmp_path / "both"), dropout=0.3)
    save_network(spec, spec.network(), tmp_path / "text")

    assert resolve_model(tmp_path / "both").hidden_size == 16
    loaded = load_causal(str(tmp_path / "text"))
    assert loaded.config.attention_dropout == 0
    torch.testing.assert_close(reference_losses(loaded, PAIRS), reference_losses(theirs, PAIRS))


def test_what_cannot_work_is_refused(saved, tmp_path):
    with pytest.raises(GapsumError, match="Leave out --dropout"):
        CAUSAL.spec(None, saved("mamba")[0], dropout=0.1)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "xlnet", "architectures": ["XLNetLMHeadModel"]}))
    with pytest.raises(GapsumError, match="its tokens also see those that follow them"):
        CAUSAL.spec(None, str(tmp_path))


@pytest.mark.realdata
def test_smollm2_has_the_loss_gradients_and_tokens_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(name),
        load_causal(resolve_model(name).folder_with_weights),
    )
    mails = {"The budget meeting has moved to Friday at ten.": "Meeting moved", "Please sign the lease.": "Lease"}
    prompts = [conversation_ids(tokenizer, f"Write a subject line: {mail}") for mail in mails]
    targets = [[*tokenizer(subject).input_ids, tokenizer.eos_token_id] for subject in mails.values()]
    pairs = [TokenizedPair(np.array(prompt), np.array(target)) for prompt, target in zip(prompts, targets, strict=True)]
    spec = CAUSAL.spec(None, name)
    network = spec.network()

    total, losses = token_losses(spec, network, pairs)
    expected = reference_losses(theirs, pairs)
    torch.testing.assert_close(losses, expected.detach().sort().values, atol=1e-3, rtol=0)
    total.backward()
    expected.sum().backward()
    for ours, reference in zip(network.model.parameters(), theirs.parameters(), strict=True):
        assert (ours.grad - reference.grad).norm() < 1e-3 * reference.grad.norm()
    for beams in (1, 2):
        decoding = like_generate(beams=beams, target_tokens=6, end_tokens=(tokenizer.eos_token_id,))
        expected = reference_outputs(theirs, prompts, tokenizer.eos_token_id, num_beams=beams, max_new_tokens=6)
        assert TorchSearcher(network, len(tokenizer), decoding).generate(prompts, 0) == expected
