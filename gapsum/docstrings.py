"""Makes the quickstart's data from the docstrings of installed libraries, whose first lines are the summaries.

`gapsum docstrings` writes DIR/labelled/{train,validation,test}.jsonl, and then DIR/corpus.jsonl.
"""

import importlib.util
import inspect
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.outputs import write_output
from gapsum.runtime.output import json_line
from gapsum.runtime.progress import say
from gapsum.text.stop_words import STOP_WORDS
from gapsum.text.words import words

_LIBRARIES = """
numpy pyarrow fsspec networkx sympy nltk rich aiohttp torch ray scipy matplotlib numba pandas huggingface_hub deepspeed
tensorboard jinja2 werkzeug
"""
_MIN_BODY_WORDS = 20
# The share of a summary's words that its body must have. A summary with fewer would teach a model to invent.
_MIN_SUPPORT = 0.6
# Finding docstrings by pattern is twenty times as fast as parsing the files.
_DOCSTRING = re.compile(r':\n +r?"""(.*?)"""', re.DOTALL)
_SENTENCE = re.compile(r"[A-Z][a-z ].*[a-z)]\.")
_NOT_PROSE = re.compile(r">>>|::|--|\\|[={}|$]|://|^ |^\w+:|\w : ", re.MULTILINE)
_MARKUP = re.compile(r"(:\w+)+:(?=`)|[`*~]")


def summarized_docstrings() -> Iterator[tuple[str, str]]:
    """Yield the summary and the body of each usable docstring. No summary or body is yielded twice."""
    seen: set[str] = set()
    for path in _source_files():
        for match in _DOCSTRING.finditer(path.read_text(encoding="utf-8", errors="replace")):
            summary, body = _split_docstring(match[1])
            is_usable = 3 <= len(summary.split()) <= 20 and len(body.split()) >= _MIN_BODY_WORDS
            if is_usable and summary not in seen and body not in seen:
                seen |= {summary, body}
                yield summary, body


def _source_files() -> Iterator[Path]:
    """Yield the Python files of those libraries that are installed."""
    for library in _LIBRARIES.split():
        spec = importlib.util.find_spec(library)
        if spec and spec.origin:
            yield from sorted(Path(spec.origin).parent.rglob("*.py"))


def _split_docstring(docstring: str) -> tuple[str, str]:
    """Return a docstring's first paragraph, and the later ones on a line each. Only prose is kept."""
    text = _MARKUP.sub("", inspect.cleandoc(docstring))
    summary, *paragraphs = [_as_prose(paragraph) for paragraph in re.split(r"\n\s*\n", text)]
    return summary, "\n".join(paragraph for paragraph in paragraphs if paragraph)


def _as_prose(paragraph: str) -> str:
    """Return a paragraph on one line, or "" if it is code, a list or anything else but whole sentences."""
    if _NOT_PROSE.search(paragraph):
        return ""
    line = " ".join(paragraph.split())
    return line if _SENTENCE.fullmatch(line) else ""


def _is_supported(summary: str, body: str) -> bool:
    """Return whether enough of the summary's words are in the body."""
    summary_stems = _stems(summary)
    body_stems = set(_stems(body))
    supported = sum(stem in body_stems for stem in summary_stems)
    return supported >= _MIN_SUPPORT * max(len(summary_stems), 1)


def _stems(text: str) -> list[str]:
    """Return the first five letters of each word but the stop words, so that "returns" matches "return"."""
    return [word[:5] for word in words(text) if word not in STOP_WORDS]


def _choose_split(summary: str) -> str:
    """Return an example's split. By a hash of the summary, validation and test each get a twelfth."""
    bucket = zlib.crc32(summary.encode()) % 12
    if bucket == 0:
        return "validation"
    if bucket == 1:
        return "test"
    return "train"


def write_docstrings(folder: str) -> None:
    """Write the labelled splits, and then the corpus.

    The corpus leaves out the validation and test docstrings, so that scores on them mean something.
    """
    splits: dict[str, list[dict[str, str]]] = {"train": [], "validation": [], "test": []}
    corpus = []
    for summary, body in summarized_docstrings():
        if not _is_supported(summary, body):
            corpus.append({"text": body})
            continue
        split = _choose_split(summary)
        splits[split].append({"document": body, "summary": summary})
        if split == "train":
            corpus.append({"text": f"{summary}\n{body}"})
    for split, examples in splits.items():
        write_output(storage.join(folder, "labelled", f"{split}.jsonl"), map(json_line, examples))
    write_output(storage.join(folder, "corpus.jsonl"), map(json_line, corpus))
    megabytes = sum(len(record["text"]) for record in corpus) / 1e6
    say(f"{len(corpus):,} docstrings, {megabytes:.1f} MB, are in {folder}/corpus.jsonl")


@dataclass(frozen=True, kw_only=True)
class DocstringsSettings(Settings):
    """The settings of `gapsum docstrings`."""

    out: str = setting("the folder for the corpus and the labelled data set", metavar="DIR")


def _is_finished(settings: DocstringsSettings) -> bool:
    """Return whether the corpus exists, which is the last file to be written."""
    return storage.exists(storage.join(settings.out, "corpus.jsonl"))


def _run(settings: DocstringsSettings) -> None:
    if _is_finished(settings):
        say(f"{settings.out} already has a corpus.jsonl, which is left as it is.")
    else:
        write_docstrings(settings.out)


COMMAND = Command(DocstringsSettings, _run, finished=_is_finished)
