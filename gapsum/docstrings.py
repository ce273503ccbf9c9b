"""The quickstart's corpus: prose from the docstrings of installed libraries. A docstring's first line is its summary.

It writes DIR/labelled/{train,validation,test}.jsonl, and then DIR/corpus.jsonl.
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
_LEAST_WORDS = 20
# A first line with fewer of its words in the body cannot be known from it, and would teach a model to invent.
_LEAST_SUPPORT = 0.6
# Finding docstrings by pattern is twenty times as fast as parsing the files.
_DOCSTRING = re.compile(r':\n +r?"""(.*?)"""', re.DOTALL)
_SENTENCE = re.compile(r"[A-Z][a-z ].*[a-z)]\.")
_NOT_PROSE = re.compile(r">>>|::|--|\\|[={}|$]|://|^ |^\w+:|\w : ", re.MULTILINE)
_MARKUP = re.compile(r"(:\w+)+:(?=`)|[`*~]")


def summarized_docstrings() -> Iterator[tuple[str, str]]:
    """(summary, body), each summary and each body once."""
    seen: set[str] = set()
    for path in _source_files():
        for match in _DOCSTRING.finditer(path.read_text(encoding="utf-8", errors="replace")):
            paragraphs = re.split(r"\n\s*\n", _MARKUP.sub("", inspect.cleandoc(match[1])))
            prose = [" ".join(p.split()) if not _NOT_PROSE.search(p) else "" for p in paragraphs]
            summary, *rest = [p if _SENTENCE.fullmatch(p) else "" for p in prose]
            body = "\n".join(filter(None, rest))
            fits = 3 <= len(summary.split()) <= 20 and len(body.split()) >= _LEAST_WORDS
            if fits and not seen & {summary, body}:
                seen |= {summary, body}
                yield summary, body


def _source_files() -> Iterator[Path]:
    for library in _LIBRARIES.split():
        if (spec := importlib.util.find_spec(library)) and spec.origin:
            yield from sorted(Path(spec.origin).parent.rglob("*.py"))


def _is_supported(summary: str, body: str) -> bool:
    """Words are compared by their beginnings, so that "returns" supports "return"."""
    wanted, present = ([word[:5] for word in words(text) if word not in STOP_WORDS] for text in (summary, body))
    return sum(map(set(present).__contains__, wanted)) >= _LEAST_SUPPORT * max(len(wanted), 1)


def write_docstrings(folder: str) -> None:
    """The corpus leaves out the validation and test docstrings, so that scores on them mean something."""
    files: dict[str, list[dict[str, str]]] = {f"labelled/{name}": [] for name in ("train", "validation", "test")}
    corpus = []
    for summary, body in summarized_docstrings():
        if not _is_supported(summary, body):
            corpus.append({"text": body})
            continue
        split = {0: "validation", 1: "test"}.get(zlib.crc32(summary.encode()) % 12, "train")
        files[f"labelled/{split}"].append({"document": body, "summary": summary})
        if split == "train":
            corpus.append({"text": f"{summary}\n{body}"})
    size = sum(len(record["text"]) for record in corpus)
    for name, records in (files | {"corpus": corpus}).items():
        write_output(storage.join(folder, f"{name}.jsonl"), map(json_line, records))
    say(f"{len(corpus):,} docstrings, {size / 1e6:.1f} MB, are in {folder}/corpus.jsonl")


@dataclass(frozen=True, kw_only=True)
class DocstringsSettings(Settings):
    out: str = setting("the folder to write", metavar="DIR")


def _is_finished(settings: DocstringsSettings) -> bool:
    return storage.exists(storage.join(settings.out, "corpus.jsonl"))


def _run(settings: DocstringsSettings) -> None:
    if _is_finished(settings):
        say(f"{settings.out} already has a corpus.jsonl, which is left as it is.")
    else:
        write_docstrings(settings.out)


COMMAND = Command(DocstringsSettings, _run, finished=_is_finished)
