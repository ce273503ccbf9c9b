"""`gapsum human score` computes each system's score, a paired test and the raters' agreement from filled sheets."""

import hashlib
import math
import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from finetune.display.tables import Table, format_csv
from finetune.evaluation.human.key import LETTERS, MARKING_FILE, REFERENCE, SHEETS_FOLDER, StudyKey
from finetune.evaluation.human.sheets import MARKING_COLUMNS, FilledItems, read_sheets
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.records import encoding_setting
from gapsum.runtime.batching import group_by
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import warn

_SCORE_HEADINGS = {"rating": "Mean rating", "best-worst": "Best less worst", "questions": "Answered, %"}
# This glob pattern matches CSV and xlsx files, and not the HTML forms beside them.
_SHEET_PATTERN = "*.[cx][sl][vs]*"


@dataclass(frozen=True, kw_only=True)
class HumanScoreSettings(Settings):
    """These are the settings of `gapsum human score`."""

    study: str = setting("the folder that `gapsum human export --out` wrote", positional=True)
    sheets: tuple[str, ...] = setting(
        "filled sheets, or folders of them (default: STUDY/sheets)", (), positional=True, metavar="SHEET"
    )
    encoding: str = encoding_setting()
    json: bool = setting("print one JSON object in place of the table", False)


class _Judgement(NamedTuple):
    """Holds one rater's score for one system's summary of a document."""

    system: str
    document: str
    # This is "" unless the task is questions.
    question: str
    value: float


def human_score(settings: HumanScoreSettings) -> dict[str, Any]:
    """Score a study, and return the object that `human score --json` prints.

    For the task `questions`, answers that have no mark yet are also written to the study's marking.csv.
    """
    key = StudyKey.load(settings.study)
    marking = storage.join(settings.study, MARKING_FILE)
    paths = settings.sheets
    if not paths:
        paths = (storage.join(settings.study, SHEETS_FOLDER, _SHEET_PATTERN),)
    filled = read_sheets(paths, key, encoding=settings.encoding)
    unmarked = _add_marks(marking, key, filled, settings.encoding) if key.task == "questions" else 0
    if not filled:
        raise GapsumError(f"Nothing is filled in in {', '.join(paths)}. Name the sheets that the raters handed in.")
    judgements = list(_judgements(key, filled))
    return {
        "task": key.task,
        "raters": len({key.items[code].rater for code in filled}),
        "items": len(filled),
        "blank_items": len(key.items) - len(filled),
        "unmarked_answers": unmarked,
        "systems": _system_results(key.systems, judgements),
        "agreement": _agreement(judgements),
    }


def _add_marks(path: str, key: StudyKey, filled: FilledItems, encoding: str) -> int:
    """Add the marks from the marking file to `filled`, and return how many answers have none.

    The file is rewritten, with its marks, only if an answer is new or has changed. A changed answer loses its mark.
    """
    listed = read_sheets([path], key, MARKING_COLUMNS, encoding) if storage.exists(path) else {}
    for code, cells in filled.items():
        # Answers are compared by a checksum, since a spreadsheet may rewrite an answer as a date or a number.
        cells["check"] = "c" + hashlib.sha256(cells["answer"].encode()).hexdigest()[:6]
        if code in listed and listed[code].get("check") != cells["check"]:
            del listed[code]
    has_unlisted_answers = any(code not in listed for code in filled)
    filled.update(listed)
    if has_unlisted_answers:
        _write_marking_file(path, key, filled)
    return sum("mark" not in cells for cells in filled.values())


def _write_marking_file(path: str, key: StudyKey, filled: FilledItems) -> None:
    """Write each answer beside the right one. The answers to a question are shuffled, to hide their systems."""
    codes = random.Random(0).sample(sorted(filled), len(filled))
    codes.sort(key=lambda code: (key.items[code].document, key.items[code].question))
    rows: list[Sequence[object]] = [["item", "question", "right answer", *MARKING_COLUMNS]]
    for code in codes:
        item = key.items[code]
        cells = [filled[code].get(column) for column in MARKING_COLUMNS]
        rows.append([code, item.question, item.answer, *cells])
    storage.write_bytes(path, format_csv(rows).encode("utf-8-sig"))


def _judgements(key: StudyKey, filled: FilledItems) -> Iterator[_Judgement]:
    """Yield the filled cells as numbers: a rating, 1 for best and -1 for worst, or a mark in percent."""
    for code, cells in filled.items():
        item = key.items[code]
        if key.task == "best-worst":
            values = {cells["best"]: 1, cells["worst"]: -1}
            for letter, system in zip(LETTERS, item.systems, strict=False):
                yield _Judgement(system, item.document, "", values.get(letter, 0))
        elif key.task == "rating":
            yield _Judgement(item.systems[0], item.document, "", float(cells["rating"]))
        elif "mark" in cells:
            yield _Judgement(item.systems[0], item.document, item.question, 100 * float(cells["mark"]))


