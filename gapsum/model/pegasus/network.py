"""This module assembles PEGASUS from its blocks, and maps its weights to and from a transformers folder."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gapsum.io.tensor_file import StoredTensor
from gapsum.model.architecture import Architecture
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.packed.spec import PackedSpec
from gapsum.model.pegasus.blocks import PegasusBlock, PegasusStack, initialize_linears, sinusoids
from gapsum.model.weights import read_state_dict, save_model

_POSITION_EMBEDDINGS = ("encoder.embed_positions.weight", "decoder.embed_positions.weight")


class PegasusNetwork(PackedNetwork):
    """This network is PEGASUS. Its forward pass is `PackedNetwork.losses`."""

    final_logits_bias: Tensor  # [1, vocabulary]

    def __init__(self, architecture: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__(architecture, dropout, label_smoothing)
        self.encoder = self._build_stack(
            architecture.encoder_layers, architecture.encoder_heads, architecture.encoder_feed_forward, decoder=False
        )
        self.decoder = self._build_stack(
            architecture.decoder_layers, architecture.decoder_heads, architecture.decoder_feed_forward, decoder=True
        )
        self.register_buffer("final_logits_bias", torch.zeros(1, architecture.vocab_size))
        self._has_logits_bias: bool | None = None
        nn.init.normal_(self.embedding, std=architecture.hidden**-0.5)
        initialize_linears(self)
        if architecture.shared:
            self._share_encoder_weights()

    def _build_stack(self, layers: int, heads: int, feed_forward: int, decoder: bool) -> PegasusStack:
        hidden, activation = self.architecture.hidden, self.architecture.activation
        blocks = [PegasusBlock(hidden, heads, feed_forward, activation, decoder) for _ in range(layers)]
        return PegasusStack(blocks, hidden, self.architecture.positions)

    def _share_encoder_weights(self) -> None:
        """Replace each of the decoder's modules by the encoder's of the same name. Cross-attention has none there."""
        self.decoder.layer_norm = self.encoder.layer_norm
        for encoder_block, decoder_block in zip(self.encoder.layers, self.decoder.layers, strict=True):
            for name, module in encoder_block.named_children():
                setattr(decoder_block, name, module)

    def logits_bias(self) -> Tensor | None:
        """Return the bias of the LM head, or None if it is all zeros, as in every model that was not edited by hand."""
        if self._has_logits_bias is None:  # This is looked up only once, since reading it waits for the GPU.
            self._has_logits_bias = bool(self.final_logits_bias.any())
        return self.final_logits_bias[0] if self._has_logits_bias else None

    def new_like(self, architecture: Architecture) -> "PegasusNetwork":
        """Return a newly initialized PEGASUS with this one's logits bias, which decides the kernel of the loss."""
        network = PegasusNetwork(architecture, label_smoothing=self.label_smoothing)
        network.final_logits_bias = self.final_logits_bias
        return network


class PegasusSpec(PackedSpec):
    """This spec loads and saves a PEGASUS as transformers' `PegasusForConditionalGeneration`."""

    network_class = PegasusNetwork

    @staticmethod
    def transformers_name(name: str) -> str:
        """Return the name that transformers gives to one of the network's tensors."""
        if name == "embedding":
            return "model.shared.weight"
        if name == "final_logits_bias":
            return name
        return f"model.{name}"

    def _read_weights(self, folder: str, network: PackedNetwork) -> dict[str, Tensor]:
        """Return the folder's weights. If the network has more positions than the folder, the new are sinusoids."""
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        for name in _POSITION_EMBEDDINGS:
            shapes[name] = shapes[name][1:]  # The folder may have any number of positions.
        stored = read_state_dict(folder, {self.transformers_name(name): shape for name, shape in shapes.items()})
        weights = {name: stored[self.transformers_name(name)] for name in shapes}

        all_positions = sinusoids(self.architecture.positions, self.architecture.hidden)
        for name in _POSITION_EMBEDDINGS:
            stored_positions = weights[name]
            weights[name] = torch.cat([stored_positions, all_positions[len(stored_positions) :]])
        return weights

    def save(self, folder: str, weights: Mapping[str, StoredTensor]) -> None:
        """Write a checkpoint's weights as a model that transformers loads."""
        if self.architecture.shared:  # A checkpoint has each shared weight once, but transformers needs it twice.
            decoder_copies = {
                name.replace("encoder", "decoder", 1): tensor
                for name, tensor in weights.items()
                if name.startswith("encoder.")
            }
            weights = decoder_copies | dict(weights)
        renamed = {self.transformers_name(name): tensor for name, tensor in weights.items()}
        save_model(folder, renamed, self.architecture.to_config(self.dropout))
