"""Defines `gapsum corpus`, which checks the settings, runs the job and prints what was removed."""

import hashlib
from typing import Any

from cluster.ray_data.inputs import require_rereadable
from cluster.ray_data.job import MANIFEST_FILE, warn_of_rejected
from cluster.ray_data.workers import RayWorkers, Workers
from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import identity_values
from gapsum.commands.table import parse
from gapsum.io import storage
from gapsum.io.models.model_source import canonical_path
from gapsum.labelled.catalog import dataset_path, find_known_dataset
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.text.language import known_labels
from pretrain.corpora.costs import corpus_costs
from pretrain.corpora.job import CorpusJob
from pretrain.corpora.languages import (
    default_language_to_keep,
    describe_other_languages,
    is_mostly_in_other_languages,
    list_languages,
)
from pretrain.corpora.pages import Page, import_crawl_library, input_files, read_pages
from pretrain.corpora.rules import PageRules
from pretrain.corpora.settings import CorpusSettings


def corpus(settings: CorpusSettings) -> dict[str, Any]:
    """Build the corpus, or what is missing of it, and return its manifest."""
    return corpus_with_workers(settings, RayWorkers(settings))


def corpus_with_workers(settings: CorpusSettings, workers: Workers) -> dict[str, Any]:
    """Do the same as `corpus` with the given workers."""
    job = _create_job(settings)
    if job.has_manifest():
        say(f"{settings.out} is already finished.")
        storage.remove(job.work.path)  # A kill may have come just after the manifest was written.
    else:
        job.run(workers)
    manifest = storage.read_json(job.path(MANIFEST_FILE))
    if other_languages := describe_other_languages(manifest, job.settings["language"]):
        tell = warn if is_mostly_in_other_languages(manifest) else say
        tell(other_languages)
    return manifest


def _create_job(settings: CorpusSettings) -> CorpusJob:
    """Return the job, after checking that it can read its input and may run in its folder."""
    folder = storage.absolute(settings.out)
    files = input_files(settings.inputs, settings.max_files, settings.encoding)
    files = [file for file in files if not file.path.startswith(f"{folder}/")]
    if not files:
        raise GapsumError(f"The input lies in --out, {settings.out}. Choose another --out.")
    require_rereadable(files)
    rules = PageRules.from_settings(settings, settings.language or default_language_to_keep(files))
    values = identity_values(settings) | {
        "language": rules.language,
        "exclude": sorted(map(_canonical_dataset, settings.exclude)),
        "domains": _hash_of_list(rules.domains),
        "bad_words": _hash_of_list(rules.bad_words),
    }
    job = CorpusJob(folder, values, files, rules, settings.exclude)
    job.check()
    if not job.has_manifest():
        _check_first_page(settings, files[0].path)
    return job


def _hash_of_list(entries: tuple[str, ...] | None) -> str | None:
    """Return a short hash, by which a list is compared with the one that the job was begun with."""
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:12] if entries else None


def _canonical_dataset(dataset: str) -> str:
    """Return a data set's argument, PATH or NAME=PATH, in a form that means the same in any working folder."""
    if storage.exists(dataset):  # A path may have "=" in it.
        return canonical_path(dataset)
    if known := find_known_dataset(dataset):
        if dataset_path(dataset) is None:
            return known.name
        dataset = f"{known.name}={dataset_path(dataset)}"
    name, equals, path = dataset.rpartition("=")
    return name + equals + canonical_path(path)


def _check_first_page(settings: CorpusSettings, path: str) -> None:
    """Read the first page, so that a wrong format, column or name shows before Ray has taken its time to start."""
    pages = read_pages(path, settings.text_field, settings.encoding)
    first = next((page for page in pages if isinstance(page, Page)), None)
    if first and isinstance(first.content, bytes):
        import_crawl_library("trafilatura")
        import_crawl_library("w3lib")
    if first and settings.domains and not first.url:
        raise GapsumError(f"--domains needs each document's address, and {path} has no column `url`.")
    if settings.language not in (None, "any") and settings.language not in known_labels():
        raise GapsumError(f"The language filter does not know '{settings.language}'. Give --language any.")
    for command, examples_settings in _examples_commands(settings):
        assert command.check is not None
        command.check(examples_settings)


def _examples_commands(settings: CorpusSettings) -> list[tuple[Command[Any], Any]]:
    """Return for each excluded data set the command `gapsum examples`, which reads it, and that command's settings."""
    return [parse(["examples", f"--encoding={settings.encoding}", "--", dataset]) for dataset in settings.exclude]


def _fetch(settings: CorpusSettings) -> None:
    """Download the excluded data sets."""
    for command, examples_settings in _examples_commands(settings):
        assert command.fetch is not None
        command.fetch(examples_settings)


def _run(settings: CorpusSettings) -> None:
    """Build the corpus, and print how much each rule removed, with examples."""
    manifest = corpus(settings)
    warn_of_rejected(manifest["rejected_records"], settings.out)
    for rule, entry in manifest["removed"].items():
        found = f": {list_languages(entry['languages'])}" if "languages" in entry else ""
        print(f"{entry['count']:>12,}  {rule}{found}")
        for example in entry["examples"][:2]:
            shown = " ".join(f"{example['url'][:60]} {example['text']}".split())[:100]
            print(" " * 16 + "".join(filter(str.isprintable, shown)))
    print(
        f"{redact(settings.out)}: {manifest['documents']:,} documents of {manifest['pages']:,}, in "
        f"{len(manifest['files']):,} files. {MANIFEST_FILE} has more examples of what was removed."
    )


def _is_finished(settings: CorpusSettings) -> bool:
    """Return whether the folder is finished. Raise if it was made with other settings or from other input."""
    has_manifest = storage.exists(storage.join(settings.out, MANIFEST_FILE))
    if not has_manifest or storage.exists(storage.join(settings.out, UNFINISHED_FOLDER)):
        return False
    _create_job(settings)
    return True


def _progress(folder: str) -> JobProgress:
    """Return the progress in a corpus folder, whose saved work is the records of its finished steps."""
    names = storage.list_names(folder)
    work_files = storage.list_names(storage.join(folder, UNFINISHED_FOLDER))
    return JobProgress(
        has_begun=CorpusJob.RECORD_FILE in names,
        finish_mark=0 if MANIFEST_FILE in names else None,
        saved_work=[name for name in work_files if name.endswith(".json")],
    )


COMMAND = Command(
    CorpusSettings,
    _run,
    check=_create_job,
    kind="ray",
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
    fetch=_fetch,
    costs=corpus_costs,
)
