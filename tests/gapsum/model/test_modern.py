"""The judge is transformers' T5Gemma, on the folder that gapsum saves."""

import dataclasses

import numpy as np
import pytest
import torch
from padded import padded_inputs
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSeq2SeqLM

from gapsum.io.models.model_source import read_config
from gapsum.io.tensor_file import stored_tensors
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES, architecture_of_size, family_of
from gapsum.model.modern.network import ModernSpec
from gapsum.model.search.beams import beam_search
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError

SHAPE = architecture_of_size("modern-tiny", 211, (3, 24, 40, 3), decoder_layers=2)
_RNG = np.random.default_rng(0)
PAIRS = [
    TokenizedPair(*(_RNG.integers(5, 211, length) for length in lengths)) for lengths in ((9, 4), (31, 1), (2, 12))
]


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    spec = FAMILIES["modern"].spec(SHAPE)
    save_file({n: 0.3 * torch.randn_like(it) for n, it in spec.network().state_dict().items()}, tmp_path / "weights")
    spec.save(str(tmp_path / "model"), stored_tensors(str(tmp_path / "weights")))
    return str(tmp_path / "model")


def loaded(folder):
    family = family_of(config := read_config(folder, ""))
    assert family.read_architecture(config, "") == SHAPE
    return family.spec(SHAPE, folder).network()


def test_loss_and_gradients_equal_transformers(folder):
    theirs, report = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    ours = loaded(folder)
    loss = ours(PackedBatch.of(PAIRS, SHAPE.start_token)) / sum(len(pair.target) for pair in PAIRS)
    expected = theirs(**padded_inputs(PAIRS)).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    gradients = {name: it.grad for name, it in theirs.named_parameters()}
    gradients[ModernSpec.transformers_name("embedding")] += gradients.pop("model.encoder.embed_tokens.weight")
    torch.testing.assert_close(
        {ModernSpec.transformers_name(n): it.grad for n, it in ours.named_parameters()}, gradients
    )
    assert SHAPE.parameters == sum(it.numel() for it in gradients.values())


@pytest.mark.parametrize("beams", [1, 3])
def test_generated_tokens_equal_transformers(folder, beams):
    theirs, inputs = AutoModelForSeq2SeqLM.from_pretrained(folder), padded_inputs(PAIRS)
    del inputs["labels"]
    options = {"num_beams": beams, "max_new_tokens": 12, "min_new_tokens": 12, "no_repeat_ngram_size": 2}
    expected = theirs.generate(**inputs, **options)[:, 1:].tolist()
    search = Decoding(
        start_token=SHAPE.start_token,
        end_tokens=(1,),
        target_tokens=12,
        min_tokens=12,
        beams=beams,
        alpha=0.0,
        blocked_ngram=2,
    )
    with torch.inference_mode():
        assert beam_search(loaded(folder).eval().steps([pair.source for pair in PAIRS]), 3, search) == expected


@pytest.mark.parametrize("size", ["modern-tiny", "modern-small"])
def test_a_new_model_often_predicts_the_token_that_follows_in_its_source(size):
    torch.manual_seed(0)
    model, text = (
        FAMILIES["modern"].spec(dataclasses.replace(architecture_of_size(size, 1000), copy_init=True)).network(),
        np.random.default_rng(1).permutation(np.arange(5, 1000))[:60],
    )
    with torch.inference_mode():
        states = model.states(PackedBatch.of([TokenizedPair(text, text[10:50])], SHAPE.start_token))[1]
        best_three = (states @ model.embedding.T).topk(3).indices
    assert (best_three == torch.from_numpy(text[10:50])[:, None]).any(
        1
    ).float().mean() > 0.2  # Guessing within the source gives 0.05.


def test_embedding_matrices_that_have_grown_apart_are_refused(folder):
    weights = load_file(path := f"{folder}/model.safetensors")
    save_file(weights | {"model.encoder.embed_tokens.weight": torch.zeros(211, 24)}, path)
    with pytest.raises(GapsumError, match="embedding matrices differ"):
        loaded(folder)


def test_the_parts_of_the_loss_are_the_losses_of_their_tokens(folder):
    ours = loaded(folder)
    batch = PackedBatch.of([dataclasses.replace(it, parts=it.target % 3) for it in PAIRS], SHAPE.start_token)
    alone = [ours(dataclasses.replace(batch, labels=batch.labels.masked_fill(batch.parts != n, -100))) for n in (1, 2)]
    whole, ours.loss_parts = ours(batch), 2
    torch.testing.assert_close(ours(batch), torch.stack([whole, *alone]))


@pytest.mark.parametrize("size", ["tiny", "small", "base", "large"])
def test_a_preset_costs_about_the_flops_of_its_namesake(size):
    modern, paper = (architecture_of_size(name, 4103).training_flops(214, 126) for name in (f"modern-{size}", size))
    assert modern == pytest.approx(paper, rel=0.06)


def test_a_new_model_goes_on_copying_and_does_not_stutter():
    torch.manual_seed(0)
    shape, tokens = (
        architecture_of_size("modern-tiny", 2000),
        np.random.default_rng(0).permutation(np.arange(200, 2000)),
    )
    model = FAMILIES["modern"].spec(shape).network()

    def loss(target):
        return model(PackedBatch.of([TokenizedPair(tokens[:60], target)], shape.start_token)).sum().item() / len(target)

    chance = np.log(2000)
    assert loss(tokens[10:50]) < chance - 1
    assert loss(tokens[100:120].repeat(4)) > chance - 1


@pytest.mark.parametrize(("width", "copies"), [(192, True), (256, False)])
def test_only_a_tiny_model_starts_by_copying(width, copies):
    torch.manual_seed(0)
    shape = architecture_of_size("modern-large", 2000, width=width)
    tokens = np.random.default_rng(0).permutation(np.arange(200, 2000))[:60]
    model = FAMILIES["modern"].spec(shape).network()
    loss = model(PackedBatch.of([TokenizedPair(tokens, tokens[10:50])], shape.start_token)).sum().item() / 40
    assert (loss < np.log(2000) - 1) == copies
