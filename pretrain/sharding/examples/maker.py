"""From text to scored windows."""

import itertools
from collections.abc import Sequence

import numpy as np

from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError
from gapsum.text.rules import TEXT_RULES
from gapsum.text.sentences import check_language, spaced_sentences
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES, Example
from pretrain.gaps.scorer import Scorer
from pretrain.gaps.scoring import score_windows
from pretrain.sharding.examples.windows import divide_documents, divide_long_sentences
from pretrain.sharding.examples.word_cache import WordCache
from tokenizer.stock import AnyTokenizer

# Documents are worked on together up to about this size, which spreads Python's costs and bounds the memory.
_BATCH_CHARACTERS = 2 << 20
_NO_LIMIT = 1 << 62


class ExampleMaker:
    """`window` counts the end token, which is not stored; 0 keeps documents whole. For one thread at a time."""

    def __init__(
        self,
        tokenizer: AnyTokenizer,
        *,
        window: int,
        language: str,
        strategies: Sequence[str],
        drop_stop_words: bool,
        scorer: Scorer | None = None,
        rules: int = TEXT_RULES,
    ) -> None:
        check_language(language)
        if window < 0 or window == 1:
            raise GapsumError(f"--window must be 0 or at least 2, not {window}.")
        if unknown := [strategy for strategy in strategies if strategy not in SCORED_STRATEGIES]:
            raise GapsumError(f"'{unknown[0]}' has no scores to store. Choose from {', '.join(SCORED_STRATEGIES)}.")
        self._limit = min(window - 1, _NO_LIMIT) if window else _NO_LIMIT
        self._language, self._rules = language, rules
        self._strategies = tuple(strategies)
        self._tokenizer, self._scorer = tokenizer, scorer
        self._word_starts = tokenizer.word_starts()
        self._cache = WordCache(tokenizer, drop_stop_words, rules=rules)

    def make(self, texts: Sequence[str]) -> list[list[Example]]:
        """Each document's windows; none if it has no tokens. They depend on that document's text alone."""
        return [made for batch in batched(texts, len, _BATCH_CHARACTERS) for made in self._make_batch(batch)]

    def _make_batch(self, texts: Sequence[str]) -> list[list[Example]]:
        encoded = self._cache.encode([spaced_sentences(text, self._language, self._rules) for text in texts])
        sentences = divide_long_sentences(encoded.sentences, encoded.tokens, self._word_starts, self._limit)
        documents = np.searchsorted(sentences, encoded.documents)
        windows = divide_documents(sentences, documents, self._limit)
        word_bounds = encoded.words_before[sentences].astype(np.int64)
        priorities = score_windows(encoded.words, word_bounds, windows, encoded.vocabulary, self._strategies).items()

        lengths = np.diff(sentences).astype(np.int32)
        edges = zip(windows.tolist(), sentences[windows].tolist(), strict=True)
        examples = [
            Example(encoded.tokens[start:end], lengths[first:last], {name: row[first:last] for name, row in priorities})
            for (first, start), (last, end) in itertools.pairwise(edges)
        ]
        if self._scorer:
            for example in examples:
                sentence_texts = [self._tokenizer.decode(ids).strip() for ids in example.sentences()]
                example.priorities[CUSTOM] = self._scorer(sentence_texts)
        return [examples[first:last] for first, last in itertools.pairwise(np.searchsorted(windows, documents))]
