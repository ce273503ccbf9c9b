"""Summarizes a stream of documents: batched by length, given back in order."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from finetune.models.codec import Codec, Encoded
from finetune.models.selection import selected_text
from finetune.models.settings import Decoding, LongDocuments
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary, as_lines, share_of
from finetune.models.windows import windows_of
from gapsum.model.batches.chunking import Chunking
from gapsum.model.device import decoding_mode
from gapsum.model.search.beams import Output, Search, best_outputs
from gapsum.model.search.candidates import candidate_outputs
from gapsum.model.search.processors import logits_processors
from gapsum.model.search.variety import Variety
from gapsum.model.spec import Network
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.machine import usable_memory

# Documents that are read ahead and sorted by length, and the most text that they may hold.
_READ_AHEAD = {"cpu": 256, "cuda": 4096}
_READ_AHEAD_CHARACTERS = 64_000_000
# Beams in a batch. More would not be faster.
_MOST_ROWS = {"cpu": 64, "cuda": 1024}
# A further stage is worth its time only if the one before shortened the text to this share.
_LEAST_SHRINKING = 0.8


class Searcher(Protocol):
    """Finds the best outputs for a batch of sources, under one `Decoding`."""

    device_type: str

    def most_documents(self, longest: int) -> int:
        """In a batch whose longest source has so many tokens."""

    def outputs(self, sources: Sequence[list[int]], least_tokens: int) -> Sequence[list[int] | list[Output]]:
        """For each source its best output's tokens, or its candidates."""


def write_summaries(
    model: Network | Searcher,
    codec: Codec,
    decoding: Decoding,
    documents: Iterable[str],
    *,
    long_documents: LongDocuments = "select",
    variety: Variety | None = None,
) -> Iterator[Summary]:
    """With `variety`, a network's summary is the likeliest of its `candidates`, which are among its details."""
    searcher = _NetworkSearcher(model, codec, decoding, None) if isinstance(model, Network) else model
    plain = last = _Writer(searcher, codec, decoding)
    if variety and isinstance(model, Network):
        last = _Writer(_NetworkSearcher(model, codec, decoding, variety), codec, decoding)
    for group in read_ahead(documents, searcher.device_type):
        if long_documents == "select":
            yield from last.of_selected_sentences(group)
        else:
            yield from last.at_once(plain.shortened(group) if long_documents == "two-stage" else group)


def read_ahead(documents: Iterable[str], device_type: str) -> Iterator[list[str]]:
    return batched(documents, len, _READ_AHEAD_CHARACTERS, _READ_AHEAD[device_type])


def chunking_of(codec: Codec, decoding: Decoding) -> Chunking | None:
    if not decoding.chunk_tokens:
        return None
    empty, other = (codec.source(text, decoding.input_tokens, decoding.prefix).ids for text in ("", "the"))
    prefix = next((at for at, token in enumerate(empty) if token != other[at]), len(empty))
    if (least := 2 * prefix) > decoding.chunk_tokens:
        raise GapsumError(f"The prefix has {prefix} tokens, and opens each chunk. Give --chunk-tokens {least} or more.")
    return Chunking(decoding.chunk_tokens, prefix)


def search_of(decoding: Decoding, device: torch.device) -> Search:
    return Search(
        start_token=decoding.start_token,
        end_tokens=decoding.end_tokens,
        most_tokens=decoding.target_tokens,
        least_tokens=decoding.min_tokens,
        beams=decoding.beams,
        alpha=decoding.alpha,
        length_penalty=decoding.length_penalty,
        early_stopping=decoding.early_stopping,
        blocked_ngram=decoding.blocked_ngram,
        forced_first=decoding.forced_first,
        forced_last=decoding.forced_last,
        processors=logits_processors(
            repetition_penalty=decoding.repetition_penalty,
            banned=decoding.banned,
            suppressed=decoding.suppressed,
            suppressed_first=decoding.suppressed_first,
            end_tokens=decoding.end_tokens,
            first_is_forced=decoding.forced_first is not None,
            device=device,
        ),
    )


