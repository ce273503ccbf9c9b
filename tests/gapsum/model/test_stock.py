import numpy as np
import pytest
import torch
from seq2seq_folders import generated
from specs import PAIRS, loss_of, saved, their_loss

from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.chunking import Chunking
from gapsum.model.batches.packing import PackedSequences
from gapsum.model.search.beams import beam_search
from gapsum.model.search.decoding import Decoding


@pytest.mark.parametrize("kind", ["t5", "mt5", "bart", "mbart", "marian", "m2m_100"])
def test_loss_and_gradients_are_those_of_transformers_on_each_example_alone(kind, tmp_path):
    model, spec = saved(kind, tmp_path)
    network = spec.network_for_training(resuming=False, recompute=kind in ("mt5", "bart")).train()
    (loss := loss_of(spec, network)).backward()
    (expected := sum(their_loss(model, pair) for pair in PAIRS)).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in network.named_parameters():
        if (theirs := model.get_parameter(spec.transformers_name(name)).grad) is None:
            assert "embed_positions" in name  # Marian's sinusoids.
            continue
        torch.testing.assert_close(parameter.grad, theirs, atol=2e-4 * max(theirs.abs().max(), 1), rtol=0)


@pytest.mark.parametrize("kind", ["t5", "pegasus", "marian"])
def test_each_label_has_its_log_probability(kind, tmp_path):
    model, spec = saved(kind, tmp_path, label_smoothing=0.1)
    source, labels = (torch.tensor(side)[None] for side in (PAIRS[1].source, PAIRS[1].target))
    expected = model(input_ids=source, labels=labels).logits.log_softmax(-1)[0].gather(1, labels.T)[:, 0]
    _, each = spec.network().eval().losses(spec.micro_batches(PAIRS[1:2], UNLIMITED)[0])
    torch.testing.assert_close(-each, expected, atol=1e-4, rtol=0)


def test_chunks_are_those_of_the_sled_paper():
    assert list(Chunking(512).spans(780)) == [
        (range(512), range(384)),
        (range(256, 768), range(384, 640)),
        (range(268, 780), range(640, 780)),
    ]


@pytest.mark.parametrize("prefix", [0, 3])
def test_every_token_is_kept_once_and_every_chunk_has_the_prefix(prefix):
    source = PackedSequences.of([np.arange(length) for length in range(1, 70)])
    chunks, kept = Chunking(13, prefix).split(source)
    assert chunks.tokens[kept].tolist() == source.tokens.tolist()
    assert chunks.longest == 13
    assert chunks.tokens[chunks.positions < prefix].tolist() == chunks.positions[chunks.positions < prefix].tolist()


@pytest.mark.parametrize("kind", ["t5", "bart", "pegasus", "marian"])
def test_a_chunked_model_attends_to_the_middles_of_chunks_encoded_alone(kind, tmp_path):
    from transformers.modeling_outputs import BaseModelOutput

    model, spec = saved(kind, tmp_path)
    network, long = spec.network().eval(), PAIRS[0]
    whole = loss_of(spec, network, PAIRS[1:])
    network.chunking = Chunking(16)
    assert loss_of(spec, network, PAIRS[1:]) == whole
    states = [model.get_encoder()(torch.tensor(long.source[at : at + 16])[None])[0] for at in (0, 8, 14)]
    memory = torch.cat([states[0][:, :12], states[1][:, 4:12], states[2][:, 6:]], dim=1)
    expected = their_loss(model, long, encoder_outputs=(memory,)) + whole
    assert loss_of(spec, network).item() == pytest.approx(expected.item(), rel=1e-5)
    written = generated(model, [long.source], encoder_outputs=BaseModelOutput(memory), max_new_tokens=6, num_beams=1)
    search = Decoding(start_token=0, end_tokens=(1,), target_tokens=6)
    assert beam_search(network.steps([long.source, PAIRS[1].source]), 2, search)[:1] == written
