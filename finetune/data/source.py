"""From a DATASET argument to its rows."""

import difflib
import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from finetune.data.catalog import AUTHORS_FILES, KNOWN, Known, known_of, path_of
from finetune.data.hub import ON_HUB, hub_split_files
from finetune.data.native import MARKS, native_split_files, restored
from finetune.data.rows import ColumnSettings, Labelled, LabelledRow, Part, TableReader
from finetune.data.split_files import (
    SplitFiles,
    holds_rows,
    named,
    relative,
    split_files_of,
    split_of,
    splits_by_name,
    with_partners,
)
from gapsum.io import storage
from gapsum.records import STDIN, TOO_LARGE, Rejected, as_text, format_suffix, is_http, list_files, place
from gapsum.runtime.errors import GapsumError, MissingInputError


def find_split_files(dataset: str, columns: ColumnSettings, rules: int) -> SplitFiles:
    known, path = known_of(dataset), path_of(dataset)
    table = TableReader(columns, lists_are_sentences=known is not None)
    if path is None:
        return hub_split_files(KNOWN[dataset], table)
    if path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
        raise GapsumError(f"A data set cannot be read from a pipe ({path}). Save it to a file first.")
    given, inside = files_of(path)
    files = [*given, *inside]
    is_folder = not given and not _is_pattern(path)
    root = storage.absolute(path) if is_folder else _common_folder(files)
    if known:
        root, files = _narrowed(known, root, files)
    # Tables that are named as splits come before any other layout in the same folder.
    if not any("/" not in relative(file, root) and _is_split_table(file, root) for file in files):
        for name, mark in MARKS.items():
            if not (marked := list(filter(mark.fullmatch, files))):
                continue
            if known is KNOWN[name]:
                above = _siblings(os.path.dirname(root) if is_folder else root) if name != "aeslc" else []
                return native_split_files(name, marked, [*above, *files], root)
            if known is None and is_folder and (name == "wikihow" or 2 * len(marked) > len(files)):
                raise GapsumError(f"{path} looks like the authors' files of {name}. Give it as {name}={path}")
    readable = [file for file in files if holds_rows(file) or file in given]
    if not readable:
        usual = "Use JSON Lines, CSV, TSV, Parquet, xlsx, mail or .src/.tgt."
        remedy = f"It should have {AUTHORS_FILES[known.name]}." if known else usual
        raise MissingInputError(f"{path} has no file of labelled rows, only {named(files, root)}. {remedy}", path)
    # One file of the user's is split whatever its name; one of a known set is the part that it is named as.
    by_name = known is not None or is_folder or _is_pattern(path)
    splits = splits_by_name(readable, root, known, rules) if by_name else dict.fromkeys(readable)
    return split_files_of(splits, root, table)


def files_of(path: str) -> tuple[list[str], list[str]]:
    """The files that `path` names, with their line-parallel partners, and those in the folders that it names."""
    if not path:
        raise GapsumError("The path of the data is empty. Is a shell variable unset?")
    name = path.partition("=")[0]
    if "/" not in name and "." not in name and not glob.has_magic(name) and not storage.exists(path):
        close = difflib.get_close_matches(name.lower(), KNOWN, n=1, cutoff=0.5)
        remedy = f"Did you mean {close[0]}?" if close else f"The known sets are {', '.join(KNOWN)}."
        raise GapsumError(f"{path} does not exist, and '{name}' is not a known data set. {remedy}")
    given, inside = list_files(path)
    if not given and not inside:
        raise MissingInputError(f"No file matches {path}." if _is_pattern(path) else f"{path} has no files.", path)
    return with_partners(given, _siblings), inside


def _is_pattern(path: str) -> bool:
    return glob.has_magic(path) and not os.path.exists(path) and not is_http(path)


def _common_folder(files: list[str]) -> str:
    folder = os.path.dirname(files[0].partition("?")[0] if is_http(files[0]) else files[0])  # A query may hold a /.
    while folder != os.path.dirname(folder) and not all(file.startswith(folder + "/") for file in files):
        folder = os.path.dirname(folder)
    return folder


