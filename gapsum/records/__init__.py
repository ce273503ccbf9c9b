"""The one reader behind every command. It finds files and streams their records, documents or lines."""

from gapsum.io.services import is_http
from gapsum.records.columns import TEXT_FIELDS, NoTextError, as_text, fold, listed_columns, text_of
from gapsum.records.compression import COMPRESSED_SUFFIXES
from gapsum.records.find import find_files, is_corpus_file, list_files
from gapsum.records.formats.choice import format_suffix
from gapsum.records.read import read_documents, read_lines, read_records, scan_records
from gapsum.records.types import MAX_RECORD_BYTES, STDIN, TOO_LARGE, CorpusFile, Document, Record, Rejected, place

__all__ = [
    "COMPRESSED_SUFFIXES",
    "MAX_RECORD_BYTES",
    "STDIN",
    "TEXT_FIELDS",
    "TOO_LARGE",
    "CorpusFile",
    "Document",
    "NoTextError",
    "Record",
    "Rejected",
    "as_text",
    "find_files",
    "fold",
    "format_suffix",
    "is_corpus_file",
    "is_http",
    "list_files",
    "listed_columns",
    "place",
    "read_documents",
    "read_lines",
    "read_records",
    "scan_records",
    "text_of",
]
