import json

import pytest
import torch
from encoders import CLS, SEP
from transformers import AutoModel

from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.encoder import SentenceEncoder, build_encoder_config
from gapsum.model.batches.packing import PackedSequences


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "albert"])
def test_the_encoder_equals_transformers_and_reads_past_its_positions(encoders, kind):
    config = json.loads((encoders / kind / "config.json").read_text())
    design = BertsumDesign(extracts=True, layers=1, feed_forward=8, interval_segments=True, positions=100)
    ours = SentenceEncoder(build_encoder_config(config, 100), design, CLS).eval()
    ours.load_pretrained_weights(str(encoders / kind))
    theirs = AutoModel.from_pretrained(encoders / kind).eval()
    short, segments = [CLS, 9, 10, SEP, CLS, 11, SEP, CLS, 12, SEP], [0, 0, 0, 0, 1, 1, 1, 0, 0, 0]
    own = {"token_type_ids": torch.tensor([segments])} if kind in ("bert", "albert") else {}
    states = ours(PackedSequences.of([short, [CLS, *[9] * 98, SEP]]))
    torch.testing.assert_close(states[:10], theirs(torch.tensor([short]), **own)[0][0])
    states.square()[:, 0].sum().backward()
    assert ours.model.embeddings.position_embeddings.weight.grad[-1].any()
    assert own or ours.segments.weight.grad.any(dim=1).all()


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_without_interval_segments_all_sentences_are_segment_a(encoders, kind):
    config = json.loads((encoders / kind / "config.json").read_text())
    design = BertsumDesign(extracts=True, layers=1, feed_forward=8, interval_segments=False, positions=20)
    ours, ids = SentenceEncoder(build_encoder_config(config, 20), design, CLS).eval(), [CLS, 9, SEP, CLS, 11, SEP]
    ours.load_pretrained_weights(str(encoders / kind))
    theirs = AutoModel.from_pretrained(encoders / kind).eval()
    torch.testing.assert_close(ours(PackedSequences.of([ids])), theirs(torch.tensor([ids]))[0][0])
    assert ours.segments is None
