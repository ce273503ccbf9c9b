"""Decides from their names which files hold rows, which of them belong together, and to which split."""

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import regex

from gapsum.labelled.catalog import KnownDataset
from gapsum.labelled.rows import SPLITS, FileGroup, RawRow, RowReader
from gapsum.records import COMPRESSED_SUFFIXES, Rejected, is_corpus_file
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
# This is the name of a split and nothing else, such as train.csv or test-00000-of-00002.parquet.
_PLAIN_SPLIT_NAME = re.compile(rf"({'|'.join(_SPLIT_WORDS)})([-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?)?(\.\w+)*", re.IGNORECASE)
# Line-parallel files come in pairs with one stem, such as train.src and train.tgt.
_PARALLEL_NAME = re.compile(
    r"(?P<stem>.*)\.(?:(?P<source>src|source)|tgt|target)(?P<cleaned>\.cleaned)?(?:\.filter)?(?:\.txt)?", re.IGNORECASE
)
# The line-parallel files of Gigaword's authors are treated as if they had these usual names.
_GIGAWORD_NAMES = {
    re.compile(r"(?<![^/])Giga/input\.txt$"): "Giga/test.src",
    re.compile(r"(?<![^/])Giga/task1_ref0\.txt$"): "Giga/test.tgt",
    re.compile(r"(?<![^/])(train|valid|dev|test)\.article(\.filter)?\.txt$"): r"\1.src",
    re.compile(r"(?<![^/])(train|valid|dev|test)\.title(\.filter)?\.txt$"): r"\1.tgt",
}
# This is the file or folder of BillSum's second test set, which the paper does not use.
_CALIFORNIA_TEST = re.compile(r"(?<![a-z])ca_test")
# An .eml file is named by its subject, such as "Test results", and a Maildir's by the time and the host.
_MESSAGE_NAME = re.compile(r".*\.eml|\d{9,}\.[^.]*P\d+[^.]*\..+|.*:2,[a-z]*", re.IGNORECASE)
_WORD = regex.compile(r"[\p{Latin}\p{M}]+")


@dataclass(frozen=True)
class SplitFiles:
    """A data set is read from these groups of files."""

    groups: Sequence[FileGroup]
    # Lines for the user. Their wording is part of the cache key, by which a stopped run finds its prepared set.
    notes: list[str] = field(default_factory=list)


def holds_rows(path: str) -> bool:
    """Tell whether a file in a folder is read: a corpus file, or one of two line-parallel files."""
    return is_corpus_file(path) or _parallel_name(path) is not None


def relative_path(path: str, root: str) -> str:
    """Return the path below `root`, without credentials. For `root` itself, that is its name."""
    path, root = redact(path), redact(root)
    return path.removeprefix(root).lstrip("/") if path != root else os.path.basename(path)


def format_paths(paths: Sequence[str], root: str) -> str:
    """Return the first three paths below `root` and the number of the others, for a message."""
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(relative_path(path, root) for path in paths[:3]) + more


