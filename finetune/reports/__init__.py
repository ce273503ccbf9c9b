"""Turns the results of runs and sweeps into tables, plots and HTML reports."""
