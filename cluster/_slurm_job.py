"""Slurm scripts that version 0.1.0 has queued call this module."""

import runpy

if __name__ == "__main__":
    runpy.run_module("cluster.slurm.job", run_name="__main__")
