"""Store a study's key, which says which system wrote the summary in each row of the sheets."""

from dataclasses import dataclass
from typing import Literal, Self

from gapsum.io import formats, storage
from gapsum.runtime.errors import GapsumError

RaterTask = Literal["rating", "best-worst", "questions"]

KEY_FILE = "key.json"
SHEETS_FOLDER = "sheets"
MARKING_FILE = "marking.csv"
# The references take part as a system with this name.
REFERENCE = "reference"
# A best-worst sheet labels the summaries with these letters.
LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
# These are the columns that a rater fills in for each task.
ANSWER_COLUMNS = {"rating": ("rating",), "best-worst": ("best", "worst"), "questions": ("answer",)}


@dataclass(frozen=True)
class SheetItem:
    """Describes one row of one rater's sheet."""

    rater: int
    # This is the document's id.
    document: str
    # A row shows one system, but a best-worst row shows all, in the order of their letters.
    systems: list[str]
    question: str = ""
    # This is the right answer to the question.
    answer: str = ""


@dataclass(frozen=True)
class StudyKey:
    """Holds all that is hidden from the raters, and needed to score their sheets."""

    task: RaterTask
    systems: list[str]
    # The keys are the codes in the sheets' `item` column.
    items: dict[str, SheetItem]

    def save(self, folder: str) -> None:
        """Write the key into the study's folder."""
        items = {code: formats.HUMAN_ITEM.dump(item) for code, item in self.items.items()}
        stored = formats.HUMAN_STUDY.header | formats.HUMAN_KEY.dump(self) | {"items": items}
        storage.write_json(storage.join(folder, KEY_FILE), stored)

    @classmethod
    def load(cls, folder: str) -> Self:
        """Read the key from a study's folder."""
        path = storage.join(folder, KEY_FILE)
        if not storage.exists(path):
            raise GapsumError(f"{folder} has no {KEY_FILE}. Give the --out of `gapsum human export`.")
        stored = formats.HUMAN_STUDY.read(path)
        items = {code: formats.HUMAN_ITEM.load(SheetItem, item) for code, item in stored["items"].items()}
        return formats.HUMAN_KEY.load(cls, stored | {"items": items})
