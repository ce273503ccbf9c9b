"""Decides from their names which files hold rows, which belong together, and to which split."""

import functools
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import regex

from finetune.data.catalog import Known
from finetune.data.rows import SPLITS, LabelledRow, Part, TableReader, read_parallel
from gapsum.io.formats import FIRST_SPLIT_RULES, SPLIT_RULES
from gapsum.records import COMPRESSED_SUFFIXES, Rejected, is_corpus_file
from gapsum.runtime.batching import grouped
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_PLAIN_NAME = re.compile(rf"({'|'.join(_SPLIT_WORDS)})([-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?)?(\.\w+)*", re.IGNORECASE)
_SIDE = re.compile(
    r"(?P<stem>.*)\.(?:(?P<source>src|source)|tgt|target)(?P<cleaned>\.cleaned)?(?:\.filter)?(?:\.txt)?", re.IGNORECASE
)
# The line-parallel files of Gigaword's authors, each with the usual form of its name.
_GIGAWORD_NAMES = {
    re.compile(r"(?<![^/])Giga/input\.txt$"): "Giga/test.src",
    re.compile(r"(?<![^/])Giga/task1_ref0\.txt$"): "Giga/test.tgt",
    re.compile(r"(?<![^/])(train|valid|dev|test)\.article(\.filter)?\.txt$"): r"\1.src",
    re.compile(r"(?<![^/])(train|valid|dev|test)\.title(\.filter)?\.txt$"): r"\1.tgt",
}
# BillSum's second test set, which the paper does not use: a file or a folder.
_CALIFORNIA_TEST = re.compile(r"(?<![a-z])ca_test")
# An .eml file is named by its subject, such as "Test results", and a Maildir's by the time and the host.
_MESSAGE_NAME = re.compile(r".*\.eml|\d{9,}\.[^.]*P\d+[^.]*\..+|.*:2,[a-z]*", re.IGNORECASE)
_WORD = regex.compile(r"[\p{Latin}\p{M}]+")
_ASCII_WORD = regex.compile("[a-z]+")


@dataclass(frozen=True)
class SplitFiles:
    parts: Sequence[Part]
    notes: list[str] = field(default_factory=list)


