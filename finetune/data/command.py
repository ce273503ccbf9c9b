"""`gapsum examples`: the splits of a data set, as plain JSON Lines."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.catalog import path_of
from finetune.data.dataset import SplitSettings, check_dataset, fetch_dataset, load_dataset, subset
from finetune.data.source import files_of
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.io.outputs import write_output
from gapsum.runtime.output import json_line, print_json_lines


@dataclass(frozen=True, kw_only=True)
class ExamplesSettings(SplitSettings):
    dataset: str = setting("a known name, NAME=PATH, a file, or a folder of splits", positional=True)
    splits: tuple[Literal["train", "validation", "test"], ...] = setting(
        "of train, validation and test", ("test",), metavar="NAME,..."
    )
    count: int | None = setting(
        "of each, only as many as `finetune --examples N` trains on (default: all)", None, minimum=1
    )
    out: str | None = setting("the file to write (default: standard output)", None, metavar="FILE")


def _rows(settings: ExamplesSettings) -> Iterator[dict[str, Any]]:
    dataset = load_dataset(settings.dataset, settings)
    dataset.name_columns()
    for split in settings.splits:
        rows = dataset.splits[split]
        for example in map(rows.__getitem__, subset(len(rows), settings.count, 0)):
            summary = example.references[0] if len(example.references) == 1 else example.references
            yield {"id": example.id, "document": example.document, "summary": summary}


def _inputs(settings: ExamplesSettings) -> Iterator[str]:
    if path := path_of(settings.dataset):
        yield from itertools.chain(*files_of(path))


def _write(settings: ExamplesSettings) -> None:
    if settings.out:
        write_output(settings.out, map(json_line, _rows(settings)), inputs=_inputs(settings))
    else:
        print_json_lines(_rows(settings))


COMMAND = Command(
    ExamplesSettings,
    _write,
    check=lambda settings: check_dataset(settings.dataset, settings),
    fetch=lambda settings: fetch_dataset(settings.dataset, settings),
)
