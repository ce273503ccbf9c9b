"""`StockNetwork` runs any transformers encoder-decoder through its own forward pass, for which it pads the batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from gapsum.model.architecture import TRAINING_FLOPS_PER_MULTIPLY_ADD
from gapsum.model.batches.packing import PackedBatch, PackedSequences
from gapsum.model.losses.cross_entropy import token_losses
from gapsum.model.search.beams import DecoderState
from gapsum.model.spec import EncoderDecoderNetwork, Network
from gapsum.model.stock.decoding import EncoderOutput, TransformersSteps
from gapsum.runtime.errors import GapsumError


class TransformersNetwork(Network):
    """This network wraps a model of transformers, with an encoder or without."""

    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._label_smoothing = label_smoothing

    @property
    def _active_smoothing(self) -> float:
        return self._label_smoothing if self.training else 0.0

    def enable_checkpointing(self) -> None:
        """Turn activation checkpointing on."""
        if not self.model.supports_gradient_checkpointing:
            raise GapsumError(
                f"transformers cannot recompute the activations of a '{self.model.config.model_type}' model. "
                "Leave out --activation-checkpointing."
            )
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def adaptable_layers(self) -> list[str]:
        """Return the linear layers for LoRA, less frozen ones and the LM head, whose weights may be the embeddings."""
        lm_head = self.model.get_output_embeddings()
        layers = {name: module for name, module in self.named_modules() if isinstance(module, nn.Linear | Conv1D)}
        return [name for name, layer in layers.items() if layer is not lm_head and layer.weight.requires_grad]


class StockNetwork(TransformersNetwork, EncoderDecoderNetwork):
    """This network wraps a model from `AutoModelForSeq2SeqLM`."""

    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__(model, label_smoothing)
        self._pad_token: int = model.config.pad_token_id or 0

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and the loss of each label without a gradient."""
        source, target = batch.source, batch.target
        encoder_states = source.padded(self.encode_with_chunking(source))  # [sources, longest source, hidden]
        attention_mask = source.attention_mask().long()
        if target.grouped_by_source is not None:  # transformers needs a copy of the source for each of its targets.
            first_tokens = target.boundaries[:-1]
            source_indices = target.grouped_by_source.example[first_tokens]
            encoder_states = encoder_states.index_select(0, source_indices)
            attention_mask = attention_mask[source_indices]
        output = self.model(
            encoder_outputs=EncoderOutput(encoder_states),
            attention_mask=attention_mask,
            decoder_input_ids=target.padded(target.tokens, self._pad_token),
            use_cache=False,
        )
        logits = target.unpadded(output.logits)  # [target tokens, vocabulary]
        if batch.custom_loss is not None:
            return batch.custom_loss(logits, None, batch.labels, self._active_smoothing, None)
        losses = token_losses(logits, None, batch.labels, self._active_smoothing, None)
        return losses.sum(), losses.detach()

    def encode(self, source: PackedSequences) -> Tensor:
        """Run the encoder on each whole example, and return [source tokens, hidden]."""
        input_ids = source.padded(source.tokens, self._pad_token)
        output = self.model.get_encoder()(input_ids=input_ids, attention_mask=source.attention_mask().long())
        return source.unpadded(output[0])

    def _start_decoder(self, source: PackedSequences, encoder_states: Tensor) -> DecoderState:
        return TransformersSteps(self.model, source, encoder_states)

    def kv_cache_values_per_token(self) -> int:
        """Return how many values the decoder's key-value cache holds for one token, over all layers."""
        config = self.model.get_decoder().config
        layers = getattr(config, "decoder_layers", None) or config.num_hidden_layers
        return int(2 * layers * config.hidden_size)


class BigBirdNetwork(StockNetwork):
    """BigBird's sparse attention depends on the padded length, and a short input gets full attention instead."""

    encodes_documents_alone = True

    def encode(self, source: PackedSequences) -> Tensor:
        """Restore the kind of attention that the config names, and run the encoder."""
        is_partitioned_by_zero_3 = hasattr(next(self.parameters()), "ds_id")
        if is_partitioned_by_zero_3 and self.model.config.attention_type == "block_sparse":
            raise GapsumError(
                "ZeRO stage 3 cannot train BigBird, which replaces its attention layers for short inputs. "
                "Give --zero-stage 2."
            )
        # After one short input, transformers keeps full attention for good. Switching back builds layers whose
        # weights are thrown away, and on the meta device that takes neither time nor random numbers.
        with torch.device("meta"):
            self.model.get_encoder().set_attention_type(self.model.config.attention_type)
        return super().encode(source)


class FlopsPerToken(NamedTuple):
    """Training takes so many FLOPs for each `source` token and for each `target` token."""

    source: int
    target: int


def estimate_flops_per_token(model: nn.Module, encoder: nn.Module, lm_head_weights: int = 0) -> FlopsPerToken:
    """Estimate the FLOPs of training from the weights of the linear layers that a token passes.

    Give `lm_head_weights` for a model whose LM head is not a linear layer.
    """
    encoder_weights = count_linear_weights(encoder)
    decoder_weights = count_linear_weights(model) - encoder_weights + lm_head_weights
    return FlopsPerToken(
        source=TRAINING_FLOPS_PER_MULTIPLY_ADD * encoder_weights,
        target=TRAINING_FLOPS_PER_MULTIPLY_ADD * decoder_weights,
    )


def count_linear_weights(model: nn.Module) -> int:
    """Return the number of weights in all linear layers of a module, without their biases."""
    return sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))


def text_encoder_of(model: Any) -> Any:
    """Return the part of a transformers model's encoder that reads text. T5Gemma 2's encoder also reads images."""
    encoder = model.get_encoder()
    return getattr(encoder, "text_model", encoder)
