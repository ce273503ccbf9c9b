"""`gapsum baseline` writes summaries that need no model: the first sentences, or those of the extractive oracle."""

import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.dataset import InputSettings, LabelledExample, fetch_dataset
from finetune.data.documents import read_labelled
from finetune.data.in_memory import rows_to_temporary_file
from finetune.evaluation.command import score_rows
from finetune.evaluation.oracle import oracle
from finetune.evaluation.rows import build_output_row
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.labelled.catalog import find_known_dataset
from gapsum.records import STDIN, format_location, is_pipe
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress
from gapsum.text.language import StoredLanguage, choose_language, language_setting, read_ahead
from gapsum.text.lead import lead
from gapsum.text.rouge_words import import_stemmer_without_scipy
from gapsum.text.sentences import split_sentences

_DEFAULT_SENTENCES = 3


@dataclass(frozen=True, kw_only=True)
class BaselineSettings(InputSettings):
    """These are the settings of `gapsum baseline`."""

    system: Literal["lead", "oracle"] = setting(
        "lead takes the first sentences; oracle takes the sentences that best match the reference",
        positional=True,
        metavar="lead|oracle",
    )
    file: str = setting(
        "a file of documents, or the name of a known data set for its test split; - is standard input",
        positional=True,
        convert=rows_to_temporary_file,
    )
    sentences: int | None = setting(
        f"the maximum number of sentences (default: {_DEFAULT_SENTENCES}, or for lead a known data set's usual number)",
        None,
        minimum=1,
    )
    language: str | None = language_setting(
        "the ISO 639-1 code of the documents (default: a known data set's, or else detected)"
    )


class BaselineRows(Iterator[dict[str, Any]]):
    """Iterates over a baseline's rows, and can also score them."""

    def __init__(self, settings: BaselineSettings) -> None:
        self._settings = settings
        self._rows = _generate_rows(settings)
        self.close = self._rows.close

    def __next__(self) -> dict[str, Any]:
        return next(self._rows)

    def scores(self) -> dict[str, Any]:
        """Read the file again from its start, and return what `evaluate` returns for all its rows."""
        language, examples = _read_examples(self._settings)
        return score_rows(_rows_of(examples, language, self._settings), language=language)


def baseline(settings: BaselineSettings) -> BaselineRows:
    """Return an iterator with one row for each record, in order. Rows are made as the records are read."""
    return BaselineRows(settings)


def _generate_rows(settings: BaselineSettings) -> Generator[dict[str, Any], None, None]:
    """Yield the output row of each record. Nothing is read before the first row is asked for."""
    language, examples = _read_examples(settings)
    yield from _rows_of(examples, language, settings)


def _read_examples(settings: BaselineSettings) -> tuple[str, Iterator[LabelledExample]]:
    """Return the language of the documents, and an iterator over all examples."""
    sample, examples = read_ahead(read_labelled(settings.file, settings), may_wait=is_pipe(settings.file))
    known = find_known_dataset(settings.file)
    stored = StoredLanguage(known.language, f"the data set {known.name}") if known else None
    return choose_language(settings.language, stored, (example.document for example in sample)), examples


def _rows_of(
    examples: Iterable[LabelledExample], language: str, settings: BaselineSettings
) -> Iterator[dict[str, Any]]:
    """Yield the output row of each example."""
    max_sentences = _max_sentences(settings)
    for example in examples:
        if settings.system == "lead":
            summary = lead(example.document, max_sentences, language)
        else:
            summary = _oracle_summary(example, max_sentences, language, settings)
        yield build_output_row(example, summary)


def _max_sentences(settings: BaselineSettings) -> int:
    """Return --sentences, or its default."""
    if settings.sentences is not None:
        return settings.sentences
    known_dataset = find_known_dataset(settings.file) if settings.system == "lead" else None
    return known_dataset.lead_sentences if known_dataset else _DEFAULT_SENTENCES


def _oracle_summary(example: LabelledExample, max_sentences: int, language: str, settings: BaselineSettings) -> str:
    """Return the sentences that best match the first reference, one on each line."""
    if not example.references:
        raise GapsumError(
            f"{format_location(settings.file)}: record {example.id} has no summary, which the oracle needs to choose "
            "sentences. Add one, or name its column with --summary-field."
        )
    sentences = split_sentences(example.document, language)
    chosen = oracle(sentences, example.references[0], max_sentences, language)
    return "\n".join(sentences[index] for index in chosen)


def _check(settings: BaselineSettings) -> None:
    """Make the first row of a file, so that a wrong path or column is reported before a job starts."""
    if settings.file != STDIN and find_known_dataset(settings.file) is None:
        next(baseline(settings), None)


def _fetch(settings: BaselineSettings) -> None:
    fetch_dataset(settings.file, settings)


def _print_rows(settings: BaselineSettings) -> None:
    if settings.system == "oracle":
        import_stemmer_without_scipy()
    with Progress(settings.system.upper(), None, "documents", shown=not sys.stdout.isatty()) as progress:
        for row in baseline(settings):
            # A program that writes to our standard input may wait for each answer before it sends more.
            print_json_lines([row], flush=settings.file == STDIN)
            progress.advance()


COMMAND = Command(settings=BaselineSettings, run=_print_rows, check=_check, fetch=_fetch)
