"""Writes a report's HTML page.

The templates in `templates/` hold the sections and their order. They call the functions here for tables and phrases,
and those in `plots.py` for figures. A function returns None where there is nothing to show.
"""

import collections
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import regex

from cluster.jobs.pruning import reason_for_pruning
from finetune.display.score_table import ScoreRow, ScoreTable, format_score
from finetune.display.tables import Table
from finetune.evaluation.analyses import measure_rows
from finetune.evaluation.files import read_predictions
from finetune.evaluation.rows import PredictionRow
from finetune.reports import ladder as ladder_tables
from finetune.reports.phases import phases_table
from finetune.reports.published import published_table
from finetune.reports.runs import sample_documents, scoring_key, shared_lead, with_recall_note
from finetune.reports.sweeps.comparison import Bar, comparison_bars
from finetune.reports.sweeps.results import ResultRow, SweepScores
from finetune.reports.sweeps.results_table import describe_costs, sweep_table
from finetune.reports.sweeps.verdict.sentences import sweep_verdict
from gapsum.io.outputs import write_output
from gapsum.runtime.batching import group_by
from gapsum.runtime.credentials import redact
from gapsum.training.ladder.folder import Ladder
from gapsum.training.reporting.probe_scores import PROBE_TITLES, format_probe_score, last_probe_line
from gapsum.training.run import RunFolder

# What one part of a report is about.
Subject = RunFolder | SweepScores | Ladder

# A file that has this near its start is a report, and may be replaced by a newer one.
REPORT_MARK = b"<title>gapsum: "
# A character that continues a word or a number. Those of Chinese and Japanese do not, since these have no spaces.
_WORD_CHARACTER = r"(?![\p{Han}\p{Hiragana}\p{Katakana}])[\p{L}\p{M}\d]"
# Matches a text of the list `absent`, but not inside a longer word or number, as 5 is in 15 and 5.2.
_ABSENT_TEXT = rf"((?<!{_WORD_CHARACTER}|\d[.,])\L<absent>(?!{_WORD_CHARACTER}|[.,]\d))"


def write_report_page(
    path: str,
    subjects: Sequence[Subject],
    summary_files_table: ScoreTable | None = None,
    summary_files: Sequence[str] = (),
) -> None:
    """Write the report about these runs, sweeps and ladders, and about any files of summaries, to `path`."""
    # Jinja and matplotlib are slow to import, and `--help` does not need them.
    from finetune.display.pages import render
    from finetune.reports import plots, steps_plot
    from finetune.reports.cost_plot import cost_plot
    from finetune.reports.grid_plot import grid_plots
    from finetune.reports.ladder_plots import ladder_plots

    named = by_short_name(subjects)
    page = render(
        "finetune.reports",
        "report.html",
        subjects=named,
        sweeps={name: subject for name, subject in named.items() if isinstance(subject, SweepScores)},
        runs={name: subject for name, subject in named.items() if isinstance(subject, RunFolder)},
        ladder_tables=ladder_tables,
        ladder_plots=ladder_plots,
        bars=comparison_bars([subject for subject in subjects if isinstance(subject, SweepScores)]),
        summary_files=summary_files,
        summary_files_table=summary_files_table,
        plots=plots,
        cost_plot=cost_plot,
        grid_plots=grid_plots,
        steps_plots=steps_plot.steps_plots,
        **_TEMPLATE_FUNCTIONS,
    )
    write_output(path, [page.encode(errors="replace")], REPORT_MARK)


def by_short_name(subjects: Sequence[Subject]) -> dict[str, Subject]:
    """Return the subjects by their names in a report: their paths without the folders that all share."""
    paths = [redact(subject.path).split("/") for subject in subjects]
    while paths and all(len(path) > 1 and path[0] == paths[0][0] for path in paths):
        paths = [path[1:] for path in paths]
    return {"/".join(path): subject for path, subject in zip(paths, subjects, strict=True)}


# One run


