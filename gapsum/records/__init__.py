"""The one reader behind every command. It finds files and streams their records, documents or lines.

A file passes through `find` (which files), `remote` and `compression` (its bytes), `input_file` (its text) and `read`
(the choice among the `formats`). `columns` then says which column of a record holds the text. `named_corpora` lists
the files of corpora on the hub, and `in_memory` makes a file of what a Python program holds.
"""

from gapsum.io.remote.services import is_http
from gapsum.records.columns import (
    MORE_TEXT_FIELDS,
    SUMMARY_FIELDS,
    TEXT_FIELDS,
    NoTextError,
    TextColumn,
    as_text,
    cell_items,
    cell_text,
    column_choice_note,
    fold_name,
    format_columns,
    record_id,
    record_text,
    with_text_column,
)
from gapsum.records.compression import COMPRESSED_SUFFIXES, format_suffix, is_pipe, open_stored
from gapsum.records.find import find_files, is_corpus_file, list_files, require_possible_path
from gapsum.records.formats.mail import topic_of
from gapsum.records.input_file import UTF_8, encoding_setting
from gapsum.records.read import (
    announce_text_columns,
    read_documents,
    read_lines,
    read_records,
    scan_records,
    scan_texts,
)
from gapsum.records.settings import corpus_setting, max_files_setting, text_field_setting
from gapsum.records.types import (
    MAX_RECORD_BYTES,
    STDIN,
    TOO_LARGE,
    CorpusFile,
    Document,
    Mail,
    Record,
    Rejected,
    format_location,
)

__all__ = [
    "COMPRESSED_SUFFIXES",
    "MAX_RECORD_BYTES",
    "MORE_TEXT_FIELDS",
    "STDIN",
    "SUMMARY_FIELDS",
    "TEXT_FIELDS",
    "TOO_LARGE",
    "UTF_8",
    "CorpusFile",
    "Document",
    "Mail",
    "NoTextError",
    "Record",
    "Rejected",
    "TextColumn",
    "announce_text_columns",
    "as_text",
    "cell_items",
    "cell_text",
    "column_choice_note",
    "corpus_setting",
    "encoding_setting",
    "find_files",
    "fold_name",
    "format_columns",
    "format_location",
    "format_suffix",
    "is_corpus_file",
    "is_http",
    "is_pipe",
    "list_files",
    "max_files_setting",
    "open_stored",
    "read_documents",
    "read_lines",
    "read_records",
    "record_id",
    "record_text",
    "require_possible_path",
    "scan_records",
    "scan_texts",
    "text_field_setting",
    "topic_of",
    "with_text_column",
]
