"""The tables and phrases that a report's templates ask for. A table is None where there is nothing to show."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from finetune.display.tables import Table
from finetune.evaluation.analyses import measure_rows
from finetune.evaluation.score_table import LABELS, with_interval
from finetune.reports.comparison import Bar
from finetune.reports.published import published_bertsum_table, published_on_all, published_table
from finetune.reports.results import ResultRow, Results
from finetune.reports.run import SCORES, Run, lead_of
from gapsum.runtime.batching import grouped

# Texts side by side: in each column, titles with their texts.
Columns = list[list[tuple[str, str]]]


def facts(run: Run) -> list[str]:
    facts = [f"gapsum {run.config['command']}", *{run.settings.get("system", "seq2seq")} - {"seq2seq"}]
    if run.dataset:
        facts += [f"{run.dataset['name']}, {run.dataset['train_examples']:,} training examples"]
    if run.settings.get("folds"):
        facts += [f"scored by cross-validation in {run.settings['folds']} folds"]
    facts += [f"from {_start(run)}", *([progress(run)] if run.finished else [])]
    if run.best and run.finished:
        facts += [f"best checkpoint at step {run.best['step']:,}"]
    return facts


def _start(run: Run) -> str:
    init = run.settings.get("init")
    if init and run.settings.get("system", "").startswith("transformer-"):
        return f"nothing, with the vocabulary of {init}"
    return init or "nothing"


def progress(run: Run) -> str:
    if not run.config:
        return "not begun"
    if run.finished:
        return f"finished at step {run.config['finished_steps']:,}"
    step = max((line["step"] for line in run.metrics), default=0)
    diverged = ", having diverged" if run.config.get("diverged") else ""
    return f"unfinished at step {step:,} of {run.settings['steps']:,}{diverged}"


def cell_counts(results: Results) -> str:
    counts = collections.Counter(outcome.status for outcome in results.outcomes)
    return ", ".join(f"{count:,} {status}" for status, count in sorted(counts.items()))


def failures(results: Results) -> str:
    return "\n".join(f"{o.cell.name} failed: {o.failure}" for o in results.outcomes if o.status == "failed")


def ends_of_curves(rows: Sequence[ResultRow]) -> dict[str, Run]:
    """Each model's first seed, at its fewest and its most examples."""
    curves = ([row for row in curve if row.runs] for curve in grouped(rows, lambda row: row.cell.model).values())
    return {f"{row.cell.model}, {row.size} examples": row.runs[0] for c in curves for row in (*c[:1], *c[-1:])}


def overview(runs: Mapping[str, Run]) -> Table:
    rows = []
    for name, run in runs.items():
        losses = [line["validation_loss"] for line in run.metrics if "validation_loss" in line]
        scores = (_number(run.scores.get(score), 2) for score in SCORES)
        rows.append([run.marked(name), progress(run), _number(min(losses, default=None), 3), *scores])
    return Table(["Run", "State", "Lowest validation loss", *SCORES.values()], rows, range(2, 7))


def baselines(runs: Iterable[Run]) -> Table | None:
    """Each once for the runs that share their test documents."""
    rows = {
        (run.test_identity, name, scores["rouge1"]): [
            *(run.marked(run.dataset["name"]), name, f"{scores['count']:,}"),
            *(_number(scores[score], 2) for score in SCORES),
        ]
        for run in runs
        if run.scores
        for name, scores in run.baselines.items()
    }
    header = ["Data set", "Baseline", "Documents", *SCORES.values()]
    return Table(header, list(rows.values()), range(2, 7)) if rows else None


def scores_on_test(run: Run) -> Table:
    systems = {"This run": run.scores} | run.baselines
    kinds = [kind for kind in LABELS if kind in run.scores]
    rows = [[name, *(with_interval(scores, kind) for kind in kinds)] for name, scores in systems.items()]
    return Table(["System", *map(LABELS.__getitem__, kinds)], rows, range(1, 1 + len(kinds)))


def published(run: Run) -> Iterator[tuple[str, Table]]:
    """The paper that reports on the run's data set, if one does, and its scores."""
    if (known := run.known) is None:
        return
    if run.settings.get("system", "seq2seq") != "seq2seq" and (scores := published_bertsum_table(known)):
        yield "BERTSUM, from the Perl ROUGE,", scores
    elif published_on_all(known):
        yield "PEGASUS", published_table(known)


def bar_table(bars: Sequence[Bar]) -> Table:
    rows = [[bar.group, bar.model, f"{bar.height:.3f}", f"{bar.low:.3f} to {bar.high:.3f}"] for bar in bars]
    return Table(["Data set", "Model", "Bar", "Interval"], rows, range(2, 4))


def analyses(runs: Mapping[str, Run]) -> Table | None:
    """The runs share their test documents."""
    if not (scored := {name: run for name, run in runs.items() if run.scores}):
        return None
    columns = {name: run.scores["analyses"]["predictions"] for name, run in scored.items()}
    if lead := lead_of(scored.values()):
        columns[lead[0]] = lead[1]["analyses"]["predictions"]
    columns["References"] = next(iter(scored.values())).scores["analyses"]["references"]
    return Table(["", *columns], measure_rows(list(columns.values())), range(1, len(columns) + 1))


def samples(runs: Mapping[str, Run], count: int) -> Iterator[Columns]:
    """The runs share their test documents."""
    predictions = {name: rows for name, run in runs.items() if (rows := run.predictions(count))}
    for rows in zip(*predictions.values(), strict=False):
        first = rows[0]
        references = first["reference"] if isinstance(first["reference"], list) else [first["reference"]]
        yield [
            [(f"Document {first['id']}", first["document"])],
            [("Reference", reference) for reference in references],
            [(name, row["prediction"]) for name, row in zip(predictions, rows, strict=True)],
        ]


def training_sample(sample: Mapping[str, str]) -> Columns:
    return [[(name.capitalize(), text)] for name, text in sample.items()]


def settings(run: Run) -> Table:
    rows = [
        [name.replace("_", "-"), _setting(value)] for name, value in run.settings.items() if value not in (None, [])
    ]
    return Table(["Setting", "Value"], rows)


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _setting(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
