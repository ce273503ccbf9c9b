"""Starts a job's processes, which are called ranks, lets them communicate, and ends them if the job stalls."""
