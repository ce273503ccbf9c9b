"""`gapsum evaluate`: ROUGE with its intervals, a paired test, and analyses."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.data.in_memory import passing_file
from finetune.evaluation.rows import NoReferenceError, PredictionRow, checked_row, spellings
from finetune.evaluation.score_table import score_table
from finetune.evaluation.scoring import Scores, ScoringRules
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.records import STDIN, CorpusFile, choice_note, find_files, fold, format_suffix, is_http, place, read_records
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import Progress, say_once, warn
from gapsum.text.rouge import KINDS, rouge, sentences_of
from gapsum.text.rouge_words import load_stemmer_alone
from gapsum.text.sentences import check_language

# A few English rows are all foreign names. More than this share suggests another language.
_FOREIGN_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(Settings):
    """The settings of `gapsum evaluate`."""

    file: str = setting(
        "records with `prediction` and `reference`, or a run's folder; - is standard input",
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
    prediction_field: str = setting("the column of the predictions", "prediction", metavar="NAME", topic="Columns")
    reference_field: str = setting("the column of the references", "reference", metavar="NAME")

    def _check_together(self) -> None:
        check_language(self.language or "en")
        if self.file == self.against == STDIN:
            raise GapsumError("FILE and --against cannot both be standard input. Save one of them in a file.")


def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """What `evaluate --json` prints."""
    _check(settings)
    own = _rules_of_run(settings.file)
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
    scores = Scores(_rows(path, settings), rules, analysed=analysed)
    if not scores:
        raise GapsumError(f"There are no rows to score in {place(path)}.")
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
        for row in read_predictions(path, *names):
            yield row
            progress.advance()


def read_predictions(
    path: str, prediction_field: str = "prediction", reference_field: str = "reference"
) -> Iterator[PredictionRow]:
    """Of a file, a run's folder or standard input. Rows without a reference are left out, unless that is all."""
    roles = {"prediction": spellings(prediction_field), "reference": spellings(reference_field)}
    count = left_out = 0
    first: tuple[str, NoReferenceError] | None = None
    for file in _prediction_files(path):
        for record in read_records(file.path, [name for names in roles.values() for name in names]):
            count, where = count + 1, place(record.file, record.line)
            for role, (name, *others) in roles.items():
                if others and record.fields.keys() >= {name, *others}:
                    say_once(choice_note(f"{role.title()}s", name, others, f"--{role}-field"))
            try:
                yield checked_row(record.fields, where, prediction_field, reference_field)
            except NoReferenceError as error:
                left_out, first = left_out + 1, first or (where, error)
    if first and left_out == count:
        raise first[1]
    if first:
        warn(f"{left_out:,} of {count:,} rows have no reference and are left out (first: {first[0]}).")


def _prediction_files(path: str) -> list[CorpusFile]:
    if path == STDIN and sys.stdin.isatty():
        raise GapsumError("Name a file of predictions or a run's folder, or pipe predictions in. See --help.")
    if predictions := _inside(path, "eval/test/predictions.jsonl", "predictions.jsonl"):
        return find_files([predictions])
    if _inside(path, "config.json"):
        raise MissingInputError(
            f"{path} has no eval/test/predictions.jsonl, which `gapsum finetune` writes at its end. "
            f"For other predictions: gapsum summarize {path} FILE | gapsum evaluate",
            path,
        )
    return find_files([path])


def _rules_of_run(path: str) -> ScoringRules:
    """Those that a run was tested by. For anything else, the usual ones."""
    stored = _inside(path, "eval/test/scores.json", "scores.json")
    return ScoringRules.of_signature(storage.read_bytes(stored).decode(errors="replace") if stored else "")


def _inside(path: str, *names: str) -> str | None:
    """The first of the files that is there, if `path` is a folder."""
    if path in (STDIN, "") or is_http(path) or (storage.is_remote(path) and format_suffix(path) == ".jsonl"):
        return None
    return next(filter(storage.exists, (storage.join(path, name) for name in names)), None)


def _check(settings: EvaluateSettings) -> None:
    for path in (settings.file, settings.against):
        if path is not None:
            _prediction_files(path)


def _print_result(settings: EvaluateSettings) -> None:
    load_stemmer_alone()
    result = evaluate(settings)
    if settings.json:
        print_json(result)
    else:
        print(score_table(result))


COMMAND = Command(settings=EvaluateSettings, run=_print_result, check=_check)
