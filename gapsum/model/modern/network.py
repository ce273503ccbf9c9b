"""The modern encoder-decoder over packed batches."""

from torch import nn

from gapsum.model.architecture import Architecture
from gapsum.model.modern.blocks import Stack
from gapsum.model.packed.network import PackedNetwork


class Modern(PackedNetwork):
    def __init__(self, shape: Architecture, dropout: float = 0.0, label_smoothing: float = 0.0) -> None:
        super().__init__(shape, dropout, label_smoothing)
        sizes = shape.hidden, shape.encoder_heads, shape.encoder_feed_forward
        self.encoder = Stack(shape.encoder_layers, *sizes, decoder=False)
        self.decoder = Stack(shape.decoder_layers, *sizes, decoder=True)
        for weights in self.parameters():
            if weights.dim() > 1:
                nn.init.normal_(weights, std=(3 * shape.hidden) ** -0.5)
