"""Estimates the work of `gapsum shard`, for `gapsum plan`."""

from gapsum.io import storage
from gapsum.training.costs import PAPER_EMBEDDING_ROWS, Cost, PlannedOutputs, PlannedShards, ShardingCost
from pretrain.sharding.settings import ShardSettings
from pretrain.shards.text_size import COMPRESSION_RATIO, estimate_text_bytes

# These were measured on English news and C4 with 96,000 pieces; docs/reference/performance.md has the speed.
_TEXT_BYTES_PER_TOKEN = 4.9
_TAR_BYTES_PER_TEXT_BYTE = 1.02
_TEXT_BYTES_PER_CORE_SECOND = 6e6
# A token's bytes grow with this power of the vocabulary: news has 3.4 with 2,000 pieces, and 4.4 with 32,000.
_VOCABULARY_EXPONENT = 0.095
# The tokens of an example from C4 before it is masked. In a smaller window, whole sentences fill about this share.
_C4_EXAMPLE_TOKENS = 310
_WINDOW_FILL = 0.8


def sharding_costs(settings: ShardSettings, planned: PlannedOutputs) -> list[Cost]:
    """Estimate the text, the examples, the storage and the core-hours of sharding, from the input files' sizes."""
    out = storage.absolute(settings.out)
    embedding_rows = planned.embedding_rows.get(storage.absolute(settings.tokenizer), PAPER_EMBEDDING_ROWS)
    planned.embedding_rows[out] = embedding_rows

    text_bytes = sum(estimate_text_bytes(corpus, settings.max_files, planned) for corpus in settings.corpus)
    bytes_per_token = _TEXT_BYTES_PER_TOKEN * (embedding_rows / PAPER_EMBEDDING_ROWS) ** _VOCABULARY_EXPONENT
    tokens = text_bytes / bytes_per_token
    example_tokens = min(_C4_EXAMPLE_TOKENS, _WINDOW_FILL * settings.window) if settings.window else _C4_EXAMPLE_TOKENS
    planned.shards[out] = PlannedShards(max(round(tokens / example_tokens), 1), example_tokens / _C4_EXAMPLE_TOKENS)

    assumption = (
        f"Text is {COMPRESSION_RATIO} times its compressed size, at {bytes_per_token:.1f} bytes a token and "
        f"{example_tokens:.0f} tokens an example, and `corpus` removes none of it. "
        f"Tars are {_TAR_BYTES_PER_TEXT_BYTE} times the text, "
        f"and a core shards {_TEXT_BYTES_PER_CORE_SECOND / 1e6:.0f} MB/s."
    )
    cost = ShardingCost(
        text_bytes=text_bytes,
        stored_bytes=text_bytes * _TAR_BYTES_PER_TEXT_BYTE,
        tokens=tokens,
        core_hours=text_bytes / _TEXT_BYTES_PER_CORE_SECOND / 3600,
        assumption=assumption,
    )
    return [cost]
