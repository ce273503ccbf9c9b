"""What a BERTSUM model is made of. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gapsum.io import formats

# A model's config.json is its encoder's, with this key for the rest.
CONFIG_KEY = "bertsum"


@dataclass(frozen=True, kw_only=True)
class Design:
    extracts: bool
    # Of the sentence layers, or of the decoder.
    layers: int
    feed_forward: int
    interval_segments: bool
    # The longest input that it was trained on.
    positions: int

    @classmethod
    def of_config(cls, config: Mapping[str, Any], source: str) -> Self | None:
        """None for any other model."""
        if CONFIG_KEY not in config:
            return None
        formats.BERTSUM.check(source, config[CONFIG_KEY])
        return formats.BERTSUM_DESIGN.load(cls, config[CONFIG_KEY])

    def as_config(self) -> dict[str, Any]:
        return {CONFIG_KEY: formats.BERTSUM.header | formats.BERTSUM_DESIGN.dump(self)}
