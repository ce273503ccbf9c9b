"""`gapsum report`: one HTML file about runs and sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass

from finetune.display.tables import Table
from finetune.reports.console import gist
from finetune.reports.outside import OUTSIDE_HELP
from finetune.reports.results import REPORT_MARK, Results, by_name
from finetune.reports.run import Run
from finetune.reports.sweep_folder import SweepFolder
from finetune.reports.systems import is_summaries_file, systems_table
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.outputs import require_replaceable
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import warn


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """The settings of `gapsum report`."""

    folders: tuple[str, ...] = setting(
        "folders of runs or sweeps, finished or not; or files of `summarize` or `factcheck`",
        positional=True,
        metavar="RUN_OR_SWEEP",
    )
    out: str | None = setting(
        "the file to write (default: report.html in the folder, or here for several)", None, metavar="FILE"
    )
    predictions: tuple[str, ...] = setting(OUTSIDE_HELP, (), repeated=True, metavar="NAME=FILE")
    show: int | None = setting("also print the runs' scores, and their summaries of N test documents", None, minimum=0)


def report(settings: ReportSettings) -> str:
    """Write the report, and return its path."""
    return _write(settings)[0]


def _write(settings: ReportSettings) -> tuple[str, list[Run | Results], Table | None]:
    subjects = _checked_subjects(settings)
    from finetune.reports.page import write_page

    is_inside = len(settings.folders) == 1 and subjects
    path = settings.out or (storage.join(settings.folders[0], "report.html") if is_inside else "report.html")
    files = [*filter(is_summaries_file, settings.folders)]
    write_page(path, subjects, systems := systems_table(files), files)
    for note in (note for subject in subjects if isinstance(subject, Results) for note in subject.notes):
        warn(note)
    return path, subjects, systems


def _checked_subjects(settings: ReportSettings) -> list[Run | Results]:
    if settings.out is not None and not settings.out.lower().endswith((".html", ".htm")):
        raise GapsumError(f"--out is the report's file, so it must end in .html, which '{settings.out}' does not.")
    if settings.out is not None:
        require_replaceable(settings.out, REPORT_MARK)
    paths = dict.fromkeys(
        run for folder in settings.folders if not is_summaries_file(folder) for run in _runs_in(folder)
    )
    subjects = [_subject(path, settings.predictions) for path in paths]
    if settings.predictions and all(isinstance(subject, Run) for subject in subjects):
        raise GapsumError("--predictions is for a sweep. For a run: gapsum evaluate RUN --against FILE")
    return subjects


def _runs_in(folder: str) -> list[str]:
    """A folder that only holds runs and sweeps, as a recipe's does, stands for those."""

    def is_subject(path: str) -> bool:
        return any(storage.exists(storage.join(path, name)) for name in ("sweep.json", "metrics.jsonl"))

    folder = storage.absolute(folder)
    inside = [] if is_subject(folder) else [storage.join(folder, name) for name in storage.list_names(folder)]
    return list(filter(is_subject, inside)) or [folder]


def _subject(path: str, predictions: Sequence[str]) -> Run | Results:
    if (sweep := SweepFolder(path)).exists:
        return Results(sweep, predictions)
    remedy = "Give the --out of `gapsum pretrain`, `finetune` or `sweep`."
    try:
        run = Run(path)
    except GapsumError as error:
        raise GapsumError(f"{error} {remedy}") from error
    if not run.config:
        raise MissingInputError(
            f"{path} {'is neither a run nor a sweep' if storage.exists(path) else 'does not exist'}. {remedy}", path
        )
    return run


def _run(settings: ReportSettings) -> None:
    path, subjects, systems = _write(settings)
    if systems:
        print(systems.as_text())
    if settings.show is not None:
        runs = {name: it for name, it in by_name(subjects).items() if isinstance(it, Run)}
        print("", *gist(runs, settings.show), sep="\n")
    print(redacted(path))


COMMAND = Command(ReportSettings, _run, check=_checked_subjects)
