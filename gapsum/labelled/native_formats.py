"""Reads the known sets whose authors distribute something other than a table for each split."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from xml.etree import ElementTree

from gapsum.io import storage
from gapsum.labelled.rows import SPLITS, FileGroup, RawRow
from gapsum.labelled.split_files import SplitFiles, split_of
from gapsum.records import Rejected, as_text, read_lines, scan_records
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import derive_seed, permutation

# A set's native layout is recognized by files with these paths.
NATIVE_FILES = {
    "aeslc": re.compile(r".*\.subject"),
    "cnn_dailymail": re.compile(r".*\.story"),
    "xsum": re.compile(r".*/\d+\.(summary|data)"),
    "nyt": re.compile(r".*/\d+\.xml"),
    "wikihow": re.compile(r".*/wikihowAll\.csv(\.\w+)?"),
}
# These files list the examples of each split.
_SPLIT_LIST = re.compile(r".*/(all|mapping)_(train|val|valid|test)\.txt(\.\w+)?")
_XSUM_SPLIT_LIST = re.compile(r".*/XSum-TRAINING-DEV-TEST-SPLIT[^/]*\.json(\.\w+)?")
_UNLISTED = "in none of the authors' splits"

_BBC_SHARE_BUTTONS = {
    "Share this with",
    "Email",
    "Facebook",
    "Messenger",
    "Twitter",
    "Pinterest",
    "WhatsApp",
    "Linkedin",
    "LinkedIn",
    "Copy this link",
    "These are external links and will open in a new window",
}
_SENTENCE_ENDS = (".", "!", "?", "'", "`", '"', "’", "”", ")")

_NYT_VALIDATION_EXAMPLES = 4000
_NYT_MIN_SUMMARY_WORDS = 50
# An NYT abstract ends with the article's length class, and with items that only list its illustrations.
_NYT_LENGTH_CLASS = re.compile(r"\([sml]\)", re.IGNORECASE)
_NYT_ILLUSTRATION = re.compile(r"((photo|graph|chart|map|table|drawing|diagram)s?[ ,.]*)+", re.IGNORECASE)


def native_split_files(name: str, files: Sequence[str], nearby: Sequence[str], root: str) -> SplitFiles:
    """Return how to read the set `name`, whose `files` match NATIVE_FILES. Its lists of splits may be `nearby`."""
    if name == "aeslc":
        return SplitFiles([FileGroup(None, tuple(files), functools.partial(_read_aeslc, files, root))])
    if name == "nyt":
        return SplitFiles([FileGroup(None, tuple(files), functools.partial(_read_nyt, files))])

    if name == "xsum":
        pattern, usual_lists = _XSUM_SPLIT_LIST, "XSum-TRAINING-DEV-TEST-SPLIT-90-5-5.json"
    else:
        pattern, usual_lists = _SPLIT_LIST, "all_{train,val,test}.txt"
    split_lists = [file for file in nearby if pattern.fullmatch(file)]
    if name == "wikihow":
        read = functools.partial(_read_wikihow, files[0], split_lists)
    else:
        read = functools.partial(_read_articles, name, files, split_lists)
    notes = [] if split_lists else [f"Warning: the authors' splits are not used, since {root} has no {usual_lists}."]
    return SplitFiles([FileGroup(None, (*files, *split_lists), read)], notes)


def restore_text(name: str, text: str) -> str:
    """Undo what the line-parallel files of the set `name` do to its text."""
    if name == "multi_news":
        return text.replace("NEWLINE_CHAR", "\n")
    if name == "gigaword":  # Its test split writes UNK where its other splits write <unk>.
        return text.replace("<unk>", "UNK")
    return text


def _read_split_lists(name: str, split_lists: Sequence[str]) -> dict[str, str]:
    """Return the split of each id in the authors' lists."""
    split_by_id: dict[str, str] = {}
    for file in split_lists:
        if name == "xsum":
            try:
                ids = json.loads("".join(read_lines(file)))
                split_by_id.update((str(id), split) for split in SPLITS for id in ids[split])
            except (ValueError, KeyError, TypeError) as error:
                raise GapsumError(f"{file} is not XSum's list of splits. Download it again.") from error
            continue
        split = str(split_of(file, os.path.dirname(file)))
        for line in filter(None, map(str.strip, read_lines(file))):
            # The file of a CNN/DailyMail story is named by the SHA-1 of its address.
            id = line if name == "wikihow" else hashlib.sha1(line.encode(), usedforsecurity=False).hexdigest()
            split_by_id[id] = split
    if split_lists and not split_by_id:
        raise GapsumError(f"{split_lists[0]} lists no examples. Download it again.")
    return split_by_id


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _read_text(file: str) -> str:
    try:
        return as_text(storage.read_bytes(file).decode("utf-8-sig"), "")
    except UnicodeDecodeError as error:
        raise GapsumError(f"{file} is not UTF-8 text. Unpack the data set again.") from error


def _file_row(file: str, document: str, summary: str, split: str | None = None) -> RawRow:
    """Return the row of a file that holds one example, with the file's stem as its id."""
    return RawRow(_stem(file), document, (summary,) if summary else (), file, split=split)


# AESLC


def _read_aeslc(files: Sequence[str], root: str) -> Iterator[RawRow]:
    """Yield a row for each file, which has the body and then `@subject`. Its `@ann` sections are not references."""
    for file in files:
        body, *sections = re.split(r"^@(?:subject|ann\d+)[ \t]*$", _read_text(file), flags=re.MULTILINE)
        subject = sections[0].strip() if sections else ""
        yield _file_row(file, body.strip(), subject, split_of(os.path.dirname(file), os.path.dirname(root)))


# CNN/DailyMail and XSum


