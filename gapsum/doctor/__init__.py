"""`gapsum doctor` checks whether a machine or an allocation is ready to train. Nothing here is public.

`command.py` starts the ranks, and each runs the checks in the order of `examination.py`. `machine.py` and `probes.py`
measure, `diagnosis.py` turns the measurements into problems and remedies, and `report.py` prints and stores them.
"""
