"""`gapsum human export` writes blinded, shuffled sheets for raters, and the key that is needed to score them."""

import hashlib
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from finetune.display.tables import format_csv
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
from gapsum.io.folder import require_unused_folder
from gapsum.labelled.catalog import short_name
from gapsum.records import encoding_setting, format_location, read_records
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn

# This maps a document's id to its questions, each with its right answer.
Questions = Mapping[str, Sequence[tuple[str, str]]]
# This maps a system's name to its summaries by document id.
_SummariesBySystem = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True, kw_only=True)
class HumanExportSettings(Settings):
    """These are the settings of `gapsum human export`."""

    systems: tuple[str, ...] = setting(
        "runs, or files from `gapsum summarize`; write NAME=PATH to name a system", positional=True, metavar="SYSTEM"
    )
    out: str = setting("a new folder, for the sheets and the key", metavar="DIR")
    task: RaterTask = setting(
        "what raters do: rate from 1 to 5, choose the best and the worst, or answer questions", "rating"
    )
    documents: int = setting("how many documents to sample", 100, minimum=1)
    raters: int = setting("how many raters there are; each gets a sheet", 3, minimum=1, maximum=1000)
    references: bool = setting("show the reference summaries as one more system", True)
    questions: str | None = setting(
        "for --task questions: a file with the columns id, question and answer", None, metavar="FILE"
    )
    encoding: str = encoding_setting()
    seed: int = setting("the random seed for sampling and shuffling", 0, minimum=0)

    def _check_together(self) -> None:
        if (self.task == "questions") != (self.questions is not None):
            raise GapsumError("--task questions and --questions FILE go together. Give both, or neither.")
        system_count = len(self.systems) + (1 if self.references else 0)
        if self.task == "best-worst" and not 2 <= system_count <= len(LETTERS):
            raise GapsumError(f"--task best-worst needs 2 to {len(LETTERS)} systems, the references included.")


def human_export(settings: HumanExportSettings) -> str:
    """Write the study, and return the folder of the sheets, which is all that raters may see."""
    require_unused_folder(settings.out, "empty")
    rows = _read_systems(settings.systems, settings.encoding)
    questions = _read_questions(settings.questions, settings.encoding)
    first_system = next(iter(rows.values()))
    rng = random.Random(settings.seed)

    ids = _shared_ids(rows, questions)
    if len(ids) < settings.documents:
        warn(f"There are only {len(ids):,} documents, and all are taken.")
    ids = rng.sample(ids, min(len(ids), settings.documents))
    documents = {document_id: first_system[document_id].document for document_id in ids}
    summaries = {}
    for system, system_rows in rows.items():
        summaries[system] = {document_id: system_rows[document_id].prediction for document_id in ids}
    if settings.references:
        summaries[REFERENCE] = {document_id: first_system[document_id].references[0] for document_id in ids}
    if questions and settings.raters <= len(summaries):
        warn(
            f"No two raters will read the same summary. To measure their agreement, give --raters {2 * len(summaries)}."
        )

    key = StudyKey(settings.task, list(summaries), items={})
    study_hash = _hash_study(settings, summaries, questions)
    sheets_folder = storage.join(settings.out, SHEETS_FOLDER)
    for rater in range(1, settings.raters + 1):
        lines = []
        for number, item in enumerate(_shuffled_items(key, rater, ids, questions, rng), 1):
            code = f"s{study_hash}-{rater}-{number}"
            key.items[code] = item
            lines.append({"item": code, **_visible_cells(key.task, item, documents[item.document], summaries)})
        storage.write_bytes(storage.join(sheets_folder, f"rater-{rater}.csv"), _csv_sheet(key.task, lines))
        storage.write_bytes(storage.join(sheets_folder, f"rater-{rater}.html"), _html_form(key, rater, lines))
    key.save(settings.out)
    return sheets_folder


def _read_systems(arguments: Sequence[str], encoding: str) -> dict[str, dict[str, PredictionRow]]:
    """Read each system's rows, by system name and document id. A row without an id gets its number."""
    systems: dict[str, dict[str, PredictionRow]] = {}
    for argument in arguments:
        name, path = _split_name_and_path(argument)
        if name in systems or name == REFERENCE:
            raise GapsumError(f"The name '{name}' is taken. Give {path} another, as NAME={path}.")
        rows = systems[name] = {}
        for number, row in enumerate(read_predictions(path, encoding=encoding), 1):
            document_id = row.id or str(number)
            if document_id in rows:
                raise GapsumError(f"{row.where}: the id '{document_id}' occurs twice. Give each row its own.")
            rows[document_id] = row
    return systems


def _split_name_and_path(argument: str) -> tuple[str, str]:
    """Split NAME=PATH. A plain path, even one that has "=" in it, gives the system its short name."""
    name, equals, path = argument.partition("=")
    if not equals or "/" in name or storage.exists(argument):
        return short_name(argument), argument
    return name, path


