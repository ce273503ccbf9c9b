"""Finds the corpus of `tokenizer train` or `tokenizer adapt`, and recognizes it when the command is run again."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from gapsum.io import storage
from gapsum.io.folder import require_same_settings
from gapsum.records import CorpusFile, find_files
from gapsum.runtime.credentials import has_credentials, redact
from gapsum.runtime.errors import GapsumError


def find_corpus_files(corpus: Sequence[str], max_files: int | None, out: str) -> list[CorpusFile]:
    """Return the corpus's files. The folder `out` may lie inside it, and its JSON files are no text to learn from."""
    inside_out = storage.join(storage.absolute(out), "")
    files = [file for file in find_files(corpus, max_files) if not file.path.startswith(inside_out)]
    if not files:
        raise GapsumError(f"The corpus lies inside {out}. Choose another --out.")
    return files


def describe_corpus(files: Sequence[CorpusFile]) -> str:
    """Return what a record stores as its `corpus`: a digest of the files' names and sizes."""
    listing = json.dumps([(redact(file.path).rpartition("/")[2], file.size) for file in files])
    digest = hashlib.sha256(listing.encode()).hexdigest()[:12]
    return f"{len(files):,} file(s) of {sum(file.size for file in files):,} bytes (listing {digest})"


def require_same_corpus_and_settings(
    out: str, stored: Mapping[str, Any], given: Mapping[str, Any], files: Sequence[CorpusFile]
) -> None:
    """Raise if the `given` settings, whose `corpus` describes `files`, are not those that `out` has stored."""
    if any(has_credentials(file.path) for file in files):  # The stored digest may be that of another signature.
        stored, given = ({**each, "corpus": each["corpus"].partition(" (listing")[0]} for each in (stored, given))
    require_same_settings(out, stored, given)
