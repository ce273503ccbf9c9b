"""Fits a run to its hardware: the ZeRO stage, the precision, the size of a micro-batch and the fast paths."""
