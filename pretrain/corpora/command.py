"""`gapsum corpus`: the checks, the folder and the report."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from gapsum.commands.command import Command
from gapsum.commands.settings import deciding_values
from gapsum.commands.table import parse
from gapsum.io import formats, storage
from gapsum.io.folder import owned, require_same, require_unused
from gapsum.io.model_source import lasting_name
from gapsum.records import CorpusFile
from gapsum.records.find import UNFINISHED_FOLDER
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from pretrain.corpora.job import CorpusJob, Run, forget_groups, require_documents
from pretrain.corpora.overlap import held_out_texts, overlap_index
from pretrain.corpora.pages import Page, crawl_library, input_files, read_pages
from pretrain.corpora.rules import PageFilter
from pretrain.corpora.settings import CorpusSettings
from pretrain.corpora.steps import OVERLAP_INDEX, CorpusWorker
from pretrain.sharding.plan import (
    Plan,
    Stamp,
    input_differences,
    plan_for,
    require_rereadable,
    sample_bytes_for,
    stamps_of,
)
from pretrain.shards.manifest import MANIFEST_FILE, REJECTED_FILE

_JOB_FILE = ".job.json"
# Left when an input was at fault, and so has to change before the job can go on.
_REFUSED_FILE = "refused"

Pipeline = Callable[[Callable[[], CorpusWorker], Plan], contextlib.AbstractContextManager[Run]]


def corpus(settings: CorpusSettings) -> dict[str, Any]:
    """Build the corpus, or what is missing of it. Returns its manifest."""

    def on_ray(make_worker: Callable[[], CorpusWorker], plan: Plan) -> contextlib.AbstractContextManager[Run]:
        from cluster.ray_data.pipeline import ray_pipeline

        return ray_pipeline(
            make_worker, workers=settings.workers, address=settings.ray_address, batch_bytes=2 * plan.tar_text_bytes
        )

    return corpus_with(settings, on_ray)


def corpus_with(settings: CorpusSettings, pipeline: Pipeline) -> dict[str, Any]:
    folder = storage.absolute(settings.out)
    manifest, work = storage.join(folder, MANIFEST_FILE), storage.join(folder, UNFINISHED_FOLDER)
    files, rules, job = _checked(settings)
    if storage.exists(manifest):
        say(f"{settings.out} is already finished.")
        storage.remove(work)
        return storage.read_json(manifest)
    with owned(folder), contextlib.ExitStack() as stack:
        plan = plan_for(files, None)
        if stored := _require_continuable(folder, job):  # Another job may have owned the folder in between.
            plan = plan_for(files, stored["part_bytes"] / 1e6)
        job |= {"part_bytes": plan.tar_text_bytes, "groups": list(map(len, plan.groups))}
        index = storage.join(work, OVERLAP_INDEX)
        contents = None if storage.exists(index) else overlap_index(held_out_texts(settings.exclude))
        if stored and (changed := _changed_groups(stored, job)):
            forget_groups(folder, work, changed)
        storage.write_json(storage.join(folder, _JOB_FILE), job, indent=None)
        storage.remove(refused := storage.join(work, _REFUSED_FILE))
        if contents is not None:
            storage.write_bytes(index, contents)
        make_worker = functools.partial(CorpusWorker, work, rules, not settings.keep_duplicates)
        started = functools.cache(lambda: stack.enter_context(pipeline(make_worker, plan)))
        try:
            counts = CorpusJob(folder, make_worker(), plan, settings.text_field, lambda it: started()(it)).run()
        except GapsumError as error:
            if type(error) is GapsumError:
                storage.write_bytes(refused, str(error).encode(errors="replace"))
            raise
        if counts["documents"]:
            header = {**formats.CORPUS.header, "settings": job["settings"]}
            storage.write_json(manifest, header | counts)
        else:  # The folder is free for other settings.
            for name in (REJECTED_FILE, _JOB_FILE):
                storage.remove(storage.join(folder, name))
        storage.remove(work)
        require_documents(counts)
    return storage.read_json(manifest)


def _checked(settings: CorpusSettings) -> tuple[list[CorpusFile], PageFilter, dict[str, Any]]:
    folder, rules = storage.absolute(settings.out), PageFilter.of(settings)
    files = input_files(settings.inputs, settings.max_files)
    files = [file for file in files if not file.path.startswith(f"{folder}/")]
    if not files:
        raise GapsumError(f"The input lies in --out, {settings.out}. Choose another --out.")
    require_rereadable(files)
    lists = {name: getattr(rules, name) for name in ("domains", "bad_words")}
    values = deciding_values(settings) | {"exclude": sorted(map(_lasting_dataset, settings.exclude))}
    values |= {name: (it and hashlib.sha256(repr(it).encode()).hexdigest()[:12]) or None for name, it in lists.items()}
    stamps = stamps_of(files, [], sample_bytes_for(files))
    job = {**formats.CORPUS.header, "settings": values, "inputs": stamps}
    _require_continuable(folder, job)
    if not storage.exists(storage.join(folder, MANIFEST_FILE)):
        _try_out(settings, files[0].path)
    return files, rules, job


def _lasting_dataset(dataset: str) -> str:
    name, equals, path = ("", "", dataset) if storage.exists(dataset) else dataset.rpartition("=")
    return name + equals + lasting_name(path)


def _try_out(settings: CorpusSettings, path: str) -> None:
    """A wrong format, column or name shows at once, before Ray has taken its time to start."""
    first = next((page for page in read_pages(path, settings.text_field) if isinstance(page, Page)), None)
    if first and isinstance(first.content, bytes):
        crawl_library("trafilatura")
    if first and settings.domains and not first.url:
        raise GapsumError(f"--domains needs each document's address, and {path} has no column `url`.")
    if settings.language != "any" and settings.language not in dict(crawl_library("py3langid").rank("")):
        raise GapsumError(f"The language filter does not know '{settings.language}'. Give --language any.")
    for dataset in settings.exclude:
        command, examples = parse(["examples", "--", dataset])
        assert command.check is not None
        command.check(examples)


def _require_continuable(folder: str, job: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the job as it was begun."""
    if not storage.exists(path := storage.join(folder, _JOB_FILE)):
        require_unused(folder, "a corpus")
        return None
    stored = storage.read_json(path)
    formats.CORPUS.check(path, stored)
    require_same(folder, stored["settings"], job["settings"])
    differences = input_differences([Stamp(*stamp) for stamp in stored["inputs"]], job["inputs"])
    if differences and not storage.exists(storage.join(folder, UNFINISHED_FOLDER, _REFUSED_FILE)):
        raise GapsumError(
            f"{folder} was begun with other input: {'; '.join(differences[:3])}. "
            "Give the same files to continue it, or choose another --out."
        )
    return dict(stored)


