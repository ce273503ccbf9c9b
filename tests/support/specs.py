"""Specs of small random models, and their loss beside that of transformers."""

import numpy as np
import torch
from seq2seq_folders import random_seq2seq

from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import family_of

RANDOM = np.random.default_rng(0)
PAIRS = [
    TokenizedPair(RANDOM.integers(3, 60, source), RANDOM.integers(3, 60, target))
    for source, target in ((30, 4), (9, 7), (2, 2))
]


def saved(kind, folder, **options):
    model = random_seq2seq(kind)
    model.save_pretrained(folder)
    family = family_of(config := model.config.to_dict())
    return model, family.spec(family.read_architecture(config, kind), str(folder), **options)


def loss_of(spec, network, pairs=PAIRS):
    return sum(map(network, spec.micro_batches(pairs, UNLIMITED)))


def their_loss(model, pair, **inputs):
    inputs = inputs or {"input_ids": torch.tensor(pair.source)[None]}
    return model(**inputs, labels=torch.tensor(pair.target)[None]).loss * len(pair.target)
