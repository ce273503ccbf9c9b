"""Runs commands on this machine, on Slurm or on Ray. Only the names in `__all__` are public."""

from cluster.jobs.cancel import CancelSettings, cancel
from cluster.jobs.status import StatusSettings, status
from cluster.planning.command import PlanSettings, plan
from cluster.recipes.command import RunSettings, run

__all__ = ["CancelSettings", "PlanSettings", "RunSettings", "StatusSettings", "cancel", "plan", "run", "status"]
