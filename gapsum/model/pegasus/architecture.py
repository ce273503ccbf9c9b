"""This module holds the sizes of PEGASUS, and maps them to and from a transformers `config.json`. It needs no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from gapsum.model.architecture import Architecture, Dimensions
from gapsum.runtime.errors import GapsumError

SIZES = {
    "tiny": Dimensions(layers=2, hidden=128, feed_forward=512, heads=4),
    "small": Dimensions(layers=6, hidden=512, feed_forward=2048, heads=8),
    "base": Dimensions(layers=12, hidden=768, feed_forward=3072, heads=12),
    "large": Dimensions(layers=16, hidden=1024, feed_forward=4096, heads=16),
    "mixed": Dimensions(layers=16, hidden=1024, feed_forward=4096, heads=16),
}

_ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu", "swish")


class _ConfigKey(NamedTuple):
    """transformers stores a field under this `name`, and assumes `default` where a config leaves it out."""

    name: str
    default: Any


_CONFIG_KEYS = {
    "vocab_size": _ConfigKey("vocab_size", 50265),
    "hidden": _ConfigKey("d_model", 1024),
    "encoder_layers": _ConfigKey("encoder_layers", 12),
    "decoder_layers": _ConfigKey("decoder_layers", 12),
    "encoder_heads": _ConfigKey("encoder_attention_heads", 16),
    "decoder_heads": _ConfigKey("decoder_attention_heads", 16),
    "encoder_feed_forward": _ConfigKey("encoder_ffn_dim", 4096),
    "decoder_feed_forward": _ConfigKey("decoder_ffn_dim", 4096),
    "positions": _ConfigKey("max_position_embeddings", 1024),
    "activation": _ConfigKey("activation_function", "gelu"),
    "scale_embedding": _ConfigKey("scale_embedding", False),
    "start_token": _ConfigKey("decoder_start_token_id", 0),
    # Only gapsum reads this key. transformers sees two equal copies of the shared weights.
    "shared": _ConfigKey("decoder_shares_encoder", False),
}


class PegasusArchitecture(Architecture):
    """PEGASUS is a pre-norm Transformer with sinusoidal positions, and with one embedding matrix for all uses."""

    family = "pegasus"
    sizes = SIZES

    @classmethod
    def matches_config(cls, config: Mapping[str, Any]) -> bool:
        """Return whether a transformers `config.json` describes a PEGASUS."""
        return config.get("model_type") == "pegasus"

    @classmethod
    def from_config(cls, config: Mapping[str, Any], model_name: str) -> Self:
        """Read the architecture from a transformers `config.json`, and refuse a variant that gapsum lacks."""
        if not config.get("tie_word_embeddings", True):
            raise GapsumError(
                f"{model_name} has separate input and output embeddings, and gapsum's PEGASUS has one matrix for both. "
                "Name a model whose embeddings are tied."
            )
        fields: dict[str, Any] = {}
        for field, key in _CONFIG_KEYS.items():
            value = config.get(key.name)
            fields[field] = key.default if value is None else value
        if fields["activation"] not in _ACTIVATIONS:
            raise GapsumError(
                f"{model_name} uses the activation '{fields['activation']}', which gapsum's PEGASUS lacks. "
                f"Name a model that uses one of {', '.join(_ACTIVATIONS)}."
            )
        return cls(**fields)

    def to_config(self, dropout: float) -> dict[str, Any]:
        """Return the `config.json` with which transformers builds the same model."""
        return {
            "model_type": "pegasus",
            "architectures": ["PegasusForConditionalGeneration"],
            **{key.name: getattr(self, field) for field, key in _CONFIG_KEYS.items()},
            "dropout": dropout,
            "attention_dropout": dropout,
            "activation_dropout": dropout,
            "is_encoder_decoder": True,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "dtype": "float32",
        }

    @property
    def parameters(self) -> int:
        """Return transformers' count of parameters, which includes the keys' biases but not the fixed positions."""
        hidden = self.hidden
        norm = 2 * hidden
        attention = 4 * (hidden * hidden + hidden) + norm

        def feed_forward(width: int) -> int:
            return 2 * hidden * width + width + hidden + norm

        embedding = self.vocab_size * hidden
        encoder = self.encoder_layers * (attention + feed_forward(self.encoder_feed_forward)) + norm
        if self.shared:
            decoder = self.decoder_layers * attention
        else:
            decoder = self.decoder_layers * (2 * attention + feed_forward(self.decoder_feed_forward)) + norm
        return embedding + encoder + decoder

    @property
    def activations_per_block(self) -> int:
        """Return about how many values a decoder block saves for the backward pass, per token."""
        hidden_sized_tensors = 13  # These are the norms' inputs and outputs, and both attentions' inputs and outputs.
        inner_tensors = 2  # These are the activation's input and output.
        inner_width = max(self.encoder_feed_forward, self.decoder_feed_forward)
        return hidden_sized_tensors * self.hidden + inner_tensors * inner_width
