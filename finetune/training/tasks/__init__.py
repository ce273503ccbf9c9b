"""One task of the training loop for each kind of model. `base.py` has what they share.

To add a kind, subclass `FinetuneTask`, or `GenerativeTask` if the model writes its summaries. Then give it a case in
`start.plan_start` and in `command.FinetuneJob.make_task`.
"""
