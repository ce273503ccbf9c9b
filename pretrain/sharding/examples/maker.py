"""From text to scored windows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Windows:
    """Those of several documents, joined into one example."""

    joined: Example
    sentence_bounds: list[int]
    token_bounds: list[int]
    document_bounds: list[int]  # Among the windows.

    def examples(self) -> list[Example]:
        tokens, lengths, priorities = self.joined.tokens, self.joined.sentence_lengths, self.joined.priorities.items()
        edges = zip(self.sentence_bounds, self.token_bounds, strict=True)
        return [
            Example(tokens[start:end], lengths[first:last], {name: row[first:last] for name, row in priorities})
            for (first, start), (last, end) in itertools.pairwise(edges)
        ]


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
        made = []
        for windows in self.windows(texts):
            examples = windows.examples()
            made += [examples[first:last] for first, last in itertools.pairwise(windows.document_bounds)]
        return made

    def windows(self, texts: Sequence[str]) -> Iterator[Windows]:
        return map(self._windows_of, batched(texts, len, _BATCH_CHARACTERS))

    def _windows_of(self, texts: Sequence[str]) -> Windows:
        encoded = self._cache.encode([spaced_sentences(text, self._language, self._rules) for text in texts])
        sentences = divide_long_sentences(encoded.sentences, encoded.tokens, self._word_starts, self._limit)
        documents = np.searchsorted(sentences, encoded.documents)
        windows = divide_documents(sentences, documents, self._limit)
        word_bounds = encoded.words_before[sentences].astype(np.int64)
        priorities = score_windows(encoded.words, word_bounds, windows, encoded.vocabulary, self._strategies)
        joined = Example(encoded.tokens, np.diff(sentences).astype(np.int32), priorities)
        made = Windows(joined, windows.tolist(), sentences[windows].tolist(), windows.searchsorted(documents).tolist())
        if self._scorer:
            priorities[CUSTOM] = np.empty(len(joined.sentence_lengths))
            for example in made.examples():  # Its priorities are views.
                sentence_texts = [self._tokenizer.decode(ids).strip() for ids in example.sentences()]
                example.priorities[CUSTOM][:] = self._scorer(sentence_texts)
        return made
