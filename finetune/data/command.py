"""`gapsum examples`: the splits of a data set, as plain JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.dataset import ColumnSettings, check_dataset, load_dataset
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.io import storage
from gapsum.runtime.output import json_line, print_json_lines


@dataclass(frozen=True, kw_only=True)
class ExamplesSettings(ColumnSettings):
    dataset: str = setting("a known name, NAME=PATH, a file, or a folder of splits", positional=True)
    splits: tuple[Literal["train", "validation", "test"], ...] = setting(
        "of train, validation and test", ("test",), metavar="NAME,..."
    )
    out: str | None = setting("the file to write (default: standard output)", None, metavar="FILE")


def _rows(settings: ExamplesSettings) -> Iterator[dict[str, Any]]:
    dataset = load_dataset(settings.dataset, settings)
    for split in settings.splits:
        for example in dataset.splits[split]:
            summary = example.references[0] if len(example.references) == 1 else example.references
            yield {"id": example.id, "document": example.document, "summary": summary}


def _write(settings: ExamplesSettings) -> None:
    if settings.out:
        with storage.writing(settings.out) as file:
            file.writelines(map(json_line, _rows(settings)))
    else:
        print_json_lines(_rows(settings))


COMMAND = Command(ExamplesSettings, _write, check=lambda settings: check_dataset(settings.dataset, settings))
