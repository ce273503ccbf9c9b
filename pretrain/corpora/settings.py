"""Defines the settings of `gapsum corpus`."""

from dataclasses import dataclass

from cluster.ray_data.settings import RayWorkerSettings
from gapsum.commands.settings import setting
from gapsum.records import encoding_setting, max_files_setting, text_field_setting
from gapsum.records.in_memory import texts_to_cached_corpus
from gapsum.text.language import language_setting


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(RayWorkerSettings):
    """Holds the settings of `gapsum corpus`."""

    # Files are compared by their content, so their names may change.
    inputs: tuple[str, ...] = setting(
        "WARC or WET files, a .paths.gz list of them, or anything that `gapsum shard` reads",
        positional=True,
        may_change=True,
        metavar="INPUT",
        convert=texts_to_cached_corpus,
    )
    out: str = setting("folder to write the corpus to, local or a URL", metavar="DIR", may_change=True)
    language: str | None = language_setting(
        "keep only documents in this language, and store it for later stages; 'any' keeps all "
        "(default: en, or any for an input that is already filtered to another language, such as fineweb-2)",
        also="any",
        topic="Filters",
    )
    min_words: int = setting("remove documents with fewer words than this", 50, minimum=1)
    c4_rules: bool = setting("also remove the lines and pages that the C4 corpus leaves out", False)
    bad_words: str | None = setting(
        "remove documents that have any word or phrase in this file, one per line",
        None,
        metavar="FILE",
        may_change=True,
    )
    domains: str | None = setting(
        "keep only pages from the domains in this file, one per line, and from their subdomains",
        None,
        metavar="FILE",
        may_change=True,
    )
    keep_duplicates: bool = setting("do not remove exact and near duplicates", False)
    exclude: tuple[str, ...] = setting(
        "remove documents that overlap this data set's validation or test split; may be repeated",
        (),
        repeated=True,
        may_change=True,
        metavar="DATASET",
    )
    text_field: str | None = text_field_setting(topic="Main options")
    encoding: str = encoding_setting()
    max_files: int | None = max_files_setting("INPUT")
