"""Labelled data sets: found, split and prepared once, then read from a cache."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from finetune.data.catalog import KNOWN, PARTLY_DRAWN, Known, known_of, path_of, short_name
from finetune.data.rows import SPLITS, ColumnSettings, Labelled
from finetune.data.source import Findings, examples_of, find_split_files
from finetune.data.split import permutation
from finetune.data.split_files import SplitFiles
from finetune.data.split_rules import split_rules_of
from gapsum.commands.settings import setting
from gapsum.io import formats, storage
from gapsum.io.retries import retrying
from gapsum.io.scratch import cache_folder
from gapsum.records import READING
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, say, say_once, warn
from gapsum.runtime.seeds import derived_seed

if TYPE_CHECKING:
    from finetune.data.store import WrittenSplits

__all__ = ["ColumnSettings", "Dataset", "Labelled", "check_dataset", "load_dataset", "subset"]

_RECORD = "dataset.json"


@dataclass(frozen=True, kw_only=True)
class SplitSettings(ColumnSettings):
    """The settings of every command that divides a data set."""

    test_size: float | None = setting(
        "the share, or from 1 up the number, of rows for testing in a set without a test split (default: 0.1)",
        None,
        minimum=0,
        topic="Validation and test",
    )
    validation_size: float | None = setting("the same for validation (default: 0.1)", None, minimum=0)
    split_rules: int | None = setting(
        "2 keeps copies and threads on one side; 1 draws single rows (default: 2, or what --out was begun with)",
        None,
        minimum=formats.FIRST_SPLIT_RULES,
        maximum=formats.SPLIT_RULES,
        may_change=True,  # A run's identity has the version that this resolves to.
    )


def _given_sizes(settings: ColumnSettings) -> dict[str, float]:
    sizes = {split: getattr(settings, f"{split}_size", None) for split in SPLITS[1:]}
    return {split: size for split, size in sizes.items() if size is not None}


@dataclass(frozen=True)
class Dataset:
    """A prepared set of labelled examples."""

    name: str
    fingerprint: str  # Of the rows of each split, wherever and however they were stored.
    splits: dict[str, Sequence[Labelled]]  # Always train, validation and test; any may be empty.
    # Lines for the user: the counts first. Those that need attention begin with "Warning:".
    notes: tuple[str, ...] = ()
    folder: str = ""  # In the cache.
    choices: tuple[str, ...] = ()
    drawn: int = 0  # Rows that were taken from training for the splits that it lacked.
    split_rules: int = formats.SPLIT_RULES

    def name_columns(self) -> None:
        """Say which columns were read, where there was a choice."""
        for note in self.choices:
            say_once(note)


def subset(size: int, count: int | None, seed: int) -> Sequence[int]:
    """The first `count` of a seeded order of `size` indices, so a larger subset holds a smaller. None is all."""
    return range(size) if count is None else permutation(size, derived_seed("subset", seed))[:count].tolist()


def check_dataset(dataset: str, columns: ColumnSettings) -> None:
    """Finds the files and reads the first row of each split. Writes nothing."""
    on_hub = path_of(dataset) is None
    if on_hub and os.path.exists(dataset):
        warn(f"{dataset} means the set on the Hugging Face hub. For the one here, write {dataset}=./{dataset}")
    rules = split_rules_of(columns)
    split_files = None if on_hub else find_split_files(dataset, columns, rules)
    if _is_prepared(_cache_folder(dataset, columns, split_files, rules)):
        return
    if split_files is None:
        find_split_files(dataset, columns, rules)
        return
    findings = Findings()
    first_parts = {part.split: part for part in reversed(split_files.parts)}.values()
    found = [next(examples_of([part], known_of(dataset), findings), None) for part in first_parts]
    if not any(found) and next(examples_of(split_files.parts, known_of(dataset), findings := Findings()), None) is None:
        raise _no_rows(dataset, findings)


def load_dataset(dataset: str, columns: ColumnSettings) -> Dataset:
    """`dataset` is a known name, NAME=PATH, a file or a folder. Many processes may call this at once."""
    from finetune.data.store import open_splits

    rules = split_rules_of(columns)
    split_files = None if path_of(dataset) is None else find_split_files(dataset, columns, rules)
    folder = _cache_folder(dataset, columns, split_files, rules)
    if not _is_prepared(folder):
        with _locked(folder):
            if not _is_prepared(folder):
                split_files = split_files or find_split_files(dataset, columns, rules)
                _prepare(dataset, split_files, folder, _given_sizes(columns), rules)
    record = storage.read_json(os.path.join(folder, _RECORD))
    notes, choices = tuple(record["notes"]), tuple(record.get("choices", ()))
    name, drawn = short_name(dataset), record.get("drawn", 0)
    return Dataset(name, record["fingerprint"], open_splits(folder), notes, folder, choices, drawn, rules)


def fetch_dataset(dataset: str, columns: ColumnSettings) -> None:
    """Download it now if it is one of the hub's."""
    if dataset in KNOWN:
        load_dataset(dataset, columns)


