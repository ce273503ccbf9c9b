"""The shape of a PEGASUS model, and its form in a transformers `config.json`. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from gapsum.runtime.errors import GapsumError

ACTIVATIONS = ("relu", "gelu", "gelu_new", "silu", "swish")
# What the loss holds at once. Fewer would make its products with the table wait for memory.
LOGITS_AT_ONCE = {"cpu": 48_000_000, "cuda": 400_000_000}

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

# layers on each side, hidden, feed-forward, heads
SIZES = {
    "tiny": (2, 128, 512, 4),
    "small": (6, 512, 2048, 8),
    "base": (12, 768, 3072, 12),
    "large": (16, 1024, 4096, 16),
    "mixed": (16, 1024, 4096, 16),
}


@dataclass(frozen=True, kw_only=True)
class Architecture:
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
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        if config.get("model_type") != "pegasus":
            raise GapsumError(f"{source} is a '{config.get('model_type')}' model, and a PEGASUS model is needed here.")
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

    def training_flops(self, source: float, target: float) -> float:
        """For one example of these lengths: 2 for each multiply-add, and twice as much again for the backward pass."""
        hidden = self.hidden
        encoder = source * hidden * (4 * hidden + 2 * self.encoder_feed_forward + 2 * source)
        # Causal attention sees half the target on average.
        decoder = target * hidden * (6 * hidden + 2 * self.decoder_feed_forward + target + 2 * source)
        decoder += source * 2 * hidden**2
        return 6 * (self.encoder_layers * encoder + self.decoder_layers * decoder + target * hidden * self.rows)
