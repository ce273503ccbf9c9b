"""An encoder-decoder with rotary positions, RMSNorm and a gated feed-forward. It saves as transformers' T5Gemma."""
