"""The causal family runs the decoder-only models of transformers, such as Llama, Qwen, Gemma and GPT-2.

An example's source is the whole prompt, and its target is the summary with its end token. The model reads the prompt
and then the target without its last token. Only the target has logits and a loss.

`network.py` and `decoding.py` pad each batch and call the model's own forward pass, which suits any model. For Llama
and the models that have its blocks, `unpadded.py` has a faster forward pass, and `cache.py` a smaller cache.
"""
