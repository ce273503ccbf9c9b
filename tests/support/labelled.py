"""Labelled rows of generated prose, and settings that train on them in a moment."""

import random

from prose import documents, sentence

QUICK = {"batch_size": 4, "steps": 4, "log_every": 1, "target_tokens": 24, "learning_rate": 0.01}


def rows(count, seed):
    rng = random.Random(seed)
    return [
        {"id": f"{seed}-{n}", "document": text, "summary": sentence(rng)}
        for n, text in enumerate(documents(count, seed, 4))
    ]
