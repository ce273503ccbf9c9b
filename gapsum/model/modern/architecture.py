"""This module holds the modern family's sizes, and maps them to and from a `config.json`. It needs no torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from gapsum.model.architecture import Architecture, Dimensions
from gapsum.runtime.errors import GapsumError

# This key marks a config as gapsum's. Other T5Gemma models have parts that this family lacks, and run as stock models.
FAMILY_KEY = "gapsum_family"
NORM_EPSILON = 1e-6
ROTARY_BASE = 10_000.0
# This is the first reserved id. If the start token were the padding token, transformers would hide it from the decoder.
_START_TOKEN = 4
# A tiny model's run may end before it has learnt to copy, so it starts with weights that do. That raises the loss on
# removed gaps, so larger models, whose runs are long, start at random. See docs/reference/scores.md.
_COPY_INIT_BELOW_HIDDEN = 256

# A gated feed-forward of about 8/3 times the hidden size has as many weights as a plain one of 4 times.
SIZES = {
    "modern-tiny": Dimensions(layers=3, hidden=128, feed_forward=336, heads=4),
    "modern-small": Dimensions(layers=9, hidden=512, feed_forward=1344, heads=8),
    "modern-base": Dimensions(layers=18, hidden=768, feed_forward=2048, heads=12),
    "modern-large": Dimensions(layers=24, hidden=1024, feed_forward=2688, heads=16),
}


class ModernArchitecture(Architecture):
    """A modern model has a deep encoder and a shallow decoder. Both use the encoder's heads and feed-forward width."""

    family = "modern"
    sizes = SIZES
    feed_forward_matmuls = 3
    encoder_layers_per_decoder_layer = 3

    @classmethod
    def from_dimensions(cls, vocab_size: int, dimensions: Dimensions) -> Self:
        """Return an architecture whose decoder has a third of the encoder's layers."""
        architecture = cls.symmetric(vocab_size, *dimensions)
        head_size = dimensions.hidden // dimensions.heads
        if head_size % 2:
            raise GapsumError(
                f"--hidden ({dimensions.hidden}) / --heads ({dimensions.heads}) must be even, "
                "since rotary positions rotate pairs of dimensions."
            )
        return dataclasses.replace(
            architecture,
            decoder_layers=max(dimensions.layers // cls.encoder_layers_per_decoder_layer, 1),
            activation="gelu_new",
            start_token=_START_TOKEN,
            copy_init=dimensions.hidden < _COPY_INIT_BELOW_HIDDEN,
        )

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        """Return whether gapsum wrote this `config.json` for a modern model."""
        return config.get(FAMILY_KEY) == cls.family

    @classmethod
    def from_config(cls, config: Mapping[str, Any], model_name: str) -> Self:
        """Read the architecture from a `config.json` that `to_config` made."""
        try:
            encoder, decoder = config["encoder"], config["decoder"]
            dimensions = Dimensions(
                layers=encoder["num_hidden_layers"],
                hidden=encoder["hidden_size"],
                feed_forward=encoder["intermediate_size"],
                heads=encoder["num_attention_heads"],
            )
            return dataclasses.replace(
                cls.from_dimensions(decoder["vocab_size"], dimensions),
                decoder_layers=decoder["num_hidden_layers"],
                positions=encoder["max_position_embeddings"],
            )
        except (KeyError, TypeError) as error:
            raise GapsumError(
                f"The config.json of {model_name} is damaged: it lacks {error}. Restore the file that gapsum saved."
            ) from error

    def to_config(self, dropout: float) -> dict[str, Any]:
        """Return the `config.json` with which transformers builds the same model as a T5Gemma."""
        vocabulary = {
            "vocab_size": self.vocab_size,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "bos_token_id": self.start_token,
        }
        head_size = self.hidden // self.encoder_heads

        def stack_config(layers: int) -> dict[str, Any]:
            return {
                **vocabulary,
                "model_type": "t5_gemma_module",
                "num_hidden_layers": layers,
                "layer_types": ["full_attention"] * layers,
                "hidden_size": self.hidden,
                "intermediate_size": self.encoder_feed_forward,
                "hidden_activation": "gelu_pytorch_tanh",
                "num_attention_heads": self.encoder_heads,
                "num_key_value_heads": self.encoder_heads,
                "head_dim": head_size,
                "query_pre_attn_scalar": head_size,
                "attn_logit_softcapping": None,
                "final_logit_softcapping": None,
                "max_position_embeddings": self.positions,
                "rms_norm_eps": NORM_EPSILON,
                "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
            }

        return {
            "model_type": "t5gemma",
            "architectures": ["T5GemmaForConditionalGeneration"],
            FAMILY_KEY: self.family,
            **vocabulary,
            "encoder": stack_config(self.encoder_layers),
            "decoder": stack_config(self.decoder_layers),
            "dropout_rate": dropout,
            "attention_dropout": dropout,
            "is_encoder_decoder": True,
            "tie_word_embeddings": True,
            "dtype": "float32",
        }

    @property
    def parameters(self) -> int:
        """Return the number of parameters, with one embedding matrix. transformers counts the encoder's copy too."""
        hidden = self.hidden
        norm = hidden
        attention = 4 * hidden * hidden + 2 * norm
        feed_forward = 3 * hidden * self.encoder_feed_forward + 2 * norm
        embedding = self.vocab_size * hidden
        encoder = self.encoder_layers * (attention + feed_forward) + norm
        decoder = self.decoder_layers * (2 * attention + feed_forward) + norm
        return embedding + encoder + decoder

    @property
    def activations_per_block(self) -> int:
        """Return about how many values a decoder block saves for the backward pass, per token."""
        hidden_sized_tensors = 24  # These belong to the six norms, the rotary positions and both attentions.
        inner_tensors = 4  # These are the gate before and after its activation, the up projection, and their product.
        return hidden_sized_tensors * self.hidden + inner_tensors * self.encoder_feed_forward