def describe_run(run: RunFolder) -> list[str]:
    """Return the phrases under a run's heading: its command, data, starting model and outcome."""
    system, init = run.settings.get("system", "seq2seq"), run.settings.get("init")
    phrases = [f"gapsum {run.command}"]
    if system != "seq2seq":
        phrases.append(system)
    if run.dataset:
        phrases.append(f"{run.dataset.name}, {run.dataset.train_examples:,} training examples")
    if folds := run.settings.get("folds"):
        phrases.append(f"scored by cross-validation in {folds} folds")
    if not init:
        phrases.append("from scratch")
    elif system.startswith("transformer-"):  # BERTSUM's baselines take no weights from --init.
        phrases.append(f"from scratch, with the vocabulary of {init}")
    else:
        phrases.append(f"from {init}")
    if run.is_finished:
        phrases.append(describe_progress(run))
        if run.best_step is not None:
            phrases.append(f"best checkpoint at step {run.best_step:,}")
    return phrases


def describe_progress(run: RunFolder) -> str:
    """Return how far the run has come, as in "unfinished at step 200 of 2,000"."""
    if not run.exists:
        return "pruned" if reason_for_pruning(run.path) else "not begun"
    if run.is_finished:
        return f"finished at step {run.finished_steps:,}"
    step = max((line["step"] for line in run.logged_metrics), default=0)
    diverged = ", having diverged" if run.has_diverged else ""
    return f"unfinished at step {step:,} of {run.settings['steps']:,}{diverged}"


def run_scores_table(run: RunFolder) -> ScoreTable:
    """Return a tested run's scores beside those of its baselines."""
    return ScoreTable.of_systems("System", {"This run": run.test_scores} | run.baseline_scores)


def last_samples_line(run: RunFolder) -> dict[str, Any] | None:
    """Return the last line of metrics that has samples, which pretraining logs when it validates."""
    return next((line for line in reversed(run.logged_metrics) if line.get("samples")), None)


def settings_table(run: RunFolder) -> Table:
    """Return the settings that have a value, named as their flags are."""
    rows = []
    for name, value in run.settings.items():
        if value is None or value == []:
            continue
        text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
        rows.append([name.replace("_", "-"), text])
    return Table(["Setting", "Value"], rows)


# Several runs


def overview_table(runs: Mapping[str, RunFolder]) -> ScoreTable:
    """Return a row for each run, with its progress, its lowest validation loss and its test scores."""
    rows = []
    for name, run in runs.items():
        losses = [line["validation_loss"] for line in run.logged_metrics if "validation_loss" in line]
        lowest_loss = f"{min(losses):.3f}" if losses else "-"
        labels = [with_recall_note(name, run), describe_progress(run), lowest_loss]
        rows.append(ScoreRow(labels, run.test_scores, format_score))
    return ScoreTable(["Run", "State", "Lowest validation loss"], rows, right_aligned=range(2, 7))


def probe_table(runs: Mapping[str, RunFolder]) -> Table | None:
    """Return the latest scores of each run that was probed."""
    rows = []
    for name, run in runs.items():
        if line := last_probe_line(run.logged_metrics):
            scores = [format_probe_score(key, line[key]) if key in line else "-" for key in PROBE_TITLES]
            rows.append([name, f"{line['step']:,}", *scores])
    header = ["Probe of", "Step", *PROBE_TITLES.values()]
    return Table(header, rows, range(1, len(header))) if rows else None


def baselines_table(runs: Iterable[RunFolder]) -> ScoreTable | None:
    """Return the scores of the runs' baselines. Runs that share their test documents share these rows."""
    rows = {}
    for run in runs:
        if not run.test_scores or run.dataset is None:
            continue
        for name, scores in run.baseline_scores.items():
            labels = [with_recall_note(run.dataset.name, run), name, f"{scores['count']:,}"]
            rows[scoring_key(run), name, scores["rouge1"]] = ScoreRow(labels, scores, format_score)
    if not rows:
        return None
    return ScoreTable(["Data set", "Baseline", "Documents"], rows.values(), right_aligned=range(2, 7))


