"""Measures whether dropout on attention's values regularizes as well as the paper's dropout on its weights.

    python -m benchmarks.attention_dropout SHARDS

The preset `tiny` trains on a few examples for many epochs, so that it overfits without dropout. The runs are kept in
--out, and the same command continues them.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.pegasus import blocks
from gapsum.training.reporting.metrics import read_metrics
from pretrain import PretrainSettings, pretrain
from pretrain.shards import stream
from pretrain.shards.data_order import DataOrder

_DROPOUT = 0.1
_FORMS = {"none": "No dropout", "weights": "On the attention weights, as in the paper", "values": "On the values"}


def _attend_dropping_weights(
    query: Tensor, key: Tensor, value: Tensor, queries: PackedSequences, keys: PackedSequences, causal: bool
) -> Tensor:
    """Attend with dropout on the weights, with one mask for all examples and heads, as the original PEGASUS does."""
    is_training = torch.is_grad_enabled()
    dropout_mask = functional.dropout(query.new_ones(queries.longest, keys.longest), _DROPOUT, is_training)
    causal_bias = torch.full_like(dropout_mask, -torch.inf).triu(1) if causal else torch.zeros_like(dropout_mask)
    examples = zip(
        (query * query.shape[-1] ** -0.5).transpose(0, 1).split(queries.lengths, dim=1),
        key.transpose(0, 1).split(keys.lengths, dim=1),
        value.transpose(0, 1).split(keys.lengths, dim=1),
        strict=True,
    )
    outputs = []
    for example_queries, example_keys, example_values in examples:
        corner = slice(example_queries.shape[1]), slice(example_keys.shape[1])
        weights = torch.baddbmm(causal_bias[corner], example_queries, example_keys.mT).softmax(-1)
        outputs.append(torch.bmm(weights * dropout_mask[corner], example_values).transpose(0, 1))
    return torch.cat(outputs)


@contextlib.contextmanager
def _training_with(form: str, examples: int) -> Iterator[None]:
    """Patch in this form of dropout, and let training see only the shards' first examples. Validation is unchanged."""

    def order_of_first_examples(_sizes: object, *other_arguments: Any) -> DataOrder:
        return DataOrder([examples], *other_arguments)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(stream, "DataOrder", order_of_first_examples))
        if form == "weights":
            patches.enter_context(mock.patch.object(blocks, "attend", _attend_dropping_weights))
            patches.enter_context(mock.patch.object(blocks, "drop_values", lambda value, _: value))
        yield


def validation_losses(arguments: argparse.Namespace, form: str, seed: int) -> list[float]:
    """Train one run, unless it is finished, and return the loss of each of its validations."""
    run = Path(arguments.out, f"{form}-examples-{arguments.examples}-steps-{arguments.steps}-seed-{seed}")
    settings = PretrainSettings(
        shards=arguments.shards,
        out=str(run),
        steps=arguments.steps,
        seed=seed,
        dropout=0 if form == "none" else _DROPOUT,
        validate_every=arguments.steps // 8,
        validation_examples=512,
        processes=1,
    )
    with contextlib.redirect_stdout(sys.stderr), _training_with(form, arguments.examples):
        pretrain(settings)
    return [line["validation_loss"] for line in read_metrics(str(run / "metrics.jsonl")) if "validation_loss" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shards")
    parser.add_argument("--out", default="runs/benchmark/attention-dropout")
    parser.add_argument("--examples", type=int, default=640)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Attention dropout | Lowest validation loss | Last validation loss | The last, by seed |\n|---|---|---|---|"
    )
    for form, title in _FORMS.items():
        curves = [validation_losses(arguments, form, seed) for seed in range(arguments.seeds)]
        lowest = [min(curve) for curve in curves]
        last = [curve[-1] for curve in curves]
        by_seed = ", ".join(f"{loss:.3f}" for loss in last)
        print(f"| {title} | {statistics.mean(lowest):.3f} | {statistics.mean(last):.3f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
