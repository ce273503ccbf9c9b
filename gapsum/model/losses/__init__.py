"""These modules compute the losses: a chunked cross-entropy, and the ranking loss of BRIO."""