def _read_questions(path: str | None, encoding: str) -> Questions:
    """Read the file of --questions. Without a file there are no questions."""
    questions: dict[str, list[tuple[str, str]]] = {}
    for record in read_records(path, encoding=encoding) if path else ():
        values = [record.fields.get(name) for name in ("id", "question", "answer")]
        document_id, question, answer = ("" if value is None else str(value).strip() for value in values)
        if not (document_id and question and answer):
            raise GapsumError(
                f"{format_location(record.file, record.line)}: a question needs `id`, `question` and `answer`."
            )
        questions.setdefault(document_id, []).append((question, answer))
    if path and not questions:
        raise GapsumError(f"{path} has no questions.")
    return questions


def _shared_ids(systems: Mapping[str, Mapping[str, PredictionRow]], questions: Questions) -> list[str]:
    """Return the ids of the documents to sample from: those with questions, or else those that every system has.

    Raise if the systems disagree on a document's references, or if raters need documents and there are none.
    """
    first_system, *other_systems = systems.values()
    ids = []
    for document_id in questions if questions else first_system:
        if all(document_id in rows for rows in systems.values()):
            ids.append(document_id)
        elif questions:
            raise GapsumError(f"There is a question on the document '{document_id}', which not every system has.")
    if not ids:
        raise GapsumError("The systems have no document id in common. Summarize the same file with each.")
    if not questions and not any(row.document for row in first_system.values()):
        raise GapsumError(f"{first_system[ids[0]].where}: there is no `document`, and raters must read it.")

    for document_id in ids:
        row = first_system[document_id]
        for other_system in other_systems:
            other_row = other_system[document_id]
            if other_row.references != row.references:
                raise GapsumError(
                    f"{row.where} and {other_row.where} have the same id but different references. "
                    "Summarize the same file with each system."
                )
    return ids


def _hash_study(settings: HumanExportSettings, summaries: _SummariesBySystem, questions: Questions) -> str:
    """Return a short hash that goes into each item's code, so that no sheet is scored with another study's key."""
    content = repr((settings.task, settings.seed, settings.raters, summaries, questions))
    return hashlib.sha256(content.encode()).hexdigest()[:4]


def _shuffled_items(
    key: StudyKey, rater: int, ids: Sequence[str], questions: Questions, rng: random.Random
) -> Iterator[SheetItem]:
    """Yield the rows of one rater's sheet, with the documents and each document's systems in random order."""
    for document_index, document_id in rng.sample(list(enumerate(ids)), len(ids)):
        shuffled_systems = rng.sample(key.systems, len(key.systems))
        if key.task == "rating":
            for system in shuffled_systems:
                yield SheetItem(rater, document_id, [system])
        elif key.task == "best-worst":
            yield SheetItem(rater, document_id, shuffled_systems)
        else:
            # A Latin square gives each rater one summary of a document. With two, the rater would answer from both.
            system = key.systems[(document_index + rater) % len(key.systems)]
            for question, answer in questions[document_id]:
                yield SheetItem(rater, document_id, [system], question, answer)


def _visible_cells(task: RaterTask, item: SheetItem, document: str, summaries: _SummariesBySystem) -> dict[str, str]:
    """Return the texts that a rater reads in one row, by column name."""
    # Each summary is put on one line, since line breaks would tell a model's summary from a reference.
    texts = [" ".join(summaries[system][item.document].split()) for system in item.systems]
    if task == "questions":
        return {"summary": texts[0], "question": item.question}
    if task == "rating":
        return {"document": document, "summary": texts[0]}
    lettered = {f"summary {letter}": text for letter, text in zip(LETTERS, texts, strict=False)}
    return {"document": document, **lettered}


def _csv_sheet(task: RaterTask, lines: Sequence[Mapping[str, str]]) -> bytes:
    """Return a rater's sheet as a CSV file, with empty columns for the answers."""
    header = [*lines[0], *ANSWER_COLUMNS[task]]
    rows = [[line.get(column, "") for column in header] for line in lines]
    # Excel reads the file as UTF-8 only if it has a byte-order mark.
    return format_csv([header, *rows]).encode("utf-8-sig")


def _html_form(key: StudyKey, rater: int, lines: Sequence[Mapping[str, str]]) -> bytes:
    """Return a rater's sheet as a web page, which shows each text once with all its questions or summaries."""
    from finetune.display.pages import render

    text_column = "summary" if key.task == "questions" else "document"
    texts = group_by(lines, lambda line: line[text_column])
    letters = LETTERS[: len(key.systems)]
    page = render("finetune.evaluation.human", "form.html", task=key.task, rater=rater, texts=texts, letters=letters)
    return page.encode()


def _run(settings: HumanExportSettings) -> None:
    sheets_folder = human_export(settings)
    key_file = storage.join(settings.out, KEY_FILE)
    print(redact(f"Give each rater one file from {sheets_folder}, and keep {key_file} from them."))


COMMAND = Command(HumanExportSettings, _run)
