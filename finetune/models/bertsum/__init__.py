"""The BERTSUM systems (Liu and Lapata, arXiv 1908.08345), as tasks of the one training loop."""
