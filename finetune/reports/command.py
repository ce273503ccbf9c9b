"""`gapsum report` writes one HTML page about runs, sweeps, ladders and files of summaries."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from finetune.display.score_table import MAIN_METRICS, ScoreTable
from finetune.display.tables import without_control_characters
from finetune.reports.ladder import ladder_paragraphs
from finetune.reports.page import REPORT_MARK, Subject, by_short_name, write_report_page
from finetune.reports.runs import (
    SampleDocument,
    TitledText,
    open_redacted,
    sample_documents,
    scoring_key,
    with_recall_note,
)
from finetune.reports.summary_files import compare_summary_files, is_summary_file
from finetune.reports.sweeps.results import PREDICTIONS_HELP, SweepScores
from finetune.reports.sweeps.sweep_folder import SweepFolder
from gapsum.commands.command import Command
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.outputs import require_replaceable
from gapsum.records import encoding_setting
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError, MissingInputError
from gapsum.runtime.progress import warn
from gapsum.training.ladder.folder import Ladder, is_ladder, read_ladder
from gapsum.training.run import RunFolder

# The layout of `--show`, in characters.
_LINE_WIDTH = 100
_MIN_TEXT_WIDTH = 40
_MAX_DOCUMENT_LENGTH = 500


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    """The settings of `gapsum report`."""

    folders: tuple[str, ...] = setting(
        "folders of runs or sweeps, finished or not, that of a ladder, or .jsonl files that `summarize` or "
        "`factcheck` wrote",
        positional=True,
        metavar="RUN_OR_SWEEP",
    )
    out: str | None = setting(
        "the HTML file to write (default: report.html, inside the folder if only one is given)", None, metavar="FILE"
    )
    predictions: tuple[str, ...] = setting(PREDICTIONS_HELP, (), repeated=True, metavar="NAME=FILE")
    encoding: str = encoding_setting()  # This is for the files of --predictions. The others are gapsum's own.
    show: int | None = setting("also print the runs' scores, and their summaries of N test documents", None, minimum=0)


@dataclass(frozen=True)
class _WrittenReport:
    """Where a report is, and the parts of it that the command also prints."""

    path: str
    runs: dict[str, RunFolder]
    ladders: list[Ladder]
    summary_files_table: ScoreTable | None


def report(settings: ReportSettings) -> str:
    """Write the report, and return its path."""
    return _write_report(settings).path


def _write_report(settings: ReportSettings) -> _WrittenReport:
    subjects = _open_subjects(settings)
    summary_files = [path for path in settings.folders if is_summary_file(path)]
    summary_files_table = compare_summary_files(summary_files) if summary_files else None
    if settings.out:
        path = settings.out
    elif subjects and len(settings.folders) == 1:
        path = storage.join(settings.folders[0], "report.html")
    else:
        path = "report.html"
    write_report_page(path, subjects, summary_files_table, summary_files)
    for subject in subjects:
        if isinstance(subject, SweepScores):
            for note in subject.notes:
                warn(note)
    runs = {name: subject for name, subject in by_short_name(subjects).items() if isinstance(subject, RunFolder)}
    ladders = [subject for subject in subjects if isinstance(subject, Ladder)]
    for ladder in ladders:
        for warning in ladder.warnings:
            warn(warning)
    return _WrittenReport(path, runs, ladders, summary_files_table)


def _open_subjects(settings: ReportSettings) -> list[Subject]:
    """Check the settings, and open the runs, sweeps and ladders that the report is about."""
    if settings.out is not None:
        if not settings.out.lower().endswith((".html", ".htm")):
            raise GapsumError(f"--out names the report's file, so it must end in .html. It is '{settings.out}'.")
        require_replaceable(settings.out, REPORT_MARK)
    folders = [path for path in settings.folders if not is_summary_file(path)]
    unique_paths = dict.fromkeys(path for folder in folders for path in _runs_and_sweeps_in(folder))
    subjects = [_open_subject(path, settings.predictions, settings.encoding) for path in unique_paths]
    if settings.predictions and not any(isinstance(subject, SweepScores) for subject in subjects):
        raise GapsumError("--predictions is for a sweep. For a run: gapsum evaluate RUN --against FILE")
    return subjects


def _runs_and_sweeps_in(folder: str) -> list[str]:
    """Return the runs and sweeps inside a folder that is neither, such as a recipe's, and otherwise the folder."""
    folder = storage.absolute(folder)
    if _is_run_or_sweep(folder) or is_ladder(folder):
        return [folder]
    children = [storage.join(folder, name) for name in storage.list_names(folder)]
    inside = [child for child in children if _is_run_or_sweep(child)]
    return inside if inside else [folder]


def _is_run_or_sweep(folder: str) -> bool:
    return any(storage.exists(storage.join(folder, name)) for name in ("sweep.json", "metrics.jsonl"))


def _open_subject(path: str, predictions: Sequence[str], encoding: str) -> Subject:
    if is_ladder(path):
        return read_ladder(path)
    sweep = SweepFolder(path)
    if sweep.exists:
        return SweepScores(sweep, predictions, encoding)
    remedy = "Give the --out of `gapsum pretrain`, `finetune` or `sweep`."
    try:
        run = open_redacted(path)
    except GapsumError as error:
        raise GapsumError(f"{error} {remedy}") from error
    if not run.exists:
        cause = "is neither a run nor a sweep" if storage.exists(path) else "does not exist"
        raise MissingInputError(f"{path} {cause}. {remedy}", path)
    return run


def _samples_and_scores(runs: Mapping[str, RunFolder], documents: int) -> Iterator[str]:
    """Yield the paragraphs of `--show`: for each test set, its first documents and then a table of the scores."""
    tested = [name for name, run in runs.items() if run.test_scores]
    for names in group_by(tested, lambda name: scoring_key(runs[name])).values():
        comparable = {name: runs[name] for name in names}
        for sample in sample_documents(comparable, documents):
            yield _format_sample(sample)
        first = runs[names[0]]
        systems = {with_recall_note(name, run): run.test_scores for name, run in comparable.items()}
        title = f"On {first.test_scores['count']:,} test documents"
        yield ScoreTable.of_systems(title, systems | first.baseline_scores, MAIN_METRICS).as_text()


def _format_sample(sample: SampleDocument) -> str:
    """Return a shortened document and its summaries, each wrapped to the right of its title."""
    document = TitledText(sample.document.title, textwrap.shorten(sample.document.text, _MAX_DOCUMENT_LENGTH))
    entries = [document, *sample.references, *sample.predictions]
    margin = max(len(entry.title) for entry in entries) + 2
    line_break = "\n" + " " * margin
    paragraph = ""
    for title, text in entries:
        lines = textwrap.wrap(without_control_characters(text), max(_LINE_WIDTH - margin, _MIN_TEXT_WIDTH))
        paragraph += without_control_characters(title).ljust(margin) + line_break.join(lines) + "\n"
    return paragraph


def _run(settings: ReportSettings) -> None:
    written = _write_report(settings)
    if written.summary_files_table:
        print(written.summary_files_table.as_text())
    for ladder in written.ladders:
        print(*ladder_paragraphs(ladder), sep="\n")
    if settings.show is not None:
        print("", *_samples_and_scores(written.runs, settings.show), sep="\n")
    print(redact(written.path))


COMMAND = Command(ReportSettings, _run, check=_open_subjects)
