"""Finds the files that a DATASET argument means, on a disk, a store or the hub, and reads their usable examples."""

import difflib
import functools
import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from gapsum.io import storage
from gapsum.io.remote.hub import ask_hub
from gapsum.labelled import xlsum
from gapsum.labelled.catalog import (
    AUTHORS_FILES,
    KNOWN_DATASETS,
    ON_HUB,
    KnownDataset,
    dataset_path,
    find_known_dataset,
)
from gapsum.labelled.native_formats import NATIVE_FILES, native_split_files, restore_text
from gapsum.labelled.rows import FileGroup, InputSettings, LabelledExample, RawRow, RowReader
from gapsum.labelled.split_files import (
    SplitFiles,
    add_parallel_partners,
    choose_split_files,
    format_paths,
    holds_rows,
    read_group,
    relative_path,
    split_of,
    splits_by_name,
)
from gapsum.records import (
    STDIN,
    TOO_LARGE,
    Rejected,
    as_text,
    format_location,
    format_suffix,
    is_http,
    list_files,
    require_possible_path,
)
from gapsum.runtime.errors import GapsumError, MissingInputError

T = TypeVar("T")
# A rule of this type takes files, their folder and their known set, and returns the split that each one's name gives.
SplitNaming = Callable[[Sequence[str], str, KnownDataset | None], dict[str, str | None]]


def find_split_files(dataset: str, settings: InputSettings, name_splits: SplitNaming = splits_by_name) -> SplitFiles:
    """Return the files of each split of `dataset`, and how to read them. No row is read yet."""
    known, path = find_known_dataset(dataset), dataset_path(dataset)
    reader = RowReader(settings, is_known_set=known is not None)
    if path is None:
        assert known is not None
        return _hub_split_files(known, reader)
    if path == STDIN or (os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)):
        raise GapsumError(f"A data set cannot be read from a pipe ({path}). Save it to a file first.")

    named, inside = list_data_files(path)
    files = [*named, *inside]
    is_folder = not named and not _is_pattern(path)
    root = storage.absolute(path) if is_folder else _common_folder(files)
    if subset := _xlsum_subset(known):
        files = xlsum.files_of_subset(subset, files, path)
        root = _common_folder(files) if len(files) < len(named) + len(inside) else root
        archives = [file for file in files if format_suffix(file) == ".tar"]
        if archives and not any(map(holds_rows, files)):
            return _archive_split_files(subset, archives[0], reader)
    if known:
        root, files = _narrow_to_papers_version(known, root, files)
    if native := _find_native_layout(known, path, root, files, is_folder):
        return native

    readable = [file for file in files if holds_rows(file) or file in named]
    if not readable:
        usual = "Use JSON Lines, CSV, TSV, Parquet, xlsx, mail or .src/.tgt."
        remedy = f"It should have {AUTHORS_FILES[known.name]}." if known else usual
        raise MissingInputError(
            f"{path} has no file of labelled rows, only {format_paths(files, root)}. {remedy}", path
        )
    # A single file of the user's is divided whatever its name. One of a known set is the split that it is named as.
    names_count = known is not None or is_folder or _is_pattern(path)
    splits = name_splits(readable, root, known) if names_count else dict.fromkeys(readable)
    return choose_split_files(splits, root, reader)


def list_data_files(path: str) -> tuple[list[str], list[str]]:
    """Return the files that `path` names, with their line-parallel partners, and those inside the folders it names."""
    if not path:
        raise GapsumError("The path of the data is empty. Is a shell variable unset?")
    require_possible_path(path)
    name = path.partition("=")[0]
    looks_like_name = "/" not in name and "." not in name and not glob.has_magic(name)
    if looks_like_name and not storage.exists(path):
        before_colon, _, language = name.lower().partition(":")
        full_names = {known: known for known in KNOWN_DATASETS} | {"xlsum": xlsum.PREFIX + (language or "LANGUAGE")}
        close = difflib.get_close_matches(before_colon, full_names, n=1, cutoff=0.5)
        all_names = ", ".join(full_names.values())
        remedy = f"Did you mean {full_names[close[0]]}?" if close else f"The known sets are {all_names}."
        raise GapsumError(f"{path} does not exist, and '{name}' is not a known data set. {remedy}")
    named, inside = list_files(path)
    if not named and not inside:
        raise MissingInputError(f"No file matches {path}." if _is_pattern(path) else f"{path} has no files.", path)
    return add_parallel_partners(named, _list_folder), inside


def _is_pattern(path: str) -> bool:
    return glob.has_magic(path) and not os.path.exists(path) and not is_http(path)


def _common_folder(files: list[str]) -> str:
    first = files[0].partition("?")[0] if is_http(files[0]) else files[0]  # A URL's query may hold a slash.
    folder = os.path.dirname(first)
    while folder != os.path.dirname(folder) and not all(file.startswith(folder + "/") for file in files):
        folder = os.path.dirname(folder)
    return folder


