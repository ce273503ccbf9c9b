"""Turns the corpus arguments of a command into a list of files."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gapsum.io import storage
from gapsum.io.remote.services import is_http, is_hub
from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix
from gapsum.records.formats.mail import looks_like_mail, read_mail
from gapsum.records.input_file import CORPUS_PART
from gapsum.records.named_corpora import CORPUS_NAMES, closest_corpus_name, named_corpus_files
from gapsum.records.read import READERS_BY_SUFFIX
from gapsum.records.remote import call_with_retries
from gapsum.records.types import STDIN, CorpusFile
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import say

# `gapsum corpus` keeps its files between the steps in this folder.
UNFINISHED_FOLDER = ".unfinished-corpus"
HOW_TO_GIVE_TEXTS = "give texts in Python as {'text': [...]}"
# File systems allow this many bytes in one name, and in a whole path.
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095
_MAILDIR_NAME = re.compile(r"/(?:new|cur)/\d+\.[^/]*\.[A-Za-z]+$")
_MAIL_HEADER_BYTES = 1 << 14
# Files with these names describe the data beside them.
_METADATA_NAME = re.compile(
    r"(readme|licen[cs]e|copying|changelog)(\.(md|txt))?|(dataset_infos?|dataset_dict|state|manifest|config)\.json"
    r"|rejected\.jsonl",
    re.IGNORECASE,
)


class _Listing(NamedTuple):
    """A listing has the sizes, by path, of the files that one argument leads to."""

    named: dict[str, int]  # The files that the path or pattern itself names.
    inside: dict[str, int]  # The files inside the folders that it names.


def find_files(
    corpus: Sequence[str], max_files: int | None = None, also: re.Pattern[str] | None = None
) -> list[CorpusFile]:
    """Return the files of each argument in turn, sorted by path and each only once.

    `max_files` caps every argument. In folders, files that match `also` count as corpus files too.
    """
    if not corpus:
        raise GapsumError(f"Name a corpus: files, folders, patterns, URLs, {CORPUS_NAMES}.")
    if max_files is not None and max_files < 1:
        raise GapsumError(f"--max-files must be at least 1, not {max_files}.")
    _forget_hub_listings(corpus)
    files = {file.path: file for argument in corpus for file in _corpus_files(argument, also)[:max_files]}
    return list(files.values())


def list_files(argument: str) -> tuple[list[str], list[str]]:
    """Return the files that a path or pattern names, and all files of any format inside the folders that it names."""
    _forget_hub_listings([argument])
    named, inside = _list(argument)
    return sorted(named), sorted(inside.keys() - named.keys())


def is_corpus_file(path: str) -> bool:
    """Tell whether a file in a folder is read: by its name, or as mail, which programs keep without a suffix."""
    name = os.path.basename(path).lower()
    suffix = format_suffix(path)
    if name.endswith(COMPRESSED_SUFFIXES) and not suffix[1:].isalpha():  # As in data000.gz and part.0001.zst.
        return True
    return _is_mail_file(path) or (suffix in READERS_BY_SUFFIX and not _METADATA_NAME.fullmatch(name))


def is_too_long_for_path(text: str) -> bool:
    """Tell whether no local file can have this path, as is true of most documents."""
    stored = text[: _MAX_PATH_BYTES + 1].encode(errors="replace")
    return len(stored) > _MAX_PATH_BYTES or any(len(name) > _MAX_NAME_BYTES for name in stored.split(b"/"))


def require_possible_path(argument: str) -> None:
    """Raise if a local path is one that the system would refuse to look up, such as a document given in its place."""
    is_url = re.match(r"\S*://", argument)
    if not is_url and (is_too_long_for_path(argument) or "\0" in argument):
        raise GapsumError(f"{argument[:40]!r}... cannot be a path. Name a file, or {HOW_TO_GIVE_TEXTS}.")


def _is_mail_file(path: str) -> bool:
    """Tell whether a file holds mail: by its suffix or, for a local file without one, by its first bytes."""
    suffix = format_suffix(path)
    lacks_suffix = not suffix[1:].isalpha() or _has_maildir_name(path)
    if lacks_suffix and os.path.isabs(path) and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return looks_like_mail(file.read(_MAIL_HEADER_BYTES).replace(b"\r", b""))
    return READERS_BY_SUFFIX.get(suffix) is read_mail


def _has_maildir_name(path: str) -> bool:
    """Tell whether the file has a Maildir's name such as "1717401600.M1P2.host", which seems to have a suffix."""
    return _MAILDIR_NAME.search(path) is not None and format_suffix(path) not in READERS_BY_SUFFIX


def _forget_hub_listings(arguments: Sequence[str]) -> None:
    """Drop the hub's cached listings, but only once for all arguments.

    The hub lists a whole folder to tell of one file, and allows few such calls.
    """
    if any(map(is_hub, arguments)):
        hub, _ = storage.filesystem("hf://")
        hub.invalidate_cache()


