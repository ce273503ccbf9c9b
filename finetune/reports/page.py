"""Writes a report. Its sections and their order stand in `templates/`."""

import itertools
from collections.abc import Sequence

from finetune.display.pages import render
from finetune.reports import plots, sections
from finetune.reports.comparison import bars_of
from finetune.reports.results import Results, Run
from finetune.reports.results_table import summary_table
from gapsum.io import storage


def write_page(path: str, subjects: Sequence[Run | Results]) -> None:
    names = _names([subject.path if isinstance(subject, Run) else subject.folder.path for subject in subjects])
    named = dict(zip(names, subjects, strict=True))
    page = render(
        "finetune.reports",
        "report.html",
        subjects=named,
        runs={name: subject for name, subject in named.items() if isinstance(subject, Run)},
        bars=bars_of([subject for subject in subjects if isinstance(subject, Results)]),
        plots=plots,
        sections=sections,
        summary_table=summary_table,
    )
    storage.write_bytes(path, page.encode(errors="replace"))


def _names(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all share."""
    parts = [path.split("/") for path in paths]
    levels = zip(*(folders for *folders, _ in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(path[shared:]) for path in parts]
