"""The sets whose authors distribute something other than a table for each split."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from finetune.data.nyt import read_nyt
from finetune.data.rows import SPLITS, LabelledRow, Part
from finetune.data.split_files import SplitFiles, split_of
from gapsum.io import storage
from gapsum.records import Rejected, as_text, read_lines, scan_records
from gapsum.runtime.errors import GapsumError

# The files by which a set's own layout is known.
MARKS = {
    "aeslc": re.compile(r".*\.subject"),
    "cnn_dailymail": re.compile(r".*\.story"),
    "xsum": re.compile(r".*/\d+\.(summary|data)"),
    "nyt": re.compile(r".*/\d+\.xml"),
    "wikihow": re.compile(r".*/wikihowAll\.csv(\.\w+)?"),
}
_SPLIT_LIST = re.compile(r".*/(all|mapping)_(train|val|valid|test)\.txt(\.\w+)?")
_XSUM_SPLITS = re.compile(r".*/XSum-TRAINING-DEV-TEST-SPLIT[^/]*\.json(\.\w+)?")
_SHARE_BUTTONS = {
    *("Share this with", "Email", "Facebook", "Messenger", "Twitter", "Pinterest", "WhatsApp", "Linkedin", "LinkedIn"),
    *("Copy this link", "These are external links and will open in a new window"),
}
_SENTENCE_ENDS = (".", "!", "?", "'", "`", '"', "’", "”", ")")
_UNLISTED = "in none of the authors' splits"

Splits = Callable[[], Mapping[str, str]]  # The split of each id, read when it is first needed.


def native_split_files(name: str, marked: Sequence[str], nearby: Sequence[str], root: str) -> SplitFiles:
    """`marked` are the files that match the set's mark; the lists of its splits are looked for in `nearby`."""
    if name == "aeslc":
        return SplitFiles([Part(None, tuple(marked), functools.partial(_emails, marked, root))])
    if name == "nyt":
        return SplitFiles([Part(None, tuple(marked), functools.partial(read_nyt, marked))])
    pattern = _XSUM_SPLITS if name == "xsum" else _SPLIT_LIST
    lists = [file for file in nearby if pattern.fullmatch(file)]
    splits = functools.partial(_read_splits, name, lists)
    if name == "wikihow":
        read = functools.partial(_wikihow, marked[0], splits)
    else:
        # XSum's cleaned `.summary` sorts after the raw `.data` of the same article, and replaces it.
        files = {_stem(file): file for file in sorted(marked, key=os.path.basename)}
        read = functools.partial(_articles, files, _bbc_article if name == "xsum" else _story, splits)
    wanted = "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json" if name == "xsum" else "all_{train,val,test}.txt"
    notes = [] if lists else [f"Warning: the authors' splits are not used, since {root} has no {wanted}."]
    return SplitFiles([Part(None, (*marked, *lists), read)], notes)


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _read_splits(name: str, lists: Sequence[str]) -> dict[str, str]:
    splits: dict[str, str] = {}
    for file in lists:
        if name == "xsum":
            try:
                ids = json.loads("".join(read_lines(file)))
                splits.update((str(id), split) for split in SPLITS for id in ids[split])
            except (ValueError, KeyError, TypeError) as error:
                raise GapsumError(f"{file} is not XSum's list of splits. Download it again.") from error
            continue
        split = str(split_of(file, os.path.dirname(file)))
        for line in filter(None, map(str.strip, read_lines(file))):
            # A story's file is named by the SHA-1 of its address.
            id = line if name == "wikihow" else hashlib.sha1(line.encode(), usedforsecurity=False).hexdigest()
            splits[id] = split
    if lists and not splits:
        raise GapsumError(f"{lists[0]} lists no examples. Download it again.")
    return splits


def _content(file: str) -> str:
    try:
        return as_text(storage.read_bytes(file).decode("utf-8-sig"), "")
    except UnicodeDecodeError as error:
        raise GapsumError(f"{file} is not UTF-8 text. Unpack the data set again.") from error


