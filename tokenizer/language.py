"""Decides the language of a corpus, and the language token of a multilingual tokenizer."""

import itertools
import posixpath
import re
from collections.abc import Iterator, Sequence

from gapsum.io import formats, storage
from gapsum.model.language import language_of_model
from gapsum.records import UTF_8, CorpusFile, Document, is_http, read_documents
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say_once
from gapsum.text.language import SAMPLE_TEXTS, StoredLanguage, choose_language, code_of_label
from tokenizer.special_tokens import language_codes
from tokenizer.stock import AnyTokenizer, StockTokenizer

# The name of a file that `gapsum corpus` has written.
_CORPUS_PART = re.compile(r"part-[\d-]+\.jsonl\.gz")
# Each remote file in a sample costs a connection.
_MAX_REMOTE_FILES = 4


def choose_corpus_language(
    given: str | None,
    files: Sequence[CorpusFile],
    *,
    text_field: str | None = None,
    encoding: str = UTF_8,
    model: str | None = None,
) -> str:
    """Return the language of `--language`, or else the stored one, or else the detected one, and say which and why.

    The corpus's language comes before the one that `model` has, which is any model or tokenizer. The files are read
    for a sample, so they must not be pipes. A job calls this once, and stores the result.
    """
    if given:
        return given
    stored = language_of_corpus(files) or (language_of_model(model) if model else None)
    return choose_language(None, stored, _sample_texts(files, text_field, encoding))


def language_of_corpus(files: Sequence[CorpusFile]) -> StoredLanguage | None:
    """Return the language to which FineWeb's authors or `gapsum corpus` have filtered all of these files, if any."""
    if all(file.language for file in files):
        languages, source = {code_of_label(file.language) for file in files}, "the corpus's name"
    elif all(_CORPUS_PART.fullmatch(posixpath.basename(file.path)) and not is_http(file.path) for file in files):
        folders = sorted({posixpath.dirname(file.path) for file in files})
        languages, source = set(map(_language_of_folder, folders)), f"the corpus {folders[0]}"
    else:
        return None
    language = languages.pop() if len(languages) == 1 else None
    return StoredLanguage(language, source) if language else None


def _language_of_folder(folder: str) -> str | None:
    """Return the language that `gapsum corpus` has kept in a folder, or that all its input was known to be in."""
    manifest = formats.CORPUS.peek(storage.join(folder, "manifest.json"))
    kept = manifest["settings"]["language"] if manifest else "any"
    return manifest.get("input_language") if kept == "any" else kept


def _sample_texts(files: Sequence[CorpusFile], text_field: str | None, encoding: str) -> Iterator[str]:
    """Yield the first documents of files that are spread evenly over the corpus."""
    max_files = _MAX_REMOTE_FILES if any(storage.is_remote(file.path) for file in files) else SAMPLE_TEXTS
    file_count = min(len(files), max_files)
    for number in range(file_count):
        items = read_documents(files[number * len(files) // file_count].path, text_field, encoding=encoding)
        try:
            first_items = itertools.islice(items, SAMPLE_TEXTS // file_count)
            yield from (item.text for item in first_items if isinstance(item, Document))
        except GapsumError as error:
            # The job reports bad input when it gets to that file. A passing fault must not change the sample.
            if error.exit_code != GapsumError.exit_code:
                raise


def has_token_for(tokenizer: AnyTokenizer, language: str) -> bool:
    """Return whether the tokenizer can mark its texts with a language that was stored or detected, and not given.

    A multilingual tokenizer that lacks this language keeps the token that it came with, and the user is warned.
    """
    if not isinstance(tokenizer, StockTokenizer):
        return False
    codes = language_codes(tokenizer.auto)
    if codes and language not in codes:
        say_once(
            f"Warning: The model has no token for the language {language}, and keeps {tokenizer.auto.src_lang}. "
            f"--language chooses one of: {', '.join(sorted(codes))}."
        )
    return language in codes
