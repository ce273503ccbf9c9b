"""The names, sizes and decoding of BERTSUM's five systems. Needs no torch.

Their learning rates, batches and steps are in `finetune/training/presets.py`.
"""

from typing import Any, Literal

from gapsum.labelled.catalog import KnownDataset

SystemName = Literal["seq2seq", "bertsum-ext", "bertsum-abs", "bertsum-ext-abs", "transformer-ext", "transformer-abs"]

DEFAULT_ENCODER = "google-bert/bert-base-uncased"
HEADS, FEED_FORWARD = 8, 2048

# Early in training the end token is the likeliest first token, so `min_tokens` asks for one other.
_DECODING = {"input_tokens": 512, "min_tokens": 1, "target_tokens": 128, "beams": 5, "alpha": 0.8, "blocked_ngram": 3}
_DECODING_BY_DATASET: dict[str, dict[str, Any]] = {
    "cnn_dailymail": {"alpha": 0.95, "min_tokens": 50, "target_tokens": 200},
    "nyt": {"alpha": 0.95, "min_tokens": 50, "target_tokens": 200, "input_tokens": 800},
    "xsum": {"alpha": 0.9, "min_tokens": 20, "target_tokens": 100},
}


def is_extractive(system: str) -> bool:
    """Return whether a `--system` extracts sentences. All others write their summaries."""
    return system.endswith("-ext")


def has_pretrained_encoder(system: str) -> bool:
    """Return whether a `--system` starts from an encoder like BERT. The `transformer-` ones start from scratch."""
    return system.startswith("bertsum-")


def decoding_values(known: KnownDataset | None) -> dict[str, Any]:
    """Return BERTSUM's decoding for a known data set, or for a user's own."""
    values = dict(_DECODING)
    if known:
        values |= {"target_tokens": known.target_tokens, "alpha": known.alpha}
        values |= _DECODING_BY_DATASET.get(known.name, {})
    return values


def untrained_encoder_sizes(system: str, tiny: bool) -> dict[str, int]:
    """Return the sizes of an encoder that starts from scratch, under the names that a `BertConfig` gives them."""
    if tiny:
        return {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    return {
        "num_hidden_layers": 6,
        "hidden_size": 512 if is_extractive(system) else 768,
        "intermediate_size": FEED_FORWARD,
        "num_attention_heads": HEADS,
    }
