"""PEGASUS to and from a transformers folder."""

import os
from collections.abc import Mapping

import safetensors.torch
import torch

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.packed.spec import PackedSpec
from gapsum.model.pegasus.blocks import sinusoids
from gapsum.model.pegasus.network import Pegasus
from gapsum.model.weights import load_pretrained, save_model


def transformers_name(name: str) -> str:
    return {"embedding": "model.shared.weight", "final_logits_bias": name}.get(name, f"model.{name}")


def _complete_weights(folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor] | None:
    """The weights of a folder like gapsum's own, read without the seconds that importing transformers takes."""
    try:
        stored = safetensors.torch.load_file(os.path.join(folder, "model.safetensors"))
    except (OSError, safetensors.SafetensorError):
        return None
    for name, wanted in model.state_dict().items():
        tensor = stored.get(transformers_name(name))
        compared = slice(1 if "embed_positions" in name else 0, None)
        if tensor is None or tensor.shape[compared] != wanted.shape[compared]:
            return None
    return {name: stored.pop(name).to(torch.float32, copy=True) for name in list(stored)}


class PegasusSpec(PackedSpec):
    network_class = Pegasus

    def _weights_in(self, folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The shape may have more positions than the folder's model; the new ones are sinusoids."""
        stored = _complete_weights(folder, model) or load_pretrained(folder).state_dict()
        weights = {name: stored[transformers_name(name)] for name in model.state_dict()}
        table = sinusoids(self.shape.positions, self.shape.hidden)
        for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
            weights[name] = torch.cat([weights[name], table[len(weights[name]) :]])
        return weights

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        if self.shape.shared:
            encoder = {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
            weights = {name.replace("encoder", "decoder", 1): it for name, it in encoder.items()} | dict(weights)
        named = {transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, named, self.shape.to_config(self.dropout))
