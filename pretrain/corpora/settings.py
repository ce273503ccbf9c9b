"""The settings of `gapsum corpus`."""

from dataclasses import dataclass

from cluster.ray_data.settings import RayWorkerSettings
from gapsum.commands.settings import setting
from gapsum.records import encoding_setting
from gapsum.text.sentences import check_language


@dataclass(frozen=True, kw_only=True)
class CorpusSettings(RayWorkerSettings):
    """The settings of `gapsum corpus`."""

    # Files are compared by their content, so their names may change.
    inputs: tuple[str, ...] = setting(
        "WARC or WET files, a .paths.gz list of them, or anything that `gapsum shard` reads",
        positional=True,
        may_change=True,
        metavar="INPUT",
    )
    out: str = setting("the corpus's folder, local or a URL", metavar="DIR", may_change=True)
    language: str = setting("keep documents in this language; any keeps all", "en", metavar="CODE", topic="Filters")
    min_words: int = setting("remove shorter documents", 50, minimum=1)
    c4_rules: bool = setting("apply C4's rules for lines and pages", False)
    bad_words: str | None = setting(
        "remove documents that have a word or phrase of this list, one a line", None, metavar="FILE", may_change=True
    )
    domains: str | None = setting(
        "keep only these domains and their subdomains, one a line", None, metavar="FILE", may_change=True
    )
    keep_duplicates: bool = setting("do not remove exact and near duplicates", False)
    exclude: tuple[str, ...] = setting(
        "remove documents that overlap this data set's validation or test split; may be repeated",
        (),
        repeated=True,
        may_change=True,
        metavar="DATASET",
    )
    text_field: str | None = setting(
        "the column with the text (default: text or a usual name)", None, metavar="NAME", topic="Main options"
    )
    encoding: str = encoding_setting()
    max_files: int | None = setting("take only the first N files of each INPUT", None, minimum=1, may_change=True)

    def _check_together(self) -> None:
        if self.language != "any":
            check_language(self.language)
