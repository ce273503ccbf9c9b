"""Turns the corpus arguments of a command into a list of files."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gapsum.io import storage
from gapsum.io.services import is_http, is_hub
from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix
from gapsum.records.formats.choice import BY_SUFFIX
from gapsum.records.formats.mail import looks_like_mail, read_mail
from gapsum.records.hub import NAMED_CORPORA, named_files
from gapsum.records.remote import ask_store
from gapsum.records.types import STDIN, CorpusFile
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say, warn

# Where `gapsum corpus` keeps its files between the steps.
UNFINISHED_FOLDER = ".unfinished-corpus"
_MAILDIR_NAME = re.compile(r"/(?:new|cur)/\d+\.[^/]*\.[A-Za-z]+$")
_MAIL_HEADER_BYTES = 1 << 14
_CORPUS_PART = re.compile(r"(?!https?:).*/part-\d+-\d+\.jsonl\.gz")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|changelog)(\.(md|txt))?|(dataset_infos?|dataset_dict|state|manifest|config)\.json"
    r"|rejected\.jsonl",
    re.IGNORECASE,
)


def find_files(
    corpus: Sequence[str], max_files: int | None = None, also: re.Pattern[str] | None = None
) -> list[CorpusFile]:
    """The files of each argument in turn, sorted by path and each only once; `max_files` caps every argument.

    In folders, files that match `also` count as corpus files too.
    """
    if not corpus:
        raise GapsumError("Name a corpus: files, folders, patterns, URLs, c4 or c4-realnewslike.")
    if max_files is not None and max_files < 1:
        raise GapsumError(f"--max-files must be at least 1, not {max_files}.")
    _forget_hub_listings(corpus)
    return list({file.path: file for argument in corpus for file in _files(argument, also)[:max_files]}.values())


def list_files(argument: str) -> tuple[list[str], list[str]]:
    """The files that a path or pattern names, and all files inside the folders that it names, of any format."""
    _forget_hub_listings([argument])
    named, inside = _sizes(argument)
    return sorted(named), sorted(inside.keys() - named.keys())


def _forget_hub_listings(arguments: Sequence[str]) -> None:
    """Once for all arguments: the hub lists a whole folder to tell of one file, and allows few such calls."""
    if any(map(is_hub, arguments)):
        storage.filesystem("hf://")[0].invalidate_cache()


def _files(argument: str, also: re.Pattern[str] | None) -> list[CorpusFile]:
    if not argument:
        raise GapsumError("A corpus argument is empty. Is a shell variable unset?")
    if argument == STDIN:
        return [CorpusFile(STDIN, 0)]
    if argument in NAMED_CORPORA:
        if os.path.exists(argument):
            warn(f"{argument} means the corpus on the Hugging Face hub. For the one here, write ./{argument}")
        return named_files(argument)
    path = storage.absolute(argument)
    named, inside = _sizes(argument)
    sizes = named | {file: size for file, size in inside.items() if is_corpus_file(file)}
    sizes |= {file: size or storage.size(file) for file, size in inside.items() if also and also.fullmatch(file)}
    skipped = sorted(os.path.basename(file) for file in inside if file not in sizes)
    for folder in {file.rpartition("/")[0] for file in sizes if _CORPUS_PART.fullmatch(file)}:
        if not also or folder == path:  # `gapsum corpus` may have its own --out inside its input.
            _require_finished(folder)
    if not sizes and not glob.has_magic(path):
        _require_finished(path)
    examples = ", ".join(skipped[:3]) + (", ..." if len(skipped) > 3 else "")
    if not sizes and skipped:
        raise MissingInputError(
            f"{argument} has no corpus file, only {examples}. A folder is searched for {', '.join(BY_SUFFIX)}; "
            f"name other files by a pattern, such as '{storage.join(argument, '*' + format_suffix(skipped[0]))}'.",
            path,
        )
    if not sizes:
        raise MissingInputError(
            f"No file matches {argument}." if glob.has_magic(argument) else f"{argument} has no files.", path
        )
    if skipped:
        say(f"{argument}: {len(skipped):,} of the files are left out, as not corpus files by name ({examples}).")
    return [CorpusFile(file, sizes[file] or 0) for file in sorted(sizes)]


def _require_finished(folder: str) -> None:
    if storage.exists(storage.join(folder, UNFINISHED_FOLDER)):
        raise MissingInputError(f"The corpus {folder} is not finished. Run its `gapsum corpus` again.", folder)


def is_corpus_file(path: str) -> bool:
    """Whether a file in a folder is read: by its name, or as mail, which programs keep without a suffix."""
    name, suffix = os.path.basename(path).lower(), format_suffix(path)
    if name.endswith(COMPRESSED_SUFFIXES) and not suffix[1:].isalpha():  # As in data000.gz and part.0001.zst.
        return True
    return is_mail_file(path) or (suffix in BY_SUFFIX and not _ABOUT_THE_DATA.fullmatch(name))


def is_mail_file(path: str) -> bool:
    suffix = format_suffix(path)
    if (not suffix[1:].isalpha() or has_maildir_name(path)) and os.path.isabs(path) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return looks_like_mail(file.read(_MAIL_HEADER_BYTES).replace(b"\r", b""))
    return BY_SUFFIX.get(suffix) is read_mail


def has_maildir_name(path: str) -> bool:
    """Tell a name such as "1717401600.M1P2.host", whose end looks like a suffix."""
    return _MAILDIR_NAME.search(path) is not None and format_suffix(path) not in BY_SUFFIX


def _sizes(argument: str) -> tuple[dict[str, int], dict[str, int]]:
    """Of the files that the argument names, and of those inside the folders that it names."""
    if storage.is_remote(path := storage.absolute(argument)):
        return ask_store(path, lambda: _remote_sizes(path))
    matches = [path]
    if glob.has_magic(argument) and not os.path.lexists(path):
        # Not made absolute first: the working folder's own name may hold brackets.
        pattern = os.path.expanduser(argument.removeprefix("file://"))
        matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
    named = {match: storage.size(match) for match in matches if not os.path.isdir(match)}
    seen: set[str] = set()
    inside = [file for match in sorted(matches) if match not in named for file in _walk(match, seen)]
    return named, {file: storage.size(file) if is_corpus_file(file) else 0 for file in inside}


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in seen:  # Links may form a circle.
        return
    seen.add(real)
    with storage.reading_errors(folder), os.scandir(folder) as found:
        entries = sorted((entry for entry in found if not _is_hidden(entry.name)), key=lambda entry: entry.name)
    for entry in entries:
        yield from _walk(entry.path, seen) if entry.is_dir() else [entry.path]


def _is_hidden(relative_path: str) -> bool:
    return any(name.startswith((".", "~$")) or name in ("__MACOSX", "_temporary") for name in relative_path.split("/"))


def _remote_sizes(path: str) -> tuple[dict[str, int], dict[str, int]]:
    store, inner = storage.filesystem(path)
    if not is_hub(path):
        store.invalidate_cache()
    if is_http(path):  # A web address is one file: `?` begins its query, and there are no listings.
        return {path: store.size(inner)}, {}
    root = re.split(r"[*?[]", inner)[0].rpartition("/")[0]
    matches = store.glob(inner, detail=True) if glob.has_magic(inner) else {inner: store.info(inner)}
    named, inside = {}, {}
    for match, info in matches.items():
        if match != inner and (_is_hidden(match.removeprefix(root)) or _is_folder_mark(match, info)):
            continue
        if info["type"] != "directory":
            named[path if match == inner else _url(store, match, path)] = info["size"]
            continue
        for file, details in store.find(match, detail=True).items():
            if details["type"] != "directory" and not _is_hidden(file.removeprefix(match)) and not file.endswith("/"):
                inside[_url(store, file, path)] = details["size"]
    return named, inside


def _is_folder_mark(path: str, info: Mapping[str, Any]) -> bool:
    """The empty object by which a store's console makes a folder."""
    return path.endswith("/") and info["type"] != "directory"


def _url(store: Any, inner: str, argument: str) -> str:
    """The URL of a path inside a store, with the host and any chained store that `argument` has."""
    first, chained, rest = argument.partition("::")
    protocol, _, location = first.partition("://")
    known = store._strip_protocol(first).lstrip("/")
    host = location.removesuffix(known) if location.endswith(known) else ""
    return f"{protocol}://{host if not host or host.endswith('/') else host + '/'}{inner.lstrip('/')}{chained}{rest}"
