"""Implements BERTSUM (Liu and Lapata, arXiv 1908.08345): a BERT encoder with a sentence classifier or a decoder."""
