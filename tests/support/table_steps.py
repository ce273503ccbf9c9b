"""A decoder without a model."""

import random

import torch


class TableSteps:
    """Seeded logits for each document and each text so far, over four tokens."""

    device = torch.device("cpu")

    def __init__(self, documents):
        self.rows = [(document,) for document in range(documents)]
        self.widths = []

    @staticmethod
    def after(history):
        rng = random.Random(str(history))
        return torch.tensor([rng.gauss(0, 1.5) for _ in range(4)])

    def logits(self, tokens):
        self.rows = [(*row, token) for row, token in zip(self.rows, tokens.tolist(), strict=True)]
        self.widths.append(len(self.rows))
        return torch.stack([self.after(row) for row in self.rows])

    def keep(self, rows, documents=None):
        self.rows = [self.rows[row] for row in rows.tolist()]
