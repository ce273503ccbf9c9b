"""Writes a sweep's results into its folder: the tables, the plots and the page."""

from finetune.display.tables import escape_markdown
from finetune.reports.page import write_report_page
from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.results_table import cells_csv, describe_costs, sweep_table
from finetune.reports.sweeps.sweep_folder import safe_file_name
from finetune.reports.sweeps.verdict.sentences import Verdict, sweep_verdict
from gapsum.io import storage


def write_results(results: SweepScores, *, tables_only: bool = False) -> Verdict:
    """Write `results.csv` and `results.md`, and unless `tables_only` the report and its plots. Return the verdict."""
    _write(results, "results.csv", cells_csv(results).encode(errors="replace"))
    verdict = sweep_verdict(results)
    notes = [f"{escape_markdown(note)}\n" for note in (*describe_costs(results), *results.notes)]
    markdown = "\n".join([verdict.as_markdown(), sweep_table(results).as_markdown(), *notes])
    _write(results, "results.md", markdown.encode(errors="replace"))
    if not tables_only:
        write_report_page(storage.join(results.path, "report.html"), [results])
        _write_plots(results)
    return verdict


def _write_plots(results: SweepScores) -> None:
    # Matplotlib is slow to import, and `--help` does not need it.
    from finetune.reports.cost_plot import cost_plot
    from finetune.reports.grid_plot import grid_plots
    from finetune.reports.plots import sweep_plots
    from finetune.reports.steps_plot import steps_plots_by_file

    plots = sweep_plots(results) | steps_plots_by_file(results)
    for dataset in results.rows_by_dataset:
        folder = safe_file_name(dataset)
        if plot := cost_plot(results, dataset):
            plots[f"{folder}/cost"] = plot
        plots |= {f"{folder}/grid-{flag}": plot for flag, plot in grid_plots(results, dataset).items()}
    for name, plot in plots.items():
        _write(results, f"{name}.png", plot.as_bytes("png"))


def _write(results: SweepScores, name: str, content: bytes) -> None:
    storage.write_bytes(storage.join(results.path, name), content)
