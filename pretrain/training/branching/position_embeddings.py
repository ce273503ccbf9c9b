"""Gives a PEGASUS the position embeddings that the longer examples of a branch need."""

import numpy as np
from numpy.typing import NDArray

from gapsum.io.models.checkpoint import WEIGHTS, Checkpoint
from gapsum.io.tensor_file import read_flat
from gapsum.model.architecture import Architecture


def longer_position_tables(checkpoint: Checkpoint, architecture: Architecture) -> dict[str, NDArray[np.float32]]:
    """Return those of PEGASUS's position embeddings that are too short for the architecture, with sinusoids added."""
    from gapsum.model.pegasus.blocks import sinusoids

    stored, tables = checkpoint.weights(), {}
    for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
        if name in stored and stored[name].shape[0] < architecture.positions:
            (numbers,) = read_flat([stored[name]])
            table = sinusoids(architecture.positions, architecture.hidden).numpy()
            table[: stored[name].shape[0]] = numbers.reshape(stored[name].shape)
            tables[f"{WEIGHTS}/{name}"] = table
    return tables