def _list_folder(folder: str) -> list[str]:
    """Return the paths in a folder, or none if it may not be listed."""
    try:
        return [storage.join(folder, name) for name in storage.list_names(folder or "/")]
    except PermissionError:
        return []


def _narrow_to_papers_version(known: KnownDataset, root: str, files: list[str]) -> tuple[str, list[str]]:
    """Return the folder and files of the paper's version of a set, in a download that has several versions."""
    hub_folders = ON_HUB[known.name].folders if known.name in ON_HUB else []
    versions = ["org_data", "ggw_data/org_data", *(folder for _, folder in hub_folders if folder != "data")]
    for version in versions:
        folder = storage.join(root, version)
        if inside := [file for file in files if file.startswith(folder + "/")]:
            return folder, inside
    return root, files


def _find_native_layout(
    known: KnownDataset | None, path: str, root: str, files: list[str], is_folder: bool
) -> SplitFiles | None:
    """Return how to read the files if they are a known set as its authors distribute it, and otherwise None."""
    if any(_is_top_level_split_table(file, root) for file in files):  # Such tables come before any other layout.
        return None
    for name, pattern in NATIVE_FILES.items():
        native_files = [file for file in files if pattern.fullmatch(file)]
        if not native_files:
            continue
        if known is KNOWN_DATASETS[name]:
            # The lists of the splits may lie beside the folder or the files that were given. AESLC has none.
            beside = [] if name == "aeslc" else _list_folder(os.path.dirname(root) if is_folder else root)
            return native_split_files(name, native_files, [*beside, *files], root)
        if known is None and is_folder and (name == "wikihow" or 2 * len(native_files) > len(files)):
            raise GapsumError(f"{path} looks like the authors' files of {name}. Give it as {name}={path}")
    return None


def _is_top_level_split_table(file: str, root: str) -> bool:
    is_at_top = "/" not in relative_path(file, root)
    return is_at_top and holds_rows(file) and format_suffix(file) != ".txt" and split_of(file, root) is not None


def _xlsum_subset(known: KnownDataset | None) -> str | None:
    return known.name.removeprefix(xlsum.PREFIX) if known and known.name.startswith(xlsum.PREFIX) else None


def _archive_split_files(subset: str, archive: str, reader: RowReader, fetch: Callable[[str], str] = str) -> SplitFiles:
    """Return how to read the splits in an archive of XL-Sum. It is fetched and unpacked when a row is first read."""
    unpack = xlsum.table_unpacker(subset, lambda: fetch(archive))
    groups = [
        FileGroup(split, (archive,), functools.partial(read_group, [table], reader, unpack))
        for table, split in xlsum.table_names(subset).items()
    ]
    return SplitFiles(groups)


# Known sets on the Hugging Face hub. Only data files are fetched: a repository's script is never run.


def _hub_split_files(known: KnownDataset, reader: RowReader) -> SplitFiles:
    """List a set's files on the hub. Each is downloaded, into the hub's own cache, only when it is read."""
    if known.name not in ON_HUB:
        raise GapsumError(f"{known.name} must be downloaded by hand. Get {_manual_download_advice(known)}")
    repository, folders = ON_HUB[known.name]
    for branch, folder in folders:
        names = _ask_hub_for(known, functools.partial(_list_branch, repository, branch))
        download = functools.partial(_download, known, repository, branch)
        if (subset := _xlsum_subset(known)) and (archive := f"{folder}/{xlsum.archive_name(subset)}") in names:
            split_files = _archive_split_files(subset, archive, reader, download)
            split_files.notes.append(f"From {repository} ({branch}, {archive}) on the hub, under CC BY-NC-SA 4.0.")
            return split_files
        files = sorted(name for name in names if name.startswith(folder + "/") and holds_rows(name))
        # The hub's own copy of a large set stops after 5 GB, in a folder such as `partial-train`.
        if subset or not files or any("/partial" in file for file in files):
            continue
        if parquet_files := [file for file in files if file.endswith(".parquet")]:
            files = parquet_files
        split_files = choose_split_files(splits_by_name(files, folder, known), folder, reader, fetch=download)
        split_files.notes.insert(0, f"From {repository} ({branch}, {folder}/) on the hub.")
        return split_files
    raise GapsumError(
        f"{repository} on the Hugging Face hub has no whole copy of {known.name} that can be read without "
        f"running a script. Get {_manual_download_advice(known)}"
    )


def _list_branch(repository: str, branch: str) -> list[str]:
    from huggingface_hub import list_repo_files
    from huggingface_hub.errors import RevisionNotFoundError

    try:
        return list_repo_files(repository, repo_type="dataset", revision=branch)
    except RevisionNotFoundError:
        return []


def _download(known: KnownDataset, repository: str, branch: str, file: str) -> str:
    from huggingface_hub import hf_hub_download

    return _ask_hub_for(known, lambda: str(hf_hub_download(repository, file, repo_type="dataset", revision=branch)))


