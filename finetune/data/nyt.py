"""The New York Times Annotated Corpus, from its NITF files, under BERTSUM's protocol."""

import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from finetune.data.rows import LabelledRow
from finetune.data.split import permutation
from gapsum.io import storage
from gapsum.records import Rejected
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.seeds import derived_seed

_VALIDATION_EXAMPLES, _LEAST_SUMMARY_WORDS = 4000, 50
# An abstract ends with the article's length class, and with items that only list its illustrations.
_LENGTH_CLASS = re.compile(r"\([sml]\)", re.IGNORECASE)
_ILLUSTRATION = re.compile(r"((photo|graph|chart|map|table|drawing|diagram)s?[ ,.]*)+", re.IGNORECASE)


def read_nyt(files: Sequence[str]) -> Iterator[LabelledRow | Rejected]:
    """Of the articles with an abstract, the newest tenth is for testing. Short abstracts are dropped after that."""
    dated = []
    for file in files:
        root = _parsed(file)
        if _abstract(root) and _body(root):
            dated.append((_date(root, file), file))
        else:
            yield Rejected(file, 1, "no abstract, or no text")
    dated.sort()
    older = len(dated) - (len(dated) + 5) // 10
    validation = set(permutation(older, derived_seed("nyt"))[: min(_VALIDATION_EXAMPLES, older // 10)].tolist())
    for place, (_, file) in enumerate(dated):
        root = _parsed(file)
        if len((summary := _abstract(root)).split()) < _LEAST_SUMMARY_WORDS:
            yield Rejected(file, 1, f"the summary has under {_LEAST_SUMMARY_WORDS} words")
            continue
        split = "test" if place >= older else "validation" if place in validation else "train"
        yield LabelledRow(file.rpartition("/")[2].removesuffix(".xml"), _body(root), (summary,), file, split=split)


def _parsed(file: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(storage.read_bytes(file))
    except ElementTree.ParseError as error:
        raise GapsumError(f"{file} is not whole XML ({error}). Unpack the data set again.") from error
    if root.tag != "nitf":
        raise GapsumError(f"{file} is not an NITF article. Move it out of the data set's folder.")
    return root


def _paragraphs(root: ElementTree.Element, path: str) -> list[str]:
    return [text for element in root.iterfind(path) if (text := " ".join("".join(element.itertext()).split()))]


def _body(root: ElementTree.Element) -> str:
    return "\n".join(_paragraphs(root, ".//block[@class='full_text']/p"))


def _abstract(root: ElementTree.Element) -> str:
    """Its items are divided by semicolons, and become lines."""
    items = map(str.strip, _LENGTH_CLASS.sub("", "".join(_paragraphs(root, ".//abstract/p")[:1])).split(";"))
    return "\n".join(item for item in items if item and not _ILLUSTRATION.fullmatch(item))


def _date(root: ElementTree.Element, file: str) -> str:
    published = root.find(".//pubdata[@date.publication]")
    if published is None:
        raise GapsumError(f"{file} has no <pubdata date.publication>, by which the set is split.")
    return published.attrib["date.publication"]
