"""`gapsum finetune` and `gapsum calibrate`.

Start with `command.py`. It calls `plan.resolve`, which decides every setting from the table in `presets.py`, and then
trains one of the tasks in `tasks/`.
"""
