"""The modern family has rotary positions, RMSNorm and a gated feed-forward. It is saved as transformers' T5Gemma."""
