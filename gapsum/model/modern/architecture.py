"""The shape of a modern model, and its form in a transformers `config.json`. Needs no torch."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from gapsum.model.architecture import Architecture
from gapsum.runtime.errors import GapsumError

# Other T5Gemma models have parts that this family lacks, and so are left to transformers.
FAMILY_KEY = "gapsum_family"
NORM_FLOOR, ROTARY_BASE = 1e-6, 10_000.0
# The first reserved id. transformers would hide a start token that is the padding's from the decoder.
_START_TOKEN = 4
_ENCODER_LAYERS_BY_DECODER_LAYER = 3

# A width of about 8/3 of the hidden size has as many weights as a plain feed-forward of 4 times.
SIZES = {
    "modern-tiny": (3, 128, 336, 4),
    "modern-small": (9, 512, 1344, 8),
    "modern-base": (18, 768, 2048, 12),
    "modern-large": (24, 1024, 2688, 16),
}


class ModernArchitecture(Architecture):
    family, sizes, feed_forward_products = "modern", SIZES, 3

    @classmethod
    def of_sizes(cls, rows: int, layers: int, hidden: int, feed_forward: int, heads: int) -> Self:
        shape = cls.symmetric(rows, layers, hidden, feed_forward, heads)
        if hidden // heads % 2:
            raise GapsumError(f"Rotary positions turn pairs: --hidden ({hidden}) / --heads ({heads}) must be even.")
        decoder = max(layers // _ENCODER_LAYERS_BY_DECODER_LAYER, 1)
        return dataclasses.replace(shape, decoder_layers=decoder, activation="gelu_new", start_token=_START_TOKEN)

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        return config.get(FAMILY_KEY) == cls.family

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str) -> Self:
        try:
            encoder, decoder = config["encoder"], config["decoder"]
            names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
            shape = cls.of_sizes(decoder["vocab_size"], *(encoder[name] for name in names))
            return dataclasses.replace(
                shape, decoder_layers=decoder["num_hidden_layers"], positions=encoder["max_position_embeddings"]
            )
        except (KeyError, TypeError) as error:
            raise GapsumError(f"The config.json of {source} is damaged: it lacks {error}.") from error

    def to_config(self, dropout: float) -> dict[str, Any]:
        tokens = {"vocab_size": self.rows, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": self.start_token}

        def side(layers: int) -> dict[str, Any]:
            return {
                **tokens,
                "model_type": "t5_gemma_module",
                "num_hidden_layers": layers,
                "layer_types": ["full_attention"] * layers,
                "hidden_size": self.hidden,
                "intermediate_size": self.encoder_feed_forward,
                "hidden_activation": "gelu_pytorch_tanh",
                **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), self.encoder_heads),
                **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), self.hidden // self.encoder_heads),
                **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping")),
                "max_position_embeddings": self.positions,
                "rms_norm_eps": NORM_FLOOR,
                "rope_parameters": {"rope_type": "default", "rope_theta": ROTARY_BASE},
            }

        return {
            "model_type": "t5gemma",
            "architectures": ["T5GemmaForConditionalGeneration"],
            FAMILY_KEY: self.family,
            **tokens,
            "encoder": side(self.encoder_layers),
            "decoder": side(self.decoder_layers),
            **dict.fromkeys(("dropout_rate", "attention_dropout"), dropout),
            "is_encoder_decoder": True,
            "tie_word_embeddings": True,
            "dtype": "float32",
        }

    @property
    def parameters(self) -> int:
        """With one table. transformers counts the encoder's copy of it too."""
        hidden = self.hidden
        attention, feed_forward = (hidden * (width + 2) for width in (4 * hidden, 3 * self.encoder_feed_forward))
        blocks = self.encoder_layers * (attention + feed_forward) + self.decoder_layers * (2 * attention + feed_forward)
        return (self.rows + 2) * hidden + blocks

    @property
    def kept_by_block(self) -> int:
        return 24 * self.hidden + 4 * self.encoder_feed_forward
