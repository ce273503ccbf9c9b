"""The training loop and all that it runs on. Nothing here is public.

Start with `loop.py`, which has the training step, and `task.py`, which says what a task gives the loop. `rank.py` has
what each process does before and after the loop.
"""
