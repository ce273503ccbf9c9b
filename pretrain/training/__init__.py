"""`gapsum pretrain`.

Start with `command.py`. It calls `plan.resolve`, which decides every setting from the table in `presets.py`, and then
trains the task in `task.py`.
"""