def _ask_hub_for(known: KnownDataset, action: Callable[[], T]) -> T:
    """Run a request about a known set, with retries, and with a message that says how else to get the set."""
    repository = ON_HUB[known.name].repository
    return ask_hub(
        action,
        f"datasets/{repository}",
        f"{known.name} could not be downloaded from {repository} on the Hugging Face hub",
        f"Check the network and HF_ENDPOINT. Or get {_manual_download_advice(known)}",
    )


def _manual_download_advice(known: KnownDataset) -> str:
    return f"{AUTHORS_FILES[known.name]}; put them in a folder, unpacked, and give it as {known.name}=FOLDER."


# From files to examples


@dataclass
class ReadingNotes:
    """Collects what the user should know about a reading: its columns, and the rows that were odd or left out."""

    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)
    # These two are ordered sets of lines. `choices` is for columns that were chosen among several.
    columns: dict[str, None] = field(default_factory=dict)
    choices: dict[str, None] = field(default_factory=dict)

    def count(self, description: str, row: RawRow | Rejected) -> None:
        """Count a row that fits the description, and remember where the first such row is."""
        self.counts[description] += 1
        self.first_places.setdefault(description, format_location(row.file, row.line))

    def note_columns(self, row: RawRow) -> None:
        """Remember from which columns a row was read."""
        if row.choices:
            self.choices.update(dict.fromkeys(row.choices))
        elif row.summary_column and not row.is_mail:
            line = f"Documents are read from '{row.document_column}', summaries from '{row.summary_column}'."
            self.columns[line] = None

    def lines(self) -> list[str]:
        """Return the lines for the user, except for `choices`."""
        counts = [f"{what}: {count:,} (first: {self.first_places[what]})." for what, count in self.counts.items()]
        return [*self.columns, *counts]


def read_examples(
    groups: Iterable[FileGroup], known: KnownDataset | None, notes: ReadingNotes
) -> Iterator[tuple[str | None, LabelledExample]]:
    """Yield each usable row with its split. Any other row is an error or, in a known set, is counted in `notes`."""
    counts: Counter[str | None] = Counter()
    for group in groups:
        for row in group.read():
            if isinstance(row, Rejected):
                if not _may_be_left_out(row, known):
                    raise row.error()
                cause = row.reason.partition(";")[0]
                notes.count(f"Rows left out ({cause})", row)
                continue
            notes.note_columns(row)
            if not _is_usable(row, known, notes):
                continue
            split = row.split or group.split
            counts[split] += 1
            default_id = f"{split}-{counts[split]}" if split else str(counts[split])
            yield split, _example(row, row.id or default_id, known)


def _may_be_left_out(row: Rejected, known: KnownDataset | None) -> bool:
    """Tell whether a known set drops this row: by its authors' rules, or because the row is too large."""
    if known is None:
        return False
    is_native_file = known.name in NATIVE_FILES and NATIVE_FILES[known.name].fullmatch(row.file)
    return bool(is_native_file) or row.reason == TOO_LARGE


def _is_usable(row: RawRow, known: KnownDataset | None, notes: ReadingNotes) -> bool:
    """Tell whether to keep the row. An incomplete one is counted in `notes`, or is an error in the user's own files."""
    has_document = bool(row.document) and not row.document.isspace()
    if has_document and row.references:
        return True
    if row.is_mail:
        notes.count(f"Messages left out (no {'text of their own' if row.references else 'subject'})", row)
        return False
    if row.summary_column == "prediction":
        notes.count("Rows left out (the prediction is empty, or has a problem)", row)
        return False
    missing = "document" if row.references else "summary"
    is_blank_parallel_line = not has_document and not row.references and row.document_column is None
    if known is None and not is_blank_parallel_line:
        raise GapsumError(
            f"{format_location(row.file, row.line)}: the {missing} is empty. Fill it in, or remove the row."
        )
    # The published sizes and scores of the known sets include their few empty documents. Reddit TIFU's do not.
    if known and known.name != "reddit_tifu" and row.references:
        notes.count("Rows kept with an empty document", row)
        return True
    notes.count(f"Rows left out (the {missing} is empty)", row)
    return False


def _example(row: RawRow, id: str, known: KnownDataset | None) -> LabelledExample:
    if known:
        references = tuple(restore_text(known.name, text) for text in row.references)
        return LabelledExample(id, restore_text(known.name, row.document), references)
    subjects = (row.fields.get(name) for name in ("subject", "subject_line"))
    subject = next((as_text(value, "subject") for value in subjects if isinstance(value, str)), "")
    return LabelledExample(id, row.document, row.references, subject=subject)


def no_rows_error(dataset: str, notes: ReadingNotes) -> GapsumError:
    """Return the error for a data set without a usable row, which says what was left out."""
    return GapsumError(" ".join([f"{dataset} has no row with a document and a summary.", *notes.lines()]))