def _changed_groups(stored: Mapping[str, Any], job: Mapping[str, Any]) -> list[int]:
    def groups(of: Mapping[str, Any]) -> list[list[Stamp]]:
        stamps = (Stamp(*stamp) for stamp in of["inputs"])
        return [list(itertools.islice(stamps, size)) for size in of["groups"]]

    pairs = itertools.zip_longest(groups(stored), groups(job), fillvalue=list[Stamp]())
    return [group for group, (before, now) in enumerate(pairs) if input_differences(before, now)]


def _run(settings: CorpusSettings) -> None:
    manifest = corpus(settings)
    if rejected := manifest["rejected_records"]:
        warn(f"Bad records skipped: {rejected:,}. They are listed in {storage.join(settings.out, REJECTED_FILE)}.")
    for rule, entry in manifest["removed"].items():
        print(f"{entry['count']:>12,}  {rule}")
        for example in entry["examples"][:2]:
            shown = " ".join(f"{example['url'][:60]} {example['text']}".split())[:100]
            print(" " * 16 + "".join(filter(str.isprintable, shown)))
    print(
        f"{settings.out}: {manifest['documents']:,} documents of {manifest['pages']:,}, in "
        f"{len(manifest['files']):,} files. {MANIFEST_FILE} has more of what was removed."
    )


def _is_finished(settings: CorpusSettings) -> bool:
    done, undone = (storage.exists(storage.join(settings.out, name)) for name in (MANIFEST_FILE, UNFINISHED_FOLDER))
    return done and not undone and bool(_checked(settings))


COMMAND = Command(CorpusSettings, _run, check=_checked, kind="ray", owns_folder=True, finished=_is_finished)
