"""The verdict of a sweep: `findings.py` tests the differences that matter, and `sentences.py` words them."""
