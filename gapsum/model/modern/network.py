"""This module assembles a modern model from its blocks, and maps its weights to and from a transformers folder."""

from collections.abc import Mapping

from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.architecture import Architecture
from gapsum.model.modern.architecture import FAMILY_KEY
from gapsum.model.modern.blocks import ModernStack
from gapsum.model.modern.copy_initialization import initialize_for_copying
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packed.spec import PackedSpec
from gapsum.model.weights import read_state_dict, save_model
from gapsum.runtime.errors import GapsumError

# transformers ties only the decoder's embedding matrix to the LM head, so the encoder's is saved as a copy of it.
_DECODER_EMBEDDING = "model.decoder.embed_tokens.weight"
_ENCODER_EMBEDDING = "model.encoder.embed_tokens.weight"


class ModernNetwork(PackedNetwork):
    """This network is the modern family's. Its forward pass is `PackedNetwork.losses`."""

    def __init__(self, architecture: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__(architecture, dropout, label_smoothing)
        hidden, heads, feed_forward = architecture.hidden, architecture.encoder_heads, architecture.encoder_feed_forward
        self.encoder = ModernStack(architecture.encoder_layers, hidden, heads, feed_forward, decoder=False)
        self.decoder = ModernStack(architecture.decoder_layers, hidden, heads, feed_forward, decoder=True)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=(3 * hidden) ** -0.5)


class ModernSpec(PackedSpec):
    """This spec loads and saves a modern model as transformers' `T5GemmaForConditionalGeneration`."""

    network_class = ModernNetwork

    def network(self) -> PackedNetwork:
        """Return the network with the pretrained weights, or else a new one, which may be initialized to copy."""
        network = super().network()
        if self.architecture.copy_init and not self.pretrained:
            initialize_for_copying(network)
        return network

    @staticmethod
    def transformers_name(name: str) -> str:
        """Return the name that transformers gives to one of the network's tensors."""
        return _DECODER_EMBEDDING if name == "embedding" else f"model.{name}"

    def _read_weights(self, folder: str, network: PackedNetwork) -> dict[str, Tensor]:
        state_dict = network.state_dict()
        shapes = {self.transformers_name(name): tensor.shape for name, tensor in state_dict.items()}
        shapes[_ENCODER_EMBEDDING] = shapes[_DECODER_EMBEDDING]
        stored = read_state_dict(folder, shapes)
        if not stored[_DECODER_EMBEDDING].equal(stored[_ENCODER_EMBEDDING]):
            raise GapsumError(
                f"{self.pretrained} was trained further outside gapsum, so its encoder's and its decoder's embedding "
                f"matrices differ. Take '{FAMILY_KEY}' out of its config.json, and gapsum will run it through "
                "transformers."
            )
        return {name: stored[self.transformers_name(name)] for name in state_dict}

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write a checkpoint's weights as a model that transformers loads."""
        renamed = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        if renamed:
            renamed[_ENCODER_EMBEDDING] = renamed[_DECODER_EMBEDDING]
        save_model(folder, renamed, self.architecture.to_config(self.dropout))