def _uncompressed(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def _usual_name(path: str) -> str:
    path = _uncompressed(path)
    if path.endswith(".txt"):
        for name, usual in _GIGAWORD_NAMES.items():
            path = name.sub(usual, path)
    return path


def _side(path: str) -> re.Match[str] | None:
    return _SIDE.fullmatch(_usual_name(path))


def holds_rows(path: str) -> bool:
    return is_corpus_file(path) or _side(path) is not None


def relative(path: str, root: str) -> str:
    path, root = redacted(path), redacted(root)
    return path.removeprefix(root).lstrip("/") if path != root else os.path.basename(path)


def named(paths: Sequence[str], root: str) -> str:
    more = f" and {len(paths) - 3:,} more" if len(paths) > 3 else ""
    return ", ".join(relative(path, root) for path in paths[:3]) + more


def split_of(path: str, root: str) -> str | None:
    """The split that the file's name gives, or else the name of the nearest folder below `root`."""
    return _only(_splits_named(path, root, _WORD))


def splits_by_name(
    files: Sequence[str], root: str, known: Known | None, rules: int = SPLIT_RULES
) -> dict[str, str | None]:
    """Return the split that each file's name or folder gives, if it gives one."""
    if rules == FIRST_SPLIT_RULES:
        return {
            file: None if "ca_test" in file.removeprefix(root) else _only(_splits_named(file, root, _ASCII_WORD))
            for file in files
        }
    found = {file: _splits_named(file, root, _WORD) for file in files}
    if known and known.name == "billsum":
        found |= {file: Counter() for file in files if _CALIFORNIA_TEST.search(relative(file, root))}
    if known is None:
        _require_clear_names({file: _only(splits) for file, splits in found.items()}, root)
    # In blood_test_train.csv and blood_test_test.csv, the word that both have is part of the set's name.
    if naming := [splits for splits in found.values() if splits]:
        shared = functools.reduce(operator.and_, naming)
        if all(_only(splits - shared) for splits in naming):
            return {file: _only(splits - shared) for file, splits in found.items()}
    return {file: _only(splits) for file, splits in found.items()}


def _require_clear_names(splits: Mapping[str, str | None], root: str) -> None:
    """Refuse to pass files over for one such as blood_test_results.csv, whose split word may be no split."""
    naming = [file for file, split in splits.items() if split]
    others = [file for file, split in splits.items() if not split]
    names_one_split = len({splits[file] for file in naming}) == 1
    if others and names_one_split and all(_has_split_word_inside(relative(file, root)) for file in naming):
        raise GapsumError(
            f"{named(naming, root)} may be the {splits[naming[0]]} split, and {named(others, root)} would then go "
            "unread. Rename the file, or put the files into folders named train and test. One folder named train, "
            "with all of them, is divided at random."
        )


def _has_split_word_inside(path: str) -> bool:
    *folders, name = _usual_name(path).lower().split("/")
    last_word = (_WORD.findall(name.partition(".")[0]) or [""])[-1]
    return last_word not in _SPLIT_WORDS and "." not in os.path.splitext(name)[0] and not _SPLIT_WORDS.keys() & folders


def _splits_named(path: str, root: str, word: regex.Pattern[str]) -> Counter[str]:
    """Count the words that name a split. Unless the file's name is plainly a split's, its folder decides."""
    *folders, name = relative(_usual_name(path), root).split("/")
    if _MESSAGE_NAME.fullmatch(name):
        name = ""
    by_folder = [_SPLIT_WORDS[folder.lower()] for folder in folders if folder.lower() in _SPLIT_WORDS]
    if by_folder and not _PLAIN_NAME.fullmatch(name):
        return Counter(by_folder[-1:])
    found = word.findall(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return Counter(_SPLIT_WORDS[text] for text in found if text in _SPLIT_WORDS)


def _only(splits: Counter[str]) -> str | None:
    return next(iter(splits)) if len(splits) == 1 else None


def with_partners(files: Sequence[str], siblings: Callable[[str], Iterable[str]]) -> list[str]:
    """`files`, and the other half of each that is line-parallel."""
    stems = {side["stem"] for file in files if (side := _side(file))}
    near = (file for folder in {os.path.dirname(stem) for stem in stems} for file in siblings(folder))
    return sorted({*files, *(file for file in near if (side := _side(file)) and side["stem"] in stems)})


def file_groups(files: Sequence[str]) -> list[tuple[str, ...]]:
    """Each table alone; each line-parallel source with its target, if it has one."""
    groups = grouped(files, lambda file: side["stem"] + "\0" if (side := _side(file)) else file)
    return [_paired(group) if key.endswith("\0") else tuple(group) for key, group in groups.items()]


def _paired(files: list[str]) -> tuple[str, ...]:
    sides = {file: side for file in files if (side := _side(file))}
    sources = [file for file in files if sides[file]["source"]]
    targets = [file for file in files if file not in sources]
    sources = [file for file in sources if sides[file]["cleaned"]] or sources  # Multi-News has both.
    if not sources:
        raise GapsumError(f"{targets[0]} has summaries, but no .src or .source file of documents is beside it.")
    for same in (sources, targets):
        if len(same) > 1:
            raise _twice(*same[:2])
    return (*sources, *targets)


def _twice(first: str, second: str) -> GapsumError:
    return GapsumError(f"{first} and {second} look like the same rows twice. Move one of them away.")


def read_group(files: tuple[str, ...], table: TableReader) -> Iterator[LabelledRow | Rejected]:
    if _side(files[0]) is None:
        return table(files[0])
    return read_parallel(files[0], files[1] if files[1:] else None)


def split_files_of(
    splits: Mapping[str, str | None], root: str, table: TableReader, *, fetch: Callable[[str], str] = str
) -> SplitFiles:
    """The parts of a labelled set, from each file's split. `fetch` makes a file readable."""
    chosen = _chosen(splits, root)
    stems: dict[str, str] = {}
    parts = []
    for group in file_groups(chosen):
        first = group[0]
        if _side(first) is None:
            stem = re.sub(r"\.[A-Za-z]+$", "", _uncompressed(first))
            if stems.setdefault(stem, first) != first:
                raise _twice(stems[stem], first)
        elif len(group) == 1:
            raise GapsumError(f"{first} has documents, but no .tgt or .target file of summaries is beside it.")
        parts.append(Part(splits[first], group, functools.partial(_read, group, table, fetch)))
    notes = []
    if len(parts) > 1:
        by_split = {split: [part.files[0] for part in parts if part.split == split] for split in (*SPLITS, None)}
        notes += ["Files: " + "; ".join(f"{s or 'all'}: {named(f, root)}" for s, f in by_split.items() if f) + "."]
    if others := sorted({*splits} - {*chosen}):
        notes.append(f"Not read, since other files are named as the splits: {named(others, root)}.")
    return SplitFiles(parts, notes)


def _read(group: tuple[str, ...], table: TableReader, fetch: Callable[[str], str]) -> Iterator[LabelledRow | Rejected]:
    return read_group(tuple(map(fetch, group)), table)


def _chosen(splits: Mapping[str, str | None], root: str) -> list[str]:
    """All files if none names a split. Otherwise, for each split, the files that name it most plainly."""
    if not any(splits.values()):
        return list(splits)

    def plainness(file: str) -> tuple[bool, bool]:
        names = relative(_usual_name(file), root).split("/")
        at_top = len(names) == 1 or names[0].lower() in _SPLIT_WORDS
        return at_top, bool(_PLAIN_NAME.fullmatch(names[-1])) or any(it.lower() in _SPLIT_WORDS for it in names[:-1])

    ranks = {file: plainness(file) for file, split in splits.items() if split}
    at_top = max(ranks.values())[0]
    best = {split: max((ranks[file] for file in ranks if splits[file] == split), default=None) for split in SPLITS}
    return [file for file, rank in ranks.items() if rank == best[str(splits[file])] and rank[0] == at_top]