class _Writer:
    def __init__(self, searcher: Searcher, codec: Codec, decoding: Decoding) -> None:
        self._searcher, self._codec, self._decoding = searcher, codec, decoding

    def of_selected_sentences(self, documents: Sequence[str]) -> Iterator[Summary]:
        """Summarize each document whole if it fits the window, and otherwise from its chosen sentences."""
        selections = [self._selection(document) for document in documents]
        texts = [selection or document for selection, document in zip(selections, documents, strict=True)]
        for summary, selection, document in zip(self.at_once(texts), selections, documents, strict=True):
            yield dataclasses.replace(summary, share_read=share_of(selection, document)) if selection else summary

    def _selection(self, document: str) -> str:
        """Return "" for a document that fits as it is."""
        codec, window, prefix = self._codec, self._decoding.input_tokens, self._decoding.prefix
        if not codec.source(document, window, prefix).cut:
            return ""
        overhead = len(codec.source("", window, prefix.rstrip()).ids)

        def count_tokens(text: str) -> int:
            encoded = codec.source(text, window, prefix)
            return len(encoded.ids) + encoded.cut - overhead

        return selected_text(document, window - overhead, count_tokens, self._decoding.language)

    def shortened(self, documents: Sequence[str]) -> list[str]:
        """A document that is too long is replaced by the summaries of its windows, until it fits."""
        texts = list(documents)
        pending = list(range(len(texts)))
        while pending:
            windows = {index: windows_of(texts[index], self._codec, self._decoding) for index in pending}
            windows = {index: parts for index, parts in windows.items() if len(parts) > 1}
            summaries = self.at_once([part for parts in windows.values() for part in parts])
            pending = []
            for index, parts in windows.items():
                joined = " ".join(
                    summary.text.replace("\n", " ") for summary in itertools.islice(summaries, len(parts))
                )
                if len(joined) <= _LEAST_SHRINKING * len(texts[index]):
                    pending.append(index)
                texts[index] = joined
        return texts

    def at_once(self, documents: Sequence[str]) -> Iterator[Summary]:
        codec, decoding = self._codec, self._decoding
        sources = {
            index: codec.source(document, decoding.input_tokens, decoding.prefix)
            for index, document in enumerate(documents)
            if document and not document.isspace()
        }
        minimums = {index: self._minimum(documents[index]) for index in sources}
        batches = self._batches({index: len(source.ids) for index, source in sources.items()}, minimums)
        batch_of = {index: batch for batch in batches for index in batch}
        outputs: dict[int, Any] = {}
        for index in range(len(documents)):
            if index not in sources:
                yield Summary("")
                continue
            if index not in outputs:
                batch = batch_of[index]
                written = self._searcher.outputs([sources[member].ids for member in batch], minimums[index])
                outputs.update(zip(batch, written, strict=True))
            yield self._summary(outputs.pop(index), documents[index], sources[index])

    def _summary(self, found: Any, document: str, source: Encoded) -> Summary:
        codec, decoding = self._codec, self._decoding
        share_read = share_of(codec.decode(source.ids)[len(decoding.prefix) :], document) if source.cut else 1.0

        def text(tokens: list[int]) -> str:
            return as_lines(codec.summary(tokens, document), decoding.language)

        if not found or not isinstance(found[0], Output):
            return Summary(text(found), share_read, decoding.is_at_limit(found))
        likeliest_first = sorted(found, key=lambda output: -output.likelihood)
        candidates: list[dict[str, Any]] = [
            {
                "prediction": text(output.tokens),
                "log_probability": round(output.log_probability, 4),
                HIT_LENGTH_LIMIT: decoding.is_at_limit(output.tokens),
            }
            for output in likeliest_first
        ]
        likeliest = candidates[0]
        return Summary(likeliest["prediction"], share_read, likeliest[HIT_LENGTH_LIMIT], {CANDIDATES: candidates})

    def _minimum(self, document: str) -> int:
        least = self._decoding.min_tokens
        return 0 if least and self._decoding.min_spares_short and self._codec.is_under(document, 2 * least) else least

    def _batches(self, lengths: dict[int, int], minimums: dict[int, int]) -> list[list[int]]:
        batches: list[list[int]] = []
        most = 0
        for index in sorted(lengths, key=lambda index: (-minimums[index], -lengths[index])):
            if not batches or len(batches[-1]) >= most or minimums[index] != minimums[batches[-1][0]]:
                batches.append([])
                most = self._searcher.most_documents(lengths[index])
            batches[-1].append(index)
        return batches


class _NetworkSearcher:
    def __init__(self, model: Network, codec: Codec, decoding: Decoding, variety: Variety | None) -> None:
        weights = next(model.parameters())
        self._variety, self._rows = variety, variety.rows if variety else decoding.beams
        self._model, self._search, self.device_type = model, search_of(decoding, weights.device), weights.device.type
        if weights.is_cuda:
            self._spare_bytes = _spare_gpu_bytes(weights.device)
        else:
            self._spare_bytes = usable_memory() // 8
        self._token_bytes = model.cached_numbers() * weights.element_size()
        self._beam_bytes = decoding.target_tokens * self._token_bytes + 8 * codec.size

    def most_documents(self, longest: int) -> int:
        fitting = self._spare_bytes // (longest * self._token_bytes + self._rows * self._beam_bytes)
        return min(fitting, _MOST_ROWS[self.device_type] // self._rows)

    def outputs(self, sources: Sequence[list[int]], least_tokens: int) -> list[Any]:
        search = dataclasses.replace(self._search, least_tokens=least_tokens)
        with contextlib.suppress(torch.OutOfMemoryError), decoding_mode(self._model):
            if self._variety:
                return candidate_outputs(self._model.steps(sources), sources, search, self._variety)
            return best_outputs(self._model.steps(sources), len(sources), search)
        if len(sources) == 1:
            flag = "--candidates" if self._variety else "--beams"
            raise JobFailedError(f"The GPU has too little memory for one document. Lower {flag} or --input-tokens.")
        self._spare_bytes //= 2
        half = len(sources) // 2
        return self.outputs(sources[:half], least_tokens) + self.outputs(sources[half:], least_tokens)


def _spare_gpu_bytes(device: torch.device) -> int:
    """Return a quarter of the GPU, or less where it is mostly taken, as by the CUDA graph of a run that validates."""
    free, total = torch.cuda.mem_get_info(device)
    if free < total // 2:
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
    return min(total // 4, free // 2)
