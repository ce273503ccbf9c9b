"""Describes the sizes and parts that a BERTSUM model has beside its encoder. Needs no torch."""

from dataclasses import dataclass
from typing import Any, Self

from gapsum.io import formats
from gapsum.model.resolve import BERTSUM_KEY, Model


@dataclass(frozen=True, kw_only=True)
class BertsumDesign:
    """Holds the values that a BERTSUM's config.json adds to those of its encoder."""

    # Whether it is an extractor, or else an abstractor.
    extracts: bool
    # The depth and the width of an extractor's sentence layers, or of an abstractor's decoder.
    layers: int
    feed_forward: int
    # Whether the sentences alternate between two segment embeddings.
    interval_segments: bool
    # The longest input that it was trained on.
    positions: int

    @classmethod
    def of_model(cls, model: Model) -> Self | None:
        """Return the design of a BERTSUM, and None for any other model."""
        if not model.kind.is_bertsum:
            return None
        return formats.BERTSUM_DESIGN.load(cls, model.config[BERTSUM_KEY])

    def as_config(self) -> dict[str, Any]:
        """Return the design as the entry of a config.json."""
        return {BERTSUM_KEY: formats.BERTSUM.header | formats.BERTSUM_DESIGN.dump(self)}
