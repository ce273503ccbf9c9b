import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from specs import saved
from torch.nn import functional

from gapsum.io.tensor_file import stored_tensors
from gapsum.model.family import FAMILIES, architecture_of_size
from gapsum.model.losses.brio import BrioLoss, RankedExample

_rng = np.random.default_rng(1)


def ranked(source, lengths, qualities):
    source, reference, *candidates = (_rng.integers(3, 60, length) for length in (source, 5, *lengths))
    return RankedExample(source, reference, candidates, qualities)


EXAMPLES = [ranked(9, (4, 2, 7, 3), (9, 5, 5, 0)), ranked(30, (1, 6, 6), (3, 2, 1)), ranked(2, (), ())]
BRIO = BrioLoss(lambda length: length**0.6, scale=0.5, margin=0.3)


def directly(model, example):
    """One pass of transformers for each target."""

    def logits(target):
        return model(input_ids=torch.tensor(example.source)[None], labels=torch.tensor(target)[None]).logits[0]

    scores = [
        -BRIO.scale * functional.cross_entropy(logits(it), torch.tensor(it), reduction="sum") / len(it) ** 0.6
        for it in example.candidates
    ]
    ranking = torch.zeros(())
    for distance in range(1, len(scores)):
        for i in range(len(scores) - distance):
            if example.qualities[i] != example.qualities[i + distance]:
                hinge = (scores[i + distance] - scores[i] + BRIO.margin * distance).clamp(min=0)
                ranking = ranking + hinge / (len(scores) - distance)
    reference = torch.tensor(example.reference)
    smoothed = functional.cross_entropy(logits(example.reference), reference, label_smoothing=0.1, reduction="sum")
    return torch.stack([ranking, smoothed])


def pair_of(kind, folder):
    if kind != "modern":
        return saved(kind, folder, label_smoothing=0.1)
    new = FAMILIES[kind].spec(shape := architecture_of_size("modern-tiny", 60, (2, 16, 24, 2)))
    weights = {name: 0.3 * torch.randn_like(it) for name, it in new.network().state_dict().items()}
    safetensors.torch.save_file(weights, folder / "weights")
    new.save(str(folder), stored_tensors(str(folder / "weights")))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    return model, FAMILIES[kind].spec(shape, str(folder), label_smoothing=0.1)


@pytest.mark.parametrize("kind", ["pegasus", "modern", "t5", "bart", "mbart", "marian"])
def test_loss_and_gradients_equal_a_direct_computation(kind, tmp_path):
    torch.manual_seed(0)
    model, spec = pair_of(kind, tmp_path)
    expected, weights = sum(directly(model, example) for example in EXAMPLES), torch.tensor([10.0, 0.1])
    (expected @ weights).backward()
    assert expected[0] > 0
    theirs = {name: it.grad for name, it in model.named_parameters(remove_duplicate=False)}
    if kind == "modern":  # transformers has a table for each side.
        tables = sum(it.grad for it in model.parameters() if it.shape == (60, 16))
        theirs[spec.transformers_name("embedding")] = tables
    network = spec.network().train()
    for tokens, passes in ((1000, 1), (10, 3)):
        network.zero_grad()
        batches = list(BRIO.micro_batches(spec, EXAMPLES, tokens))
        terms = sum(map(network, batches))
        (terms @ weights).backward()
        assert len(batches) == passes
        assert [length for batch in batches for length in batch.source.lengths] == [30, 9, 2]
        torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-4)
        for name, ours in network.named_parameters():
            if ours.requires_grad and (wanted := theirs[spec.transformers_name(name)]) is not None:
                torch.testing.assert_close(ours.grad, wanted, rtol=1e-3, atol=1e-3 * wanted.abs().max().item() + 1e-4)
