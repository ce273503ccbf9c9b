"""What the reader hands out. `line` counts from 1 and is where a record begins; in a table without lines, the row."""

from dataclasses import dataclass
from typing import Any

from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError

STDIN = "-"
MAX_RECORD_BYTES = 10_000_000
TOO_LARGE = "the record is over 10 MB; divide it into smaller ones"
# The edition of the rules by which files are read. Raise it when a readable file would give other records: cached data
# sets are then made anew. A job that began under the first edition keeps its rules, which knew no mail, no tables in
# one JSON object and no uneven rows, and chose a column by its name alone. A job of the second edition reads again
# the files that `may_have_other_records` names.
READING = 3


@dataclass(frozen=True)
class CorpusFile:
    """A file that a corpus argument names."""

    path: str  # Absolute, a URL, or STDIN.
    size: int  # As stored; 0 where a pipe or a server does not tell.
    size_is_guessed: bool = False


@dataclass(frozen=True)
class Record:
    """A row of a table, or a JSON object, with all its columns."""

    fields: dict[str, Any]  # Keys are stripped and case-folded, unless another key has that name.
    file: str
    line: int


class Mail(Record):
    """A message. That it lacks a body or a subject is no fault of the file."""


@dataclass(frozen=True)
class Document:
    """The text of a record."""

    text: str  # May be empty. Line ends are "\n", and it can always be encoded as UTF-8.
    file: str
    line: int
    others: tuple[str, ...] = ()  # Further columns that were asked for; empty where they are absent.


@dataclass(frozen=True)
class Rejected:
    """A record that cannot be read, and why."""

    file: str
    line: int
    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", redacted(self.file))  # It goes into rejected.jsonl.

    def error(self) -> GapsumError:
        return GapsumError(f"{place(self.file, self.line)}: {self.reason}.")


def place(file: str, line: int | None = None) -> str:
    """A file, or a line of it, as messages name it."""
    name = "standard input" if file == STDIN else redacted(file)
    return name if line is None else f"{name}, line {line}"
