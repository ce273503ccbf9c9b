"""For cost estimates, any transformers encoder-decoder is described as a PEGASUS of the same size."""

import functools
from dataclasses import dataclass

import torch
import transformers
from torch import nn

from gapsum.io.models.model_source import read_config
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.stock.network import count_linear_weights, text_encoder_of
from gapsum.runtime.errors import GapsumError, first_line


@dataclass(frozen=True, kw_only=True)
class ApproximateArchitecture(PegasusArchitecture):
    """This is a PEGASUS whose feed-forward widths give its blocks as many weights as another model's have."""

    can_compile = False

    exact_parameters: int = 0

    @property
    def parameters(self) -> int:
        """Return the number of parameters of the model that this stands for."""
        return self.exact_parameters


@functools.cache
def approximate_as_pegasus(folder: str, model_name: str) -> ApproximateArchitecture:
    """Build the model in a folder without its weights, and return a PEGASUS architecture of the same size."""
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = transformers.AutoModelForSeq2SeqLM.from_config(config)
        encoder, decoder = text_encoder_of(model), model.get_decoder()
        heads, encoder_layers = encoder.config.num_attention_heads, encoder.config.num_hidden_layers
    except (AttributeError, KeyError, OSError, ValueError) as error:
        raise GapsumError(f"The cost of {model_name} cannot be estimated: {first_line(error)}.") from error
    decoder_layers = getattr(config, "decoder_layers", None) or getattr(config, "num_decoder_layers", None)
    if not decoder_layers:
        decoder_layers = encoder_layers
    embedding = model.get_input_embeddings().weight
    vocab_size, hidden = embedding.shape

    parameters = model.num_parameters(only_trainable=True)
    # transformers ties T5's LM head to its embedding matrix when it builds the model, and unties them on loading.
    is_tied = model.get_output_embeddings().weight is embedding
    if is_tied and read_config(folder, model_name).get("tie_word_embeddings") is False:
        parameters += embedding.numel()

    return ApproximateArchitecture(
        vocab_size=vocab_size,
        hidden=hidden,
        encoder_layers=encoder_layers,
        decoder_layers=decoder_layers,
        encoder_heads=heads,
        decoder_heads=heads,
        encoder_feed_forward=_equivalent_width(encoder, encoder_layers, hidden, attentions_per_block=1),
        decoder_feed_forward=_equivalent_width(decoder, decoder_layers, hidden, attentions_per_block=2),
        exact_parameters=parameters,
    )


def _equivalent_width(stack: nn.Module, layers: int, hidden: int, attentions_per_block: int) -> int:
    """Return the feed-forward width with which a PEGASUS stack has as many weights in linear layers as `stack`."""
    block_weights = count_linear_weights(stack) // layers
    attention_weights = attentions_per_block * 4 * hidden * hidden
    return max((block_weights - attention_weights) // (2 * hidden), 1)
