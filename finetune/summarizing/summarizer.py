"""Has `Summarizer`, and picks the backend that runs a model. torch is imported only when a model is loaded."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, overload

from finetune.data.documents import read_labelled
from finetune.data.in_memory import temporary_rows_file
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import ASK_AGAIN, Backend
from finetune.summarizing.backends.decoder_only import DecoderOnlyBackend
from finetune.summarizing.backends.endpoint import EndpointBackend
from finetune.summarizing.backends.exported import ExportedBackend
from finetune.summarizing.backends.seq2seq import BertsumAbstractorBackend, BertsumExtractorBackend, Seq2SeqBackend
from finetune.summarizing.language import with_detected_language
from finetune.summarizing.settings import ModelSettings
from gapsum.labelled.rows import DOCUMENT_FIELDS, PROBLEM_FIELD, InputSettings
from gapsum.model.resolve import Model, ModelKind
from gapsum.records.in_memory import is_table
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import warn
from gapsum.text.language import read_ahead
from tokenizer.spelling import UNKNOWN_MARK

# The kinds of model that can summarize, each with the class that runs it.
_BACKENDS: dict[ModelKind, type[Backend]] = {
    ModelKind.OWN_FAMILY: Seq2SeqBackend,
    ModelKind.STOCK_ENCODER_DECODER: Seq2SeqBackend,
    ModelKind.BERTSUM_ABSTRACTOR: BertsumAbstractorBackend,
    ModelKind.BERTSUM_EXTRACTOR: BertsumExtractorBackend,
    ModelKind.DECODER_ONLY: DecoderOnlyBackend,
    ModelKind.EXPORT: ExportedBackend,
    ModelKind.ENDPOINT: EndpointBackend,
}
# The settings that decide how a model is loaded, and so cannot change from call to call.
_LOAD_TIME_SETTINGS = ("model", "endpoint", "device", "precision", "language")


def create_backend(settings: ModelSettings) -> Backend:
    """Return the backend for MODEL as it is at this moment. It has checked the settings, and has loaded no model."""
    return _backend_of(settings._resolve_model().fixed(), settings)


def backend_for_checks(settings: ModelSettings) -> Backend:
    """Return a backend that has checked the settings, without reading a checkpoint's weights."""
    return _backend_of(settings._resolve_model(), settings)


def _backend_of(model: Model, settings: ModelSettings) -> Backend:
    model.require_newest()
    if model.kind not in _BACKENDS:
        raise GapsumError(
            f"{model.name} is not an encoder-decoder model, such as PEGASUS, BART or T5, "
            "nor a decoder-only model, such as Llama or Qwen, nor a BERTSUM. Give a model of one of these kinds."
        )
    return _BACKENDS[model.kind](model, settings)


@dataclass(frozen=True, kw_only=True)
class SummarizerSettings(InputSettings, ModelSettings):
    """Holds the keyword arguments of `Summarizer`."""


