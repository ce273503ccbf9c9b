"""The training loop and all that it runs on. Nothing here is public.

Start with `loop.py`, which has the training step, and `task.py`, which says what a task gives the loop. `rank.py` has
what each process does before and after the loop.

A command gets there through `runner.run_job`, which starts the ranks, and `rank.train_as_rank`, which builds the task,
the engine and the loop on each. The engine, in `engines/engine.py`, runs the passes and calls the optimizers.
"""
