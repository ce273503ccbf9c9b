"""Writes the rows or texts that a Python program holds to a file, which the one reader and all workers can use."""

import codecs
import hashlib
import itertools
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gapsum.commands.settings import CommandLineArguments
from gapsum.io import storage
from gapsum.io.scratch import cache_folder
from gapsum.records.columns import MORE_TEXT_FIELDS, SUMMARY_FIELDS, TEXT_FIELDS, NoTextError, as_text, fold_name
from gapsum.records.find import HOW_TO_GIVE_TEXTS, is_too_long_for_path
from gapsum.runtime.errors import GapsumError

# With a byte-order mark, a file is read as UTF-8 whatever `--encoding` says.
FILE_START = codecs.BOM_UTF8

_ACCEPTED_TYPES = "a path, a list of dicts, a DataFrame or a Hugging Face Dataset"

# This is a URL, or one line that begins as a path does, or ends with a slash, a wildcard or a file's suffix.
_LIKE_PATH = re.compile(r"\S*://\S*|(\.{0,2}|~\w*)/.*|.*([/*]|\S\.[A-Za-z]\w{0,7})")
# This ends as a sentence does. After an ASCII mark there must be two words, since `part?` is a pattern of files.
_LIKE_SENTENCE = re.compile(r"""(.*\s.*[.!?]|.*[…。！？؟।])["'”’»」』)\s]*""")
# A string with this many words is text, whatever its punctuation.
_MIN_WORDS_OF_TEXT = 8
# A few phrases such as "new articles" may be mistyped folders, but this many are texts.
_MIN_PHRASES = 10


# Rows


def is_table(data: object) -> bool:
    """Tell whether `data` is a dict or a data frame, over which iterating gives columns or their names, not rows."""
    return isinstance(data, Mapping) or any(hasattr(data, name) for name in ("columns", "column_names"))


def is_row(item: object) -> bool:
    """Tell whether `item` is one row, as opposed to a dict of columns or of splits."""
    return isinstance(item, Mapping) and any(isinstance(value, str) for value in item.values())


def to_json_type(value: Any) -> Any:
    """Return something that JSON can hold for a value of another type, such as a NumPy array or a date."""
    if type(value).__name__ in ("NAType", "NaTType"):  # These are pandas' missing values.
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if hasattr(value, "tolist") else str(value)


def json_lines(data: Any) -> Iterator[bytes]:
    """Yield a line of JSON Lines for each row of a table of any library, or of any iterable of dicts."""
    for number, row in enumerate(_rows_of(data), 1):
        if not isinstance(row, Mapping):
            kind = type(row).__name__
            raise GapsumError(f"The data must be {_ACCEPTED_TYPES}, but item {number:,} is of type {kind}.")
        fields = {str(name): value for name, value in row.items()}
        _require_utf8_texts(fields, number)
        yield (json.dumps(fields, default=to_json_type) + "\n").encode()


def _require_utf8_texts(fields: Mapping[str, Any], number: int) -> None:
    """Raise if a usual column of documents or summaries holds bytes that are not UTF-8. Others may hold anything."""
    for name, value in fields.items():
        if isinstance(value, bytes) and fold_name(name) in (*TEXT_FIELDS, *MORE_TEXT_FIELDS, *SUMMARY_FIELDS):
            try:
                as_text(value, name)
            except NoTextError as error:
                raise GapsumError(f"Row {number:,}: {error}. Decode them to a string first.") from None


