import numpy as np
import pytest
import torch
from padded import padded_inputs, random_pegasus
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PegasusConfig, PegasusForConditionalGeneration

from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch, PackedSequences, packed_batches
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.model.memory import LOGITS_PER_CHUNK
from gapsum.model.ops import attention
from gapsum.model.ops.dropout import draw_masks, drop_values, shared_dropout, value_mask_shape
from gapsum.model.packed.layers import enable_checkpointing
from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork, PegasusSpec


def random_pairs(lengths=((9, 4), (1, 1), (30, 17), (5, 12)), masked=0):
    rng = np.random.default_rng(0)
    return [
        TokenizedPair(
            rng.integers(1, 300, s),
            rng.integers(1, 300, t),
            np.arange(s)[:masked],
            rng.integers(1, 300, min(s, masked)),
        )
        for s, t in lengths
    ]


def both_models(folder, smoothing=0.0, **config):
    theirs = random_pegasus(**config)
    theirs.save_pretrained(folder)
    shape = PegasusArchitecture.from_config(theirs.config.to_dict(), "test")
    return PegasusSpec(shape, str(folder), label_smoothing=smoothing).network().train(), theirs


@pytest.mark.parametrize(
    ("activation", "scaled", "smoothing", "masked", "recompute"),
    [("relu", True, 0.0, 0, False), ("gelu", False, 0.1, 0, True), ("relu", True, 0.0, 3, False)],
)
def test_loss_and_gradients_equal_transformers(tmp_path, monkeypatch, activation, scaled, smoothing, masked, recompute):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 300 * 7)
    ours, theirs = both_models(tmp_path, smoothing, activation_function=activation, scale_embedding=scaled)
    if recompute:
        enable_checkpointing(ours)
    pairs = random_pairs(masked=masked)
    inputs = padded_inputs(pairs)
    output = theirs(**inputs)
    expected = functional.cross_entropy(output.logits.mT, inputs["labels"], reduction="sum", label_smoothing=smoothing)
    for pair, encoded in zip(pairs, output.encoder_last_hidden_state, strict=True):
        logits = theirs.lm_head(encoded[pair.masked_positions]) + theirs.final_logits_bias
        expected = expected + functional.cross_entropy(logits, torch.tensor(pair.masked_labels), reduction="sum")
    loss = ours(PackedBatch.of(pairs))
    (0.3 * loss).backward()
    (0.3 * expected).backward()
    torch.testing.assert_close(loss, expected)
    for name, parameter in ours.named_parameters():
        torch.testing.assert_close(
            parameter.grad, theirs.get_parameter(PegasusSpec.transformers_name(name)).grad, atol=3e-5, rtol=1e-4
        )


def test_stepwise_logits_equal_transformers(tmp_path):
    ours, theirs = both_models(tmp_path)
    pairs = random_pairs(((9, 6), (2, 6), (30, 6)))
    batch = PackedBatch.of(pairs)
    with torch.no_grad():
        steps = ours.steps([pair.source for pair in pairs])
        logits = torch.stack([steps.logits(tokens) for tokens in batch.target.tokens.view(3, 6).T], dim=1)
        torch.testing.assert_close(logits, theirs(**padded_inputs(pairs)).logits, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("size", "parameters"), [("base", 272_285_952), ("large", 568_699_904)])
def test_presets_have_the_published_size(size, parameters):
    shape = PegasusArchitecture.symmetric(96_103, *SIZES[size])
    with torch.device("meta"):
        theirs, ours = (
            PegasusForConditionalGeneration(PegasusConfig.from_dict(shape.to_config(0.1))),
            PegasusNetwork(shape),
        )
    assert shape.parameters == parameters
    assert sum(p.numel() for name, p in theirs.named_parameters() if "embed_positions" not in name) == parameters
    assert all(
        theirs.state_dict()[PegasusSpec.transformers_name(n)].shape == t.shape for n, t in ours.state_dict().items()
    )


def test_new_model_starts_as_specified():
    torch.manual_seed(0)
    shape = PegasusArchitecture.symmetric(2000, *SIZES["tiny"])
    ours, theirs = PegasusNetwork(shape), PegasusForConditionalGeneration(PegasusConfig.from_dict(shape.to_config(0.1)))
    torch.testing.assert_close(ours.encoder.embed_positions.weight, theirs.model.encoder.embed_positions.weight)
    assert ours.embedding.std().item() == pytest.approx(128**-0.5, rel=0.01)
    assert ours.encoder.layers[0].fc1.weight.max().item() == pytest.approx((6 / (128 + 512)) ** 0.5, rel=0.01)


def test_loss_never_holds_all_logits(monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 50_000)
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    states, table = torch.randn(1000, 4, requires_grad=True), torch.randn(5000, 4, requires_grad=True)
    with Watch():
        summed_loss(states, table, torch.randint(5000, (1000,)))[0].backward()
    assert max(sizes) == 10 * 5120  # Ten rows, each filled up to a multiple of 128.


def test_filler_has_no_loss_and_no_gradient():
    model = PegasusNetwork(PegasusArchitecture.symmetric(300, 1, 8, 8, 2), dropout=0.1, label_smoothing=0.1)
    loss = model(PackedBatch.filler())
    loss.backward()
    assert loss == 0
    assert not any(parameter.grad.any() for parameter in model.parameters())


def test_dropout_is_shared_within_an_example_and_unbiased():
    torch.manual_seed(0)
    x = torch.ones(5, 20_000, requires_grad=True)
    dropped = shared_dropout(x, PackedSequences.of([[0] * 3, [0] * 2]), 0.25)
    dropped.sum().backward()
    assert torch.equal(dropped[0], dropped[2])
    assert not torch.equal(dropped[2], dropped[3])
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)
    assert torch.equal(x.grad, dropped)


@pytest.mark.parametrize("causal", [False, True])
def test_dropping_values_equals_dropping_those_keys_weights_for_all_queries_of_a_head(causal):
    torch.manual_seed(0)
    packed, (query, key, value) = PackedSequences.of([[0] * 7, [0] * 1, [0] * 4]), torch.randn(3, 12, 2, 8)
    (mask,) = draw_masks([value_mask_shape(packed, heads=2)], 0.5, torch.float32, torch.device("cpu"))
    assert set(mask.unique().tolist()) == {0, 2} and not mask[:, 0].equal(mask[:, 1])
    visible = packed.example[:, None] == packed.example
    scores = torch.einsum("qhd,khd->hqk", query, key) / 8**0.5
    weights = scores.masked_fill(~(visible.tril() if causal else visible), -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights * mask.permute(1, 2, 0), value)
    torch.testing.assert_close(attention.attend(query, key, drop_values(value, mask), packed, packed, causal), expected)


def test_micro_batches_keep_to_the_budget_and_lose_nothing():
    pairs = random_pairs(((9, 4), (1, 1), (30, 17), (5, 5), (5, 5), (1, 1)))
    assert [len(batch.source.lengths) for batch in packed_batches(pairs, MicroBatchBudget(20), 0)] == [2, 1, 2, 1]
