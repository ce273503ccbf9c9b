"""Loads labelled data sets. Each is found, split and prepared once, and then read from the cache.

`store` is imported late throughout, since it loads pyarrow.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.data.split import GROUPS_NOTE, FoldAssignment
from finetune.data.split_rules import RULES_BY_VERSION, SplitRules, resolve_split_rules
from gapsum.commands.settings import setting
from gapsum.io import formats, storage
from gapsum.io.remote.retries import with_retries
from gapsum.io.scratch import cache_folder
from gapsum.labelled.catalog import (
    PARTLY_DRAWN,
    KnownDataset,
    dataset_path,
    find_known_dataset,
    short_name,
)
from gapsum.labelled.rows import SPLITS, FileGroup, InputSettings, LabelledExample
from gapsum.labelled.source import ReadingNotes, find_split_files, no_rows_error, read_examples
from gapsum.labelled.split_files import SplitFiles
from gapsum.records import UTF_8
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say, say_once, warn
from gapsum.runtime.seeds import derive_seed, permutation

if TYPE_CHECKING:
    from finetune.data.store import WrittenSplits

__all__ = ["Dataset", "InputSettings", "LabelledExample", "check_dataset", "load_dataset", "sample_indices"]

# This file is written last, and so marks a folder of the cache as prepared.
_RECORD_FILE = "dataset.json"


@dataclass(frozen=True, kw_only=True)
class SplitSettings(InputSettings):
    """Every command that divides a data set has these settings."""

    test_size: float | None = setting(
        "rows to draw for testing if the data has no test split: a share, or from 1 up a number (default: 0.1)",
        None,
        minimum=0,
        topic="Validation and test",
    )
    validation_size: float | None = setting(
        "rows to draw for validation if the data has no such split, as in --test-size (default: 0.1)", None, minimum=0
    )
    split_rules: int | None = setting(
        "how splits are drawn: 2 keeps copies and threads on one side, and 1 draws single rows "
        "(default: 2, or what --out was begun with)",
        None,
        minimum=min(RULES_BY_VERSION),
        maximum=max(RULES_BY_VERSION),
        may_change=True,  # A run's identity has the version that this resolves to.
    )


@dataclass(frozen=True)
class Dataset:
    """A data set is a prepared set of labelled examples, in three splits."""

    name: str
    fingerprint: str  # A digest of the rows of each split, wherever and however they were stored.
    splits: dict[str, Sequence[LabelledExample]]  # Always train, validation and test; any may be empty.
    # Lines for the user, with the counts first. Those that need attention begin with "Warning:".
    notes: tuple[str, ...] = ()
    folder: str = ""  # Its folder in the cache.
    choices: tuple[str, ...] = ()  # A line for the user on each column that was chosen among several.
    drawn: int = 0  # The number of rows that were taken from training for the missing splits.
    split_rules: int = SplitRules.version

    def announce_columns(self) -> None:
        """Tell the user which columns were read, where there was a choice."""
        for note in self.choices:
            say_once(note)


def load_dataset(dataset: str, settings: InputSettings) -> Dataset:
    """Return the data set that a known name, NAME=PATH, a file or a folder means, and prepare it if need be.

    Many processes may call this at once. One prepares the set, and the others wait.
    """
    from finetune.data.store import open_splits

    rules = RULES_BY_VERSION[resolve_split_rules(settings)]
    # The hub is asked for its files only if the set is not prepared.
    split_files = None if dataset_path(dataset) is None else find_split_files(dataset, settings, rules.splits_by_name)
    folder = _cache_folder(dataset, settings, split_files, rules)
    if not _is_prepared(folder):
        with _lock(folder):
            if not _is_prepared(folder):
                if split_files is None:
                    split_files = find_split_files(dataset, settings, rules.splits_by_name)
                _prepare(dataset, split_files, folder, _given_sizes(settings), rules)
    record = formats.DATASET.read(os.path.join(folder, _RECORD_FILE))
    return Dataset(
        name=short_name(dataset),
        fingerprint=record["fingerprint"],
        splits=open_splits(folder),
        notes=tuple(record["notes"]),
        folder=folder,
        choices=tuple(record["choices"]),
        drawn=record["drawn"],
        split_rules=rules.version,
    )


def check_dataset(dataset: str, settings: InputSettings) -> None:
    """Raise if the files cannot be found, or the first row of a split cannot be read. Nothing is written."""
    is_on_hub = dataset_path(dataset) is None
    if is_on_hub and os.path.exists(dataset):
        warn(f"{dataset} means the set on the Hugging Face hub. For the one here, write {dataset}=./{dataset}")
    rules = RULES_BY_VERSION[resolve_split_rules(settings)]
    split_files = None if is_on_hub else find_split_files(dataset, settings, rules.splits_by_name)
    if _is_prepared(_cache_folder(dataset, settings, split_files, rules)):
        return
    if split_files is None:
        # The hub's files are only listed, since reading downloads them.
        find_split_files(dataset, settings, rules.splits_by_name)
        return

    def first_example(groups: Sequence[FileGroup], notes: ReadingNotes) -> object:
        return next(read_examples(groups, find_known_dataset(dataset), notes), None)

    first_group_by_split = {group.split: group for group in reversed(split_files.groups)}
    first_examples = [first_example([group], ReadingNotes()) for group in first_group_by_split.values()]
    notes = ReadingNotes()
    if not any(first_examples) and not first_example(split_files.groups, notes):
        raise no_rows_error(dataset, notes)


def fetch_dataset(dataset: str, settings: InputSettings) -> None:
    """Download and prepare the data set now if it comes from the hub."""
    if dataset_path(dataset) is None:
        load_dataset(dataset, settings)


def read_test_split(dataset: str, settings: InputSettings) -> Iterator[LabelledExample]:
    """Yield the test examples of a known set, without downloading its training split where that can be avoided."""
    rules = RULES_BY_VERSION[resolve_split_rules(settings)]
    if dataset_path(dataset) is None and not _is_prepared(_cache_folder(dataset, settings, None, rules)):
        groups = find_split_files(dataset, settings, rules.splits_by_name).groups
        test_files = [group for group in groups if group.split == "test"]
        if test_files:
            notes = ReadingNotes()
            yield from (example for _, example in read_examples(test_files, find_known_dataset(dataset), notes))
            for note in [*notes.choices, *notes.lines()]:
                say(note)
            return
    loaded = load_dataset(dataset, settings)
    if not loaded.splits["test"]:
        raise GapsumError(f"{dataset} has no test split. Name the file that you want read.")
    for note in loaded.notes:
        say(note)
    loaded.announce_columns()
    yield from loaded.splits["test"]


def sample_indices(size: int, count: int | None, seed: int) -> Sequence[int]:
    """Return `count` of the indices below `size`, or all for None. With one seed, a larger subset holds a smaller."""
    if count is None:
        return range(size)
    return permutation(size, derive_seed("subset", seed))[:count].tolist()


# Cross-validation, in which each row is tested once, by a model that has not seen it


def fold_dataset(dataset: Dataset, folds: int, fold: int | None) -> Dataset:
    """Return the data set of one fold, made from the rows of all splits: it is tested, and the others trained on.

    Without a `fold`, every row is trained on, and every row is also tested, by the models of the folds.
    """
    rows = _all_rows(dataset.folder)
    numbers, warnings = _assign_folds(dataset.folder, dataset.split_rules, folds)
    train = [row for row, number in zip(rows, numbers, strict=True) if number != fold]
    test = [row for row, number in zip(rows, numbers, strict=True) if number == fold or not fold]
    notes = [f"{dataset.name}: {len(rows):,} examples in {folds:,} folds."]
    if not fold or fold == 1:  # The other notes are said once for all folds, less those about the three splits.
        notes += [note for note in dataset.notes[1:] if not note.startswith(("Warning:", GROUPS_NOTE))]
        notes += warnings
    splits: dict[str, Sequence[LabelledExample]] = {"train": train, "validation": [], "test": test}
    return dataclasses.replace(dataset, splits=splits, notes=tuple(notes), drawn=len(rows) - len(train))


def fold_numbers(dataset: Dataset, folds: int) -> list[int]:
    """Return the fold of each row, counted from 1. Copies and threads share a fold."""
    return _assign_folds(dataset.folder, dataset.split_rules, folds).numbers


@functools.lru_cache(maxsize=8)  # A prepared set never changes.
def _assign_folds(folder: str, split_rules: int, folds: int) -> FoldAssignment:
    return RULES_BY_VERSION[split_rules].assign_folds(_all_rows(folder), folds)


def _all_rows(folder: str) -> list[LabelledExample]:
    """Return the rows of all splits of a prepared set, in the order of its files."""
    from finetune.data.store import open_splits

    return sorted(itertools.chain(*open_splits(folder).values()), key=lambda example: example.row or 0)


# The cache


def _given_sizes(settings: InputSettings) -> dict[str, float]:
    """Return the values of `--validation-size` and `--test-size` that were given, by split."""
    if not isinstance(settings, SplitSettings):
        return {}
    sizes = {"validation": settings.validation_size, "test": settings.test_size}
    return {split: size for split, size in sizes.items() if size is not None}


def _cache_folder(dataset: str, settings: InputSettings, split_files: SplitFiles | None, rules: SplitRules) -> str:
    """Return the set's folder in the cache, whose name is a digest of all that decides the rows.

    A set from the hub has no `split_files` and is known by its name, so it needs no network once it is prepared.
    A setting at its default adds nothing to the digest, so that a stopped run finds the folder that it began with.
    """
    known = find_known_dataset(dataset)
    key = hashlib.sha256()

    def add(value: object) -> None:
        key.update(repr(value).encode())

    add((formats.DATASET.version, known.name if known else None, settings.document_field, settings.summary_field))
    if split_files is not None:
        add((rules.files_cache_key, split_files.notes))
        for group in split_files.groups:
            for file in group.files:
                add((group.split, file, _file_stamp(file)))
    if sizes := _given_sizes(settings):
        add(sizes)
    if split_files is not None or dataset in PARTLY_DRAWN:
        key.update(rules.drawing_cache_key)
    if known is None and settings.encoding != UTF_8:
        add(settings.encoding)
    return cache_folder("datasets", f"{short_name(dataset)[:40]}-{key.hexdigest()[:20]}")


def _file_stamp(file: str) -> Any:
    """Return a value that changes when the file does."""
    with storage.reading_errors(file):
        if storage.is_remote(file):
            store, inner = storage.filesystem(file)
            return with_retries(lambda: store.ukey(inner), file)
        status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # Copying can keep mtime, but not ctime.


def _is_prepared(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _RECORD_FILE))


@contextlib.contextmanager
def _lock(folder: str) -> Iterator[None]:
    """Hold the lock of a folder in the cache. The system frees it if this process dies."""
    import filelock

    lock = filelock.FileLock(folder + ".lock", mode=0o600)
    try:
        os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise GapsumError(
            f"Cannot write the cache {os.path.dirname(folder)} ({error.strerror}). Set GAPSUM_CACHE to another folder."
        ) from error
    try:
        yield
    finally:
        lock.release()


def _prepare(dataset: str, split_files: SplitFiles, folder: str, sizes: dict[str, float], rules: SplitRules) -> None:
    """Read all rows into `folder`, draw the missing splits, and write the record with the notes for the user."""
    from finetune.data.store import write_splits

    known, reading_notes = find_known_dataset(dataset), ReadingNotes()

    def examples() -> Iterator[tuple[str | None, LabelledExample]]:
        count = 0
        with Progress(f"Preparing {short_name(dataset)}", None, "rows") as progress:
            for count, example in enumerate(read_examples(split_files.groups, known, reading_notes), 1):
                if count % 256 == 0:
                    progress.update(count)
                yield example
        if not count:
            raise no_rows_error(dataset, reading_notes)

    storage.remove_partial_files(folder)
    written = write_splits(folder, examples(), sizes, rules)
    record = {
        **formats.DATASET.header,
        "dataset": dataset,
        "choices": list(reading_notes.choices),
        "drawn": sum(written.sizes[split] for split in written.drawn),
        "fingerprint": written.fingerprint,
        "notes": [
            _describe_sizes(dataset, written, has_given_sizes=bool(sizes)),
            *split_files.notes,
            *reading_notes.lines(),
            *written.notes,
            *_warnings_about_scores(known, written),
        ],
    }
    storage.write_json(os.path.join(folder, _RECORD_FILE), record)


def _describe_sizes(dataset: str, written: "WrittenSplits", has_given_sizes: bool) -> str:
    train, validation, test = (written.sizes[split] for split in SPLITS)
    line = f"{short_name(dataset)}: {train:,} training, {validation:,} validation and {test:,} test examples."
    if not written.drawn:
        return line
    if has_given_sizes or any(note.startswith("Warning:") for note in written.notes):  # The shares are not tenths.
        return f"{line} The rows were drawn with a fixed seed."
    if len(written.drawn) == 2:
        return f"{line} The rows were split 80/10/10 with a fixed seed."
    return f"{line} The {written.drawn[0]} part is a tenth of the training rows, drawn with a fixed seed."


def _warnings_about_scores(known: KnownDataset | None, written: "WrittenSplits") -> Iterator[str]:
    for split, ids in written.seen_in_training.items():
        if ids:
            yield (
                f"Warning: {len(ids):,} of the {written.sizes[split]:,} {split} documents also occur in training "
                f"(such as {', '.join(ids[:3])}), which flatters the {split} scores."
            )
    if known and known.sizes and known.sizes != tuple(written.sizes[split] for split in SPLITS):
        sizes = " / ".join(f"{size:,}" for size in known.sizes)
        yield f"Warning: the published scores are for {sizes} examples, and may not compare with scores on these."
