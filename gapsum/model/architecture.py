"""The sizes of a model of one of gapsum's own families. Needs no torch."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gapsum.model.memory import Footprint
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    # Its family's key in `FAMILIES`.
    family: ClassVar[str]
    # By name: the encoder's layers, hidden, feed-forward, heads.
    sizes: ClassVar[Mapping[str, tuple[int, int, int, int]]]
    feed_forward_products: ClassVar[int] = 2

    rows: int
    hidden: int
    encoder_layers: int
    decoder_layers: int
    encoder_heads: int
    decoder_heads: int
    encoder_feed_forward: int
    decoder_feed_forward: int
    positions: int = 512
    activation: str = "relu"
    scale_embedding: bool = True
    start_token: int = 0
    # The decoder's weights are the encoder's, but for its attention to the source.
    shared: bool = False

    @classmethod
    def symmetric(
        cls, rows: int, layers: int, hidden: int, feed_forward: int, heads: int, positions: int = 512
    ) -> Self:
        if hidden % heads:
            raise GapsumError(f"--hidden ({hidden}) must be a multiple of --heads ({heads}).")
        return cls(
            rows=rows,
            hidden=hidden,
            encoder_layers=layers,
            decoder_layers=layers,
            encoder_heads=heads,
            decoder_heads=heads,
            encoder_feed_forward=feed_forward,
            decoder_feed_forward=feed_forward,
            positions=positions,
        )

    @classmethod
    def of_sizes(cls, rows: int, layers: int, hidden: int, feed_forward: int, heads: int) -> Self:
        """In the family's own proportions."""
        return cls.symmetric(rows, layers, hidden, feed_forward, heads)

    def with_positions(self, *lengths: int) -> Self:
        """With room for sequences of these lengths too."""
        return dataclasses.replace(self, positions=max(self.positions, *lengths))

    @classmethod
    @abstractmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Whether a transformers `config.json` is of this family."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self: ...

    @abstractmethod
    def to_config(self, dropout: float) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def parameters(self) -> int: ...

    @property
    @abstractmethod
    def kept_by_block(self) -> int:
        """The numbers that a decoder block keeps for each token until the backward pass."""

    def training_flops(self, source: float, target: float) -> float:
        """For one example of these lengths: 2 for each multiply-add, and twice as much again for the backward pass."""
        hidden, products = self.hidden, self.feed_forward_products
        encoder = source * hidden * (4 * hidden + products * self.encoder_feed_forward)
        decoder = target * hidden * (6 * hidden + products * self.decoder_feed_forward) + source * 2 * hidden**2
        matmuls = self.encoder_layers * encoder + self.decoder_layers * decoder + target * hidden * self.rows
        return 6 * matmuls + self.attention_flops(source, target)

    def attention_flops(self, source: float, target: float) -> float:
        """The part of `training_flops` that is attention's own. Causal attention sees half the target on average."""
        pairs = self.encoder_layers * source**2 + self.decoder_layers * target * (target / 2 + source)
        return 6 * 2 * self.hidden * pairs

    def block_matrices(self) -> list[tuple[int, int]]:
        """The shapes of the attention and feed-forward weights, each with its shorter side first."""
        attentions = self.encoder_layers + 2 * self.decoder_layers
        widths = [self.encoder_feed_forward] * self.encoder_layers + [self.decoder_feed_forward] * self.decoder_layers
        feed_forward = [(min(self.hidden, width), max(self.hidden, width)) for width in widths]
        return [(self.hidden, self.hidden)] * 4 * attentions + feed_forward * self.feed_forward_products

    def footprint(self, length: float | None = None) -> Footprint:
        """`length` is an input's usual length, where that is known to be below the limit."""
        # A source token is projected in every decoder block too, so both sides cost about as much as a decoder token.
        return Footprint(
            parameters=self.parameters,
            table=self.rows * self.hidden,
            blocks=max(self.encoder_layers, self.decoder_layers),
            hidden=self.hidden,
            kept_by_block=self.kept_by_block,
            attention_weights=int(2.5 * self.encoder_heads * (length or self.positions)),
        )
