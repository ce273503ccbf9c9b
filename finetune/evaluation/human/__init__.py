"""`gapsum human` prepares and scores the human evaluations of the PEGASUS and BERTSUM papers."""
