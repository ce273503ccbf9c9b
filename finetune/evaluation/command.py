"""`gapsum evaluate` reports ROUGE with confidence intervals, a paired test, and analyses of the summaries."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from finetune.data.in_memory import rows_to_temporary_file
from finetune.evaluation.files import language_of_predictions, prediction_files, read_predictions, read_scoring_rules
from finetune.evaluation.printout import format_result
from finetune.evaluation.rows import PredictionRow, choose_language_of_rows, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import CheckerSettings, fetch_checker
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.model.device import DeviceSettings
from gapsum.records import STDIN, encoding_setting, fold_name, format_location
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import Progress, warn
from gapsum.text.language import language_setting
from gapsum.text.rouge_words import import_stemmer_without_scipy

# A few English rows consist only of foreign names. More than this share of such rows suggests another language.
_MAX_NON_ENGLISH_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(CheckerSettings, DeviceSettings):
    """These are the settings of `gapsum evaluate`."""

    file: str = setting(
        "a run's folder, or a file whose rows have `prediction` and a `reference` or `document`; - is standard input",
        STDIN,
        positional=True,
        convert=rows_to_temporary_file,
    )
    json: bool = setting("print one JSON object in place of the tables", False)
    against: str | None = setting(
        "another system's predictions for the same examples, to compare in a paired test",
        None,
        metavar="FILE",
        convert=rows_to_temporary_file,
    )
    limited_recall: bool | None = setting(
        "cut each prediction to its reference's length, and report recall (default: the run's setting, or off)", None
    )
    split_sentences: bool = setting("for ROUGE-Lsum, split a text without line breaks into sentences", True)
    language: str | None = language_setting(
        "the ISO 639-1 code of the summaries; only English is stemmed (default: as stored, or else detected)"
    )
    seed: int = setting("the random seed for the bootstrap intervals and the paired test", 0, minimum=0)
    encoding: str = encoding_setting()
    support: bool = setting("also fact-check each prediction against its document", False, topic="Support")
    prediction_field: str = setting("the column of the predictions", "prediction", metavar="NAME", topic="Columns")
    reference_field: str = setting("the column of the references", "reference", metavar="NAME")

    def _check_together(self) -> None:
        super()._check_together()
        self._refuse_unused_checker(self.support, "--support")
        if self.file == self.against == STDIN:
            raise GapsumError("FILE and --against cannot both be standard input. Save one of them in a file.")


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """Score a file of predictions, and return the object that `evaluate --json` prints."""
    _check(settings)
    stored_language = language_of_predictions(settings.file)
    language, rows = choose_language_of_rows(settings.language, stored_language, _read_rows(settings.file, settings))
    rules = _resolve_rules(settings, language)
    scores = _score_file(settings.file, rows, settings, rules, analysed=True)
    result = scores.summary()
    if settings.against is not None:
        other = _score_file(settings.against, _read_rows(settings.against, settings), settings, rules, analysed=False)
        result["against"] = {"file": format_location(settings.against), **scores.compare_with(other)}
    return result


def score_rows(
    rows: Iterable[Mapping[str, Any]],
    *,
    language: str | None = None,
    split_sentences: bool = True,
    limited_recall: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Score rows in memory, and return the object that `evaluate --json` prints.

    Each row needs `prediction` and `reference`. Some analyses also need `document`. Without a `language`, it is
    detected.
    """
    parsed_rows = (parse_prediction_row(row, f"Row {number}") for number, row in enumerate(rows, 1))
    language, all_rows = choose_language_of_rows(language, None, parsed_rows)
    scores = Scores(all_rows, ScoringRules(language, split_sentences, limited_recall, seed))
    if len(scores) == 0:
        raise GapsumError("There are no rows to score.")
    return scores.summary()


def _resolve_rules(settings: EvaluateSettings, language: str) -> ScoringRules:
    """Return the rules to score by. --limited-recall defaults to that of the run's own test."""
    run_rules = read_scoring_rules(settings.file)
    limited_recall = run_rules.limited_recall if settings.limited_recall is None else settings.limited_recall
    return ScoringRules(language, settings.split_sentences, limited_recall, settings.seed)


def _score_file(
    path: str, rows: Iterator[PredictionRow], settings: EvaluateSettings, rules: ScoringRules, *, analysed: bool
) -> Scores:
    """Score one system's predictions. Only with `analysed` does it get the analyses and, if asked for, the support."""
    if analysed and settings.support:
        rows = _with_support(rows, Checker(settings.checker, settings.device, rules.language))
    scores = Scores(rows, rules, analysed=analysed)
    scores.require_rows(format_location(path))
    if scores.not_english > _MAX_NON_ENGLISH_SHARE * len(scores):
        warn(
            f"{format_location(path)}: {scores.not_english:,} of {len(scores):,} rows do not read as English, and are "
            "compared by whole words. Give --language to compare all rows that way, without English stemming."
        )
    return scores


def _read_rows(path: str, settings: EvaluateSettings) -> Iterator[PredictionRow]:
    """Yield the rows of `path`, and show the progress."""
    names = fold_name(settings.prediction_field), fold_name(settings.reference_field)
    # In a pipe, the command that writes the rows shows its own progress.
    with Progress("Scoring", None, "rows", shown=path != STDIN) as progress:
        for row in read_predictions(path, *names, unlabelled=settings.against is None, encoding=settings.encoding):
            yield row
            progress.advance()


def _with_support(rows: Iterable[PredictionRow], checker: Checker) -> Iterator[PredictionRow]:
    """Yield each row with the checker's verdict in `checked`."""

    def document_and_prediction(row: PredictionRow) -> tuple[str, str]:
        if row.prediction.strip() and not row.document.strip():
            raise GapsumError(f"{row.where} has no `document`, which --support checks the prediction against.")
        return row.document, row.prediction

    # The checker reads a batch ahead, and `tee` holds the rows until their verdicts arrive.
    rows_to_yield, rows_to_check = itertools.tee(rows)
    verdicts = checker.check(map(document_and_prediction, rows_to_check))
    for verdict, row in zip(verdicts, rows_to_yield, strict=True):
        yield dataclasses.replace(row, checked=verdict)
    checker.require_any_checked()


def _check(settings: EvaluateSettings) -> None:
    """Raise if a file is missing or --checker names no checker, before any work is done."""
    for path in (settings.file, settings.against):
        if path is not None:
            prediction_files(path)
    if settings.support:
        checker_kind(settings.checker)


def _fetch(settings: EvaluateSettings) -> None:
    if settings.support:
        fetch_checker(settings.checker)


def _print_result(settings: EvaluateSettings) -> None:
    import_stemmer_without_scipy()
    result = evaluate(settings)
    if settings.json:
        print_json(result)
    else:
        print(format_result(result))


COMMAND = Command(
    EvaluateSettings,
    _print_result,
    check=_check,
    fetch=_fetch,
    kind=lambda settings: "model" if settings.support else "plain",
)
