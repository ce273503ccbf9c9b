"""Holds what all executors share: stages, submissions, the restart policy, `status`, `logs` and `cancel`."""
