"""`gapsum human export`: blinded, shuffled sheets, and their key."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from finetune.data.catalog import short_name
from finetune.display.tables import as_csv
from finetune.evaluation.files import read_predictions
from finetune.evaluation.human.key import (
    ANSWER_COLUMNS,
    KEY_FILE,
    LETTERS,
    REFERENCE,
    SHEETS_FOLDER,
    RaterTask,
    SheetItem,
    StudyKey,
)
from finetune.evaluation.rows import PredictionRow
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import require_unused
from gapsum.records import encoding_setting, place, read_records
from gapsum.runtime.batching import grouped
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

Questions = Mapping[str, Sequence[tuple[str, str]]]


@dataclass(frozen=True, kw_only=True)
class HumanExportSettings(Settings):
    """The settings of `gapsum human export`."""

    systems: tuple[str, ...] = setting(
        "runs, or files from `gapsum summarize`; NAME=PATH gives one a name", positional=True, metavar="SYSTEM"
    )
    out: str = setting("a new folder, for the sheets and the key", metavar="DIR")
    task: RaterTask = setting("rate from 1 to 5, choose the best and the worst, or answer questions", "rating")
    documents: int = setting("how many documents to draw", 100, minimum=1)
    raters: int = setting("how many sheets to write", 3, minimum=1, maximum=1000)
    references: bool = setting("show the reference summaries as one more system", True)
    questions: str | None = setting("for --task questions: records with id, question and answer", None, metavar="FILE")
    encoding: str = encoding_setting()
    seed: int = setting("for the documents and their order", 0, minimum=0)

    def _check_together(self) -> None:
        if (self.task == "questions") != (self.questions is not None):
            raise GapsumError("--task questions and --questions FILE go together.")
        if self.task == "best-worst" and not 2 <= len(self.systems) + self.references <= len(LETTERS):
            raise GapsumError(f"--task best-worst needs 2 to {len(LETTERS)} systems, the references included.")


def human_export(settings: HumanExportSettings) -> str:
    """Write the study. Returns the folder of the sheets, which is all that raters may see."""
    require_unused(settings.out, "empty")
    rows, questions = _systems(settings.systems, settings.encoding), _questions(settings.questions, settings.encoding)
    rng, first = random.Random(settings.seed), next(iter(rows.values()))
    ids = _shared_ids(rows, questions)
    if len(ids) < settings.documents:
        warn(f"There are only {len(ids):,} documents, and all are taken.")
    ids = rng.sample(ids, min(len(ids), settings.documents))
    summaries = {name: {id: own[id].prediction for id in ids} for name, own in rows.items()}
    if settings.references:
        summaries[REFERENCE] = {id: first[id].references[0] for id in ids}
    key = StudyKey(settings.task, list(summaries), {})
    if questions and settings.raters <= len(summaries):
        warn(
            f"No two raters will read the same summary. To measure their agreement, give --raters {2 * len(summaries)}."
        )
    # Codes differ between studies, so that no sheet is read with another's key.
    study = hashlib.sha256(
        repr((settings.task, settings.seed, settings.raters, summaries, questions)).encode()
    ).hexdigest()[:4]
    sheets = storage.join(settings.out, SHEETS_FOLDER)
    for rater in range(1, settings.raters + 1):
        lines = []
        for number, item in enumerate(_items(key, rater, ids, questions, rng), 1):
            key.items[code := f"s{study}-{rater}-{number}"] = item
            # Line breaks would tell a model's summary from a reference.
            shown = [" ".join(summaries[system][item.document].split()) for system in item.systems]
            lines.append({"item": code, **_cells(key.task, item, first[item.document].document, shown)})
        header = [*lines[0], *ANSWER_COLUMNS[key.task]]
        table = as_csv([header, *([line.get(name, "") for name in header] for line in lines)])
        # With the mark, Excel reads the file as UTF-8.
        storage.write_bytes(storage.join(sheets, f"rater-{rater}.csv"), table.encode("utf-8-sig"))
        storage.write_bytes(storage.join(sheets, f"rater-{rater}.html"), _form(key, rater, lines).encode())
    key.save(settings.out)
    return sheets


def _systems(arguments: Sequence[str], encoding: str) -> dict[str, dict[str, PredictionRow]]:
    systems: dict[str, dict[str, PredictionRow]] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or "/" in name or storage.exists(argument):
            name, path = short_name(argument), argument
        if name in systems or name == REFERENCE:
            raise GapsumError(f"The name '{name}' is taken. Give {path} another, as NAME={path}.")
        rows = systems[name] = {}
        for number, row in enumerate(read_predictions(path, encoding=encoding), 1):
            if rows.setdefault(row.id or str(number), row) is not row:
                raise GapsumError(f"{row.where}: the id '{row.id}' occurs twice. Give each row its own.")
    return systems


def _questions(path: str | None, encoding: str) -> Questions:
    questions: dict[str, list[tuple[str, str]]] = {}
    for record in read_records(path, encoding=encoding) if path else ():
        values = [record.fields.get(name) for name in ("id", "question", "answer")]
        id, question, answer = ("" if value is None else str(value).strip() for value in values)
        if not (id and question and answer):
            raise GapsumError(f"{place(record.file, record.line)}: a question needs `id`, `question` and `answer`.")
        questions.setdefault(id, []).append((question, answer))
    if path and not questions:
        raise GapsumError(f"{path} has no questions.")
    return questions


def _shared_ids(systems: Mapping[str, Mapping[str, PredictionRow]], questions: Questions) -> list[str]:
    first, *others = systems.values()
    ids = [id for id in questions or first if all(id in rows for rows in systems.values())]
    if lacking := [id for id in questions if id not in ids]:
        raise GapsumError(f"There is a question on the document '{lacking[0]}', which not every system has.")
    if not ids:
        raise GapsumError("The systems have no document id in common. Summarize the same file with each.")
    for id in ids:
        if not questions and not first[id].document.strip() and not any(row.document for row in first.values()):
            raise GapsumError(f"{first[id].where}: there is no `document`, and raters must read it.")
        for rows in others:
            if rows[id].references != first[id].references:
                raise GapsumError(f"{first[id].where} and {rows[id].where} have one id, but other references.")
    return ids


def _items(
    key: StudyKey, rater: int, ids: Sequence[str], questions: Questions, rng: random.Random
) -> Iterator[SheetItem]:
    for number, id in rng.sample(list(enumerate(ids)), len(ids)):
        order = rng.sample(key.systems, len(key.systems))
        if key.task == "rating":
            yield from (SheetItem(rater, id, [system]) for system in order)
        elif key.task == "best-worst":
            yield SheetItem(rater, id, order)
        else:  # A Latin square: a rater who read two summaries of a document would answer from both.
            system = key.systems[(number + rater) % len(key.systems)]
            yield from (SheetItem(rater, id, [system], question, answer) for question, answer in questions[id])


def _cells(task: RaterTask, item: SheetItem, document: str, summaries: Sequence[str]) -> dict[str, str]:
    if task == "questions":
        return {"summary": summaries[0], "question": item.question}
    names = ["summary"] if task == "rating" else [f"summary {letter}" for letter in LETTERS[: len(summaries)]]
    return {"document": document, **dict(zip(names, summaries, strict=True))}


def _form(key: StudyKey, rater: int, lines: Sequence[Mapping[str, str]]) -> str:
    from finetune.display.pages import render

    texts = grouped(lines, lambda line: line["summary" if key.task == "questions" else "document"])
    letters = LETTERS[: len(key.systems)]
    return render("finetune.evaluation.human", "form.html", task=key.task, rater=rater, texts=texts, letters=letters)


def _run(settings: HumanExportSettings) -> None:
    sheets = human_export(settings)
    key = storage.join(settings.out, KEY_FILE)
    print(redacted(f"Give each rater one file from {sheets}, and keep {key} from them."))


COMMAND = Command(HumanExportSettings, _run)
