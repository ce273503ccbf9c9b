"""Reads and writes a sweep's `sweep.json`, which lists every cell that any command has asked of the sweep."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.training.winner.record import winner_folder
from gapsum.io import formats, storage
from gapsum.io.models.model_source import WINNER_FOLDER
from gapsum.runtime.credentials import redact, redact_values

_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class Cell:
    """One run of `gapsum finetune` in a sweep."""

    # The labels of the data set and of the starting model, from `SweepFolder.label`.
    dataset: str
    model: str
    # The number of training examples, or None for the whole training set.
    examples: int | None
    # The seed, or None if there are no examples to train on.
    seed: int | None
    # The cell's values of the settings that `--grid` varies.
    grid: Mapping[str, Any]
    # The other settings that decide the result. All cells of one data set and model agree on them.
    shared: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Return the run's folder inside the sweep's, such as "xsum/large/examples-100_seed-0"."""
        parts = ["examples-all" if self.examples is None else f"examples-{self.examples}"]
        for setting, value in sorted(self.grid.items()):
            parts.append(f"{setting}-{safe_file_name(str(value))}".replace("_", "-"))
        if self.seed is not None:
            parts.append(f"seed-{self.seed}")
        return f"{safe_file_name(self.dataset)}/{safe_file_name(self.model)}/{'_'.join(parts)}"


def safe_file_name(text: str) -> str:
    """Return `text` if it is safe in a path. Otherwise return its safe part, with a hash that keeps texts apart."""
    text = redact(text)
    safe = re.sub(r"[^\w.-]+", "-", text)[:_MAX_NAME_LENGTH].strip(".-")
    if safe == text:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
    return f"{safe}-{digest}".lstrip("-")


def grid_text(grid: Mapping[str, Any]) -> str:
    """Return a grid point as tables show it, such as "beams=4 learning-rate=0.001"."""
    return redact(" ".join(f"{name.replace('_', '-')}={value}" for name, value in sorted(grid.items())))


class SweepFolder:
    """The folder of a sweep, which need not exist yet. URLs are read from it without their credentials."""

    def __init__(self, path: str) -> None:
        self.path = storage.absolute(path)
        self._file = storage.join(self.path, "sweep.json")
        self.exists = storage.exists(self._file)
        stored = redact_values(formats.SWEEP.read(self._file)) if self.exists else {}
        # The path or name behind each label.
        self.datasets: dict[str, str] = stored.get("datasets", {})
        self.models: dict[str, str] = stored.get("models", {})
        # The language of the cells that were given none, by the name of their data set's folder.
        self.languages: dict[str, str] = stored.get("languages", {})
        self.cells = {name: formats.SWEEP_CELL.load(Cell, cell) for name, cell in stored.get("cells", {}).items()}
        # The cause of each failed cell's last failure, by the cell's name.
        self.failures: dict[str, str] = {name: redact(cause) for name, cause in stored.get("failures", {}).items()}
        # Whether the tables and the report were written with every cell finished.
        self.complete: bool = stored.get("complete", False)

    @staticmethod
    def label(sources: dict[str, str], source: str, preferred: str, reserved: str | None = None) -> str:
        """Return the label of `source` in `sources`, which is `datasets` or `models`, and add one if it has none.

        A new label is `preferred`, with a number if that is taken or `reserved`. A label never changes, so that later
        commands find its cells.
        """
        for label, labelled_source in sources.items():
            if labelled_source == source:
                return label
        # A stored URL has lost its credentials. It is matched only once, and then replaced by the full URL, since two
        # URLs that differ only in their tokens may be two files.
        for label, labelled_source in sources.items():
            if labelled_source == redact(source):
                sources[label] = source
                return label
        taken = {label.casefold() for label in sources} | {reserved}  # Some file systems ignore case.
        label, number = preferred, 1
        while label.casefold() in taken:
            number += 1
            label = f"{preferred}-{number}"
        sources[label] = source
        return label

    def model_label(self, source: str, preferred: str) -> str:
        """Return the label of a starting model. A new one is never the name of the winner's folder."""
        return self.label(self.models, source, preferred, reserved=WINNER_FOLDER)

    def folder_of(self, cell: Cell) -> str:
        """Return the path of the cell's run."""
        return storage.join(self.path, cell.name)

    def winner_of(self, dataset: str) -> str:
        """Return the path at which the best model of the data set with this label is kept."""
        return winner_folder(storage.join(self.path, safe_file_name(dataset)), self.models)

    def record_outcome(self, name: str, cause: str | None) -> None:
        """Save that the cell of this name failed for `cause`, or that it succeeded if `cause` is None."""
        self.failures.pop(name, None)
        if cause is not None:
            self.failures[name] = cause
        self.save()

    def save(self) -> None:
        """Write `sweep.json`."""
        cells = {name: formats.SWEEP_CELL.dump(cell) for name, cell in self.cells.items()}
        storage.write_json(self._file, formats.SWEEP.header | formats.SWEEP_FOLDER.dump(self) | {"cells": cells})
