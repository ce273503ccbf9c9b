"""A study's key: which system wrote the summary in each row of the sheets."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

Task = Literal["rating", "best-worst", "questions"]

KEY_FILE, SHEETS_FOLDER, MARKING_FILE = "key.json", "sheets", "marking.csv"
REFERENCE = "reference"
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"


@dataclass(frozen=True)
class Item:
    """One row of one rater's sheet."""

    rater: int
    document: str  # Its id.
    # One, or for best-worst all, in the order of their letters.
    systems: list[str]
    question: str = ""
    answer: str = ""  # The right one.


@dataclass(frozen=True)
class Key:
    task: Task
    systems: list[str]
    items: dict[str, Item]  # By the code that stands in the row.

    def save(self, folder: str) -> None:
        header = formats.HUMAN_STUDY.header
        storage.write_json(storage.join(folder, KEY_FILE), header | dataclasses.asdict(self))

    @classmethod
    def load(cls, folder: str) -> Self:
        if not storage.exists(path := storage.join(folder, KEY_FILE)):
            raise GapsumError(f"{folder} has no {KEY_FILE}. Give the --out of `gapsum human export`.")
        stored = storage.read_json(path)
        formats.HUMAN_STUDY.check(path, stored)
        return cls(stored["task"], stored["systems"], {code: Item(**item) for code, item in stored["items"].items()})
