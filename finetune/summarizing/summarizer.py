"""A model that is ready to summarize. torch is imported only when one is made."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, overload

from finetune.data.documents import read_labelled
from finetune.data.in_memory import is_table, temporary_rows_file
from finetune.data.rows import DOCUMENT_FIELDS, PROBLEM_FIELD, InputSettings
from finetune.models.spelling import UNKNOWN_MARK
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import ASK_AGAIN, Backend
from finetune.summarizing.backends.chat import ChatBackend
from finetune.summarizing.backends.endpoint import EndpointBackend
from finetune.summarizing.backends.exported import ExportedBackend
from finetune.summarizing.backends.network import BertsumBackend, BertsumExtractorBackend, NetworkBackend
from finetune.summarizing.settings import ModelSettings
from gapsum.model.resolve import ModelKind
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import warn

# The kinds of model that can summarize, each with the class that runs it.
_BACKENDS: dict[ModelKind, type[Backend]] = {
    ModelKind.OWN_FAMILY: NetworkBackend,
    ModelKind.STOCK_ENCODER_DECODER: NetworkBackend,
    ModelKind.BERTSUM_ABSTRACTOR: BertsumBackend,
    ModelKind.BERTSUM_EXTRACTOR: BertsumExtractorBackend,
    ModelKind.CHAT: ChatBackend,
    ModelKind.EXPORT: ExportedBackend,
    ModelKind.ENDPOINT: EndpointBackend,
}
# The settings that decide how a model is loaded, and so cannot change from call to call.
_FIXED = ("model", "endpoint", "device", "precision", "language")


def backend_of(settings: ModelSettings) -> Backend:
    """Return the backend for MODEL, which has checked the settings and has not yet loaded the model."""
    model = settings._resolve_model()
    model.require_newest()
    if model.kind not in _BACKENDS:
        raise GapsumError(
            f"{model.name} is not an encoder-decoder model, such as PEGASUS, BART or T5, "
            "nor a BERTSUM, nor a model with a chat template."
        )
    return _BACKENDS[model.kind](model, settings)


@dataclass(frozen=True, kw_only=True)
class SummarizerSettings(InputSettings, ModelSettings):
    """The keywords of `Summarizer`."""


class Summarizer:
    """`Summarizer(MODEL)("text")` is a summary with one sentence a line. Texts, rows or a table give a list.

    The keywords are the flags of `gapsum summarize`, as in `Summarizer(MODEL, beams=4, device="cpu")`. A call takes
    them too, but for those that decide how the model is loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = SummarizerSettings._from_values(settings | {"model": model})
        self._backend = backend_of(self._settings)
        self._backend.load()
        self._backend.introduce()

    @overload
    def __call__(self, documents: str, **settings: Any) -> str: ...

    @overload
    def __call__(self, documents: Iterable[Any], **settings: Any) -> list[str]: ...

    def __call__(self, documents: str | Iterable[Any], **settings: Any) -> str | list[str]:
        summaries = list(self.stream(documents, **settings))
        return summaries[0] if isinstance(documents, str) else summaries

    def stream(self, documents: Iterable[Any], **settings: Any) -> Iterator[str]:
        """The summaries, in order, while the documents are read. A warning at the end counts those read in part."""
        if fixed := [name for name in _FIXED if name in settings]:
            raise GapsumError(f"'{fixed[0]}' cannot change from call to call. Give it to Summarizer(...).")
        given = SummarizerSettings._from_values(vars(self._settings) | settings) if settings else self._settings
        doubts = SummaryWarnings()
        for summary in self._backend.summaries(_texts(documents, given), given):
            doubts.add(summary)
            yield summary.text
        doubts.warn(self._backend.warning_of_long_documents(given))
        doubts.require_answers()


@dataclass
class SummaryWarnings:
    """Counts the summaries that the user should be warned of."""

    counts: Counter[str] = field(default_factory=Counter)

    def add(self, summary: Summary) -> None:
        has_problem = PROBLEM_FIELD in summary.details
        found = {
            "read in part": 0 < summary.share_read < 1,
            "at the limit": summary.hit_length_limit and not has_problem,
            "marked": UNKNOWN_MARK in summary.text,
            "failed": has_problem,
        }
        self.counts.update(["all", *filter(found.get, found)])
        self.counts["unanswered"] += ASK_AGAIN in summary.details

    def warn(self, of_long_documents: str) -> None:
        for kind, text in {
            "read in part": f"documents {of_long_documents}",
            "at the limit": "summaries hit their length limit, and may end in mid-sentence. Raise --target-tokens.",
            "marked": f"summaries have {UNKNOWN_MARK} for a character that the vocabulary lacks.",
            "failed": f"answers are empty, cut off or refused. Each row gives the reason as `{PROBLEM_FIELD}`.",
        }.items():
            if self.counts[kind]:
                warn(f"{self.counts[kind]:,} of {self.counts['all']:,} {text}")

    def require_answers(self) -> None:
        """Raise if a passing fault of a server has left documents without an answer."""
        if unanswered := self.counts["unanswered"]:
            raise JobFailedError(
                f"The server kept failing for {unanswered:,} document(s), and answered the others. Their rows have "
                f"`{ASK_AGAIN}`. Run the command again to ask for them, or take them out of the input."
            )


def _texts(documents: Any, columns: InputSettings) -> Iterator[str]:
    if hasattr(documents, "iloc") and not is_table(documents) and set(DOCUMENT_FIELDS) & set(documents.index):
        documents = documents.to_dict()  # One row of a DataFrame.
    if not is_table(documents):
        items = iter([documents] if isinstance(documents, str) else documents)
        documents = itertools.chain(first := list(itertools.islice(items, 1)), items)
        if not any(isinstance(item, Mapping) for item in first):
            return map(_text, documents)
    with temporary_rows_file(documents) as path:
        return iter([example.document for example in read_labelled(path, columns)])


def _text(document: object) -> str:
    if not isinstance(document, str):
        raise GapsumError(f"A document must be text, not {type(document).__name__}.")
    return document
