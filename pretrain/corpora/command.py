"""`gapsum corpus`: the checks and the report."""

import hashlib
from typing import Any

from cluster.ray_data.inputs import require_rereadable
from cluster.ray_data.job import Pipeline, on_ray, warn_of_rejected
from gapsum.commands.command import Command
from gapsum.commands.settings import deciding_values
from gapsum.commands.table import parse
from gapsum.io import storage
from gapsum.io.model_source import lasting_name
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from pretrain.corpora.job import MANIFEST_FILE, CorpusJob
from pretrain.corpora.pages import Page, crawl_library, input_files, read_pages
from pretrain.corpora.rules import PageFilter
from pretrain.corpora.settings import CorpusSettings


def corpus(settings: CorpusSettings) -> dict[str, Any]:
    """Build the corpus, or what is missing of it. Returns its manifest."""
    return corpus_with(settings, on_ray(settings.workers, settings.ray_address, settings.stall_minutes))


def corpus_with(settings: CorpusSettings, pipeline: Pipeline) -> dict[str, Any]:
    job = _checked_job(settings)
    if storage.exists(job.path(MANIFEST_FILE)):
        say(f"{settings.out} is already finished.")
        storage.remove(job.work)
    else:
        job.run(pipeline)
    return storage.read_json(job.path(MANIFEST_FILE))


def _checked_job(settings: CorpusSettings) -> CorpusJob:
    folder, rules = storage.absolute(settings.out), PageFilter.of(settings, CorpusJob.text_rules(settings.out))
    files = input_files(settings.inputs, settings.max_files)
    files = [file for file in files if not file.path.startswith(f"{folder}/")]
    if not files:
        raise GapsumError(f"The input lies in --out, {settings.out}. Choose another --out.")
    require_rereadable(files)
    lists = {name: getattr(rules, name) for name in ("domains", "bad_words")}
    values = deciding_values(settings) | {"exclude": sorted(map(_lasting_dataset, settings.exclude))}
    values |= {name: (it and hashlib.sha256(repr(it).encode()).hexdigest()[:12]) or None for name, it in lists.items()}
    values["text_rules"] = rules.text_rules
    job = CorpusJob(folder, values, files, rules, settings.exclude)
    if not storage.exists(job.path(MANIFEST_FILE)):
        _try_out(settings, files[0].path, job.reading)
    return job


def _lasting_dataset(dataset: str) -> str:
    name, equals, path = ("", "", dataset) if storage.exists(dataset) else dataset.rpartition("=")
    return name + equals + lasting_name(path)


def _try_out(settings: CorpusSettings, path: str, reading: int) -> None:
    """A wrong format, column or name shows at once, before Ray has taken its time to start."""
    first = next((page for page in read_pages(path, settings.text_field, reading) if isinstance(page, Page)), None)
    if first and isinstance(first.content, bytes):
        crawl_library("trafilatura")
        crawl_library("w3lib")
    if first and settings.domains and not first.url:
        raise GapsumError(f"--domains needs each document's address, and {path} has no column `url`.")
    if settings.language != "any" and settings.language not in dict(crawl_library("py3langid").rank("")):
        raise GapsumError(f"The language filter does not know '{settings.language}'. Give --language any.")
    _for_excluded("check", settings)


def _for_excluded(hook: str, settings: CorpusSettings) -> None:
    """The data sets are read by `gapsum examples`."""
    for dataset in settings.exclude:
        command, examples = parse(["examples", "--", dataset])
        getattr(command, hook)(examples)


def _run(settings: CorpusSettings) -> None:
    manifest = corpus(settings)
    warn_of_rejected(manifest["rejected_records"], settings.out)
    for rule, entry in manifest["removed"].items():
        print(f"{entry['count']:>12,}  {rule}")
        for example in entry["examples"][:2]:
            shown = " ".join(f"{example['url'][:60]} {example['text']}".split())[:100]
            print(" " * 16 + "".join(filter(str.isprintable, shown)))
    print(
        f"{redacted(settings.out)}: {manifest['documents']:,} documents of {manifest['pages']:,}, in "
        f"{len(manifest['files']):,} files. {MANIFEST_FILE} has more of what was removed."
    )


def _is_finished(settings: CorpusSettings) -> bool:
    done, undone = (storage.exists(storage.join(settings.out, name)) for name in (MANIFEST_FILE, UNFINISHED_FOLDER))
    return done and not undone and bool(_checked_job(settings))


COMMAND = Command(
    CorpusSettings,
    _run,
    check=_checked_job,
    kind="ray",
    owns_folder=True,
    finished=_is_finished,
    fetch=lambda settings: _for_excluded("fetch", settings),
)
