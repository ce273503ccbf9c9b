"""Defines `gapsum select`, which prints the gap sentences of each document."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.records import (
    STDIN,
    CorpusFile,
    Record,
    Rejected,
    TextColumn,
    encoding_setting,
    find_files,
    format_location,
    is_pipe,
    record_text,
    scan_texts,
    text_field_setting,
)
from gapsum.records.columns import as_text
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json_lines
from gapsum.text.language import choose_language, language_setting, read_ahead, warn_of_english_stop_words
from gapsum.text.sentences import split_sentences
from pretrain.gaps.example import Strategy, gap_count, rank_order
from pretrain.gaps.scorer import SCORER_HELP, Scorer
from tokenizer.language import language_of_corpus

_MASK = "<mask_1>"


@dataclass(frozen=True, kw_only=True)
class SelectSettings(Settings):
    """Holds the settings of `gapsum select`."""

    file: str = setting(
        "a file of records with `text`, or with a list of `sentences`; - is standard input", positional=True
    )
    strategy: Strategy = setting("how the gap sentences are chosen", "ind-orig")
    scorer: str | None = setting(f"{SCORER_HELP}; replaces --strategy", None, metavar="NAME")
    ratio: float = setting("the share of sentences that become gaps; at least one always does", 0.3, above=0, maximum=1)
    language: str | None = language_setting(
        "language of the text, for splitting it into sentences (default: the corpus's, or else detected)"
    )
    drop_stop_words: bool = setting("leave English stop words out of the scores", False)
    seed: int = setting("random seed for --strategy random", 0, minimum=0)
    text_field: str | None = text_field_setting()
    encoding: str = encoding_setting()


class Selection(TypedDict):
    """Holds a document's sentences, the indexes of its gaps, and the input and target that they give."""

    sentences: list[str]
    selected: list[int]  # The indexes count from 0, and ascend.
    input: str
    target: str


def select(settings: SelectSettings) -> Iterator[Selection]:
    """Yield one selection for each record, in order, as the records are read."""
    files = _find_input_files(settings)
    records = itertools.chain.from_iterable(
        scan_texts(file.path, settings.text_field, first=("sentences",), encoding=settings.encoding) for file in files
    )
    scorer = Scorer(settings.scorer) if settings.scorer else None
    contents = (_read_content(record, column, settings) for record, column in records)
    sample, documents = read_ahead(contents, may_wait=is_pipe(settings.file))
    texts = (document if isinstance(document, str) else " ".join(document) for document in sample)
    language = choose_language(settings.language, language_of_corpus(files), texts)
    if settings.drop_stop_words:
        warn_of_english_stop_words(language)
    for number, document in enumerate(documents):
        sentences = split_sentences(document, language) if isinstance(document, str) else document
        selected = select_gaps(
            sentences,
            scorer or settings.strategy,
            settings.ratio,
            drop_stop_words=settings.drop_stop_words,
            language=language,
            seed=(settings.seed, number),
        )
        masked = list(sentences)
        for index in selected:
            masked[index] = _MASK
        target = " ".join(sentences[index] for index in selected)
        yield Selection(sentences=sentences, selected=selected, input=" ".join(masked), target=target)


def select_gaps(
    sentences: Sequence[str],
    strategy: Strategy | Scorer = "ind-orig",
    ratio: float = 0.3,
    *,
    drop_stop_words: bool = False,
    seed: int | Sequence[int] = 0,
    language: str = "en",
) -> list[int]:
    """Return the indexes of one document's gap sentences, in ascending order."""
    if isinstance(strategy, Scorer):
        order = rank_order(strategy(sentences))
    elif strategy == "lead":
        order = np.arange(len(sentences))
    elif strategy == "random":
        order = np.random.default_rng(seed).permutation(len(sentences))
    else:
        from pretrain.gaps.scoring import score_sentences  # It imports numba.

        order = rank_order(score_sentences(sentences, strategy, drop_stop_words, language))
    return sorted(order[: gap_count(len(sentences), ratio)].tolist())


def _read_content(record: Record | Rejected, column: TextColumn, settings: SelectSettings) -> list[str] | str:
    """Return the record's column `sentences` if it has one, and otherwise its text."""
    if isinstance(record, Rejected):
        raise record.error()
    stored_sentences = record.fields.get("sentences") if settings.text_field is None else None
    if stored_sentences is None:
        name = column.of(record.fields)
        has_text_column = name in record.fields and name != "sentences"
        return record_text(record, name if has_text_column else settings.text_field)
    if not isinstance(stored_sentences, list) or not all(isinstance(sentence, str) for sentence in stored_sentences):
        raise GapsumError(
            f"{format_location(record.file, record.line)}: `sentences` must be a list of strings. "
            "To have a column of text split, name it with --text-field."
        )
    return [as_text(sentence, "sentences") for sentence in stored_sentences]


def _find_input_files(settings: SelectSettings) -> list[CorpusFile]:
    return find_files([settings.file])


def _print_selections(settings: SelectSettings) -> None:
    # On standard input, the writer may be waiting for each answer.
    print_json_lines(select(settings), flush=settings.file == STDIN)


COMMAND = Command(settings=SelectSettings, run=_print_selections, check=_find_input_files)
