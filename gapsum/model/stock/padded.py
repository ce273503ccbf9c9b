"""Any transformers encoder-decoder, trained through its own forward pass on batches that are padded by length."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from gapsum.model.packing import IGNORED, TensorFields
from gapsum.model.pair import Pair, Tokens
from gapsum.model.search.beams import Steps
from gapsum.model.spec import Network
from gapsum.model.stock.stepwise import TransformersSteps

# A group ends where its examples have become this much shorter than its first, since the rest would be padding.
_SHORTEST_SHARE = 0.7
_LEAST_GROUP_TOKENS = 1024


def padded(rows: Sequence[Tokens], value: int) -> Tensor:
    return pad_sequence([torch.from_numpy(row.astype(np.int64)) for row in rows], batch_first=True, padding_value=value)


@dataclass(frozen=True)
class PaddedBatch(TensorFields):
    source: Tensor  # [examples, longest source]
    visible: Tensor
    labels: Tensor  # [examples, longest target]

    @property
    def size(self) -> int:
        return self.source.numel() + self.labels.numel()

    @classmethod
    def of(cls, pairs: Sequence[Pair], pad_token: int) -> Self:
        return cls(
            source=padded([pair.source for pair in pairs], pad_token),
            visible=padded([np.ones(len(pair.source), np.int64) for pair in pairs], 0),
            labels=padded([pair.target for pair in pairs], IGNORED),
        )

    @classmethod
    def filler(cls, pad_token: int) -> Self:
        tokens = np.full(2, pad_token)
        return dataclasses.replace(cls.of([Pair(tokens, tokens)], pad_token), labels=torch.full((1, 2), IGNORED))


def padded_groups(pairs: Sequence[Pair], budget: int) -> Iterator[list[Pair]]:
    """Groups of like length, each of at most `budget` tokens, padding included. A larger pair is a group alone."""
    group: list[Pair] = []
    longest_target = 0
    for pair in sorted(pairs, key=lambda pair: -len(pair.source)):
        if group:
            longest = len(group[0].source)
            size = (len(group) + 1) * (longest + max(longest_target, len(pair.target)))
            if size > budget or (size > _LEAST_GROUP_TOKENS and len(pair.source) < _SHORTEST_SHARE * longest):
                yield group
                group, longest_target = [], 0
        group.append(pair)
        longest_target = max(longest_target, len(pair.target))
    if group:
        yield group


def dropout_options(config: Mapping[str, Any], dropout: float) -> dict[str, float]:
    """Sets every dropout that a model uses. Layers are never skipped, since ZeRO needs the same passes on all ranks."""
    rates = {
        name: dropout for name, value in config.items() if "dropout" in name and isinstance(value, float) and value
    }
    return rates | {name: 0.0 for name in config if name.endswith("layerdrop")}


def flops_by_token(model: nn.Module, encoder: nn.Module, table: int = 0) -> tuple[int, int]:
    """For training on a source token and on a target token, roughly: 6 for each weight of a linear layer it passes.

    `table` is the size of the product that gives the logits, if that is no linear layer.
    """
    source, both = (sum(m.weight.numel() for m in it.modules() if isinstance(m, nn.Linear)) for it in (encoder, model))
    return 6 * source, 6 * (both - source + table)


class PaddedModel(Network):
    def __init__(self, model: Any, label_smoothing: float) -> None:
        super().__init__()
        self.model, self._smoothing = model, label_smoothing
        self.pad_token: int = model.config.pad_token_id or 0

    def forward(self, batch: PaddedBatch) -> Tensor:
        inputs = {"input_ids": batch.source, "attention_mask": batch.visible, "use_cache": False}
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):  # Spares the model a loss of its own.
            # mBART starts from a target's last token, so even a filler needs one.
            labels = batch.labels.masked_fill(batch.labels[:, :1] == IGNORED, 0 if self.pad_token else 1)
            inputs["decoder_input_ids"] = self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        else:
            inputs["labels"] = batch.labels
        logits = self.model(**inputs).logits.flatten(0, 1).float()
        smoothing = self._smoothing if self.training else 0.0
        return functional.cross_entropy(logits, batch.labels.flatten(), reduction="sum", label_smoothing=smoothing)

    def steps(self, sources: Sequence[Tokens | Sequence[int]]) -> Steps:
        return TransformersSteps(self.model, sources)

    def cached_numbers(self) -> int:
        config = self.model.get_decoder().config
        return int(2 * (getattr(config, "decoder_layers", None) or config.num_hidden_layers) * config.hidden_size)
