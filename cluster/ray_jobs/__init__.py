"""The executor for Ray's Jobs API."""
