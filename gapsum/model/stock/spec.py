"""The family of all models that no other claims. It always starts from a transformers folder."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from gapsum.io.model_source import local_folder, read_config
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.packing import IGNORED, PackedBatch, packed_groups, padded_groups
from gapsum.model.batches.pair import Pair
from gapsum.model.batches.static_shape import Budget
from gapsum.model.memory import Footprint
from gapsum.model.portable_config import is_unscaled_t5
from gapsum.model.shrinking import decoder_depth, with_decoder_layers
from gapsum.model.spec import ModelSpec
from gapsum.model.stock.config import special_token_ids
from gapsum.model.stock.network import StockNetwork, dropout_options, flops_by_token
from gapsum.model.stock.unpadded import UnpaddedNetwork, network_of
from gapsum.model.weights import hold_frozen_weights_as_buffers, load_pretrained, save_model
from gapsum.runtime.errors import GapsumError

# Types of model that gapsum cannot run, each with the reason.
_REFUSED = {
    "fsmt": "its sources and its targets have different vocabularies",
    "nllb-moe": "in transformers its choice of experts depends on the other documents in a batch",
}
# The parts of T5Gemma 2 that read images. Text gives them no gradient.
_IMAGE_MODULES = ("vision_tower", "multi_modal_projector")


def _with_own_dropout(config: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the original's dropout rates, which tell a later run the kinds of dropout that the model uses."""
    restored = dict(config)
    for name in dropout_options(original, 0.0):
        is_section = isinstance(original[name], dict)
        restored[name] = _with_own_dropout(config[name], original[name]) if is_section else original[name]
    return restored


class StockSpec(ModelSpec):
    """Only the loaded model tells its sizes, so it is loaded at once."""

    def __init__(
        self, shape: None, source: str, dropout: float, label_smoothing: float, decoder_layers: int | None
    ) -> None:
        folder = local_folder(source, weights=True)
        config = read_config(folder, source)
        if reason := _REFUSED.get(config.get("model_type", "")):
            raise GapsumError(
                f"gapsum cannot run the '{config['model_type']}' model {source}, since {reason}. "
                "Name another encoder-decoder, such as a T5, a BART or a PEGASUS."
            )
        model = load_pretrained(folder, "AutoModelForSeq2SeqLM", **dropout_options(config, dropout))
        if decoder_layers and (depth := decoder_depth(config)):
            # It is built anew, since each layer knows its number.
            weights = with_decoder_layers(model.state_dict(), depth[1], decoder_layers)
            options: dict[str, Any] = dropout_options(config, dropout) | {depth[0]: decoder_layers}
            model = load_pretrained(folder, **options)
            model.load_state_dict(weights)
        self._config = _with_own_dropout(json.loads(model.config.to_json_string()), config)
        for name, module in model.get_encoder().named_children():
            if name in _IMAGE_MODULES:
                module.requires_grad_(False)
        # A model shifts its labels by the ids in its config, which some folders give only in generation_config.json.
        for name, token in special_token_ids(folder).items():
            if getattr(model.config, name, None) is None:
                setattr(model.config, name, token)
        self._network, self._flops = network_of(model, label_smoothing), flops_by_token(model, model.get_encoder())

    def network(self) -> StockNetwork:
        return self._network

    def to_train(self, *, resuming: bool, recompute: bool) -> StockNetwork:
        if self._config["model_type"] == "switch_transformers" and dist.is_initialized() and dist.get_world_size() > 1:
            raise GapsumError(
                "A Switch Transformer cannot be trained on several ranks, since each would have gradients for "
                "other experts. Train it on one."
            )
        hold_frozen_weights_as_buffers(self._network)
        if recompute:
            self._network.recompute_blocks()
        return self._network

    def transformers_name(self, name: str) -> str:
        return name.removeprefix("model.")

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        named = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        if is_unscaled_t5(self._config) and "lm_head.weight" not in named:
            # It is saved as untied, so transformers 4 would fill a missing head with random numbers.
            named["lm_head.weight"] = named["shared.weight"]
        save_model(folder, named, self._config)

    def micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PackedBatch]:
        if self._network.encodes_documents_alone:  # Sources of one length need no padding.
            runs = itertools.groupby(pairs, lambda pair: len(pair.source))
            return [self._batch(group) for _, run in runs for group in padded_groups(list(run), budget.tokens)]
        pads = next(self._network.parameters()).is_cuda or not isinstance(self._network, UnpaddedNetwork)
        groups = padded_groups(pairs, budget.tokens) if pads else packed_groups(pairs, budget.tokens)
        return [self._batch(group) for group in groups]

    def _batch(self, pairs: Sequence[Pair]) -> PackedBatch:
        model = self._network.model
        if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return PackedBatch.of(pairs, model.config.decoder_start_token_id)
        batch = PackedBatch.of(pairs)  # mBART starts from the last token of each target.
        read = model.prepare_decoder_input_ids_from_labels(labels=batch.target.padded(batch.labels, IGNORED))
        return dataclasses.replace(batch, target=dataclasses.replace(batch.target, tokens=batch.target.unpadded(read)))

    def training_flops(self, source: int, target: int) -> float:
        return self._flops[0] * source + self._flops[1] * target

    def footprint(self, input_tokens: int) -> Footprint:
        table = self._network.model.get_input_embeddings().weight
        rows, hidden = table.shape
        encoder = self._network.model.get_encoder()
        config = getattr(encoder, "text_model", encoder).config  # T5Gemma keeps each side's sizes apart.
        return Footprint(
            parameters=sum(it.numel() for it in self._network.parameters() if it.requires_grad),
            table=table.numel(),
            blocks=getattr(config, "num_hidden_layers", 12),
            hidden=hidden,
            kept_by_block=36 * hidden,
            attention_weights=3 * getattr(config, "num_attention_heads", 16) * input_tokens,
            # Up to a third of the tokens are targets.
            logits_by_token=0 if isinstance(self._network, UnpaddedNetwork) else rows // 3,
            fusable=False,
        )
