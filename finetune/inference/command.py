"""`gapsum summarize`: a model's summary of each record."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from finetune.data.catalog import known_of
from finetune.data.dataset import fetch_dataset, read_labelled
from finetune.data.in_memory import passing_file
from finetune.evaluation.rows import row_of
from finetune.inference.summarizer import Summarizer, SummarizerSettings, checked_model
from gapsum.commands.command import Command
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import setting
from gapsum.records import find_files
from gapsum.runtime.output import print_json_lines
from gapsum.runtime.progress import Progress


@dataclass(frozen=True, kw_only=True)
class SummarizeSettings(SummarizerSettings):
    """The settings of `gapsum summarize`."""

    file: str = setting(
        "documents, or a known data set for its test split; - is standard input", positional=True, convert=passing_file
    )


def summarize(settings: SummarizeSettings) -> Iterator[dict[str, Any]]:
    """One row for each record, in order, given as soon as it and those before it are done."""
    examples = iter(read_labelled(settings.file, settings))
    first = list(itertools.islice(examples, 1))  # A wrong file or column is refused before a model is fetched.
    summarizer = Summarizer(**{f.name: getattr(settings, f.name) for f in dataclasses.fields(SummarizerSettings)})
    waiting, read = itertools.tee(itertools.chain(first, examples))
    for summary, example in zip(
        summarizer._summaries((example.document for example in read), {}), waiting, strict=True
    ):
        yield row_of(example, summary.text) | summary.details


def _check(settings: SummarizeSettings) -> None:
    if known_of(settings.file) is None:
        find_files([settings.file])
    checked_model(settings)


def _fetch(settings: SummarizeSettings) -> None:
    fetch_dataset(settings.file, settings)
    fetch_model(settings.model, weights=True)


def _print_rows(settings: SummarizeSettings) -> None:
    with Progress("Summarizing", None, "documents", shown=not sys.stdout.isatty()) as progress:
        for row in summarize(settings):
            print_json_lines([row], flush=True)
            progress.advance()


COMMAND = Command(settings=SummarizeSettings, run=_print_rows, check=_check, fetch=_fetch, kind="model")
