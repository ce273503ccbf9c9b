"""A study's key: which system wrote the summary in each row of the sheets."""

from dataclasses import dataclass
from typing import Literal, Self

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

RaterTask = Literal["rating", "best-worst", "questions"]

KEY_FILE, SHEETS_FOLDER, MARKING_FILE = "key.json", "sheets", "marking.csv"
REFERENCE = "reference"
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
# The columns that a rater fills in.
ANSWER_COLUMNS = {"rating": ("rating",), "best-worst": ("best", "worst"), "questions": ("answer",)}


@dataclass(frozen=True)
class SheetItem:
    """One row of one rater's sheet."""

    rater: int
    document: str  # Its id.
    # One, or for best-worst all, in the order of their letters.
    systems: list[str]
    question: str = ""
    answer: str = ""  # The right one.


@dataclass(frozen=True)
class StudyKey:
    task: RaterTask
    systems: list[str]
    items: dict[str, SheetItem]  # By the code that stands in the row.

    def save(self, folder: str) -> None:
        items = {code: formats.HUMAN_ITEM.dump(item) for code, item in self.items.items()}
        stored = formats.HUMAN_STUDY.header | formats.HUMAN_KEY.dump(self) | {"items": items}
        storage.write_json(storage.join(folder, KEY_FILE), stored)

    @classmethod
    def load(cls, folder: str) -> Self:
        if not storage.exists(path := storage.join(folder, KEY_FILE)):
            raise GapsumError(f"{folder} has no {KEY_FILE}. Give the --out of `gapsum human export`.")
        stored = formats.HUMAN_STUDY.read(path)
        items = {code: formats.HUMAN_ITEM.load(SheetItem, item) for code, item in stored["items"].items()}
        return formats.HUMAN_KEY.load(cls, stored | {"items": items})
