"""The sizes of any transformers encoder-decoder, for estimates, without its weights."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

from gapsum.io.model_source import read_config
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class Outline(PegasusArchitecture):
    """A PEGASUS whose feed-forward is just so wide that its blocks have as many weights as the model's."""

    counted: int = 0

    @property
    def parameters(self) -> int:
        return self.counted


@functools.cache
def stock_outline(folder: str, source: str) -> Outline:
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        encoder, decoder = model.get_encoder(), model.get_decoder()
        encoder = getattr(encoder, "text_model", encoder)  # T5Gemma 2's also reads images.
        heads, layers = encoder.config.num_attention_heads, encoder.config.num_hidden_layers
    except (AttributeError, KeyError, OSError, ValueError) as error:
        raise GapsumError(f"The cost of {source} cannot be estimated: {str(error).splitlines()[0]}") from error
    table = model.get_input_embeddings().weight
    rows, hidden = table.shape
    depth = getattr(config, "decoder_layers", None) or getattr(config, "num_decoder_layers", None) or layers

    def width(stack: Any, blocks: int, attentions: int) -> int:
        weights = sum(module.weight.numel() for module in stack.modules() if isinstance(module, nn.Linear))
        return int(max(weights // (blocks * hidden) - 4 * attentions * hidden, 2) // 2)

    # transformers ties T5's logits to its table when it builds the model, and parts them on loading the weights.
    is_tied = model.get_output_embeddings().weight is table
    will_part = is_tied and read_config(folder, source).get("tie_word_embeddings") is False
    return Outline(
        rows=rows,
        hidden=hidden,
        encoder_layers=layers,
        decoder_layers=depth,
        encoder_heads=heads,
        decoder_heads=heads,
        encoder_feed_forward=width(encoder, layers, 1),
        decoder_feed_forward=width(decoder, depth, 2),
        counted=model.num_parameters(only_trainable=True) + will_part * table.numel(),
    )
