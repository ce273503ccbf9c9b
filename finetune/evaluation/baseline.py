"""`gapsum baseline`: summaries that need no model."""

import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.catalog import known_of
from finetune.data.dataset import ColumnSettings, Labelled, fetch_dataset
from finetune.data.documents import read_labelled
from finetune.data.in_memory import passing_file
from finetune.evaluation.command import score_rows
from finetune.evaluation.oracle import oracle
from finetune.evaluation.rows import row_of
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.records import STDIN, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress
from gapsum.text.rouge_words import load_stemmer_alone
from gapsum.text.sentences import check_language, split_sentences

_SENTENCES = 3


@dataclass(frozen=True, kw_only=True)
class BaselineSettings(ColumnSettings):
    """The settings of `gapsum baseline`."""

    system: Literal["lead", "oracle"] = setting(
        "lead takes the first sentences, oracle those that best match the reference",
        positional=True,
        metavar="lead|oracle",
    )
    file: str = setting(
        "documents, or a known data set for its test split; - is standard input", positional=True, convert=passing_file
    )
    sentences: int | None = setting(
        f"the most sentences in a summary (default: {_SENTENCES}, or for lead the known data set's own)",
        None,
        minimum=1,
    )
    language: str = setting("the ISO 639-1 code of the documents", "en", metavar="CODE")

    def _check_together(self) -> None:
        super()._check_together()
        check_language(self.language)


class BaselineRows(Iterator[dict[str, Any]]):
    """What `baseline` returns."""

    def __init__(self, settings: BaselineSettings) -> None:
        self._settings, self._rows = settings, _rows(settings)
        self.close = self._rows.close

    def __next__(self) -> dict[str, Any]:
        return next(self._rows)

    def scores(self) -> dict[str, Any]:
        """What `evaluate` returns for all the rows."""
        return score_rows(_rows(self._settings), language=self._settings.language)


def baseline(settings: BaselineSettings) -> BaselineRows:
    """One row for each record, in order, made as the records are read."""
    return BaselineRows(settings)


def _rows(settings: BaselineSettings) -> Generator[dict[str, Any], None, None]:
    known = known_of(settings.file) if settings.system == "lead" else None
    sentences = settings.sentences or (known.lead_sentences if known else _SENTENCES)
    for example in read_labelled(settings.file, settings):
        if settings.system == "lead":
            yield row_of(example, lead(example.document, sentences, settings.language))
        else:
            yield row_of(example, _oracle_summary(example, sentences, settings))


def lead(document: str, sentences: int, language: str = "en") -> str:
    """The first sentences, one a line."""
    return "\n".join(split_sentences(document, language)[:sentences])


def _oracle_summary(example: Labelled, most: int, settings: BaselineSettings) -> str:
    if not example.references:
        raise GapsumError(
            f"{place(settings.file)}: record {example.id} has no summary, and the oracle chooses by it. "
            "Add one, or name its column with --summary-field."
        )
    sentences = split_sentences(example.document, settings.language)
    return "\n".join(sentences[number] for number in oracle(sentences, example.references[0], most, settings.language))


def _check(settings: BaselineSettings) -> None:
    if settings.file != STDIN and known_of(settings.file) is None:
        next(baseline(settings), None)


def _fetch(settings: BaselineSettings) -> None:
    fetch_dataset(settings.file, settings)


def _print_rows(settings: BaselineSettings) -> None:
    if settings.system == "oracle":
        load_stemmer_alone()
    with Progress(settings.system.upper(), None, "documents", shown=not sys.stdout.isatty()) as progress:
        for row in baseline(settings):
            print_json_lines([row], flush=settings.file == STDIN)  # The writer may be waiting for this answer.
            progress.advance()


COMMAND = Command(settings=BaselineSettings, run=_print_rows, check=_check, fetch=_fetch)
