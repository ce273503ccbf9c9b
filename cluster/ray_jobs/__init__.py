"""Runs stages on a Ray cluster, through its Jobs API."""