def _row(file: str, document: str, summary: str, split: str | None = None) -> LabelledRow:
    return LabelledRow(_stem(file), document, (summary,) if summary else (), file, split=split)


def _emails(files: Sequence[str], root: str) -> Iterator[LabelledRow]:
    """AESLC: the body, then `@subject`. The `@ann` lines after it are not references."""
    for file in files:
        body, *sections = re.split(r"^@(?:subject|ann\d+)[ \t]*$", _content(file), flags=re.MULTILINE)
        split = split_of(os.path.dirname(file), os.path.dirname(root))
        yield _row(file, body.strip(), sections[0].strip() if sections else "", split)


def _articles(
    files: Mapping[str, str], parse: Callable[[str], LabelledRow | Rejected], read_splits: Splits
) -> Iterator[LabelledRow | Rejected]:
    splits = read_splits()
    for id, file in files.items():
        row = parse(file) if id in splits or not splits else Rejected(file, 1, _UNLISTED)
        if isinstance(row, LabelledRow):
            row.split = splits.get(id)
        yield row


def _story(file: str) -> LabelledRow | Rejected:
    """CNN/DailyMail as version 3.0.0 has it: a line that does not end as a sentence gains " ."."""
    article: list[str] = []
    highlights: list[str] = []
    lines = article
    for line in filter(None, map(str.strip, _content(file).split("\n"))):
        if line.startswith("@highlight"):
            lines = highlights
        else:
            lines.append(line if line.endswith(_SENTENCE_ENDS) else line + " .")
    return _row(file, " ".join(article), "\n".join(highlights)) if article else Rejected(file, 1, "no article")


def _bbc_article(file: str) -> LabelledRow:
    pieces = re.split(r"\[(?:SN|XSUM)\]([A-Z-]+)\[(?:SN|XSUM)\]", _content(file))
    sections = {
        heading: "\n".join(line for line in text.split("\n") if line.strip() and line not in _SHARE_BUTTONS).strip()
        for heading, text in zip(pieces[1::2], pieces[2::2], strict=True)
    }
    if "RESTBODY" not in sections:
        raise GapsumError(f"{file} is not an XSum article: it has no RESTBODY. Unpack the data set again.")
    return _row(file, sections["RESTBODY"], sections.get("FIRST-SENTENCE") or sections.get("INTRODUCTION", ""))


def _wikihow(file: str, read_splits: Splits) -> Iterator[LabelledRow | Rejected]:
    """The authors keep an article if len(headline) < 0.75 len(text), and remove the commas that join its steps."""
    splits = read_splits()
    for record in scan_records(file, ("text", "headline", "title")):
        if isinstance(record, Rejected):
            yield Rejected(file, record.line, "not a whole row")
            continue
        if not record.fields.keys() >= {"headline", "title", "text"}:
            raise GapsumError(f"{file} does not have WikiHow's columns headline, title and text. Download it again.")
        summary, title, text = (as_text(record.fields[key], key).strip() for key in ("headline", "title", "text"))
        id = title.replace(" ", "")
        if not summary or len(summary) >= 0.75 * len(text):
            yield Rejected(file, record.line, "the summary is empty, or at least 3/4 as long as the text")
        elif splits and id not in splits:
            yield Rejected(file, record.line, _UNLISTED)
        else:
            text = re.sub(r"\.+\n+,", ".\n", text)
            yield LabelledRow(id, text, (summary.replace(".,", "."),), file, record.line, splits.get(id))


def restored(name: str, text: str) -> str:
    """Undo what a set's line-parallel files do to its text."""
    if name == "multi_news":
        return text.replace("NEWLINE_CHAR", "\n")
    # Gigaword's test part writes UNK where its other parts write <unk>.
    return text.replace("<unk>", "UNK") if name == "gigaword" else text
