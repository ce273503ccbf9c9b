"""`gapsum human score`: results from the filled sheets."""

import hashlib
import operator
import random
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from finetune.display.tables import Table, as_csv
from finetune.evaluation.human.key import LETTERS, MARKING_FILE, REFERENCE, SHEETS_FOLDER, StudyKey
from finetune.evaluation.human.sheets import MARKING_COLUMNS, Filled, read_sheets
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.records import encoding_setting
from gapsum.runtime.batching import grouped
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.output import print_json
from gapsum.runtime.progress import warn

_MEASURES = {"rating": "Mean rating", "best-worst": "Best less worst", "questions": "Answered, %"}


@dataclass(frozen=True, kw_only=True)
class HumanScoreSettings(Settings):
    """The settings of `gapsum human score`."""

    study: str = setting("the --out of `gapsum human export`", positional=True)
    sheets: tuple[str, ...] = setting(
        "filled sheets, or folders of them (default: the study's own)", (), positional=True, metavar="SHEET"
    )
    encoding: str = encoding_setting()
    json: bool = setting("print one JSON object in place of the table", False)


class _Judgement(NamedTuple):
    system: str
    document: str
    question: str
    value: float


def human_score(settings: HumanScoreSettings) -> dict[str, Any]:
    """What `human score --json` prints. Answers that have no mark yet are written to the study's marking.csv."""
    from finetune.evaluation.human.statistics import krippendorff_alpha, mean_with_interval, paired_t_test

    key, marking = StudyKey.load(settings.study), storage.join(settings.study, MARKING_FILE)
    paths = settings.sheets or (storage.join(settings.study, SHEETS_FOLDER, "*.[cx][sl][vs]*"),)
    filled = read_sheets(paths, key, encoding=settings.encoding)
    unmarked = _add_marks(marking, key, filled, settings.encoding) if key.task == "questions" else 0
    if not filled:
        raise GapsumError(f"Nothing is filled in in {', '.join(paths)}. Name the sheets that the raters handed in.")
    judgements = list(_judgements(key, filled))
    # Documents are the independent observations, so raters and questions are averaged first.
    document_of = operator.attrgetter("document")
    by_document = {
        system: {id: statistics.fmean(it.value for it in same) for id, same in grouped(own, document_of).items()}
        for system, own in grouped(judgements, lambda it: it.system).items()
    }
    systems = {
        name: mean_with_interval(list(by_document[name].values())) for name in key.systems if name in by_document
    }
    for name in systems.keys() - {REFERENCE} if REFERENCE in systems else ():
        systems[name]["against_reference"] = paired_t_test(by_document[name], by_document[REFERENCE])
    units = grouped(judgements, lambda it: it[:3]).values()
    return {
        "task": key.task,
        "raters": len({key.items[code].rater for code in filled}),
        "items": len(filled),
        "blank_items": len(key.items) - len(filled),
        "unmarked_answers": unmarked,
        "systems": systems,
        "agreement": krippendorff_alpha([it.value for it in unit] for unit in units),
    }


def _judgements(key: StudyKey, filled: Filled) -> Iterator[_Judgement]:
    for code, cells in filled.items():
        item = key.items[code]
        if key.task == "best-worst":
            for letter, system in zip(LETTERS, item.systems, strict=False):
                yield _Judgement(system, item.document, "", (letter == cells["best"]) - (letter == cells["worst"]))
        elif key.task == "rating":
            yield _Judgement(item.systems[0], item.document, "", float(cells["rating"]))
        elif "mark" in cells:
            yield _Judgement(item.systems[0], item.document, item.question, 100 * float(cells["mark"]))


def _add_marks(path: str, key: StudyKey, filled: Filled, encoding: str) -> int:
    """Returns how many answers have none. The file is rewritten, with its marks, only for new or changed answers."""
    listed = read_sheets([path], key, MARKING_COLUMNS, encoding) if storage.exists(path) else {}
    for code, cells in filled.items():
        # A spreadsheet may rewrite the answer itself, as a date or a number.
        cells["check"] = "c" + hashlib.sha256(cells["answer"].encode()).hexdigest()[:6]
        if listed.get(code, {}).get("check") != cells["check"]:
            listed.pop(code, None)
    is_outdated = bool(filled.keys() - listed.keys())
    filled |= listed
    if is_outdated:
        codes = random.Random(0).sample(sorted(filled), len(filled))
        codes.sort(key=lambda code: (key.items[code].document, key.items[code].question))
        rows = [
            [code, key.items[code].question, key.items[code].answer, *map(filled[code].get, MARKING_COLUMNS)]
            for code in codes
        ]
        table = as_csv([["item", "question", "right answer", *MARKING_COLUMNS], *rows])
        storage.write_bytes(path, table.encode("utf-8-sig"))
    return sum("mark" not in cells for cells in filled.values())


def _row(name: str, system: Mapping[str, Any]) -> list[str]:
    interval, test = system["interval"], system.get("against_reference") or {}
    return [
        name,
        f"{system['documents']:,}",
        f"{system['mean']:.2f}",
        "{:.2f} to {:.2f}".format(*interval) if interval else "",
        f"{test['difference']:+.2f}" if test else "",
        "" if test.get("p") is None else f"{test['p']:.2g}",
    ]


def _run(settings: HumanScoreSettings) -> None:
    result = human_score(settings)
    if blank := result["blank_items"]:
        warn(f"{blank:,} of {blank + result['items']:,} items are blank or missing, and are left out.")
    if unmarked := result["unmarked_answers"]:
        path = storage.join(settings.study, MARKING_FILE)
        warn(f"{unmarked:,} answers have no mark. Give each 1, 0.5 or 0 in {path}, and run this again.")
    if settings.json:
        print_json(result)
    elif result["systems"]:
        header = ["System", "Documents", _MEASURES[result["task"]], "95% interval", "Less the reference", "p"]
        print(Table(header, [_row(*system) for system in result["systems"].items()], range(1, 6)).as_text(), end="")
        alpha = "not defined" if result["agreement"] is None else f"{result['agreement']:.2f}"
        print(f"Raters: {result['raters']:,}. Their agreement, by Krippendorff's alpha: {alpha}.")


COMMAND = Command(HumanScoreSettings, _run)