def _siblings(folder: str) -> list[str]:
    try:
        return [storage.join(folder, name) for name in storage.list_names(folder or "/")]
    except PermissionError:
        return []


def _is_split_table(file: str, root: str) -> bool:
    return holds_rows(file) and format_suffix(file) != ".txt" and split_of(file, root) is not None


def _narrowed(known: Known, root: str, files: list[str]) -> tuple[str, list[str]]:
    """Of a download that has several versions of a set, the folder with the paper's."""
    on_hub = ON_HUB[known.name].folders if known.name in ON_HUB else []
    for folder in ("org_data", "ggw_data/org_data", *(it for _, it in on_hub if it != "data")):
        inner = storage.join(root, folder)
        if inside := [file for file in files if file.startswith(inner + "/")]:
            return inner, inside
    return root, files


@dataclass
class Findings:
    """What reading met: how often, and where first."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    columns: dict[tuple[str, str | None], None] = field(default_factory=dict)
    choices: dict[str, None] = field(default_factory=dict)

    def add(self, what: str, row: LabelledRow | Rejected) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, place(row.file, row.line))

    def notes(self) -> list[str]:
        columns = [
            f"Documents are read from '{document}', summaries from '{summary}'."
            for document, summary in self.columns
            if summary
        ]
        return columns + [f"{what}: {count:,} (first: {self.first[what]})." for what, count in self.counts.items()]


def examples_of(
    parts: Iterable[Part], known: Known | None, findings: Findings
) -> Iterator[tuple[str | None, Labelled]]:
    """Each usable row with its split. Any other is an error, or, in a known set, is counted in `findings`."""
    numbers: Counter[str | None] = Counter()
    for part in parts:
        for row in part.read():
            if isinstance(row, Rejected):
                by_rule = known is not None and known.name in MARKS and MARKS[known.name].fullmatch(row.file)
                if not by_rule and not (known and row.reason == TOO_LARGE):
                    raise row.error()
                findings.add(f"Rows left out ({row.reason.partition(';')[0]})", row)
                continue
            split = row.split or part.split
            if row.choices:
                findings.choices.update(dict.fromkeys(row.choices))
            elif row.columns and not row.is_mail:
                findings.columns[row.columns] = None
            if not _is_usable(row, known, findings):
                continue
            numbers[split] += 1
            id = row.id or (f"{split}-{numbers[split]}" if split else str(numbers[split]))
            if known is None:
                yield split, Labelled(id, row.document, row.references, subject=_subject(row))
            else:
                references = tuple(restored(known.name, text) for text in row.references)
                yield split, Labelled(id, restored(known.name, row.document), references)


def _subject(row: LabelledRow) -> str:
    values = (row.fields.get(name) for name in ("subject", "subject_line"))
    return next((as_text(value, "subject") for value in values if isinstance(value, str)), "")


def _is_usable(row: LabelledRow, known: Known | None, findings: Findings) -> bool:
    has_document = bool(row.document) and not row.document.isspace()
    if has_document and row.references:
        return True
    missing = "document" if row.references else "summary"
    if row.is_mail:
        findings.add(f"Messages left out (no {'text of their own' if row.references else 'subject'})", row)
        return False
    if row.columns and row.columns[1] == "prediction":
        findings.add("Rows left out (the prediction is empty, or has a problem)", row)
        return False
    if known is None and (has_document or row.references or row.columns):
        raise GapsumError(f"{place(row.file, row.line)}: the {missing} is empty. Fill it in, or remove the row.")
    # The published sizes and scores of the sets include their few empty documents; Reddit TIFU's do not.
    kept = known is not None and known.name != "reddit_tifu" and bool(row.references)
    findings.add("Rows kept with an empty document" if kept else f"Rows left out (the {missing} is empty)", row)
    return kept
