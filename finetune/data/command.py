"""`gapsum examples` prints the splits of a data set as plain JSON Lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from finetune.data.dataset import SplitSettings, check_dataset, fetch_dataset, load_dataset, sample_indices
from gapsum.commands.command import Command
from gapsum.commands.settings import setting
from gapsum.io.outputs import write_output
from gapsum.labelled.catalog import dataset_path
from gapsum.labelled.source import list_data_files
from gapsum.runtime.output import json_line, print_json_lines


@dataclass(frozen=True, kw_only=True)
class ExamplesSettings(SplitSettings):
    """These are the settings of `gapsum examples`."""

    dataset: str = setting("a known data set's name, NAME=PATH, a file, or a folder of splits", positional=True)
    splits: tuple[Literal["train", "validation", "test"], ...] = setting(
        "the splits to print: any of train, validation and test", ("test",), metavar="NAME,..."
    )
    count: int | None = setting(
        "print only N rows of each split, the sample that `finetune --examples N` takes (default: all)", None, minimum=1
    )
    out: str | None = setting("the file to write (default: standard output)", None, metavar="FILE")


def _rows(settings: ExamplesSettings) -> Iterator[dict[str, Any]]:
    dataset = load_dataset(settings.dataset, settings)
    dataset.announce_columns()
    for split in settings.splits:
        examples = dataset.splits[split]
        for index in sample_indices(len(examples), settings.count, seed=0):
            example = examples[index]
            summary = example.references[0] if len(example.references) == 1 else example.references
            yield {"id": example.id, "document": example.document, "summary": summary}


def _input_files(settings: ExamplesSettings) -> Iterator[str]:
    """Yield the data set's files, which `--out` must not replace."""
    if path := dataset_path(settings.dataset):
        named, inside = list_data_files(path)
        yield from (*named, *inside)


def _run(settings: ExamplesSettings) -> None:
    if settings.out:
        write_output(settings.out, map(json_line, _rows(settings)), inputs=_input_files(settings))
    else:
        print_json_lines(_rows(settings))


COMMAND = Command(
    ExamplesSettings,
    _run,
    check=lambda settings: check_dataset(settings.dataset, settings),
    fetch=lambda settings: fetch_dataset(settings.dataset, settings),
)