def _system_results(systems: Sequence[str], judgements: Sequence[_Judgement]) -> dict[str, dict[str, Any]]:
    """Return each judged system's mean with its interval, and its paired test against the references."""
    by_system = group_by(judgements, lambda judgement: judgement.system)
    document_means = {system: _document_means(by_system[system]) for system in systems if system in by_system}
    results = {}
    for system, means in document_means.items():
        results[system] = _mean_with_interval(list(means.values()))
        if system != REFERENCE and REFERENCE in document_means:
            results[system]["against_reference"] = _paired_t_test(means, document_means[REFERENCE])
    return results


def _document_means(judgements: Iterable[_Judgement]) -> dict[str, float]:
    """Average over raters and questions within each document, since documents are the independent observations."""
    means = {}
    for document, group in group_by(judgements, lambda judgement: judgement.document).items():
        means[document] = statistics.fmean(judgement.value for judgement in group)
    return means


def _mean_with_interval(values: Sequence[float]) -> dict[str, Any]:
    """Return the mean and its 95% interval, mean ± t(0.975, n - 1) * s / √n. A single value has no interval."""
    from scipy import stats  # It is slow to import, and `import finetune` loads this module.

    mean = float(np.mean(values))
    interval = None
    if len(values) > 1:
        half_width = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))
        interval = [mean - half_width, mean + half_width]
    return {"mean": mean, "interval": interval, "documents": len(values)}


def _paired_t_test(scores: Mapping[str, float], other_scores: Mapping[str, float]) -> dict[str, Any] | None:
    """Return a two-sided paired t-test over the documents that both have, or None if there are fewer than two.

    If all differences are equal, t and p are None.
    """
    from scipy import stats

    shared_documents = [document for document in scores if document in other_scores]
    if len(shared_documents) < 2:
        return None
    differences = np.array([scores[document] - other_scores[document] for document in shared_documents])
    t = p = None
    if np.ptp(differences) > 1e-9:
        t = float(differences.mean() / stats.sem(differences))
        p = float(2 * stats.t.sf(abs(t), len(differences) - 1))
    return {"difference": float(differences.mean()), "documents": len(differences), "t": t, "p": p}


def _agreement(judgements: Iterable[_Judgement]) -> float | None:
    """Return how well raters agree when they judge the same summary, or answer the same question from it."""
    groups = group_by(judgements, lambda judgement: (judgement.system, judgement.document, judgement.question))
    units = [[judgement.value for judgement in group] for group in groups.values()]
    return krippendorff_alpha(units)


def krippendorff_alpha(units: Iterable[Sequence[float]]) -> float | None:
    """Return 1 - observed / expected disagreement, with the interval metric. A unit is all judgements of one thing.

    The result is None if no unit has two judgements, or if all those judgements are equal.
    """
    pairable_units = [unit for unit in units if len(unit) > 1]
    if not pairable_units:
        return None
    expected = _disagreement([value for unit in pairable_units for value in unit])
    if expected == 0:
        return None
    observed = math.fsum(_disagreement(unit) for unit in pairable_units)
    return 1 - observed / expected


def _disagreement(values: Sequence[float]) -> float:
    """Return the sum of squared differences over all ordered pairs of the n values, divided by n - 1."""
    counts = Counter(values)
    squared_differences = (counts[a] * counts[b] * (a - b) ** 2 for a in counts for b in counts)
    return sum(squared_differences) / (len(values) - 1)


def _print_result(settings: HumanScoreSettings) -> None:
    result = human_score(settings)
    if blank_count := result["blank_items"]:
        item_count = blank_count + result["items"]
        warn(f"{blank_count:,} of {item_count:,} items are blank or missing, and are left out.")
    if unmarked_count := result["unmarked_answers"]:
        path = storage.join(settings.study, MARKING_FILE)
        warn(f"{unmarked_count:,} answers have no mark. Give each 1, 0.5 or 0 in {path}, and run this again.")
    if settings.json:
        print_json(result)
    elif result["systems"]:
        _print_table(result)


def _print_table(result: Mapping[str, Any]) -> None:
    header = ["System", "Documents", _SCORE_HEADINGS[result["task"]], "95% interval", "Less the reference", "p"]
    rows = [_table_row(system, scores) for system, scores in result["systems"].items()]
    print(Table(header, rows, range(1, len(header))).as_text(), end="")
    alpha = "not defined" if result["agreement"] is None else f"{result['agreement']:.2f}"
    print(f"Raters: {result['raters']:,}. Their agreement, by Krippendorff's alpha: {alpha}.")


def _table_row(system: str, scores: Mapping[str, Any]) -> list[str]:
    """Format one system's results. A figure that is not defined is left blank."""
    interval = difference = p = ""
    if scores["interval"]:
        low, high = scores["interval"]
        interval = f"{low:.2f} to {high:.2f}"
    if test := scores.get("against_reference"):
        difference = f"{test['difference']:+.2f}"
        if test["p"] is not None:
            p = f"{test['p']:.2g}"
    return [system, f"{scores['documents']:,}", f"{scores['mean']:.2f}", interval, difference, p]


COMMAND = Command(HumanScoreSettings, _print_result)
