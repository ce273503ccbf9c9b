"""Summarizes a stream of documents with an encoder-decoder: in batches by length, with the results in order."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from finetune.models.codec import Codec, EncodedText
from finetune.models.long_documents import LongDocuments, selected_text, windows_of
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary, one_sentence_per_line, share_of
from gapsum.model.batches.chunking import Chunking
from gapsum.model.device import decoding_mode
from gapsum.model.search.beams import SearchOutput, best_outputs
from gapsum.model.search.candidates import candidate_outputs
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.spec import Network
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.machine import usable_memory

# How many documents are read ahead and sorted by length, and the most text that they may hold.
_READ_AHEAD = {"cpu": 256, "cuda": 4096}
_READ_AHEAD_CHARACTERS = 64_000_000
# The most beams in a batch. More would not be faster.
_MAX_ROWS = {"cpu": 64, "cuda": 1024}
# With --two-stage, a further stage is worth its time only if the one before shortened the text to this share.
_USEFUL_SHRINKING = 0.8


class Searcher(Protocol):
    """Finds the best outputs for a batch of sources, under one `Decoding`."""

    device_type: str

    def max_documents(self, longest: int) -> int:
        """Return how many documents fit into a batch whose longest source has so many tokens."""

    def outputs(self, sources: Sequence[list[int]], min_tokens: int) -> Sequence[list[int] | list[SearchOutput]]:
        """Return for each source the tokens of its best output, or its candidates."""


def write_summaries(
    model: Network | Searcher,
    codec: Codec,
    decoding: Decoding,
    documents: Iterable[str],
    *,
    long_documents: LongDocuments = "select",
    candidates: CandidateSearch | None = None,
) -> Iterator[Summary]:
    """Yield the summary of each document, in order.

    With `candidates`, a network's summary is the likeliest of its candidates, which are all among its details.
    """
    searcher = _NetworkSearcher(model, codec, decoding, None) if isinstance(model, Network) else model
    # The first stage of --two-stage needs only one summary of each window.
    window_writer = writer = _Writer(searcher, codec, decoding)
    if candidates and isinstance(model, Network):
        writer = _Writer(_NetworkSearcher(model, codec, decoding, candidates), codec, decoding)
    for group in read_ahead(documents, searcher.device_type):
        if long_documents == "select":
            yield from writer.summarize_selected_sentences(group)
        elif long_documents == "two-stage":
            yield from writer.summarize(window_writer.shorten_by_windows(group))
        else:
            yield from writer.summarize(group)


def read_ahead(documents: Iterable[str], device_type: str) -> Iterator[list[str]]:
    """Yield the documents in groups that are large enough to be sorted into batches of similar lengths."""
    return batched(documents, len, _READ_AHEAD_CHARACTERS, _READ_AHEAD[device_type])


def chunking_of(codec: Codec, decoding: Decoding) -> Chunking | None:
    """Return how the encoder divides its window into chunks, or None if it reads the window at once."""
    if not decoding.chunk_tokens:
        return None
    # The tokens that open every source are those that two different sources share.
    empty, other = (codec.source(text, decoding.input_tokens, decoding.prefix).ids for text in ("", "the"))
    prefix_tokens = next((place for place, token in enumerate(empty) if token != other[place]), len(empty))
    if 2 * prefix_tokens > decoding.chunk_tokens:
        raise GapsumError(
            f"The prefix has {prefix_tokens} tokens, and opens each chunk. "
            f"Give --chunk-tokens {2 * prefix_tokens} or more."
        )
    return Chunking(decoding.chunk_tokens, prefix_tokens)


class _Writer:
    """Turns documents into ids, hands them to a searcher in batches, and turns its outputs into summaries."""

    def __init__(self, searcher: Searcher, codec: Codec, decoding: Decoding) -> None:
        self._searcher, self._codec, self._decoding = searcher, codec, decoding

    def summarize(self, documents: Sequence[str]) -> Iterator[Summary]:
        """Yield each document's summary, from as much of its beginning as fits. A batch runs when it is first due."""
        codec, decoding = self._codec, self._decoding
        sources = {
            index: codec.source(document, decoding.input_tokens, decoding.prefix)
            for index, document in enumerate(documents)
            if document and not document.isspace()
        }
        min_tokens = {index: self._min_tokens(documents[index]) for index in sources}
        batches = self._batches({index: len(source.ids) for index, source in sources.items()}, min_tokens)
        batch_of = {index: batch for batch in batches for index in batch}
        outputs: dict[int, Any] = {}
        for index in range(len(documents)):
            if index not in sources:
                yield Summary("")
                continue
            if index not in outputs:
                batch = batch_of[index]
                written = self._searcher.outputs([sources[member].ids for member in batch], min_tokens[index])
                outputs.update(zip(batch, written, strict=True))
            yield self._summary(outputs.pop(index), documents[index], sources[index])

    def summarize_selected_sentences(self, documents: Sequence[str]) -> Iterator[Summary]:
        """Summarize each document whole if it fits the window, and otherwise from its chosen sentences."""
        selections = [self._selection(document) for document in documents]
        texts = [selection or document for selection, document in zip(selections, documents, strict=True)]
        for summary, selection, document in zip(self.summarize(texts), selections, documents, strict=True):
            yield dataclasses.replace(summary, share_read=share_of(selection, document)) if selection else summary

    def shorten_by_windows(self, documents: Sequence[str]) -> list[str]:
        """Replace each document that is too long by the summaries of its windows, until it fits."""
        texts = list(documents)
        pending = list(range(len(texts)))
        while pending:
            windows = {index: windows_of(texts[index], self._codec, self._decoding) for index in pending}
            windows = {index: parts for index, parts in windows.items() if len(parts) > 1}
            summaries = self.summarize([part for parts in windows.values() for part in parts])
            pending = []
            for index, parts in windows.items():
                of_document = itertools.islice(summaries, len(parts))
                joined = " ".join(summary.text.replace("\n", " ") for summary in of_document)
                if len(joined) <= _USEFUL_SHRINKING * len(texts[index]):
                    pending.append(index)
                texts[index] = joined
        return texts

    def _selection(self, document: str) -> str:
        """Return the chosen sentences of a long document, and "" for one that fits as it is."""
        codec, window, prefix = self._codec, self._decoding.input_tokens, self._decoding.prefix
        if not codec.source(document, window, prefix).cut:
            return ""
        overhead = len(codec.source("", window, prefix.rstrip()).ids)

        def count_tokens(text: str) -> int:
            encoded = codec.source(text, window, prefix)
            return len(encoded.ids) + encoded.cut - overhead

        return selected_text(document, window - overhead, count_tokens, self._decoding.language)

    def _summary(self, output: Any, document: str, source: EncodedText) -> Summary:
        """Return the summary for what the searcher gave for one document: tokens, or a list of candidates."""
        codec, decoding = self._codec, self._decoding
        share_read = share_of(codec.decode(source.ids)[len(decoding.prefix) :], document) if source.cut else 1.0

        def text(tokens: list[int]) -> str:
            return one_sentence_per_line(codec.summary(tokens, document), decoding.language)

        if not output or not isinstance(output[0], SearchOutput):
            return Summary(text(output), share_read, decoding.is_at_limit(output))
        candidates: list[dict[str, Any]] = [
            {
                "prediction": text(candidate.tokens),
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
        if min_tokens and self._decoding.min_spares_short and self._codec.is_under(document, 2 * min_tokens):
            return 0
        return min_tokens

    def _batches(self, lengths: dict[int, int], min_tokens: dict[int, int]) -> list[list[int]]:
        """Group the documents' indices, longest first. The documents of one batch have the same minimum."""
        batches: list[list[int]] = []
        capacity = 0
        for index in sorted(lengths, key=lambda index: (-min_tokens[index], -lengths[index])):
            if not batches or len(batches[-1]) >= capacity or min_tokens[index] != min_tokens[batches[-1][0]]:
                batches.append([])
                capacity = self._searcher.max_documents(lengths[index])
            batches[-1].append(index)
        return batches


class _NetworkSearcher:
    """Runs gapsum's own search on a network in torch."""

    def __init__(self, network: Network, codec: Codec, decoding: Decoding, candidates: CandidateSearch | None) -> None:
        weights = next(network.parameters())
        self.device_type = weights.device.type
        self._network, self._decoding, self._candidates = network, decoding, candidates
        self._rows_per_document = candidates.rows if candidates else decoding.beams
        self._spare_bytes = _spare_gpu_bytes(weights.device) if weights.is_cuda else usable_memory() // 8
        self._token_bytes = network.kv_cache_values_per_token() * weights.element_size()
        self._beam_bytes = decoding.target_tokens * self._token_bytes + 8 * codec.size

    def max_documents(self, longest: int) -> int:
        document_bytes = longest * self._token_bytes + self._rows_per_document * self._beam_bytes
        return min(self._spare_bytes // document_bytes, _MAX_ROWS[self.device_type] // self._rows_per_document)

    def outputs(self, sources: Sequence[list[int]], min_tokens: int) -> list[Any]:
        """Search for the batch's outputs. If memory runs out, search for each half, and keep later batches smaller."""
        decoding = dataclasses.replace(self._decoding, min_tokens=min_tokens)
        with contextlib.suppress(torch.OutOfMemoryError), decoding_mode(self._network):
            # No variable holds the decoder's cache, so it is free again before the halves are tried.
            if self._candidates:
                return candidate_outputs(self._network.steps(sources), sources, decoding, self._candidates)
            return best_outputs(self._network.steps(sources), len(sources), decoding)
        if len(sources) == 1:
            flag = "--candidates" if self._candidates else "--beams"
            raise JobFailedError(f"The GPU has too little memory for one document. Lower {flag} or --input-tokens.")
        self._spare_bytes //= 2
        half = len(sources) // 2
        return self.outputs(sources[:half], min_tokens) + self.outputs(sources[half:], min_tokens)


def _spare_gpu_bytes(device: torch.device) -> int:
    """Return a quarter of the GPU, or less where it is mostly taken, as by the CUDA graph of a run that validates."""
    free, total = torch.cuda.mem_get_info(device)
    if free < total // 2:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    return min(total // 4, free // 2)