def _corpus_files(argument: str, also: re.Pattern[str] | None) -> list[CorpusFile]:
    """Return the corpus files of one argument, and tell the user which files of its folders are left out."""
    if not argument:
        raise GapsumError("A corpus argument is empty. Is a shell variable unset?")
    if argument == STDIN:
        return [CorpusFile(STDIN, 0)]
    if (files := named_corpus_files(argument)) is not None:
        return files

    path = storage.absolute(argument)
    try:
        named, inside = _list(argument)
    except MissingInputError as error:
        if hint := _hint_for_missing(argument):
            raise MissingInputError(f"{error} {hint}", error.path) from error
        raise
    sizes = named | {file: size for file, size in inside.items() if is_corpus_file(file)}
    if also:
        sizes |= {file: size or storage.size(file) for file, size in inside.items() if also.fullmatch(file)}
    for folder in {file.rpartition("/")[0] for file in sizes if CORPUS_PART.fullmatch(file)}:
        if not also or folder == path:  # `gapsum corpus` may have its own --out inside its input.
            _require_finished_corpus(folder)

    skipped = sorted(os.path.basename(file) for file in inside if file not in sizes)
    if not sizes:
        if not glob.has_magic(path):
            _require_finished_corpus(path)
        raise MissingInputError(_no_files_message(argument, skipped), path)
    if skipped:
        say(
            f"{argument}: {len(skipped):,} of the files are left out, as not corpus files by name "
            f"({_first_names(skipped)})."
        )
    return [CorpusFile(file, sizes[file] or 0) for file in sorted(sizes)]


def _hint_for_missing(argument: str) -> str | None:
    """Return what else an argument that is no file may have been meant as: a named corpus, or a short text."""
    if name := closest_corpus_name(argument):
        return f"Did you mean {name}?"
    if "/" not in argument and not format_suffix(argument)[1:] and (" " in argument or not argument.isascii()):
        return f"If it is a document, {HOW_TO_GIVE_TEXTS}."
    return None


def _no_files_message(argument: str, skipped: Sequence[str]) -> str:
    if skipped:
        pattern = storage.join(argument, "*" + format_suffix(skipped[0]))
        return (
            f"{argument} has no corpus file, only {_first_names(skipped)}. A folder is searched for "
            f"{', '.join(READERS_BY_SUFFIX)}; name other files by a pattern, such as '{pattern}'."
        )
    return f"No file matches {argument}." if glob.has_magic(argument) else f"{argument} has no files."


def _first_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")


def _require_finished_corpus(folder: str) -> None:
    if storage.exists(storage.join(folder, UNFINISHED_FOLDER)):
        raise MissingInputError(f"The corpus {folder} is not finished. Run its `gapsum corpus` again.", folder)


def _list(argument: str) -> _Listing:
    require_possible_path(argument)
    path = storage.absolute(argument)
    if storage.is_remote(path):
        return call_with_retries(path, lambda: _list_remote(path))
    matches = [path]
    if glob.has_magic(argument) and not os.path.lexists(path):
        # The pattern is not made absolute first, since the working folder's own name may hold brackets.
        pattern = os.path.expanduser(argument.removeprefix("file://"))
        matches = [os.path.abspath(match) for match in glob.glob(pattern, recursive=True)]
    named = {match: storage.size(match) for match in matches if not os.path.isdir(match)}
    visited: set[str] = set()
    inside = [file for match in sorted(matches) if match not in named for file in _walk(match, visited)]
    return _Listing(named, {file: storage.size(file) if is_corpus_file(file) else 0 for file in inside})


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    """Yield the files below a local folder in the order of their names, without hidden ones."""
    real_path = os.path.realpath(folder)
    if real_path in visited:  # Links may form a circle.
        return
    visited.add(real_path)
    with storage.reading_errors(folder), os.scandir(folder) as scan:
        entries = [entry for entry in scan if not _is_hidden(entry.name)]
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _walk(entry.path, visited)
        else:
            yield entry.path


def _is_hidden(relative_path: str) -> bool:
    return any(name.startswith((".", "~$")) or name in ("__MACOSX", "_temporary") for name in relative_path.split("/"))


def _list_remote(path: str) -> _Listing:
    store, inner = storage.filesystem(path)
    if not is_hub(path):
        store.invalidate_cache()
    if is_http(path):  # A web address is one file: `?` begins its query, and the web has no listings.
        return _Listing({path: store.size(inner)}, {})
    folder_above_pattern = re.split(r"[*?[]", inner)[0].rpartition("/")[0]
    matches = store.glob(inner, detail=True) if glob.has_magic(inner) else {inner: store.info(inner)}
    listing = _Listing({}, {})
    for match, info in matches.items():
        if match != inner and (_is_hidden(match.removeprefix(folder_above_pattern)) or _is_folder_marker(match, info)):
            continue
        if info["type"] != "directory":
            url = path if match == inner else _full_url(store, match, path)
            listing.named[url] = info["size"]
            continue
        for file, details in store.find(match, detail=True).items():
            if details["type"] != "directory" and not _is_hidden(file.removeprefix(match)) and not file.endswith("/"):
                listing.inside[_full_url(store, file, path)] = details["size"]
    return listing


def _is_folder_marker(path: str, info: Mapping[str, Any]) -> bool:
    """Tell whether this is the empty object by which a store's console makes a folder."""
    return path.endswith("/") and info["type"] != "directory"


def _full_url(store: Any, inner: str, argument: str) -> str:
    """Return the URL of a path inside a store, with the host and any chained store that `argument` has."""
    first_url, chain_separator, chained_url = argument.partition("::")
    protocol, _, location = first_url.partition("://")
    path_in_store = store._strip_protocol(first_url).lstrip("/")
    host = location.removesuffix(path_in_store) if location.endswith(path_in_store) else ""
    if host and not host.endswith("/"):
        host += "/"
    return f"{protocol}://{host}{inner.lstrip('/')}{chain_separator}{chained_url}"