def _read_articles(name: str, files: Sequence[str], split_lists: Sequence[str]) -> Iterator[RawRow | Rejected]:
    """Yield a row for each article's file, in the split that the authors' lists give it."""
    parse: Callable[[str], RawRow | Rejected] = _parse_bbc_article if name == "xsum" else _parse_story
    split_by_id = _read_split_lists(name, split_lists)
    # XSum's cleaned `.summary` sorts after the raw `.data` of the same article, and so replaces it.
    file_by_id = {_stem(file): file for file in sorted(files, key=os.path.basename)}
    for id, file in file_by_id.items():
        if split_by_id and id not in split_by_id:
            yield Rejected(file, 1, _UNLISTED)
            continue
        row = parse(file)
        if isinstance(row, RawRow):
            row.split = split_by_id.get(id)
        yield row


def _parse_story(file: str) -> RawRow | Rejected:
    """Parse a CNN/DailyMail story as version 3.0.0 does: a line that does not end as a sentence gains " ."."""
    article: list[str] = []
    highlights: list[str] = []
    section = article
    for line in filter(None, map(str.strip, _read_text(file).split("\n"))):
        if line.startswith("@highlight"):
            section = highlights
        else:
            section.append(line if line.endswith(_SENTENCE_ENDS) else line + " .")
    if not article:
        return Rejected(file, 1, "no article")
    return _file_row(file, " ".join(article), "\n".join(highlights))


def _parse_bbc_article(file: str) -> RawRow:
    """Parse an XSum article, whose sections have headings such as `[SN]RESTBODY[SN]`."""
    pieces = re.split(r"\[(?:SN|XSUM)\]([A-Z-]+)\[(?:SN|XSUM)\]", _read_text(file))
    sections = {}
    for heading, text in zip(pieces[1::2], pieces[2::2], strict=True):
        lines = [line for line in text.split("\n") if line.strip() and line not in _BBC_SHARE_BUTTONS]
        sections[heading] = "\n".join(lines).strip()
    if "RESTBODY" not in sections:
        raise GapsumError(f"{file} is not an XSum article: it has no RESTBODY. Unpack the data set again.")
    return _file_row(file, sections["RESTBODY"], sections.get("FIRST-SENTENCE") or sections.get("INTRODUCTION", ""))


# WikiHow


def _read_wikihow(file: str, split_lists: Sequence[str]) -> Iterator[RawRow | Rejected]:
    """Yield the articles as the authors prepare them.

    They keep an article if len(headline) < 0.75 len(text), and remove the commas that join its steps.
    """
    split_by_id = _read_split_lists("wikihow", split_lists)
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
        elif split_by_id and id not in split_by_id:
            yield Rejected(file, record.line, _UNLISTED)
        else:
            text = re.sub(r"\.+\n+,", ".\n", text)
            yield RawRow(id, text, (summary.replace(".,", "."),), file, record.line, split_by_id.get(id))


# The New York Times Annotated Corpus, in NITF files


def _read_nyt(files: Sequence[str]) -> Iterator[RawRow | Rejected]:
    """Yield the articles under BERTSUM's protocol.

    Of the articles with an abstract, the newest tenth is for testing. Short abstracts are dropped after that.
    """
    dated_files = []
    for file in files:
        article = _parse_nitf(file)
        if _nyt_abstract(article) and _nyt_body(article):
            dated_files.append((_nyt_date(article, file), file))
        else:
            yield Rejected(file, 1, "no abstract, or no text")
    dated_files.sort()
    first_test = len(dated_files) - (len(dated_files) + 5) // 10
    validation_size = min(_NYT_VALIDATION_EXAMPLES, first_test // 10)
    validation = set(permutation(first_test, derive_seed("nyt"))[:validation_size].tolist())

    for index, (_, file) in enumerate(dated_files):
        article = _parse_nitf(file)
        summary = _nyt_abstract(article)
        if len(summary.split()) < _NYT_MIN_SUMMARY_WORDS:
            yield Rejected(file, 1, f"the summary has under {_NYT_MIN_SUMMARY_WORDS} words")
        elif index >= first_test:
            yield _file_row(file, _nyt_body(article), summary, "test")
        else:
            yield _file_row(file, _nyt_body(article), summary, "validation" if index in validation else "train")


def _parse_nitf(file: str) -> ElementTree.Element:
    try:
        article = ElementTree.fromstring(storage.read_bytes(file))
    except ElementTree.ParseError as error:
        raise GapsumError(f"{file} is not whole XML ({error}). Unpack the data set again.") from error
    if article.tag != "nitf":
        raise GapsumError(f"{file} is not an NITF article. Move it out of the data set's folder.")
    return article


def _paragraphs(article: ElementTree.Element, xpath: str) -> list[str]:
    """Return the text of each matching element that has some, with single spaces."""
    texts = ("".join(element.itertext()) for element in article.iterfind(xpath))
    return [" ".join(text.split()) for text in texts if text.strip()]


def _nyt_body(article: ElementTree.Element) -> str:
    return "\n".join(_paragraphs(article, ".//block[@class='full_text']/p"))


def _nyt_abstract(article: ElementTree.Element) -> str:
    """Return the abstract with a line for each of its items, which semicolons divide."""
    paragraphs = _paragraphs(article, ".//abstract/p")
    if not paragraphs:
        return ""
    items = map(str.strip, _NYT_LENGTH_CLASS.sub("", paragraphs[0]).split(";"))
    return "\n".join(item for item in items if item and not _NYT_ILLUSTRATION.fullmatch(item))


def _nyt_date(article: ElementTree.Element, file: str) -> str:
    published = article.find(".//pubdata[@date.publication]")
    if published is None:
        raise GapsumError(f"{file} has no <pubdata date.publication>, by which the set is split.")
    return published.attrib["date.publication"]
