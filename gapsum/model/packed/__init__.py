"""gapsum's own families share this code, which runs an encoder-decoder on packed batches.

A forward pass goes from `PackedNetwork.losses` in `network.py` through a family's stack to `PackedBlock.forward` in
`layers.py`, which calls the family's three sublayers.
"""
