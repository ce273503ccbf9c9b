"""This package holds the models that gapsum trains and runs. Nothing here is public.

`family.py` lists the model families, and `spec.py` has the two interfaces that each of them implements. `pegasus/` and
`modern/` are gapsum's own families, whose shared forward pass is in `packed/network.py`. `stock/` runs any other
encoder-decoder of transformers, and `causal/` its decoder-only models.

A "source" is the encoder's input or a decoder-only model's prompt, and a "target" is the sequence that the decoder
learns to write. Tensor shapes are written in brackets. `tokens` in a shape counts the tokens of all examples in a
micro-batch, which lie end to end.
"""
