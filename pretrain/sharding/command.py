"""Defines `gapsum shard`, which tokenizes and scores a corpus into webdataset tars."""

from cluster.ray_data.inputs import require_rereadable
from cluster.ray_data.job import warn_of_rejected
from cluster.ray_data.workers import RayWorkers, Workers
from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import identity_values
from gapsum.io import storage
from gapsum.io.models.model_source import fetch_model
from gapsum.records import CorpusFile, Document, find_files, read_documents
from gapsum.runtime.credentials import redact
from gapsum.runtime.progress import say
from gapsum.text.language import warn_of_english_stop_words
from pretrain.gaps.scorer import Scorer, canonical_scorer_name
from pretrain.sharding.costs import sharding_costs
from pretrain.sharding.job import ShardJob, language_of_job
from pretrain.sharding.settings import ShardSettings
from pretrain.shards.folder import ShardFolder
from pretrain.shards.manifest import JOB_FOLDER, MANIFEST_FILE, TOKENIZER_FOLDER, read_manifest
from pretrain.shards.vocabulary import require_pretrainable_tokenizer
from tokenizer.language import choose_corpus_language
from tokenizer.stock import load_tokenizer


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
    files = find_files(settings.corpus, settings.max_files)
    require_rereadable(files)
    tokenizer = load_tokenizer(settings.tokenizer)
    values = identity_values(settings) | {"tokenizer": tokenizer.fingerprint}
    values["language"] = _choose_language(settings, files)
    scorer = None
    if settings.scorer:
        values["scorer"] = Scorer(settings.scorer).identity
        scorer = canonical_scorer_name(settings.scorer)
    job = ShardJob(settings.out, values, files, tokenizer, scorer)
    if job.check().stored is None:
        require_pretrainable_tokenizer(settings.tokenizer, values["language"])
        if settings.drop_stop_words:
            warn_of_english_stop_words(values["language"])
        # A wrong format or column shows in the first records, before Ray has taken its time to start.
        items = read_documents(files[0].path, settings.text_field, encoding=settings.encoding)
        for item in items:
            if isinstance(item, Document):
                break
    return job


def _choose_language(settings: ShardSettings, files: list[CorpusFile]) -> str:
    """Return the language to split sentences in. Without the flag, a job that has begun keeps its own."""
    return choose_corpus_language(
        settings.language or language_of_job(settings.out),
        files,
        text_field=settings.text_field,
        encoding=settings.encoding,
        model=settings.tokenizer,
    )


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
    settings=ShardSettings,
    run=_run,
    check=_create_job,
    fetch=lambda settings: fetch_model(settings.tokenizer, weights=False),
    kind="ray",
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
    costs=sharding_costs,
)
