"""`gapsum evaluate`: ROUGE with its intervals, a paired test, and analyses."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.data.in_memory import passing_file
from finetune.evaluation.files import prediction_files, read_predictions, rules_of_run
from finetune.evaluation.printout import format_result
from finetune.evaluation.rows import PredictionRow, checked_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.evaluation.support.settings import CheckerSettings, fetch_checker
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.model.device import DeviceSettings
from gapsum.records import STDIN, encoding_setting, fold, place
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import Progress, warn
from gapsum.text.rouge import KINDS, rouge, sentences_of
from gapsum.text.rouge_words import load_stemmer_alone
from gapsum.text.sentences import check_language

# A few English rows are all foreign names. More than this share suggests another language.
_FOREIGN_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(CheckerSettings, DeviceSettings):
    """The settings of `gapsum evaluate`."""

    file: str = setting(
        "records with `prediction`, and `reference` or `document`, or a run's folder; - is standard input",
        STDIN,
        positional=True,
        convert=passing_file,
    )
    json: bool = setting("print one JSON object in place of the tables", False)
    against: str | None = setting(
        "another system on the same examples, for a paired test", None, metavar="FILE", convert=passing_file
    )
    limited_recall: bool | None = setting(
        "cut each prediction to its reference's length, and report recall (default: as a run did, or no)", None
    )
    split_sentences: bool = setting("for ROUGE-Lsum, split a text without line breaks into sentences", True)
    language: str | None = setting(
        "the ISO 639-1 code of the summaries; only English is stemmed (default: a run's own, or en)",
        None,
        metavar="CODE",
    )
    seed: int = setting("the seed of the intervals and the paired test", 0, minimum=0)
    encoding: str = encoding_setting()
    support: bool = setting("also check each prediction against its document", False, topic="Support")
    prediction_field: str = setting("the column of the predictions", "prediction", metavar="NAME", topic="Columns")
    reference_field: str = setting("the column of the references", "reference", metavar="NAME")

    def _check_together(self) -> None:
        super()._check_together()
        self._require_use_of_checker(self.support, "--support")
        check_language(self.language or "en")
        if self.file == self.against == STDIN:
            raise GapsumError("FILE and --against cannot both be standard input. Save one of them in a file.")


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """What `evaluate --json` prints."""
    _check(settings)
    own = rules_of_run(settings.file)
    limited_recall = own.limited_recall if settings.limited_recall is None else settings.limited_recall
    rules = ScoringRules(settings.language or own.language, settings.split_sentences, limited_recall, settings.seed)
    scores = _score_file(settings.file, settings, rules, analysed=True)
    result = scores.summary()
    if settings.against is not None:
        other = _score_file(settings.against, settings, rules, analysed=False)
        result["against"] = {"file": place(settings.against), **scores.compared_with(other)}
    return result


def score_rows(
    rows: Iterable[Mapping[str, Any]],
    *,
    language: str = "en",
    split_sentences: bool = True,
    limited_recall: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """What `evaluate --json` prints for rows with `prediction`, `reference` and, for some analyses, `document`."""
    checked = (checked_row(row, f"Row {number}") for number, row in enumerate(rows, 1))
    scores = Scores(checked, ScoringRules(language, split_sentences, limited_recall, seed))
    if not scores:
        raise GapsumError("There are no rows to score.")
    return scores.summary()


def rouge_of(prediction: str, references: Sequence[str], language: str = "en") -> dict[str, float]:
    """One prediction's F1, from 0 to 100, against the best of its references."""
    if not (texts := [references] if isinstance(references, str) else references):
        raise GapsumError("ROUGE needs at least one reference.")
    scores = rouge(sentences_of(prediction, language), [sentences_of(text, language) for text in texts], language)
    return {kind: 100 * score.f1 for kind, score in zip(KINDS, scores, strict=True)}


def _score_file(path: str, settings: EvaluateSettings, rules: ScoringRules, *, analysed: bool) -> Scores:
    rows = _rows(path, settings)
    if analysed and settings.support:
        rows = _with_support(rows, Checker(settings.checker, settings.device, rules.language))
    scores = Scores(rows, rules, analysed=analysed)
    scores.require_rows(place(path))
    if scores.not_english > _FOREIGN_SHARE * len(scores):
        warn(
            f"{place(path)}: {scores.not_english:,} of {len(scores):,} rows do not read as English, and are compared "
            "by whole words. Give --language, so that all rows are, and none is stemmed as English."
        )
    return scores


def _rows(path: str, settings: EvaluateSettings) -> Iterator[PredictionRow]:
    names = fold(settings.prediction_field), fold(settings.reference_field)
    # In a pipe, the command that writes the rows shows its own progress.
    with Progress("Scoring", None, "rows", shown=path != STDIN) as progress:
        for row in read_predictions(path, *names, unlabelled=settings.against is None, encoding=settings.encoding):
            yield row
            progress.advance()


def _with_support(rows: Iterable[PredictionRow], checker: Checker) -> Iterator[PredictionRow]:
    def pair(row: PredictionRow) -> tuple[str, str]:
        if row.prediction.strip() and not row.document.strip():
            raise GapsumError(f"{row.where} has no `document`, which --support checks the prediction against.")
        return row.document, row.prediction

    waiting, read = itertools.tee(rows)
    for checked, row in zip(checker.check(map(pair, read)), waiting, strict=True):
        yield dataclasses.replace(row, checked=checked)
    checker.require_some_read()


def _check(settings: EvaluateSettings) -> None:
    for path in (settings.file, settings.against):
        if path is not None:
            prediction_files(path)
    if settings.support:
        checker_kind(settings.checker)


def _print_result(settings: EvaluateSettings) -> None:
    load_stemmer_alone()
    result = evaluate(settings)
    if settings.json:
        print_json(result)
    else:
        print(format_result(result))


COMMAND = Command(
    EvaluateSettings,
    _print_result,
    check=_check,
    fetch=lambda settings: fetch_checker(settings.checker) if settings.support else None,
    kind=lambda settings: "model" if settings.support else "plain",
)
