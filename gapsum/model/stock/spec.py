"""`StockSpec` loads, feeds and saves a model of the stock family, which always starts from a transformers folder."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from transformers.pytorch_utils import Conv1D

from gapsum.io.models.model_source import local_folder, read_config
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch, packed_groups, padded_groups
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.config import (
    dropout_options,
    special_token_ids,
    with_original_dropout,
    with_output_head,
)
from gapsum.model.memory import MemoryFootprint
from gapsum.model.shrinking import decoder_depth, shrink_decoder
from gapsum.model.spec import ModelSpec
from gapsum.model.stock.network import StockNetwork, TransformersNetwork, estimate_flops_per_token, text_encoder_of
from gapsum.model.stock.unpadded import UnpaddedNetwork, wrap_transformers_model
from gapsum.model.weights import hold_frozen_weights_as_buffers, load_pretrained, save_model
from gapsum.runtime.errors import GapsumError

# gapsum cannot run these types of model, each for the given reason.
_UNSUPPORTED_TYPES = {
    "fsmt": "its sources and its targets have different vocabularies",
    "nllb-moe": "in transformers its choice of experts depends on the other documents in a batch",
}
# These parts of T5Gemma 2 read images. They are frozen, since text gives them no gradient.
_IMAGE_MODULES = ("vision_tower", "multi_modal_projector")


class TransformersSpec(ModelSpec):
    """This spec holds a model of transformers. It is loaded at once, since only the loaded model tells its sizes."""

    def __init__(self, network: TransformersNetwork, saved_config: dict[str, Any]) -> None:
        self._network = network
        self._saved_config = saved_config
        self.has_transposed_weights = any(isinstance(module, Conv1D) for module in network.modules())

    def network(self) -> TransformersNetwork:
        """Return the loaded network, which is the same object in every call."""
        return self._network

    def network_for_training(self, *, resuming: bool, recompute: bool) -> TransformersNetwork:
        """Return the loaded network, prepared for training."""
        hold_frozen_weights_as_buffers(self._network)
        if recompute:
            self._network.enable_checkpointing()
        return self._network

    def transformers_name(self, name: str) -> str:
        """Return the name that transformers gives to one of the network's tensors."""
        return name.removeprefix("model.")


class StockSpec(TransformersSpec):
    """This spec takes the arguments of `Family.spec`. The stock family has no `Architecture`, so the first is None."""

    _network: StockNetwork

    def __init__(
        self,
        architecture: None,
        pretrained: str,
        dropout: float,
        label_smoothing: float,
        decoder_layers: int | None = None,
    ) -> None:
        folder = local_folder(pretrained, weights=True)
        config = read_config(folder, pretrained)
        model_type = config.get("model_type")
        if model_type in _UNSUPPORTED_TYPES:
            raise GapsumError(
                f"gapsum cannot run the '{model_type}' model {pretrained}, since {_UNSUPPORTED_TYPES[model_type]}. "
                "Name another encoder-decoder, such as a T5, a BART or a PEGASUS."
            )
        model = _load_model(folder, config, dropout, decoder_layers)
        saved_config = with_original_dropout(json.loads(model.config.to_json_string()), config)
        for name, module in model.get_encoder().named_children():
            if name in _IMAGE_MODULES:
                module.requires_grad_(False)
        # A model shifts its labels by the ids in its config, which some folders give only in generation_config.json.
        for name, token in special_token_ids(folder).items():
            if getattr(model.config, name, None) is None:
                setattr(model.config, name, token)
        super().__init__(wrap_transformers_model(model, label_smoothing), saved_config)
        self._flops_per_token = estimate_flops_per_token(model, model.get_encoder())

    def network_for_training(self, *, resuming: bool, recompute: bool) -> TransformersNetwork:
        """Return the loaded network, prepared for training."""
        has_several_ranks = dist.is_initialized() and dist.get_world_size() > 1
        if self._saved_config["model_type"] == "switch_transformers" and has_several_ranks:
            raise GapsumError(
                "A Switch Transformer cannot be trained on several ranks, since each would have gradients for "
                "other experts. Train it on one."
            )
        return super().network_for_training(resuming=resuming, recompute=recompute)

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write a checkpoint's weights as a model that transformers loads."""
        renamed = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, with_output_head(renamed, self._saved_config), self._saved_config)

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Split the examples into micro-batches. Where the network will pad them, the padding counts in the budget."""
        is_on_gpu = next(self._network.parameters()).is_cuda
        groups: list[list[TokenizedPair]] = []
        if self._network.encodes_documents_alone:  # Only sources of the same length can do without padding.
            for _, same_length in itertools.groupby(pairs, lambda pair: len(pair.source)):
                groups += padded_groups(list(same_length), budget.tokens)
        elif isinstance(self._network, UnpaddedNetwork) and not is_on_gpu:
            groups += packed_groups(pairs, budget.tokens)
        else:
            groups += padded_groups(pairs, budget.tokens)
        return [self._pack(group) for group in groups]

    def _pack(self, pairs: Sequence[TokenizedPair]) -> PackedBatch:
        """Pack examples, and let the model shift the labels where it has a rule: mBART starts from their last token."""
        model = self._network.model
        if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return PackedBatch.of(pairs, model.config.decoder_start_token_id)
        batch = PackedBatch.of(pairs)
        padded_labels = batch.target.padded(batch.labels, IGNORE_INDEX)
        decoder_input = batch.target.unpadded(model.prepare_decoder_input_ids_from_labels(labels=padded_labels))
        return dataclasses.replace(batch, target=dataclasses.replace(batch.target, tokens=decoder_input))

    def training_flops(self, source_length: int, target_length: int) -> float:
        """Return about the FLOPs of training on one example, without those of attention's scores."""
        return self._flops_per_token.source * source_length + self._flops_per_token.target * target_length

    def footprint(self, input_tokens: int) -> MemoryFootprint:
        """Return a rough footprint, since the activations that a transformers model saves are not known."""
        model = self._network.model
        embedding = model.get_input_embeddings().weight
        vocab_size, hidden = embedding.shape
        encoder_config = text_encoder_of(model).config  # T5Gemma has a config for each side.
        trained = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        has_chunked_loss = isinstance(self._network, UnpaddedNetwork)
        return MemoryFootprint(
            parameters=sum(parameter.numel() for parameter in trained),
            embedding_parameters=embedding.numel(),
            blocks=getattr(encoder_config, "num_hidden_layers", 12),
            hidden=hidden,
            activations_per_block=36 * hidden,
            attention_weights=3 * getattr(encoder_config, "num_attention_heads", 16) * input_tokens,
            # Up to a third of the tokens are targets, and only those have logits.
            logits_per_token=0 if has_chunked_loss else vocab_size // 3,
            can_fuse_attention=False,
        )


def _load_model(folder: str, config: Mapping[str, Any], dropout: float, decoder_layers: int | None) -> Any:
    """Return the folder's model with this dropout rate, and with only `decoder_layers` of its decoder's layers."""
    model = load_pretrained(folder, **dropout_options(config, dropout))
    if decoder_layers and (depth := decoder_depth(config)):
        weights = shrink_decoder(model.state_dict(), depth.layers, decoder_layers)
        # The smaller model is built anew, since each layer knows its own index.
        options: dict[str, Any] = dropout_options(config, dropout) | {depth.key: decoder_layers}
        model = load_pretrained(folder, **options)
        model.load_state_dict(weights)
    return model
