"""A sweep's folder, and its `sweep.json`: every cell that any command has asked of it."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gapsum.io import formats, storage
from gapsum.runtime.credentials import redacted, redacted_values

FILE = "sweep.json"


@dataclass(frozen=True)
class Cell:
    """One run of `gapsum finetune`."""

    # The labels that `SweepFolder.label` gave.
    dataset: str
    model: str
    # None is the whole training set.
    examples: int | None
    # None where nothing is trained.
    seed: int | None
    grid: Mapping[str, Any]
    # The other settings that decide the result. All cells of a curve agree on them.
    shared: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The run's folder, inside the sweep's."""
        parts = [f"examples-{'all' if self.examples is None else self.examples}"]
        parts += [f"{name}-{file_name(str(value))}".replace("_", "-") for name, value in sorted(self.grid.items())]
        parts += [] if self.seed is None else [f"seed-{self.seed}"]
        return f"{file_name(self.dataset)}/{file_name(self.model)}/{'_'.join(parts)}"


def file_name(text: str) -> str:
    """`text` if it is safe in a path; otherwise what is safe of it, and a hash to keep different texts apart."""
    text = redacted(text)
    safe = re.sub(r"[^\w.-]+", "-", text)[:40].strip(".-")
    if safe == text:
        return text
    return f"{safe}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:6]}".lstrip("-")


def grid_text(grid: Mapping[str, Any]) -> str:
    return redacted(" ".join(f"{name.replace('_', '-')}={value}" for name, value in sorted(grid.items())))


class SweepFolder:
    def __init__(self, path: str) -> None:
        self.path = storage.absolute(path)
        self._file = storage.join(self.path, FILE)
        self.exists = storage.exists(self._file)
        stored = redacted_values(formats.SWEEP.read(self._file)) if self.exists else {}
        # Where each label's data set or model comes from.
        self.datasets: dict[str, str] = stored.get("datasets", {})
        self.models: dict[str, str] = stored.get("models", {})
        self.cells = {name: formats.SWEEP_CELL.load(Cell, cell) for name, cell in stored.get("cells", {}).items()}
        self.failures: dict[str, str] = {name: redacted(cause) for name, cause in stored.get("failures", {}).items()}
        # The tables and the report show every cell finished.
        self.complete: bool = stored.get("complete", False)

    @staticmethod
    def label(sources: dict[str, str], source: str, short: str) -> str:
        """The label of `source` among `sources`. One that is given stays, so that later commands find its cells."""
        for label, known in sources.items():
            if known == source:
                return label
        # A stored URL is redacted. It is matched once, since two that differ in their tokens alone may be two files.
        for label, known in sources.items():
            if known == redacted(source):
                sources[label] = source
                return label
        taken = {label.casefold() for label in sources}  # Some file systems ignore case.
        labels = (short, *(f"{short}-{number}" for number in range(2, len(sources) + 2)))
        label = next(label for label in labels if label.casefold() not in taken)
        sources[label] = source
        return label

    def folder_of(self, cell: Cell) -> str:
        return storage.join(self.path, cell.name)

    def note_outcome(self, name: str, cause: str | None) -> None:
        self.failures.pop(name, None)
        if cause is not None:
            self.failures[name] = cause
        self.save()

    def save(self) -> None:
        cells = {name: formats.SWEEP_CELL.dump(cell) for name, cell in self.cells.items()}
        storage.write_json(self._file, formats.SWEEP.header | formats.SWEEP_FOLDER.dump(self) | {"cells": cells})
