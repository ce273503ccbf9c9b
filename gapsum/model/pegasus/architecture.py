"""The shape of a PEGASUS model, and its form in a transformers `config.json`. Needs no torch."""

from collections.abc import Mapping
from typing import Any, Self

from gapsum.model.architecture import Architecture
from gapsum.runtime.errors import GapsumError

ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu", "swish")

# Our name: transformers' name, and the value it assumes where a config leaves it out.
_CONFIG_KEYS = {
    "rows": ("vocab_size", 50265),
    "hidden": ("d_model", 1024),
    "encoder_layers": ("encoder_layers", 12),
    "decoder_layers": ("decoder_layers", 12),
    "encoder_heads": ("encoder_attention_heads", 16),
    "decoder_heads": ("decoder_attention_heads", 16),
    "encoder_feed_forward": ("encoder_ffn_dim", 4096),
    "decoder_feed_forward": ("decoder_ffn_dim", 4096),
    "positions": ("max_position_embeddings", 1024),
    "activation": ("activation_function", "gelu"),
    "scale_embedding": ("scale_embedding", False),
    "start_token": ("decoder_start_token_id", 0),
    "shared": ("decoder_shares_encoder", False),  # gapsum's own; transformers sees two equal copies.
}

SIZES = {
    "tiny": (2, 128, 512, 4),
    "small": (6, 512, 2048, 8),
    "base": (12, 768, 3072, 12),
    "large": (16, 1024, 4096, 16),
    "mixed": (16, 1024, 4096, 16),
}


class PegasusArchitecture(Architecture):
    family, sizes = "pegasus", SIZES

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get("model_type") == "pegasus"

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        if not config.get("tie_word_embeddings", True):
            raise GapsumError(f"{source} has separate input and output embeddings; PEGASUS has one table for both.")
        values: dict[str, Any] = {
            name: default if config.get(key) is None else config[key] for name, (key, default) in _CONFIG_KEYS.items()
        }
        if values["activation"] not in ACTIVATIONS:
            raise GapsumError(f"{source} uses '{values['activation']}'; gapsum has {', '.join(ACTIVATIONS)}.")
        return cls(**values)

    def to_config(self, dropout: float) -> dict[str, Any]:
        return {
            "model_type": "pegasus",
            "architectures": ["PegasusForConditionalGeneration"],
            **{key: getattr(self, name) for name, (key, _) in _CONFIG_KEYS.items()},
            **dict.fromkeys(("dropout", "attention_dropout", "activation_dropout"), dropout),
            "is_encoder_decoder": True,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "dtype": "float32",
        }

    @property
    def parameters(self) -> int:
        """As transformers counts them: with the attention keys' biases, without the fixed positions."""
        hidden = self.hidden
        norm = 2 * hidden
        attention = 4 * hidden * (hidden + 1) + norm

        def feed_forward(width: int) -> int:
            return 2 * hidden * width + width + hidden + norm

        encoder = self.encoder_layers * (attention + feed_forward(self.encoder_feed_forward)) + norm
        decoder = self.decoder_layers * (2 * attention + feed_forward(self.decoder_feed_forward)) + norm
        return self.rows * hidden + encoder + (self.decoder_layers * attention if self.shared else decoder)

    @property
    def kept_by_block(self) -> int:
        return 13 * self.hidden + 2 * max(self.encoder_feed_forward, self.decoder_feed_forward)
