"""The one reader behind every command. It finds files and streams their records, documents or lines."""

from gapsum.io.services import is_http
from gapsum.records.columns import (
    MORE_TEXT_FIELDS,
    SUMMARY_FIELDS,
    TEXT_FIELDS,
    NoTextError,
    as_text,
    cell_text,
    fold,
    id_of,
    listed_columns,
    several,
    text_of,
)
from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix, is_pipe, open_stored
from gapsum.records.find import find_files, is_corpus_file, is_mail_file, list_files
from gapsum.records.read import name_text_columns, read_documents, read_lines, read_records, scan_records, scan_texts
from gapsum.records.text_column import TextColumn, choice_note, with_text_column
from gapsum.records.types import (
    MAX_RECORD_BYTES,
    READING,
    STDIN,
    TOO_LARGE,
    CorpusFile,
    Document,
    Mail,
    Record,
    Rejected,
    place,
)

__all__ = [
    "COMPRESSED_SUFFIXES",
    "MAX_RECORD_BYTES",
    "MORE_TEXT_FIELDS",
    "READING",
    "STDIN",
    "SUMMARY_FIELDS",
    "TEXT_FIELDS",
    "TOO_LARGE",
    "CorpusFile",
    "Document",
    "Mail",
    "NoTextError",
    "Record",
    "Rejected",
    "TextColumn",
    "as_text",
    "cell_text",
    "choice_note",
    "find_files",
    "fold",
    "format_suffix",
    "id_of",
    "is_corpus_file",
    "is_http",
    "is_mail_file",
    "is_pipe",
    "list_files",
    "listed_columns",
    "name_text_columns",
    "open_stored",
    "place",
    "read_documents",
    "read_lines",
    "read_records",
    "scan_records",
    "scan_texts",
    "several",
    "text_of",
    "with_text_column",
]
