"""Loss functions: chunked cross-entropy, and the ranking loss of BRIO."""
