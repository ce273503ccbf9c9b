"""Generates the summaries of a stream of documents with a model that writes them token by token.

A document is fitted into the model's window, tokenized, and batched with documents of similar length. A `Searcher`
generates the batch's tokens, which are decoded into text. The summaries come back in the documents' order.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from finetune.models.long_documents import LongDocuments, select_text, split_into_windows
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary, one_sentence_per_line, share_of_document
from gapsum.model.batches.chunking import Chunking
from gapsum.model.search.beams import SearchOutput
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.searcher import TorchSearcher
from gapsum.model.spec import Network
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from tokenizer.model_tokenizer import EncodedText, ModelTokenizer

# How many documents are read ahead and sorted by length, and the most text that they may hold.
_READ_AHEAD = {"cpu": 256, "cuda": 4096}
_READ_AHEAD_CHARACTERS = 64_000_000
# With --two-stage, a further stage is worth its time only if the one before shortened the text to this share.
_USEFUL_SHRINKING = 0.8


class Searcher(Protocol):
    """Generates tokens for a batch of tokenized documents, under one `Decoding`. It runs in torch or CTranslate2."""

    device_type: str

    def max_batch_size(self, longest_source: int) -> int:
        """Return how many documents fit into a batch whose longest source has so many tokens."""

    def generate(self, sources: Sequence[list[int]], min_tokens: int) -> Sequence[list[int] | list[SearchOutput]]:
        """Return for each source the tokens of its best sequence, or its candidates."""


def generate_summaries(
    model: Network | Searcher,
    tokenizer: ModelTokenizer,
    decoding: Decoding,
    documents: Iterable[str],
    *,
    long_documents: LongDocuments = "select",
    candidates: CandidateSearch | None = None,
) -> Iterator[Summary]:
    """Yield the summary of each document, in order.

    With `candidates`, a network's summary is its likeliest candidate, and has them all in the extra field `CANDIDATES`.
    """
    searcher = TorchSearcher(model, tokenizer.size, decoding) if isinstance(model, Network) else model
    pipeline = _SummaryGenerator(searcher, tokenizer, decoding)
    first_stage = pipeline  # The first stage of --two-stage needs only one summary of each window, and no candidates.
    if candidates and isinstance(model, Network):
        pipeline = _SummaryGenerator(TorchSearcher(model, tokenizer.size, decoding, candidates), tokenizer, decoding)

    for group in read_ahead(documents, searcher.device_type):
        if long_documents == "select":
            yield from pipeline.summarize_selected_sentences(group)
        elif long_documents == "two-stage":
            yield from pipeline.summarize(first_stage.shorten_by_windows(group))
        else:
            yield from pipeline.summarize(group)


def read_ahead(documents: Iterable[str], device_type: str) -> Iterator[list[str]]:
    """Yield the documents in groups that are large enough to be sorted into batches of similar lengths."""
    return batches_of_at_least(documents, len, _READ_AHEAD_CHARACTERS, _READ_AHEAD[device_type])


def resolve_chunking(tokenizer: ModelTokenizer, decoding: Decoding) -> Chunking | None:
    """Return how the encoder divides its window into chunks, or None if it reads the window at once."""
    if not decoding.chunk_tokens:
        return None
    # The tokens with which every source begins are those that two different sources share.
    empty_source = tokenizer.encode_document("", decoding).ids
    other_source = tokenizer.encode_document("the", decoding).ids
    prefix_tokens = 0
    while prefix_tokens < len(empty_source) and empty_source[prefix_tokens] == other_source[prefix_tokens]:
        prefix_tokens += 1
    if 2 * prefix_tokens > decoding.chunk_tokens:
        opening = "The prefix with the gap marks" if decoding.gap_marks else "The prefix"
        raise GapsumError(
            f"{opening} has {prefix_tokens} tokens, and is repeated in each chunk. "
            f"Give --chunk-tokens {2 * prefix_tokens} or more."
        )
    return Chunking(decoding.chunk_tokens, prefix_tokens)


class _SummaryGenerator:
    """Tokenizes documents, hands them to a searcher in batches, and decodes the generated tokens into summaries."""

    def __init__(self, searcher: Searcher, tokenizer: ModelTokenizer, decoding: Decoding) -> None:
        self._searcher = searcher
        self._tokenizer = tokenizer
        self._decoding = decoding

    def summarize(self, documents: Sequence[str]) -> Iterator[Summary]:
        """Yield each document's summary, from as much of its beginning as fits. A blank one gets an empty summary.

        A batch runs only when the first of its summaries is asked for.
        """
        sources = {
            index: self._encode(document)
            for index, document in enumerate(documents)
            if document and not document.isspace()
        }
        lengths = {index: len(source.ids) for index, source in sources.items()}
        min_tokens = {index: self._min_tokens(documents[index]) for index in sources}
        batch_of = {index: batch for batch in self._plan_batches(lengths, min_tokens) for index in batch}

        outputs: dict[int, Any] = {}
        for index, document in enumerate(documents):
            if index not in sources:
                yield Summary("")
                continue
            if index not in outputs:
                batch = batch_of[index]
                generated = self._searcher.generate([sources[member].ids for member in batch], min_tokens[index])
                outputs.update(zip(batch, generated, strict=True))
            yield self._decode(outputs.pop(index), document, sources[index])

    def summarize_selected_sentences(self, documents: Sequence[str]) -> Iterator[Summary]:
        """Summarize each document whole if it fits the window, and otherwise from its chosen sentences."""
        selections = [self._select_sentences(document) for document in documents]
        texts = [selection or document for selection, document in zip(selections, documents, strict=True)]
        for summary, selection, document in zip(self.summarize(texts), selections, documents, strict=True):
            if selection:
                summary = dataclasses.replace(summary, share_read=share_of_document(selection, document))
            yield summary

    def shorten_by_windows(self, documents: Sequence[str]) -> list[str]:
        """Replace each document that is too long by the summaries of its windows, until it fits or stops shrinking."""
        texts = list(documents)
        pending = list(range(len(texts)))
        while pending:
            windows_by_index = {}
            for index in pending:
                windows = split_into_windows(texts[index], self._tokenizer, self._decoding)
                if len(windows) > 1:
                    windows_by_index[index] = windows
            summaries = self.summarize([window for windows in windows_by_index.values() for window in windows])

            pending = []
            for index, windows in windows_by_index.items():
                window_summaries = itertools.islice(summaries, len(windows))
                shortened = " ".join(summary.text.replace("\n", " ") for summary in window_summaries)
                if len(shortened) <= _USEFUL_SHRINKING * len(texts[index]):
                    pending.append(index)
                texts[index] = shortened
        return texts

    def _select_sentences(self, document: str) -> str:
        """Return the chosen sentences of a long document, and "" for one that fits as it is."""
        if not self._encode(document).cut:
            return ""
        decoding = self._decoding
        # The prefix or the prompt, the gap marks and the special tokens take some of the window.
        without_last_space = dataclasses.replace(decoding, prefix=decoding.prefix.rstrip())
        overhead = len(self._tokenizer.encode_document("", without_last_space).ids)

        def count_tokens(text: str) -> int:
            encoded = self._encode(text)
            tokens = len(encoded.ids) - overhead
            return tokens + 1 if encoded.cut else tokens  # A truncated text must not seem to fit.

        return select_text(document, decoding.input_tokens - overhead, count_tokens, decoding.language)

    def _encode(self, document: str) -> EncodedText:
        """Tokenize a document with all that stands around it, truncated to the model's window."""
        return self._tokenizer.encode_document(document, self._decoding)

    def _decode(self, output: Any, document: str, source: EncodedText) -> Summary:
        """Return the summary for what the searcher generated for one document: tokens, or a list of candidates."""
        tokenizer, decoding = self._tokenizer, self._decoding
        share_read = 1.0
        if source.cut:
            share_read = share_of_document(tokenizer.text_in_source(source.ids, decoding), document)

        def to_text(tokens: list[int]) -> str:
            decode = tokenizer.decode_cut_off_summary if decoding.is_at_limit(tokens) else tokenizer.decode_summary
            return one_sentence_per_line(decode(tokens, document), decoding.language)

        has_candidates = bool(output) and isinstance(output[0], SearchOutput)
        if not has_candidates:
            return Summary(to_text(output), share_read, decoding.is_at_limit(output))
        candidates: list[dict[str, Any]] = [
            {
                "prediction": to_text(candidate.tokens),
                "log_probability": round(candidate.log_probability, 4),
                HIT_LENGTH_LIMIT: decoding.is_at_limit(candidate.tokens),
            }
            for candidate in sorted(output, key=lambda candidate: -candidate.likelihood)
        ]
        likeliest = candidates[0]
        return Summary(likeliest["prediction"], share_read, likeliest[HIT_LENGTH_LIMIT], {CANDIDATES: candidates})

    def _min_tokens(self, document: str) -> int:
        """Return the fewest tokens that the summary of this document must have."""
        min_tokens = self._decoding.min_tokens
        if min_tokens and self._decoding.min_spares_short and self._tokenizer.is_shorter_than(document, 2 * min_tokens):
            return 0
        return min_tokens

    def _plan_batches(self, lengths: dict[int, int], min_tokens: dict[int, int]) -> list[list[int]]:
        """Group the documents' indices into batches, longest first. Those of one batch have the same `min_tokens`."""
        batches: list[list[int]] = []
        batch: list[int] = []
        batch_size = 0
        for index in sorted(lengths, key=lambda index: (-min_tokens[index], -lengths[index])):
            if len(batch) >= batch_size or min_tokens[index] != min_tokens[batch[0]]:
                batch = []
                batches.append(batch)
                batch_size = self._searcher.max_batch_size(lengths[index])
            batch.append(index)
        return batches
