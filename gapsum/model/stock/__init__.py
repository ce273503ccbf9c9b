"""The stock family runs any other encoder-decoder of transformers, with that library's own modules.

`network.py` pads each batch and calls the model's own forward pass. For T5 and BART, `unpadded.py` has a faster one.
"""
