"""`gapsum shard`: tokenize and score a corpus into webdataset tars."""

from dataclasses import dataclass

from cluster.ray_data.inputs import require_rereadable
from cluster.ray_data.job import warn_of_rejected
from cluster.ray_data.settings import RayWorkerSettings
from cluster.ray_data.workers import RayWorkers, Workers
from gapsum.commands.command import Command, JobProgress, imported_later
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import deciding_values, setting
from gapsum.io import storage
from gapsum.records import Document, encoding_setting, find_files, read_documents
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.text.sentences import check_language
from pretrain.gaps.example import SCORED_STRATEGIES, ScoredStrategy
from pretrain.gaps.scorer import SCORER_HELP, Scorer, canonical_scorer_name
from pretrain.sharding.job import ShardJob
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import JOB_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER, read_manifest
from tokenizer.stock import load_tokenizer

_LEAST_WINDOW = 16


@dataclass(frozen=True, kw_only=True)
class ShardSettings(RayWorkerSettings):
    """The settings of `gapsum shard`."""

    # The corpus and the tokenizer are compared by their content, so their names may change.
    corpus: tuple[str, ...] = setting(
        "files, folders, globs, URLs, c4 or c4-realnewslike", positional=True, may_change=True
    )
    tokenizer: str = setting("a tokenizer folder, a model or a hub name", metavar="DIR", may_change=True)
    out: str = setting("the shard folder, local or a URL", metavar="DIR", may_change=True)
    window: int = setting("most tokens in an example; 0 keeps documents whole", 512, minimum=0, topic="Main options")
    strategies: tuple[ScoredStrategy, ...] = setting(
        f"the scores to store, of {', '.join(SCORED_STRATEGIES)}", ("ind-orig", "seq-uniq"), metavar="NAME,..."
    )
    scorer: str | None = setting(f"{SCORER_HELP}; stored as the strategy custom", None, metavar="NAME")
    language: str = setting("the language, for finding the ends of sentences", "en", metavar="CODE")
    drop_stop_words: bool = setting("leave English stop words out of the scores", False)
    text_field: str | None = setting("the column with the text (default: text or a usual name)", None, metavar="NAME")
    encoding: str = encoding_setting()
    max_files: int | None = setting("take only the first N files of each CORPUS", None, minimum=1, may_change=True)
    seed: int = setting("for the order of the examples in a tar", 0, minimum=0)
    tar_text_mb: float | None = setting(
        "megabytes of text in a tar (default: 2 to 34, by the size of the corpus)", None, above=0, maximum=1000
    )

    def _check_together(self) -> None:
        if 0 < self.window < _LEAST_WINDOW:
            raise GapsumError(f"--window must be 0 or at least {_LEAST_WINDOW}, not {self.window}.")
        object.__setattr__(self, "strategies", tuple(name for name in SCORED_STRATEGIES if name in self.strategies))


def shard(settings: ShardSettings) -> ShardFolder:
    """Make the shards, or what is missing of them."""
    return shard_with(settings, RayWorkers(settings))


def shard_with(settings: ShardSettings, workers: Workers) -> ShardFolder:
    """Do the same as `shard` with the given workers."""
    job = _checked_job(settings)
    if job.is_finished():
        say(f"{settings.out} is already finished.")
    else:
        job.run(workers)
    return ShardFolder(job.folder)


def _checked_job(settings: ShardSettings) -> ShardJob:
    """Return the job, after checking that it can read its input and may run in its folder."""
    check_language(settings.language)
    files = find_files(settings.corpus, settings.max_files)
    require_rereadable(files)
    tokenizer = load_tokenizer(settings.tokenizer)
    values = deciding_values(settings) | {"tokenizer": tokenizer.fingerprint}
    scorer = None
    if settings.scorer:
        values["scorer"] = Scorer(settings.scorer).identity
        scorer = canonical_scorer_name(settings.scorer)
    job = ShardJob(settings.out, values, files, tokenizer, scorer)
    if job.check().stored is None:
        # A wrong format or column shows in the first records, before Ray has taken its time to start.
        items = read_documents(files[0].path, settings.text_field, encoding=settings.encoding)
        any(isinstance(item, Document) for item in items)
    return job


def _run(settings: ShardSettings) -> None:
    shards = shard(settings)
    warn_of_rejected(read_manifest(shards.path)["input"]["rejected_records"], settings.out)
    total = {key: sum(counts[key] for counts in shards.counts.values()) for key in ("documents", "tokens", "tars")}
    print(
        f"{redacted(settings.out)}: "
        f"{shards.count('train'):,} training and {shards.count('validation'):,} validation examples "
        f"({total['documents']:,} documents, {total['tokens']:,} tokens, {total['tars']:,} tars)"
    )


def _is_finished(settings: ShardSettings) -> bool:
    return storage.exists(settings.out) and _checked_job(settings).is_finished()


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
    check=_checked_job,
    fetch=lambda settings: fetch_model(settings.tokenizer, weights=False),
    kind="ray",
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
    costs=imported_later("pretrain.costs", "sharding_costs"),
)
