"""Declares the flags that the commands which read a corpus share. `--encoding` is in `input_file.py`."""

from typing import Any

from gapsum.commands.settings import setting
from gapsum.records.in_memory import texts_to_cached_corpus
from gapsum.records.named_corpora import CORPUS_NAMES


def corpus_setting(*, takes_stdin: bool = True) -> Any:
    """Declare a command's CORPUS. From Python it also takes texts in memory, which become one file.

    It may change when a job is continued, since the job compares the files that it finds, and not their names.
    """
    stdin = "- for standard input, " if takes_stdin else ""
    return setting(
        f"files, folders, globs, URLs, {stdin}{CORPUS_NAMES}",
        positional=True,
        metavar="CORPUS",
        may_change=True,
        convert=texts_to_cached_corpus,
    )


def text_field_setting(topic: str | None = None) -> Any:
    """Declare the `--text-field` of a command that reads a corpus."""
    return setting("the column with the text (default: text or a usual name)", None, metavar="NAME", topic=topic)


def max_files_setting(argument: str = "CORPUS") -> Any:
    """Declare `--max-files` for the positional `argument`. Like that, it may change when a job is continued."""
    return setting(f"take only the first N files of each {argument}", None, minimum=1, may_change=True)
