"""Summarizes a stream of documents: batched by length, given back in order."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from finetune.decoding.codec import Codec
from finetune.decoding.lost_characters import UNKNOWN_MARK
from finetune.decoding.settings import Decoding
from finetune.decoding.windows import windows_of
from gapsum.model.chunking import Chunking
from gapsum.model.search.beams import Search, best_outputs
from gapsum.model.search.processors import logits_processors
from gapsum.model.spec import Network
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.machine import usable_memory
from gapsum.text.sentences import split_sentences
from tokenizer.ids import LINE_BREAK_PIECE

# Documents that are read ahead and sorted by length, and the most text that they may hold.
_READ_AHEAD = {"cpu": 256, "cuda": 4096}
_READ_AHEAD_CHARACTERS = 64_000_000
# Beams in a batch. More would not be faster.
_MOST_ROWS = {"cpu": 64, "cuda": 1024}
# A further stage is worth its time only if the one before shortened the text to this share.
_LEAST_SHRINKING = 0.8
# The mark for an unknown character is a question mark, and would end a sentence. No text has this noncharacter.
_MARK_WHILE_SPLITTING = "\ufdd0"


@dataclass(frozen=True)
class Summary:
    text: str  # One sentence a line.
    cut: bool  # Whether some of the document went unread.
    details: dict[str, Any] = field(default_factory=dict)  # Further fields of its row.


def write_summaries(
    model: Network, codec: Codec, decoding: Decoding, documents: Iterable[str], *, two_stage: bool = False
) -> Iterator[Summary]:
    writer = _Writer(model, codec, decoding)
    for group in read_ahead(documents, model):
        yield from writer.in_stages(group) if two_stage else writer.at_once(group)


def as_lines(text: str, language: str) -> str:
    """One sentence a line. Some tokenizers give PEGASUS's line break as text."""
    text = text.replace(LINE_BREAK_PIECE, "\n").replace(UNKNOWN_MARK, _MARK_WHILE_SPLITTING)
    lines = "\n".join(" ".join(sentence.split()) for sentence in split_sentences(text, language))
    return lines.replace(_MARK_WHILE_SPLITTING, UNKNOWN_MARK)


def read_ahead(documents: Iterable[str], model: nn.Module) -> Iterator[list[str]]:
    return batched(documents, len, _READ_AHEAD_CHARACTERS, _READ_AHEAD[next(model.parameters()).device.type])


def chunking_of(codec: Codec, decoding: Decoding) -> Chunking | None:
    if not decoding.chunk_tokens:
        return None
    empty, other = (codec.source(text, decoding.input_tokens, decoding.prefix).ids for text in ("", "the"))
    prefix = next((at for at, token in enumerate(empty) if token != other[at]), 0)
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
    def __init__(self, model: Network, codec: Codec, decoding: Decoding) -> None:
        self._model, self._codec, self._decoding = model, codec, decoding
        weights = next(model.parameters())
        self.device = weights.device
        self._search = search_of(decoding, self.device)
        if self.device.type == "cuda":
            self._spare_bytes = torch.cuda.get_device_properties(self.device).total_memory // 4
        else:
            self._spare_bytes = usable_memory() // 8
        self._token_bytes = model.cached_numbers() * weights.element_size()

    def in_stages(self, documents: Sequence[str]) -> Iterator[Summary]:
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
        return self.at_once(texts)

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
        outputs: dict[int, list[int]] = {}
        for index in range(len(documents)):
            if index not in sources:
                yield Summary("", False)
                continue
            if index not in outputs:
                batch = batch_of[index]
                search = dataclasses.replace(self._search, least_tokens=minimums[index])
                written = self._outputs([sources[member].ids for member in batch], search)
                outputs.update(zip(batch, written, strict=True))
            text = codec.summary(outputs.pop(index), documents[index])
            yield Summary(as_lines(text, decoding.language), sources[index].cut)

    def _minimum(self, document: str) -> int:
        least = self._decoding.min_tokens
        return 0 if least and self._decoding.min_spares_short and self._codec.is_under(document, 2 * least) else least

    def _batches(self, lengths: dict[int, int], minimums: dict[int, int]) -> list[list[int]]:
        beams = self._decoding.beams
        each_beam = self._decoding.target_tokens * self._token_bytes + 8 * self._codec.size
        batches: list[list[int]] = []
        most = 0
        for index in sorted(lengths, key=lambda index: (-minimums[index], -lengths[index])):
            if not batches or len(batches[-1]) >= most or minimums[index] != minimums[batches[-1][0]]:
                batches.append([])
                fitting = self._spare_bytes // (lengths[index] * self._token_bytes + beams * each_beam)
                most = min(fitting, _MOST_ROWS[self.device.type] // beams)
            batches[-1].append(index)
        return batches

    def _outputs(self, sources: Sequence[list[int]], search: Search) -> list[list[int]]:
        with contextlib.suppress(torch.OutOfMemoryError), decoding_mode(self._model):
            return best_outputs(self._model.steps(sources), len(sources), search)
        if len(sources) == 1:
            raise JobFailedError("The GPU has too little memory for one document. Lower --beams or --input-tokens.")
        self._spare_bytes //= 2
        half = len(sources) // 2
        return self._outputs(sources[:half], search) + self._outputs(sources[half:], search)


@contextlib.contextmanager
def decoding_mode(model: nn.Module) -> Iterator[None]:
    was_training, weights = model.training, next(model.parameters())
    is_bf16 = weights.dtype == torch.bfloat16
    nothing = contextlib.nullcontext()
    precision = torch.autocast(weights.device.type, torch.bfloat16) if is_bf16 else nothing
    model.eval()
    try:
        with torch.inference_mode(), precision, _gpu_tuned_for_decoding() if weights.is_cuda else nothing:
            yield
    finally:
        model.train(was_training)


@contextlib.contextmanager
def _gpu_tuned_for_decoding() -> Iterator[None]:
    """fp32 weights use the tensor cores. cuDNN's attention is left out, since it plans anew for every shape."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        products.fp32_precision = before
