"""Reads the first labelled rows of a file or a data set, for a command that needs a few and does not train on them."""

import itertools

from gapsum.labelled.catalog import dataset_path, find_known_dataset
from gapsum.labelled.rows import InputSettings, LabelledExample
from gapsum.labelled.source import ReadingNotes, find_split_files, no_rows_error, read_examples
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once


def read_first_rows(dataset: str, settings: InputSettings, count: int) -> list[LabelledExample]:
    """Return up to `count` rows, as `finetune` would read them. Raise if there are none.

    Of files that are named as splits, those of validation are read, or else those of training, but never the test's.
    A file that is given alone is read whatever its name.
    """
    if dataset_path(dataset) is None:
        raise GapsumError(
            f"{dataset} is a data set on the hub, and a file is needed. Write one with "
            f"`gapsum examples {dataset} --splits validation --out FILE`, or give a folder as {dataset}=FOLDER."
        )
    known, notes = find_known_dataset(dataset), ReadingNotes()
    groups = find_split_files(dataset, settings).groups
    if all(group.split == "test" for group in groups):
        raise GapsumError(
            f"{dataset} has only a test split, which must stay unseen until the end. Give validation or training rows."
        )

    for wanted in ("validation", "train"):
        # Files without a split count as training, but a known set may assign each of their rows to any split.
        reads_unassigned = wanted == "train" or known is not None
        chosen = [group for group in groups if group.split == wanted or (group.split is None and reads_unassigned)]
        rows = (row for split, row in read_examples(chosen, known, notes) if (split or "train") == wanted)
        if first_rows := list(itertools.islice(rows, count)):
            for note in notes.choices:
                say_once(note)
            return first_rows
    raise no_rows_error(dataset, notes)
