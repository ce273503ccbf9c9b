"""Implements `--branch-from` and `--cool-down-from`. No module here needs torch.

A branch is a new run that begins as a copy of another run, its origin, at one of that run's checkpoints. A cool-down is
a branch whose learning rate falls to zero.
"""