def read_test_split(dataset: str, columns: ColumnSettings) -> Iterator[Labelled]:
    rules = split_rules_of(columns)
    if path_of(dataset) is None and not _is_prepared(_cache_folder(dataset, columns, None, rules)):
        parts = [part for part in find_split_files(dataset, columns, rules).parts if part.split == "test"]
        if parts:  # Spare the download of the training part.
            findings = Findings()
            yield from (example for _, example in examples_of(parts, known_of(dataset), findings))
            for note in [*findings.choices, *findings.notes()]:
                say(note)
            return
    loaded = load_dataset(dataset, columns)
    if not loaded.splits["test"]:
        raise GapsumError(f"{dataset} has no test split. Name the file that you want read.")
    for note in loaded.notes:
        say(note)
    loaded.name_columns()
    yield from loaded.splits["test"]


def _cache_folder(dataset: str, columns: ColumnSettings, split_files: SplitFiles | None, rules: int) -> str:
    """Named by all that decides the rows. A hub set is known by name, so it needs no network once it is here."""
    known = known_of(dataset)
    key = hashlib.sha256(
        repr((formats.DATASET.version, known and known.name, columns.document_field, columns.summary_field)).encode()
    )
    if split_files is not None:
        # Work that keeps the first split also finds the rows that it began with, however mail is read today.
        reading = formats.READING_OF_FIRST_SPLITS if rules == formats.FIRST_SPLIT_RULES else READING
        key.update(repr((reading, split_files.notes)).encode())
        for part in split_files.parts:
            for file in part.files:
                key.update(repr((part.split, file, _stamp(file))).encode())
    if sizes := _given_sizes(columns):
        key.update(repr(sizes).encode())
    if rules != formats.FIRST_SPLIT_RULES and (split_files is not None or dataset in PARTLY_DRAWN):
        key.update(repr(rules).encode())
    return cache_folder("datasets", f"{short_name(dataset)[:40]}-{key.hexdigest()[:20]}")


def _stamp(file: str) -> Any:
    """A value that changes when the file does."""
    with storage.reading_errors(file):
        if storage.is_remote(file):
            store, inner = storage.filesystem(file)
            return retrying(lambda: store.ukey(inner), file)
        status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # Copying can keep mtime, but not ctime.


def _is_prepared(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _RECORD))


@contextlib.contextmanager
def _locked(folder: str) -> Iterator[None]:
    """The system frees the lock when its holder dies."""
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


def _prepare(dataset: str, split_files: SplitFiles, folder: str, sizes: dict[str, float], rules: int) -> None:
    from finetune.data.store import write_splits

    known, findings = known_of(dataset), Findings()

    def examples() -> Iterator[tuple[str | None, Labelled]]:
        count = 0
        with Progress(f"Preparing {short_name(dataset)}", None, "rows") as progress:
            for count, example in enumerate(examples_of(split_files.parts, known, findings), 1):
                if count % 256 == 0:
                    progress.update(count)
                yield example
        if not count:
            raise _no_rows(dataset, findings)

    storage.remove_partial_files(folder)
    written = write_splits(folder, examples(), sizes, rules)
    lines = [_counts(dataset, written, bool(sizes)), *split_files.notes, *findings.notes(), *written.notes]
    lines += _warnings(known, written)
    record = {**formats.DATASET.header, "dataset": dataset, "choices": list(findings.choices)}
    record["drawn"] = sum(written.sizes[split] for split in written.drawn)
    storage.write_json(os.path.join(folder, _RECORD), record | {"fingerprint": written.fingerprint, "notes": lines})


def _no_rows(dataset: str, findings: Findings) -> GapsumError:
    return GapsumError(" ".join([f"{dataset} has no row with a document and a summary.", *findings.notes()]))


def _counts(dataset: str, written: "WrittenSplits", is_sized: bool) -> str:
    line = "{}: {:,} training, {:,} validation and {:,} test examples.".format(
        short_name(dataset), *written.sizes.values()
    )
    if is_sized or any(note.startswith("Warning:") for note in written.notes):
        return line + " The rows were drawn with a fixed seed." * bool(written.drawn)
    if len(written.drawn) == 2:
        return f"{line} The rows were split 80/10/10 with a fixed seed."
    if written.drawn:
        return f"{line} The {written.drawn[0]} part is a tenth of the training rows, drawn with a fixed seed."
    return line


def _warnings(known: Known | None, written: "WrittenSplits") -> Iterator[str]:
    for split, ids in written.seen_in_training.items():
        if ids:
            yield (
                f"Warning: {len(ids):,} of the {written.sizes[split]:,} {split} documents also occur in training "
                f"(such as {', '.join(ids[:3])}), which flatters the {split} scores."
            )
    if known and known.sizes and known.sizes != tuple(written.sizes[split] for split in SPLITS):
        sizes = " / ".join(f"{size:,}" for size in known.sizes)
        yield f"Warning: the published scores are for {sizes} examples, and may not compare with scores on these."