def _without_compression_suffix(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def _usual_name(path: str) -> str:
    """Return the path without a suffix of compression, and with Gigaword's names in their usual form."""
    path = _without_compression_suffix(path)
    if path.endswith(".txt"):
        for pattern, usual in _GIGAWORD_NAMES.items():
            path = pattern.sub(usual, path)
    return path


# Which split a file belongs to


def split_of(path: str, root: str, word: regex.Pattern[str] = _WORD) -> str | None:
    """Return the one split that a file's name or folder names, if any. `word` finds the words in a name."""
    return _single_split(_count_split_words(path, root, word))


def splits_by_name(files: Sequence[str], root: str, known: KnownDataset | None) -> dict[str, str | None]:
    """Return the split of each file of a data set, or None for a file whose name and folder give none."""
    counts = {file: _count_split_words(file, root, _WORD) for file in files}
    if known and known.name == "billsum":
        counts |= {file: Counter() for file in files if _CALIFORNIA_TEST.search(relative_path(file, root))}
    splits = {file: _single_split(count) for file, count in counts.items()}
    if known is None:
        _require_clear_names(splits, root)
    # In blood_test_train.csv and blood_test_test.csv, the word that both have is part of the set's name.
    if nonempty_counts := [count for count in counts.values() if count]:
        shared = functools.reduce(operator.and_, nonempty_counts)
        if all(_single_split(count - shared) for count in nonempty_counts):
            return {file: _single_split(count - shared) for file, count in counts.items()}
    return splits


def _count_split_words(path: str, root: str, word: regex.Pattern[str]) -> Counter[str]:
    """Count how often a file's name names each split. The nearest such folder decides, unless the name is plain."""
    *folders, name = relative_path(_usual_name(path), root).split("/")
    if _MESSAGE_NAME.fullmatch(name):
        name = ""
    by_folder = [_SPLIT_WORDS[folder.lower()] for folder in folders if folder.lower() in _SPLIT_WORDS]
    if by_folder and not _PLAIN_SPLIT_NAME.fullmatch(name):
        return Counter(by_folder[-1:])
    without_camel_case = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return Counter(_SPLIT_WORDS[text] for text in word.findall(without_camel_case) if text in _SPLIT_WORDS)


def _single_split(counts: Counter[str]) -> str | None:
    return next(iter(counts)) if len(counts) == 1 else None


def _require_clear_names(splits: Mapping[str, str | None], root: str) -> None:
    """Refuse to pass files over for one such as blood_test_results.csv, whose split word may name no split."""
    with_split = [file for file, split in splits.items() if split]
    others = [file for file, split in splits.items() if not split]
    has_one_split = len({splits[file] for file in with_split}) == 1
    if others and has_one_split and all(_has_split_word_inside(relative_path(file, root)) for file in with_split):
        raise GapsumError(
            f"{format_paths(with_split, root)} may be the {splits[with_split[0]]} split, and "
            f"{format_paths(others, root)} would then go unread. Rename the file, or put the files into folders named "
            "train and test. One folder named train, with all of them, is divided at random."
        )


def _has_split_word_inside(path: str) -> bool:
    """Tell whether the split's word stands in the middle of the name: not at its end, between dots or as a folder."""
    *folders, name = _usual_name(path).lower().split("/")
    words = _WORD.findall(name.partition(".")[0])
    ends_with_split = bool(words) and words[-1] in _SPLIT_WORDS
    has_inner_dot = "." in os.path.splitext(name)[0]
    return not ends_with_split and not has_inner_dot and _SPLIT_WORDS.keys().isdisjoint(folders)


# Which files belong together


def _parallel_name(path: str) -> re.Match[str] | None:
    return _PARALLEL_NAME.fullmatch(_usual_name(path))


def add_parallel_partners(files: Sequence[str], list_folder: Callable[[str], Iterable[str]]) -> list[str]:
    """Return `files`, and the other half of each that is line-parallel."""
    stems = {name["stem"] for file in files if (name := _parallel_name(file))}
    folders = {os.path.dirname(stem) for stem in stems}
    neighbours = (file for folder in folders for file in list_folder(folder))
    partners = (file for file in neighbours if (name := _parallel_name(file)) and name["stem"] in stems)
    return sorted({*files, *partners})


def group_files(files: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each table alone, and each line-parallel source together with its target, if it has one."""

    def group_key(file: str) -> tuple[bool, str]:
        name = _parallel_name(file)
        return (True, name["stem"]) if name else (False, file)

    groups = group_by(files, group_key)
    return [_source_and_target(group) if is_parallel else tuple(group) for (is_parallel, _), group in groups.items()]


def _source_and_target(files: list[str]) -> tuple[str, ...]:
    """Return the source among line-parallel files with one stem, followed by the target if there is one."""
    names = {file: name for file in files if (name := _parallel_name(file))}
    sources = [file for file in files if names[file]["source"]]
    targets = [file for file in files if file not in sources]
    if cleaned_sources := [file for file in sources if names[file]["cleaned"]]:  # Multi-News has both kinds.
        sources = cleaned_sources
    if not sources:
        raise GapsumError(f"{targets[0]} has summaries, but no .src or .source file of documents is beside it.")
    for side in (sources, targets):
        if len(side) > 1:
            raise _duplicate_error(side[0], side[1])
    return (*sources, *targets)


def _duplicate_error(first: str, second: str) -> GapsumError:
    return GapsumError(f"{first} and {second} look like the same rows twice. Move one of them away.")


def read_group(
    files: Sequence[str], reader: RowReader, fetch: Callable[[str], str] = str
) -> Iterator[RawRow | Rejected]:
    """Return the rows of one result of `group_files`. `fetch` gives a readable path for a file, as by a download."""
    paths = [fetch(file) for file in files]
    return reader.read_parallel(*paths) if _parallel_name(paths[0]) else reader.read_table(paths[0])


# Which files are read


def choose_split_files(
    splits: Mapping[str, str | None], root: str, reader: RowReader, *, fetch: Callable[[str], str] = str
) -> SplitFiles:
    """Return the files to read for a labelled set, given each file's split. `fetch` is as in `read_group`."""
    chosen = _most_plainly_named(splits, root)
    table_by_stem: dict[str, str] = {}
    groups = []
    for files in group_files(chosen):
        first = files[0]
        if _parallel_name(first) is None:
            stem = re.sub(r"\.[A-Za-z]+$", "", _without_compression_suffix(first))
            if table_by_stem.setdefault(stem, first) != first:
                raise _duplicate_error(table_by_stem[stem], first)
        elif len(files) == 1:
            raise GapsumError(f"{first} has documents, but no .tgt or .target file of summaries is beside it.")
        groups.append(FileGroup(splits[first], files, functools.partial(read_group, files, reader, fetch)))

    notes = []
    if len(groups) > 1:
        listings = []
        for split in (*SPLITS, None):
            if paths := [group.files[0] for group in groups if group.split == split]:
                listings.append(f"{split or 'all'}: {format_paths(paths, root)}")
        notes.append(f"Files: {'; '.join(listings)}.")
    if unread := sorted({*splits} - {*chosen}):
        notes.append(f"Not read, since other files are named as the splits: {format_paths(unread, root)}.")
    return SplitFiles(groups, notes)


class _Plainness(NamedTuple):
    """This says how plainly a path names its split."""

    is_at_top: bool  # The file, or the folder of its split, lies directly in the set's folder.
    is_plain: bool  # The file or one of its folders has the name of a split and nothing else.


def _most_plainly_named(splits: Mapping[str, str | None], root: str) -> list[str]:
    """Return all files if none names a split. Otherwise return, for each split, the files that name it most plainly."""
    plainness = {file: _plainness(file, root) for file, split in splits.items() if split}
    if not plainness:
        return list(splits)
    if any(value.is_at_top for value in plainness.values()):
        plainness = {file: value for file, value in plainness.items() if value.is_at_top}
    splits_with_plain_name = {splits[file] for file, value in plainness.items() if value.is_plain}
    return [file for file, value in plainness.items() if value.is_plain or splits[file] not in splits_with_plain_name]


def _plainness(file: str, root: str) -> _Plainness:
    *folders, name = relative_path(_usual_name(file), root).split("/")
    return _Plainness(
        is_at_top=not folders or folders[0].lower() in _SPLIT_WORDS,
        is_plain=bool(_PLAIN_SPLIT_NAME.fullmatch(name)) or any(folder.lower() in _SPLIT_WORDS for folder in folders),
    )
