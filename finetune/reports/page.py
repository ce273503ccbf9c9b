"""Which sections a report has, and in what order."""

import itertools
from collections.abc import Iterator, Sequence

from finetune.reports import sections
from finetune.reports.comparison import bars_of
from finetune.reports.html import Html, folded, note, page, table, tag, warning
from finetune.reports.plots import Plot, analysis_plot, bar_plot, loss_plot, rouge_plot
from finetune.reports.results import ResultRow, Results, Run, grouped
from finetune.reports.results_table import summary_table
from finetune.sweeps.folder import file_name
from gapsum.io import storage

_RUN_SAMPLES, _SWEEP_SAMPLES = 8, 4


def write_page(path: str, subjects: Sequence[Run | Results]) -> None:
    names = _names([subject.path if isinstance(subject, Run) else subject.folder.path for subject in subjects])
    runs = {name: subject for name, subject in zip(names, subjects, strict=True) if isinstance(subject, Run)}
    parts = list(_comparison(runs)) if len(runs) > 1 else []
    parts += sections.titled(
        "h1", "Models compared", sections.comparison([s for s in subjects if isinstance(s, Results)])
    )
    for name, subject in zip(names, subjects, strict=True):
        parts += [tag("h1", name), *(_run(name, subject) if isinstance(subject, Run) else _sweep(subject))]
    storage.write_bytes(path, page(f"gapsum: {', '.join(names)}", parts).encode(errors="replace"))


def sweep_plots(results: Results) -> dict[str, Plot]:
    """By a name for the file, inside the sweep's folder."""
    plots = {"comparison": bar_plot(bars) if (bars := bars_of([results])) else None}
    for dataset, rows in results.datasets.items():
        plots[f"{file_name(dataset)}/rouge"] = rouge_plot(dataset, rows)
        for model, curve in _by_model(rows).items():
            plots[f"{file_name(dataset)}/{file_name(model)}/loss"] = _losses_by_size(curve)
    return {name: plot for name, plot in plots.items() if plot}


def _names(paths: Sequence[str]) -> list[str]:
    """Each path without the folders that all share."""
    parts = [path.split("/") for path in paths]
    levels = zip(*(folders for *folders, _ in parts), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(path[shared:]) for path in parts]


def _comparison(runs: dict[str, Run]) -> Iterator[Html]:
    yield tag("h1", f"{len(runs)} runs")
    yield from sections.overview(runs)
    yield from sections.baselines(runs.values())
    for command, named in grouped(runs.items(), lambda item: item[1].config["command"]).items():
        if len(named) > 1:
            yield from sections.figures(loss_plot(f"gapsum {command}", {name: [run] for name, run in named}))


def _run(name: str, run: Run) -> Iterator[Html]:
    yield from sections.state(run)
    yield from sections.titled("h2", "Test scores", sections.scores_on_test(run), sections.published(run))
    yield from sections.titled("h2", "Training", sections.figures(loss_plot(name, {name: [run]})))
    yield from sections.titled(
        "h2", "Analyses", sections.figures(analysis_plot(run)), sections.analyses({"Predictions": run})
    )
    yield from sections.titled(
        "h2", "Samples", sections.samples({"Prediction": run}, _RUN_SAMPLES), sections.training_samples(run)
    )
    yield folded("Settings", *sections.settings(run))


def _sweep(results: Results) -> Iterator[Html]:
    yield from sections.sweep_state(results)
    yield table(summary_table(results))
    yield note(
        "Test F1, unless marked: the mean ± the standard deviation over the runs, one for each seed. "
        "Checkpoints and grid points are chosen on validation alone."
    )
    yield from map(warning, results.notes)
    for dataset, rows in results.datasets.items():
        yield from sections.titled("h2", dataset, _dataset(dataset, rows))
    yield folded("All cells", *sections.overview({outcome.cell.name: outcome.run for outcome in results.outcomes}))


def _dataset(dataset: str, rows: Sequence[ResultRow]) -> Iterator[Html]:
    if plot := rouge_plot(dataset, rows):
        yield from sections.figures(plot)
        yield note("The band is one standard deviation over the seeds.")
    yield from sections.published(next((run for row in rows for run in row.runs), None))
    curves = _by_model(rows).values()
    yield from sections.titled("h3", "Training", sections.figures(*map(_losses_by_size, curves)))
    # Each model at its fewest and its most examples.
    finished = ([row for row in curve if row.runs] for curve in curves)
    ends = {f"{row.cell.model}, {row.size} examples": row.runs[0] for c in finished for row in (*c[:1], *c[-1:])}
    yield from sections.titled("h3", "Analyses, of the first seed", sections.analyses(ends))
    yield from sections.titled("h3", "Samples, of the first seed", sections.samples(ends, _SWEEP_SAMPLES))


def _by_model(rows: Sequence[ResultRow]) -> dict[str, list[ResultRow]]:
    return grouped(rows, lambda row: row.cell.model)


def _losses_by_size(curve: Sequence[ResultRow]) -> Plot | None:
    groups = {f"{row.size} examples": [o.run for o in row.outcomes] for row in curve if row.cell.examples != 0}
    return loss_plot(f"{curve[0].cell.dataset} from {curve[0].cell.model}", groups)
