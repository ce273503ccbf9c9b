"""Writes a report. Its sections and their order stand in `templates/`."""

from collections.abc import Sequence

from finetune.display.pages import render
from finetune.display.tables import Table
from finetune.reports import doubts, plots, sections
from finetune.reports.comparison import bars_of
from finetune.reports.results import REPORT_MARK, Results, by_name
from finetune.reports.results_table import summary_table
from finetune.reports.run import Run
from gapsum.io.outputs import write_output
from gapsum.runtime.credentials import redacted


def write_page(
    path: str, subjects: Sequence[Run | Results], systems: Table | None = None, files: Sequence[str] = ()
) -> None:
    named = by_name(subjects)
    page = render(
        "finetune.reports",
        "report.html",
        subjects=named,
        systems=systems,
        runs={name: subject for name, subject in named.items() if isinstance(subject, Run)},
        bars=bars_of([subject for subject in subjects if isinstance(subject, Results)]),
        doubts=doubts,
        files=files,
        plots=plots,
        redacted=redacted,
        sections=sections,
        summary_table=summary_table,
    )
    write_output(path, [page.encode(errors="replace")], REPORT_MARK)