def _rows_of(data: Any) -> Iterable[Any]:
    """Return the rows of a table of any library, of a dict of columns, of a single row, or of any iterable."""
    if hasattr(data, "to_dicts"):  # polars
        return data.to_dicts()
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist()
    if hasattr(data, "iloc") and is_table(data):  # pandas
        if not data.columns.is_unique:
            raise GapsumError(f"Two columns are named '{data.columns[data.columns.duplicated()][0]}'. Rename one.")
        frame = data.reset_index() if data.index.name == "id" else data
        return frame.to_dict("records")
    if is_row(data):
        return [data]
    if isinstance(data, Mapping):
        columns = data.values()
        if not all(isinstance(column, list | tuple) for column in columns) or len(set(map(len, columns))) > 1:
            raise GapsumError(f"A dict must be one row, or equally long columns. This has {', '.join(map(str, data))}.")
        return [dict(zip(data, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(data, Iterable):
        raise GapsumError(f"The data must be {_ACCEPTED_TYPES}, not {type(data).__name__}.")
    return data


# A corpus


def texts_to_cached_corpus(data: Any) -> Any:
    """Convert a setting that takes a corpus: write texts or rows to the cache, and return that file. Paths stay.

    A string is a path. A list, tuple or set of strings is either, as `_are_texts` decides. Anything else holds texts,
    unless it begins with a file, as the result of `Path.glob` does.
    """
    if isinstance(data, str | os.PathLike | CommandLineArguments):
        return data
    if isinstance(data, bytes) or not (isinstance(data, Iterable) or is_table(data)):
        raise GapsumError(f"A corpus must be paths, texts or rows with a text column, not {type(data).__name__}.")
    if isinstance(data, set | frozenset):  # A set's order differs between processes.
        data = sorted(data, key=str)
    if not isinstance(data, list | tuple):
        items = iter(_rows_of(data))
        first = list(itertools.islice(items, 1))
        if not first:
            raise GapsumError("The corpus in memory is empty. A generator can be used only once.")
        if not _is_surely_path(first[0]):
            return _write_to_cache(itertools.chain(first, items))
        data = [*first, *items]
    if not _are_texts(data):
        return data
    if path := next(filter(_is_surely_path, data), None):
        raise GapsumError(f"The corpus has both texts and the path {path}. Give only paths, or {HOW_TO_GIVE_TEXTS}.")
    return _write_to_cache(data)


def _are_texts(items: Sequence[Any]) -> bool:
    """Tell whether a list has rows, or more strings that read as text than look like paths.

    In doubt the strings are paths, so that a mistyped one is an error and never a document.
    """
    paths = texts = phrases = 0
    for item in items:
        if isinstance(item, Mapping | bytes):
            texts += 1
        elif isinstance(item, os.PathLike) or (isinstance(item, str) and _looks_like_path(item)):
            paths += 1
        elif isinstance(item, str) and _reads_as_text(item):
            texts += 1
        elif isinstance(item, str) and "/" not in item and (" " in item or not item.isascii()):
            phrases += 1
    if phrases >= _MIN_PHRASES:
        texts += phrases
    return texts > paths


def _looks_like_path(item: str) -> bool:
    if "://" in item and len(item.split(maxsplit=1)) == 1 and item.isascii():  # A signed URL may have any length.
        return True
    return not is_too_long_for_path(item) and bool(_LIKE_PATH.fullmatch(item) or os.path.exists(item))


def _reads_as_text(item: str) -> bool:
    if is_too_long_for_path(item) or "\n" in item:
        return True
    if "/" in item:
        return False
    return len(item.split()) >= _MIN_WORDS_OF_TEXT or bool(_LIKE_SENTENCE.fullmatch(item))


def _is_surely_path(item: object) -> bool:
    """Tell whether an item is a `Path`, or names a file or folder here. A text such as "." or "docs" does not count."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return os.path.isfile(item) or ("/" in item and bool(item.strip("./")) and os.path.isdir(item))


def _write_to_cache(items: Iterable[Any]) -> str:
    """Stream texts or rows to a file that is named by its content, so that a job knows them when it is run again."""
    folder = cache_folder("rows", "texts")
    unnamed = os.path.join(folder, f".{uuid.uuid4().hex}")
    digest = hashlib.sha256()
    with storage.writing(unnamed) as file:
        file.write(FILE_START)
        for line in json_lines(itertools.starmap(_as_row, enumerate(items, 1))):
            digest.update(line)
            file.write(line)
    path = os.path.join(folder, f"in-memory-{digest.hexdigest()[:20]}.jsonl")
    os.replace(unnamed, path)
    return path


def _as_row(number: int, item: Any) -> Mapping[str, Any]:
    """Return a text as a row. A missing value, which pandas may give as NaN, becomes a bad record."""
    if isinstance(item, Mapping):
        return item
    if isinstance(item, str | bytes):
        return {"text": item}
    is_missing = item is None or (isinstance(item, float) and item != item) or to_json_type(item) is None
    if not is_missing:
        raise GapsumError(f"Item {number:,} of the corpus is of type {type(item).__name__}. Give strings or dicts.")
    return {"text": None}
