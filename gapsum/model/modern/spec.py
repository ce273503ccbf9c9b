"""The modern model to and from a transformers folder."""

from collections.abc import Mapping

import torch

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.modern.architecture import FAMILY_KEY
from gapsum.model.modern.copying_start import start_copying
from gapsum.model.modern.network import Modern
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packed.spec import PackedSpec
from gapsum.model.weights import save_model, stored_weights
from gapsum.runtime.errors import GapsumError

# transformers ties only the decoder's table to the logits, so the encoder gets a copy.
_TABLE, _COPY = "model.decoder.embed_tokens.weight", "model.encoder.embed_tokens.weight"


class ModernSpec(PackedSpec):
    network_class = Modern

    def network(self) -> PackedNetwork:
        model = super().network()
        if not self.source:
            start_copying(model)
        return model

    @staticmethod
    def transformers_name(name: str) -> str:
        return _TABLE if name == "embedding" else f"model.{name}"

    def _weights_in(self, folder: str, model: torch.nn.Module) -> dict[str, torch.Tensor]:
        shapes = {self.transformers_name(name): tensor.shape for name, tensor in model.state_dict().items()}
        stored = stored_weights(folder, shapes | {_COPY: shapes[_TABLE]})
        if not stored[_TABLE].equal(stored[_COPY]):
            raise GapsumError(
                f"{self.source} was trained on elsewhere, and its encoder's and decoder's tables now differ. "
                f"Take '{FAMILY_KEY}' out of its config.json, and gapsum will run it through transformers."
            )
        return {name: stored[self.transformers_name(name)] for name in model.state_dict()}

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        named = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, named | {_COPY: named[_TABLE]}, self.shape.to_config(self.dropout))