def analyses_table(runs: Mapping[str, RunFolder]) -> Table | None:
    """Return measures such as length and copying for runs on the same test documents, LEAD and the references."""
    systems = {name: run.test_scores for name, run in runs.items() if run.test_scores}
    if not systems:
        return None
    systems |= shared_lead(runs.values())
    columns = {name: scores["analyses"]["predictions"] for name, scores in systems.items()}
    columns["References"] = next(iter(systems.values()))["analyses"]["references"]
    return Table(["", *columns], measure_rows(list(columns.values())), range(1, len(columns) + 1))


# Sweeps


def describe_cell_counts(results: SweepScores) -> str:
    """Return how many cells have each status, as in "1 failed, 12 finished"."""
    counts = collections.Counter(result.status for result in results.cells)
    return ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))


def describe_failures(results: SweepScores) -> str:
    """Return a line for each failed cell, with the cause."""
    failed = [result for result in results.cells if result.status == "failed"]
    return "\n".join(f"{result.cell.name} failed: {result.failure}" for result in failed)


def smallest_and_largest_runs(rows: Sequence[ResultRow]) -> dict[str, RunFolder]:
    """Return each model's first tested run at its fewest and at its most examples, by a name for each."""
    runs = {}
    for model, model_rows in group_by(rows, lambda row: row.cell.model).items():
        if tested := [row for row in model_rows if row.runs]:
            for row in (tested[0], tested[-1]):
                runs[f"{model}, {row.size_label} examples"] = row.runs[0]
    return runs


def bars_table(bars: Sequence[Bar]) -> Table:
    """Return the heights and intervals of the bar chart as numbers."""
    rows = []
    for bar in bars:
        interval = "{:.3f} to {:.3f}".format(*bar.interval) if bar.interval else "-"
        rows.append([bar.dataset, bar.size, bar.model, f"{bar.height:.3f}", interval])
    return Table(["Data set", "Size", "Model", "Bar", "Interval"], rows, range(3, 5))


# Fact-checked summaries


def least_supported(path: str, count: int) -> list[PredictionRow]:
    """Return the `count` summaries of a run or a file that their documents support least. Empty ones are left out."""

    def support(row: PredictionRow) -> float:
        assert row.checked is not None
        return row.checked["support"]

    rows = read_predictions(path, unlabelled=True)
    return heapq.nsmallest(count, (row for row in rows if row.checked and row.checked["sentences"]), key=support)


def weakest_first(sentences: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return a summary's checked sentences, each with its "number", by rising support.

    The weakest comes first because the page shows only the start of a long summary without scrolling.
    """
    numbered = [{**sentence, "number": number} for number, sentence in enumerate(sentences, 1)]
    return sorted(numbered, key=lambda sentence: sentence["support"])


def mark_absent_words(sentence: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield a checked sentence in pieces, each with its CSS class.

    The class is "fact" for a name or number that the document lacks, "word" for another such word, and otherwise "".
    """
    classes = dict.fromkeys(sentence["absent_words"], "word")
    classes |= dict.fromkeys([*sentence["absent_names"], *sentence["absent_numbers"]], "fact")
    pieces = regex.split(_ABSENT_TEXT, sentence["text"], absent=classes) if classes else [sentence["text"]]
    for number, text in enumerate(pieces):
        is_match = number % 2 == 1  # `split` alternates between the text before a match and the match.
        if text:
            yield text, classes[text] if is_match else ""


_TEMPLATE_FUNCTIONS = {
    "analyses_table": analyses_table,
    "bars_table": bars_table,
    "baselines_table": baselines_table,
    "describe_cell_counts": describe_cell_counts,
    "describe_costs": describe_costs,
    "describe_failures": describe_failures,
    "describe_progress": describe_progress,
    "describe_run": describe_run,
    "last_samples_line": last_samples_line,
    "least_supported": least_supported,
    "mark_absent_words": mark_absent_words,
    "overview_table": overview_table,
    "phases_table": phases_table,
    "probe_table": probe_table,
    "published_table": published_table,
    "redacted": redact,
    "run_scores_table": run_scores_table,
    "sample_documents": sample_documents,
    "settings_table": settings_table,
    "smallest_and_largest_runs": smallest_and_largest_runs,
    "sweep_table": sweep_table,
    "sweep_verdict": sweep_verdict,
    "weakest_first": weakest_first,
}
