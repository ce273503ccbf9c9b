"""Any transformers encoder-decoder, through its own forward pass, for which the batch is padded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import Packed, PackedBatch
from gapsum.model.losses.cross_entropy import token_losses
from gapsum.model.search.beams import Steps
from gapsum.model.spec import Network
from gapsum.model.stock.stepwise import EncoderOutput, TransformersSteps
from gapsum.runtime.errors import GapsumError

_MAIN_DROPOUTS = {"dropout", "dropout_rate", "hidden_dropout", "hidden_dropout_prob"}


def dropout_options(config: Mapping[str, Any], dropout: float) -> dict[str, Any]:
    """Return the config's values that give a model this dropout rate.

    The main dropout is always set, and the others, such as attention's, where the model uses them. Layers are never
    skipped, since ZeRO needs the same passes on all ranks.
    """
    own_rates = {name: value for name, value in config.items() if "dropout" in name and type(value) in (int, float)}
    main_names = own_rates.keys() & _MAIN_DROPOUTS or own_rates.keys()
    rates = {name: dropout for name, value in own_rates.items() if value or name in main_names}
    # T5Gemma and EncoderDecoderModel have a section for each side, which transformers takes only whole.
    sections = {
        name: config[name] | dropout_options(config[name], dropout)
        for name in ("encoder", "decoder", "text_config")
        if isinstance(config.get(name), dict)
    }
    return rates | sections | {name: 0.0 for name in config if name.endswith("layerdrop")}


def flops_by_token(model: nn.Module, encoder: nn.Module, table: int = 0) -> tuple[int, int]:
    """For training on a source token and on a target token, roughly: 6 for each weight of a linear layer it passes.

    `table` is the size of the product that gives the logits, if that is no linear layer.
    """
    source, both = (sum(m.weight.numel() for m in it.modules() if isinstance(m, nn.Linear)) for it in (encoder, model))
    return 6 * source, 6 * (both - source + table)


class StockNetwork(Network):
    def __init__(self, model: Any, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.model, self._smoothing = model, label_smoothing
        self.training = model.training
        self.pad_token: int = model.config.pad_token_id or 0

    def recompute_blocks(self) -> None:
        self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def adaptable_layers(self) -> list[str]:
        """Leave out frozen layers, and the one that gives the logits, whose weights may be the embeddings."""
        head = self.model.get_output_embeddings()
        layers: dict[str, Any] = {name: self.get_submodule(name) for name in super().adaptable_layers()}
        return [name for name, layer in layers.items() if layer is not head and layer.weight.requires_grad]

    def encode(self, source: Packed) -> Tensor:
        tokens = source.padded(source.tokens, self.pad_token)
        return source.unpadded(self.model.get_encoder()(input_ids=tokens, attention_mask=source.visible().long())[0])

    def losses(self, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        source, target = batch.source, batch.target
        memory, visible = source.padded(self.memory_of(source)), source.visible().long()
        if target.by_source:
            sources = target.by_source.example[target.boundaries[:-1]]
            memory, visible = memory.index_select(0, sources), visible[sources]
        output = self.model(
            encoder_outputs=EncoderOutput(memory),
            attention_mask=visible,
            decoder_input_ids=target.padded(target.tokens, self.pad_token),
            use_cache=False,
        )
        logits, smoothing = target.unpadded(output.logits), self._smoothing * self.training
        if batch.objective:
            return batch.objective(logits, None, batch.labels, smoothing, None)
        each = token_losses(logits, None, batch.labels, smoothing, None)
        return each.sum(), each.detach()

    def _steps(self, source: Packed, memory: Tensor) -> Steps:
        return TransformersSteps(self.model, source, memory)

    def cached_numbers(self) -> int:
        config = self.model.get_decoder().config
        return int(2 * (getattr(config, "decoder_layers", None) or config.num_hidden_layers) * config.hidden_size)


class BigBirdNetwork(StockNetwork):
    """BigBird's sparse attention depends on the padded length, and a short input gets full attention instead."""

    encodes_documents_alone = True

    def encode(self, source: Packed) -> Tensor:
        is_partitioned = hasattr(next(self.parameters()), "ds_id")
        if is_partitioned and self.model.config.attention_type == "block_sparse":
            raise GapsumError(
                "ZeRO stage 3 cannot train BigBird, which replaces its attention layers for short inputs. "
                "Give --zero-stage 2."
            )
        # After one short input, transformers keeps full attention for good. Switching back builds layers whose
        # weights are thrown away, and on the meta device that takes neither time nor random numbers.
        with torch.device("meta"):
            self.model.get_encoder().set_attention_type(self.model.config.attention_type)
        return super().encode(source)