class Summarizer:
    """Loads a model, and summarizes documents with it.

    `Summarizer(MODEL)("text")` returns a summary with one sentence a line. Texts, rows or a table give a list.

    The keywords are the flags of `gapsum summarize`, as in `Summarizer(MODEL, beams=4, device="cpu")`. A call takes
    them too, except those that decide how the model is loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = SummarizerSettings._from_values(settings | {"model": model})
        self._backend = create_backend(self._settings)
        self._backend.load()
        self._backend.print_settings()

    @overload
    def __call__(self, documents: str, **settings: Any) -> str: ...

    @overload
    def __call__(self, documents: Iterable[Any], **settings: Any) -> list[str]: ...

    def __call__(self, documents: str | Iterable[Any], **settings: Any) -> str | list[str]:
        """Return the summary of one text, or a list with the summaries of several documents."""
        summaries = list(self.stream(documents, **settings))
        return summaries[0] if isinstance(documents, str) else summaries

    def stream(self, documents: Iterable[Any], **settings: Any) -> Iterator[str]:
        """Yield the summaries in order, while the documents are read. Any warnings come at the end."""
        for name in _LOAD_TIME_SETTINGS:
            if name in settings:
                raise GapsumError(f"'{name}' cannot change from call to call. Give it to Summarizer(...).")
        call_settings = self._settings
        if settings:
            call_settings = SummarizerSettings._from_values(vars(self._settings) | settings)

        is_stream = not isinstance(documents, Sized)
        sample, texts = read_ahead(_document_texts(documents, call_settings), may_wait=is_stream)
        call_settings = with_detected_language(call_settings, self._backend.model, sample)

        warnings = SummaryWarnings()
        for summary in self._backend.summarize(texts, call_settings):
            warnings.add(summary)
            yield summary.text
        warnings.warn(self._backend.long_document_warning(call_settings))
        warnings.require_answers()


@dataclass
class SummaryWarnings:
    """Counts the summaries that the user should be warned of."""

    total: int = 0
    read_in_part: int = 0
    hit_length_limit: int = 0
    with_unknown_mark: int = 0
    with_problem: int = 0
    # The problems that came from a server's temporary fault, so that a retry may mend them.
    unanswered: int = 0

    def add(self, summary: Summary) -> None:
        """Count one summary."""
        self.total += 1
        if 0 < summary.share_read < 1:
            self.read_in_part += 1
        if PROBLEM_FIELD in summary.extra_fields:
            self.with_problem += 1
        elif summary.hit_length_limit:
            self.hit_length_limit += 1
        if UNKNOWN_MARK in summary.text:
            self.with_unknown_mark += 1
        if ASK_AGAIN in summary.extra_fields:
            self.unanswered += 1

    def merge(self, other: "SummaryWarnings") -> None:
        """Add the counts of another batch to these."""
        for name, count in dataclasses.asdict(other).items():
            setattr(self, name, getattr(self, name) + count)

    def warn(self, long_document_warning: str) -> None:
        """Print a warning for each count above 0. The argument completes "3 of 9 documents ..."."""

        def warn_of(count: int, text: str) -> None:
            if count:
                warn(f"{count:,} of {self.total:,} {text}")

        warn_of(self.read_in_part, f"documents {long_document_warning}")
        warn_of(
            self.hit_length_limit,
            "summaries hit their length limit, and may end in mid-sentence. Raise --target-tokens.",
        )
        warn_of(self.with_unknown_mark, f"summaries have {UNKNOWN_MARK} for a character that the vocabulary lacks.")
        warn_of(
            self.with_problem, f"answers are empty, cut off or refused. Each row gives the reason as `{PROBLEM_FIELD}`."
        )

    def require_answers(self) -> None:
        """Raise if a server's temporary fault has left documents without an answer."""
        if self.unanswered:
            raise JobFailedError(
                f"The server kept failing for {self.unanswered:,} document(s), and answered the others. Their rows "
                f"have `{ASK_AGAIN}`. Run the command again to ask for them, or take them out of the input."
            )


def _document_texts(documents: Any, columns: InputSettings) -> Iterator[str]:
    """Return the texts in what a caller gave: one text, several texts, rows, a table, or one row of a DataFrame."""
    is_pandas_series = hasattr(documents, "iloc") and not is_table(documents)
    if is_pandas_series and not set(DOCUMENT_FIELDS).isdisjoint(documents.index):  # A row, and not a column.
        documents = documents.to_dict()
    if is_table(documents):
        return _texts_in_rows(documents, columns)

    # The first item tells rows from texts. The rest may be a stream, and is not read yet.
    items = iter([documents] if isinstance(documents, str) else documents)
    head = list(itertools.islice(items, 1))
    all_items = itertools.chain(head, items)
    if head and isinstance(head[0], Mapping):
        return _texts_in_rows(all_items, columns)
    return map(_require_text, all_items)


def _texts_in_rows(rows: Any, columns: InputSettings) -> Iterator[str]:
    """Return the documents of rows in memory, whose columns are found as those of a file are."""
    with temporary_rows_file(rows) as path:
        return iter([example.document for example in read_labelled(path, columns)])


def _require_text(document: object) -> str:
    """Return the document, or raise if it is not a string."""
    if not isinstance(document, str):
        raise GapsumError(f"A document must be text, not {type(document).__name__}.")
    return document
