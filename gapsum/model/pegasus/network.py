"""PEGASUS over packed batches."""

import torch
from torch import Tensor, nn

from gapsum.model.architecture import Architecture
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.pegasus.blocks import Block, Stack, initialize_linears


class Pegasus(PackedNetwork):
    final_logits_bias: Tensor

    def __init__(self, shape: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__(shape, dropout, label_smoothing)
        self.encoder = self._stack(shape.encoder_layers, shape.encoder_heads, shape.encoder_feed_forward, False)
        self.decoder = self._stack(shape.decoder_layers, shape.decoder_heads, shape.decoder_feed_forward, True)
        self.register_buffer("final_logits_bias", torch.zeros(1, shape.rows))
        self._biased: bool | None = None
        nn.init.normal_(self.embedding, std=shape.hidden**-0.5)
        initialize_linears(self)
        if shape.shared:
            self.decoder.layer_norm = self.encoder.layer_norm
            for theirs, own in zip(self.encoder.layers, self.decoder.layers, strict=True):
                for name, module in theirs.named_children():
                    setattr(own, name, module)

    def _stack(self, layers: int, heads: int, feed_forward: int, decoder: bool) -> Stack:
        shape = self.shape
        blocks = [Block(shape.hidden, heads, feed_forward, shape.activation, decoder) for _ in range(layers)]
        return Stack(blocks, shape.hidden, shape.positions)

    def logits_bias(self) -> Tensor | None:
        """None where it is all zeros, as in every model that was not edited by hand."""
        if self._biased is None:
            self._biased = bool(self.final_logits_bias.any())
        return self.final_logits_bias[0] if self._biased else None

    def twin(self, shape: Architecture) -> "Pegasus":
        twin = Pegasus(shape, label_smoothing=self.label_smoothing)
        twin.final_logits_bias = self.final_logits_bias
        return twin
