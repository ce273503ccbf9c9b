"""Defines `gapsum shard`, which tokenizes and scores a corpus into webdataset tars."""

from dataclasses import dataclass

from cluster.ray_data.inputs import require_rereadable
from cluster.ray_data.job import warn_of_rejected
from cluster.ray_data.settings import RayWorkerSettings
from cluster.ray_data.workers import RayWorkers, Workers
from gapsum.commands.command import Command, JobProgress, imported_later
from gapsum.commands.settings import identity_values, setting
from gapsum.io import storage
from gapsum.io.models.model_source import fetch_model
from gapsum.records import Document, encoding_setting, find_files, read_documents
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.text.sentences import check_language
from pretrain.gaps.example import SCORED_STRATEGIES, ScoredStrategy
from pretrain.gaps.scorer import SCORER_HELP, Scorer, canonical_scorer_name
from pretrain.sharding.job import ShardJob
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import JOB_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER, read_manifest
from tokenizer.stock import load_tokenizer

_MIN_WINDOW = 16


@dataclass(frozen=True, kw_only=True)
class ShardSettings(RayWorkerSettings):
    """Holds the settings of `gapsum shard`."""

    # The corpus and the tokenizer are compared by their content, so their names may change.
    corpus: tuple[str, ...] = setting(
        "files, folders, globs, URLs, c4 or c4-realnewslike", positional=True, may_change=True
    )
    tokenizer: str = setting("a tokenizer folder, a model or a hub name", metavar="DIR", may_change=True)
    out: str = setting("folder to write the shards to, local or a URL", metavar="DIR", may_change=True)
    window: int = setting(
        "maximum number of tokens in an example; 0 keeps documents whole", 512, minimum=0, topic="Main options"
    )
    strategies: tuple[ScoredStrategy, ...] = setting(
        f"the strategies whose sentence scores are stored, out of {', '.join(SCORED_STRATEGIES)}",
        ("ind-orig", "seq-uniq"),
        metavar="NAME,...",
    )
    scorer: str | None = setting(f"{SCORER_HELP}; its scores are stored as the strategy 'custom'", None, metavar="NAME")
    language: str = setting("language of the text, for splitting it into sentences", "en", metavar="CODE")
    drop_stop_words: bool = setting("leave English stop words out of the scores", False)
    text_field: str | None = setting("the column with the text (default: text or a usual name)", None, metavar="NAME")
    encoding: str = encoding_setting()
    max_files: int | None = setting("take only the first N files of each CORPUS", None, minimum=1, may_change=True)
    seed: int = setting("random seed for the order of the examples in a tar", 0, minimum=0)
    tar_text_mb: float | None = setting(
        "megabytes of text in a tar (default: 2 to 34, by the size of the corpus)", None, above=0, maximum=1000
    )

    def _check_together(self) -> None:
        if 0 < self.window < _MIN_WINDOW:
            raise GapsumError(f"--window must be 0 or at least {_MIN_WINDOW}, not {self.window}.")
        in_standard_order = tuple(name for name in SCORED_STRATEGIES if name in self.strategies)
        object.__setattr__(self, "strategies", in_standard_order)


def shard(settings: ShardSettings) -> ShardFolder:
    """Make the shards, or what is missing of them."""
    return shard_with_workers(settings, RayWorkers(settings))


def shard_with_workers(settings: ShardSettings, workers: Workers) -> ShardFolder:
    """Do the same as `shard` with the given workers."""
    job = _create_job(settings)
    if job.is_finished():
        say(f"{settings.out} is already finished.")
    else:
        job.run(workers)
    return ShardFolder(job.folder)


def _create_job(settings: ShardSettings) -> ShardJob:
    """Return the job, after checking that it can read its input and may run in its folder."""
    check_language(settings.language)
    files = find_files(settings.corpus, settings.max_files)
    require_rereadable(files)
    tokenizer = load_tokenizer(settings.tokenizer)
    values = identity_values(settings) | {"tokenizer": tokenizer.fingerprint}
    scorer = None
    if settings.scorer:
        values["scorer"] = Scorer(settings.scorer).identity
        scorer = canonical_scorer_name(settings.scorer)
    job = ShardJob(settings.out, values, files, tokenizer, scorer)
    if job.check().stored is None:
        # A wrong format or column shows in the first records, before Ray has taken its time to start.
        items = read_documents(files[0].path, settings.text_field, encoding=settings.encoding)
        for item in items:
            if isinstance(item, Document):
                break
    return job


def _run(settings: ShardSettings) -> None:
    """Make the shards, and print their counts."""
    shards = shard(settings)
    warn_of_rejected(read_manifest(shards.path)["input"]["rejected_records"], settings.out)
    total = {key: sum(counts[key] for counts in shards.counts.values()) for key in ("documents", "tokens", "tars")}
    print(
        f"{redact(settings.out)}: "
        f"{shards.count('train'):,} training and {shards.count('validation'):,} validation examples "
        f"({total['documents']:,} documents, {total['tokens']:,} tokens, {total['tars']:,} tars)"
    )


def _is_finished(settings: ShardSettings) -> bool:
    """Return whether the folder is finished. Raise if it was made with other settings or from other input."""
    return storage.exists(settings.out) and _create_job(settings).is_finished()


def _progress(folder: str) -> JobProgress:
    """Return the progress in a shard folder, whose saved work is its tars. The manifest is written last."""
    names = storage.list_names(folder)
    return JobProgress(
        has_begun=JOB_FOLDER in names or (MANIFEST_FILE in names and TOKENIZER_FOLDER in names),
        finish_mark=0 if MANIFEST_FILE in names else None,
        saved_work=[name for name in names if name.endswith(".tar")],
    )


COMMAND = Command(
    ShardSettings,
    _run,
    check=_create_job,
    fetch=lambda settings: fetch_model(settings.tokenizer, weights=False),
    kind="ray",
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
    costs=imported_later("pretrain.costs", "sharding_costs"),
)
