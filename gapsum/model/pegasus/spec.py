"""PEGASUS to and from a transformers folder."""

from collections.abc import Mapping

import torch

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.packed.spec import PackedSpec
from gapsum.model.pegasus.blocks import sinusoids
from gapsum.model.pegasus.network import Pegasus
from gapsum.model.weights import save_model, stored_weights


class PegasusSpec(PackedSpec):
    network_class = Pegasus

    @staticmethod
    def transformers_name(name: str) -> str:
        return {"embedding": "model.shared.weight", "final_logits_bias": name}.get(name, f"model.{name}")

    def _weights_in(self, folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        """The shape may have more positions than the folder's model; the new ones are sinusoids."""
        shapes = {
            name: it.shape[1:] if "embed_positions" in name else it.shape for name, it in model.state_dict().items()
        }
        stored = stored_weights(folder, {self.transformers_name(name): shape for name, shape in shapes.items()})
        weights = {name: stored[self.transformers_name(name)] for name in model.state_dict()}
        table = sinusoids(self.shape.positions, self.shape.hidden)
        for name in ("encoder.embed_positions.weight", "decoder.embed_positions.weight"):
            weights[name] = torch.cat([weights[name], table[len(weights[name]) :]])
        return weights

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        if self.shape.shared:
            encoder = {name: tensor for name, tensor in weights.items() if name.startswith("encoder.")}
            weights = {name.replace("encoder", "decoder", 1): it for name, it in encoder.items()} | dict(weights)
        named = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, named, self.shape.to_config(self.dropout))
