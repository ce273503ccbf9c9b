"""These are the objects that the reader hands out.

`line` counts from 1 and is where a record begins. In a table that has no lines, such as Parquet, it is the row.
"""

from dataclasses import dataclass
from typing import Any

from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError

STDIN = "-"
MAX_RECORD_BYTES = 10_000_000
TOO_LARGE = "the record is over 10 MB; divide it into smaller ones"


@dataclass(frozen=True)
class CorpusFile:
    """A corpus argument names this file."""

    path: str  # An absolute path, a URL, or STDIN.
    size: int  # In stored bytes; 0 where a pipe or a server does not tell.
    size_is_guessed: bool = False
    is_unsorted: bool = False  # Its documents are known to be in no order of topic, so its beginning is a fair sample.
    language: str | None = None  # The shortest ISO 639 code of the language that its publisher has filtered it to.


@dataclass(frozen=True)
class Record:
    """A record is a row of a table, or a JSON object, with all its columns."""

    fields: dict[str, Any]  # Keys are stripped and case-folded, unless another key already has the resulting name.
    file: str
    line: int


class Mail(Record):
    """This record is an e-mail message. A missing body or subject is no fault of the file."""


@dataclass(frozen=True)
class Document:
    """A document is the text of one record."""

    text: str  # May be empty. Line ends are "\n", and the text can always be encoded as UTF-8.
    file: str
    line: int
    others: tuple[str, ...] = ()  # The further columns that the caller asked for; "" for one that is absent.


@dataclass(frozen=True)
class Rejected:
    """This record cannot be read, for the given reason."""

    file: str
    line: int
    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", redact(self.file))  # The name is stored in rejected.jsonl.

    def error(self) -> GapsumError:
        """Return the error for a caller that cannot skip the record."""
        return GapsumError(f"{format_location(self.file, self.line)}: {self.reason}.")


class Undecodable(Rejected):
    """This record has bytes that are not valid in the file's encoding."""


def format_location(file: str, line: int | None = None) -> str:
    """Return a file, or a line of it, as messages name it."""
    name = "standard input" if file == STDIN else redact(file)
    return name if line is None else f"{name}, line {line}"
