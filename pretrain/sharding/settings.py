"""Defines the flags of `gapsum shard`."""

from dataclasses import dataclass

from cluster.ray_data.settings import RayWorkerSettings
from gapsum.commands.settings import setting
from gapsum.records import corpus_setting, encoding_setting, max_files_setting, text_field_setting
from gapsum.runtime.errors import GapsumError
from gapsum.text.language import language_setting
from pretrain.gaps.example import SCORED_STRATEGIES, ScoredStrategy
from pretrain.gaps.scorer import SCORER_HELP

_MIN_WINDOW = 16


@dataclass(frozen=True, kw_only=True)
class ShardSettings(RayWorkerSettings):
    """Holds the settings of `gapsum shard`."""

    # The corpus and the tokenizer are compared by their content, so their names may change.
    corpus: tuple[str, ...] = corpus_setting(takes_stdin=False)
    tokenizer: str = setting("a tokenizer folder, a model or a hub name", metavar="DIR", may_change=True)
    out: str = setting("folder to write the shards to, local or a URL", metavar="DIR", may_change=True)
    window: int = setting(
        "maximum number of tokens in an example; 0 keeps documents whole", 512, minimum=0, topic="Main options"
    )
    strategies: tuple[ScoredStrategy, ...] = setting(
        f"the strategies whose sentence scores are stored, out of {', '.join(SCORED_STRATEGIES)}",
        ("ind-orig", "seq-uniq"),
        metavar="NAME,...",
    )
    scorer: str | None = setting(f"{SCORER_HELP}; its scores are stored as the strategy 'custom'", None, metavar="NAME")
    language: str | None = language_setting(
        "language of the text, for splitting it into sentences (default: the corpus's, the tokenizer's, or detected)"
    )
    drop_stop_words: bool = setting("leave English stop words out of the scores", False)
    text_field: str | None = text_field_setting()
    encoding: str = encoding_setting()
    max_files: int | None = max_files_setting()
    seed: int = setting("random seed for the order of the examples in a tar", 0, minimum=0)
    tar_text_mb: float | None = setting(
        "megabytes of text in a tar (default: 2 to 34, by the size of the corpus)", None, above=0, maximum=1000
    )

    def _check_together(self) -> None:
        if 0 < self.window < _MIN_WINDOW:
            raise GapsumError(f"--window must be 0 or at least {_MIN_WINDOW}, not {self.window}.")
        in_standard_order = tuple(name for name in SCORED_STRATEGIES if name in self.strategies)
        object.__setattr__(self, "strategies", in_standard_order)
