"""Turns documents into windows of tokens, with a score for each sentence."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.text.sentences import check_language, spaced_sentences
from pretrain.gaps.example import CUSTOM, SCORED_STRATEGIES, Example
from pretrain.gaps.scorer import Scorer
from pretrain.gaps.scoring import Bounds, Int32s, score_windows
from pretrain.gaps.segments import Segments
from pretrain.sharding.examples.windows import divide_documents, divide_long_sentences
from pretrain.sharding.examples.word_cache import INSIDE_KEY, EncodedDocuments, WordCache
from tokenizer.stock import AnyTokenizer

# Documents are worked on together up to about this size, which spreads Python's costs and bounds the memory.
_BATCH_CHARACTERS = 2 << 20
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Windows:
    """Holds the windows of several documents, joined into one example."""

    joined: Example
    # These two hold the windows' bounds among the sentences and among the tokens.
    sentence_bounds: list[int]
    token_bounds: list[int]
    # This holds the documents' bounds among the windows.
    document_bounds: list[int]

    def examples(self) -> list[Example]:
        """Return each window as an example whose arrays are views into `joined`."""
        joined = self.joined
        sentence_slices = itertools.starmap(slice, itertools.pairwise(self.sentence_bounds))
        token_slices = itertools.starmap(slice, itertools.pairwise(self.token_bounds))
        examples = []
        for sentences, tokens in zip(sentence_slices, token_slices, strict=True):
            priorities = {strategy: values[sentences] for strategy, values in joined.priorities.items()}
            examples.append(Example(joined.tokens[tokens], joined.sentence_lengths[sentences], priorities))
        return examples


class ExampleMaker:
    """Splits, tokenizes and scores documents. Only one thread may use it at a time.

    `window` counts the end token, which is not stored. A window of 0 keeps documents whole.
    """

    def __init__(
        self,
        tokenizer: AnyTokenizer,
        *,
        window: int,
        language: str,
        strategies: Sequence[str],
        drop_stop_words: bool,
        scorer: Scorer | None = None,
    ) -> None:
        check_language(language)
        if window < 0 or window == 1:
            raise GapsumError(f"--window must be 0 or at least 2, not {window}.")
        for strategy in strategies:
            if strategy not in SCORED_STRATEGIES:
                raise GapsumError(f"'{strategy}' has no scores to store. Choose from {', '.join(SCORED_STRATEGIES)}.")
        self._limit = min(window - 1, _NO_LIMIT) if window else _NO_LIMIT
        self._language = language
        self._strategies = tuple(strategies)
        self._tokenizer, self._scorer = tokenizer, scorer
        self._word_starts = tokenizer.word_starts()
        self._cache = WordCache(tokenizer, drop_stop_words, language=language)

    def make(self, texts: Sequence[str]) -> list[list[Example]]:
        """Return each document's windows, which depend on its text alone. A document without tokens has none."""
        by_document = []
        for windows in self.windows(texts):
            examples = windows.examples()
            by_document += [examples[first:last] for first, last in itertools.pairwise(windows.document_bounds)]
        return by_document

    def windows(self, texts: Sequence[str]) -> Iterator[Windows]:
        """Yield the windows of a batch of documents at a time."""
        return map(self._make_windows, batches_of_at_least(texts, len, _BATCH_CHARACTERS))

    def _make_windows(self, texts: Sequence[str]) -> Windows:
        """Tokenize the documents, divide them into windows, and score the sentences of each window."""
        encoded = self._cache.encode([spaced_sentences(text, self._language) for text in texts])
        # Sentence bounds count tokens. Document and window bounds count sentences.
        sentences = divide_long_sentences(encoded.sentences, encoded.tokens, self._word_starts, self._limit)
        documents = np.searchsorted(sentences, encoded.documents)
        window_bounds = divide_documents(sentences, documents, self._limit)

        words, word_bounds = self._sentence_words(encoded, sentences)
        priorities = score_windows(words, word_bounds, window_bounds, len(encoded.word_numbers), self._strategies)
        windows = Windows(
            joined=Example(encoded.tokens, np.diff(sentences).astype(np.int32), priorities),
            sentence_bounds=window_bounds.tolist(),
            token_bounds=sentences[window_bounds].tolist(),
            document_bounds=window_bounds.searchsorted(documents).tolist(),
        )
        if self._scorer:
            self._add_custom_scores(windows, self._scorer)
        return windows

    def _sentence_words(self, encoded: EncodedDocuments, sentences: Bounds) -> tuple[Int32s, Bounds]:
        """Return the ROUGE words of all sentences, and each sentence's bounds among them.

        Where a long sentence was divided inside one of the cache's keys, the words of the parts on both sides of the
        cut are found by decoding their tokens.
        """
        word_bounds = encoded.words_before[sentences].astype(np.int64)
        is_inside_key = word_bounds == INSIDE_KEY
        if not is_inside_key.any():
            return encoded.words, word_bounds
        parts = np.flatnonzero(is_inside_key[:-1] | is_inside_key[1:])
        part_tokens = [encoded.tokens[sentences[part] : sentences[part + 1]].tolist() for part in parts]
        part_words, part_bounds = encoded.word_numbers.number_words(map(self._tokenizer.decode, part_tokens))

        # Each sentence takes a range from the cached words, or from the decoded words behind them.
        all_words = np.concatenate([encoded.words, part_words])
        starts, counts = word_bounds[:-1].copy(), np.diff(word_bounds)
        starts[parts] = len(encoded.words) + part_bounds[:-1]
        counts[parts] = np.diff(part_bounds)
        ranges = Segments(counts)
        word_indexes = ranges.repeat(starts) + ranges.positions()
        return all_words[word_indexes], np.append(0, counts.cumsum())

    def _add_custom_scores(self, windows: Windows, scorer: Scorer) -> None:
        """Have the user's scorer score the sentences of each window."""
        windows.joined.priorities[CUSTOM] = np.empty(len(windows.joined.sentence_lengths))
        for example in windows.examples():  # Writing to an example's priorities writes to those of `joined`.
            sentence_texts = [self._tokenizer.decode(ids).strip() for ids in example.sentences()]
            example.priorities[CUSTOM][:] = scorer(sentence_texts)
