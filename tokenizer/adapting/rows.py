"""Builds a model's embedding matrices for a new vocabulary, by fast vocabulary transfer (Gee and others, 2022).

A piece that the old vocabulary has keeps its row. Any other starts from the mean of the rows of the old pieces that
spell it. One that the old vocabulary cannot spell is drawn at random.
"""

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import safetensors.torch
import torch

from gapsum.model.config import portable_config, with_output_head
from gapsum.model.weights import load_pretrained
from gapsum.runtime.errors import GapsumError

# These tensors have a row for each id: the embeddings of either side, and the output layer with its bias.
_VOCABULARY_TENSOR = re.compile(r"(\bshared|\bembed_tokens)\.weight$|\blm_head\.(out_proj\.)?(weight|bias)$")
_LOGITS_BIAS = "final_logits_bias"


class WrittenWeights(NamedTuple):
    """Describes the model whose weights were rewritten."""

    # Its config, still with the old ids, as it suits the file of weights.
    config: dict[str, Any]
    old_parameters: int
    new_parameters: int


def write_weights(old_folder: str, old_ids: Sequence[Sequence[int]], seed: int, new_folder: str) -> WrittenWeights:
    """Write model.safetensors with one row for each list of `old_ids`. The weights keep their precision.

    Only the old model and the new rows are in memory. Tied matrices stay tied, and untied ones are built one by one.
    """
    model = load_pretrained(old_folder, dtype="auto")
    _require_known_embeddings(model)
    config = json.loads(model.config.to_json_string())
    weights: dict[str, torch.Tensor] = {}
    seen = set()
    for name, tensor in model.state_dict().items():
        if tensor.data_ptr() not in seen:  # A tied matrix is saved under its first name.
            weights[name] = tensor.contiguous()
            seen.add(tensor.data_ptr())
    parameter_names = {name for name, _ in model.named_parameters()}
    del model

    def count_parameters() -> int:
        return sum(tensor.numel() for name, tensor in weights.items() if name in parameter_names)

    old_parameters = count_parameters()
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in weights.items():
        if name == _LOGITS_BIAS:
            weights[name] = transfer_rows(tensor[0], old_ids, generator)[None]
        elif _VOCABULARY_TENSOR.search(name):
            weights[name] = transfer_rows(tensor, old_ids, generator)
    new_parameters = count_parameters()

    # safetensors refuses a tensor that is saved under two names.
    weights |= {name: head.clone() for name, head in with_output_head(weights, config).items() if name not in weights}
    safetensors.torch.save_file(weights, os.path.join(new_folder, "model.safetensors"), {"format": "pt"})
    return WrittenWeights(portable_config(config), old_parameters, new_parameters)


def _require_known_embeddings(model: Any) -> None:
    """Raise if the model has its embeddings under other names, since they would keep their old rows."""
    embeddings = model.get_input_embeddings().weight
    name = next(name for name, parameter in model.named_parameters() if parameter is embeddings)
    if not _VOCABULARY_TENSOR.search(name):
        raise GapsumError(
            f"A model of the type '{model.config.model_type}' cannot be adapted. "
            "Name a PEGASUS, a modern model, a T5, an mT5, a BART, an mBART or a T5Gemma."
        )


def transfer_rows(tensor: torch.Tensor, old_ids: Sequence[Sequence[int]], generator: torch.Generator) -> torch.Tensor:
    """Return a matrix or a bias with the mean of the tensor's rows for each list of ids.

    For an empty list, the row is drawn from a normal distribution with each column's mean and standard deviation.
    """
    matrix = tensor.view(len(tensor), -1)
    flat_ids = torch.tensor(list(itertools.chain.from_iterable(old_ids)))
    lengths = torch.tensor([len(ids) for ids in old_ids])
    starts = lengths.cumsum(0) - lengths
    rows = torch.nn.functional.embedding_bag(flat_ids, matrix, starts, mode="mean")

    is_drawn = lengths == 0
    if is_drawn.any():
        deviation, mean = torch.std_mean(matrix, dim=0)
        noise = torch.randn(int(is_drawn.sum()), matrix.shape[1], generator=generator)
        rows[is_drawn] = (mean + deviation * noise).to(rows.dtype)
    return rows.view(len(rows), *tensor.shape[1:])
