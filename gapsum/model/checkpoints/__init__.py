"""Makes a model of a run's checkpoint, or of the mean of several. Only merging LoRA adapters needs torch.

`source.py` finds the checkpoints that a name stands for, `template.py` has all of their model but the weights, and
`writing.py` joins the two. `copies.py` gives a job its own copy of such a model, which outlasts the checkpoint.
"""
