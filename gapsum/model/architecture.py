"""An `Architecture` holds the sizes of a model, and counts its parameters and FLOPs. This module needs no torch."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from gapsum.model.memory import MemoryFootprint
from gapsum.runtime.errors import GapsumError

# A multiply-add is 2 FLOPs in the forward pass, and the backward pass takes twice as many again.
TRAINING_FLOPS_PER_MULTIPLY_ADD = 6
# A model that is sized by its width has small attention heads below this width, as the tiny presets have.
_SMALL_HEADS_BELOW_WIDTH = 256


def head_size_at(width: int) -> int:
    """Return the size of an attention head at this width, which the width must be a multiple of."""
    return 32 if width < _SMALL_HEADS_BELOW_WIDTH else 64


class Dimensions(NamedTuple):
    """These four numbers define a named size, such as `base`. The family derives its decoder's depth from `layers`."""

    layers: int
    hidden: int
    feed_forward: int
    heads: int


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """An architecture describes a model of one of gapsum's own families. Each family has a subclass."""

    # The family's key in `FAMILIES`.
    family: ClassVar[str]
    sizes: ClassVar[Mapping[str, Dimensions]]
    # A plain feed-forward network has two matrices, and a gated one has three.
    feed_forward_matmuls: ClassVar[int] = 2
    # The usual proportion of the two stacks' depths.
    encoder_layers_per_decoder_layer: ClassVar[int] = 1
    # Whether a long run on a GPU compiles the blocks.
    can_compile: ClassVar[bool] = True

    # The embedding matrix has this many rows, which may be more than the tokenizer has ids.
    vocab_size: int
    hidden: int
    encoder_layers: int
    decoder_layers: int
    encoder_heads: int
    decoder_heads: int
    # These are the inner widths of the feed-forward networks.
    encoder_feed_forward: int
    decoder_feed_forward: int
    # This is the length of the longest source or target that the model has positions for.
    positions: int = 512
    activation: str = "relu"
    # If set, the embeddings are multiplied by √hidden.
    scale_embedding: bool = True
    # The decoder reads this token first.
    start_token: int = 0
    # If set, the decoder uses the encoder's weights, and only its cross-attention has weights of its own.
    shared: bool = False
    # If set, a new network is initialized to copy from its source. Trained weights do not depend on this.
    copy_init: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def symmetric(
        cls, vocab_size: int, layers: int, hidden: int, feed_forward: int, heads: int, positions: int = 512
    ) -> Self:
        """Return an architecture whose encoder and decoder have the same sizes."""
        if hidden % heads:
            raise GapsumError(f"--hidden ({hidden}) must be a multiple of --heads ({heads}).")
        return cls(
            vocab_size=vocab_size,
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
    def from_dimensions(cls, vocab_size: int, dimensions: Dimensions) -> Self:
        """Return an architecture with the family's usual proportions of encoder and decoder."""
        return cls.symmetric(vocab_size, *dimensions)

    @classmethod
    def dimensions_at(cls, width: int) -> Dimensions:
        """Return the dimensions that follow from a hidden size alone. At the width of a named size, they are its own.

        The depth is interpolated between the named sizes, and beyond the largest it grows with the width.
        """
        named = sorted(set(cls.sizes.values()), key=lambda dimensions: dimensions.hidden)
        for dimensions in named:
            if dimensions.hidden == width:
                return dimensions
        head_size = head_size_at(width)
        if width % head_size:
            raise GapsumError(f"--width ({width}) must be a multiple of {head_size}, the size of an attention head.")

        largest = named[-1]
        depth = np.interp(width, [size.hidden for size in named], [size.layers for size in named])
        depth *= max(width / largest.hidden, 1)
        layers = _round_to_multiple(depth, cls.encoder_layers_per_decoder_layer)
        feed_forward = _round_to_multiple(width * largest.feed_forward / largest.hidden, head_size)
        return Dimensions(layers, width, feed_forward, width // head_size)

    def with_positions(self, *lengths: int) -> Self:
        """Return a copy that has enough positions for sequences of these lengths too."""
        return dataclasses.replace(self, positions=max(self.positions, *lengths))

    @classmethod
    @abstractmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        """Return whether a transformers `config.json` describes a model of this family."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Mapping[str, Any], model_name: str) -> Self:
        """Read the architecture from a transformers `config.json`. Error messages call the model `model_name`."""

    @abstractmethod
    def to_config(self, dropout: float) -> dict[str, Any]:
        """Return the `config.json` with which transformers builds the same model."""

    @property
    @abstractmethod
    def parameters(self) -> int:
        """Return the number of parameters."""

    @property
    def non_embedding_parameters(self) -> int:
        """Return the number of parameters outside the embedding matrix, which is a model's size in scaling laws."""
        return self.parameters - self.vocab_size * self.hidden

    @property
    @abstractmethod
    def activations_per_block(self) -> int:
        """Return how many values a decoder block saves for the backward pass, per token."""

    def training_flops(self, source_length: float, target_length: float) -> float:
        """Return the FLOPs of the forward and the backward pass for one example."""
        hidden = self.hidden
        # A token costs one multiply-add for each weight that it passes.
        projection = hidden * hidden
        self_attention = 4 * projection  # The queries, keys, values and output.
        cross_query_and_output = 2 * projection
        cross_key_and_value = 2 * projection  # Every decoder block applies these two to the source's tokens.
        encoder_feed_forward = self.feed_forward_matmuls * hidden * self.encoder_feed_forward
        decoder_feed_forward = self.feed_forward_matmuls * hidden * self.decoder_feed_forward

        encoder_block = source_length * (self_attention + encoder_feed_forward)
        decoder_block = target_length * (self_attention + cross_query_and_output + decoder_feed_forward)
        decoder_block += source_length * cross_key_and_value
        logits = target_length * hidden * self.vocab_size
        multiply_adds = self.encoder_layers * encoder_block + self.decoder_layers * decoder_block + logits
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * multiply_adds + self.attention_flops(source_length, target_length)

    def attention_flops(self, source_length: float, target_length: float) -> float:
        """Return the part of `training_flops` that goes into attention's scores and its weighted sums of values."""
        encoder_scores = self.encoder_layers * source_length**2
        # Causal attention sees half the target on average, and cross-attention sees the whole source.
        keys_per_target_token = target_length / 2 + source_length
        decoder_scores = self.decoder_layers * target_length * keys_per_target_token
        multiply_adds_per_score = 2 * self.hidden  # Q Kᵀ and the product with V each take `hidden`, over all heads.
        return TRAINING_FLOPS_PER_MULTIPLY_ADD * multiply_adds_per_score * (encoder_scores + decoder_scores)

    def block_matrix_shapes(self) -> list[tuple[int, int]]:
        """Return the shapes of all attention and feed-forward matrices, each with its shorter side first."""
        attention_sublayers = self.encoder_layers + 2 * self.decoder_layers
        attention = [(self.hidden, self.hidden)] * 4 * attention_sublayers
        widths = [self.encoder_feed_forward] * self.encoder_layers + [self.decoder_feed_forward] * self.decoder_layers
        feed_forward = [(min(self.hidden, width), max(self.hidden, width)) for width in widths]
        return attention + feed_forward * self.feed_forward_matmuls

    def footprint(self, source_length: float | None = None) -> MemoryFootprint:
        """Return the sizes from which the memory of training is estimated.

        Give `source_length` where the usual source is known to be shorter than `positions`.
        """
        # Every decoder block projects the source's tokens too, so a source token costs about as much as a target token.
        return MemoryFootprint(
            parameters=self.parameters,
            embedding_parameters=self.vocab_size * self.hidden,
            blocks=max(self.encoder_layers, self.decoder_layers),
            hidden=self.hidden,
            activations_per_block=self.activations_per_block,
            attention_weights=int(2.5 * self.encoder_heads * (source_length or self.positions)),
        )


def _round_to_multiple(value: float, step: int) -> int:
    return step * round(value / step)
