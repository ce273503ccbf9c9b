"""The sections of a report. Each yields nothing where there is nothing to show."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from finetune.evaluation.analyses import MEASURES
from finetune.reports.comparison import bars_of
from finetune.reports.html import Html, folded, image, note, table, tag, warning
from finetune.reports.plots import Plot, bar_plot
from finetune.reports.published import published_bertsum_table, published_table
from finetune.reports.results import SCORES, Results, Run, lead_of
from finetune.reports.results_table import Table

_LONGEST_TEXT = 4000


def titled(level: str, title: str, *sections: Iterable[Html]) -> Iterator[Html]:
    if parts := [part for section in sections for part in section]:
        yield tag(level, title)
        yield from parts


def figures(*plots: Plot | None) -> Iterator[Html]:
    return (image(plot.as_bytes("svg"), plot.title) for plot in plots if plot)


def state(run: Run) -> Iterator[Html]:
    facts = [f"gapsum {run.config['command']}", *{run.settings.get("system", "seq2seq")} - {"seq2seq"}]
    if run.dataset:
        facts += [f"{run.dataset['name']}, {run.dataset['train_examples']:,} training examples"]
    facts += [f"from {_start(run)}", *([_progress(run)] if run.finished else [])]
    if run.best and run.finished:
        facts += [f"best checkpoint at step {run.best['step']:,}"]
    yield note(" · ".join(facts))
    if not run.finished:
        yield warning(f"This run is {_progress(run)}.")


def _start(run: Run) -> str:
    init = run.settings.get("init")
    if init and run.settings.get("system", "").startswith("transformer-"):
        return f"nothing, with the vocabulary of {init}"
    return init or "nothing"


def _progress(run: Run) -> str:
    if not run.config:
        return "not begun"
    if run.finished:
        return f"finished at step {run.config['finished_steps']:,}"
    step = max((line["step"] for line in run.metrics), default=0)
    diverged = ", having diverged" if run.config.get("diverged") else ""
    return f"unfinished at step {step:,} of {run.settings['steps']:,}{diverged}"


def sweep_state(results: Results) -> Iterator[Html]:
    counts = collections.Counter(outcome.status for outcome in results.outcomes)
    yield note(f"gapsum sweep · cells: {', '.join(f'{count:,} {status}' for status, count in sorted(counts.items()))}")
    if failed := [f"{o.cell.name} failed: {o.failure}" for o in results.outcomes if o.status == "failed"]:
        yield warning("\n".join(failed))


def overview(runs: Mapping[str, Run]) -> Iterator[Html]:
    rows = []
    for name, run in runs.items():
        losses = [line["validation_loss"] for line in run.metrics if "validation_loss" in line]
        scores = (_number(run.scores.get(score), 2) for score in SCORES)
        rows.append([run.marked(name), _progress(run), _number(min(losses, default=None), 3), *scores])
    yield table(Table(["Run", "State", "Lowest validation loss", *SCORES.values()], rows, range(2, 7)))


def baselines(runs: Iterable[Run]) -> Iterator[Html]:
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
    if rows:
        yield table(Table(["Data set", "Baseline", "Documents", *SCORES.values()], list(rows.values()), range(2, 7)))


def scores_on_test(run: Run) -> Iterator[Html]:
    if not run.scores:
        return
    systems = {"This run": run.scores} | run.baselines
    rows = [
        [name, *("{:.2f} ({:.2f} to {:.2f})".format(scores[score], *scores["intervals"][score]) for score in SCORES)]
        for name, scores in systems.items()
    ]
    yield table(Table(["System", *SCORES.values()], rows, range(1, 5)))
    score = "Limited-length recall" if run.settings.get("limited_recall") else "F1"
    steps = ", ".join(f"{checkpoint['step']:,}" for checkpoint in run.scores.get("checkpoints", ()))
    mean = f" This run's are the mean over its checkpoints of steps {steps}." if steps else ""
    documents = f"{run.scores['count']:,} test documents"
    yield note(f"{score} on {documents}, with 95% bootstrap intervals.{mean} {run.scores['signature']}")


def published(run: Run | None) -> Iterator[Html]:
    if run is None or (known := run.known) is None:
        return
    caveat = "for the whole test set, and not measured here. Scores on a part of it, or on other files, do not compare."
    if run.settings.get("system", "seq2seq") != "seq2seq" and (scores := published_bertsum_table(known)):
        yield table(scores)
        yield note(f"Published by the authors of BERTSUM, from the Perl ROUGE, {caveat}")
    elif known.published:
        yield table(published_table(known))
        yield note(f"Published by the authors of PEGASUS {caveat}")


def comparison(sweeps: Sequence[Results]) -> Iterator[Html]:
    if bars := bars_of(sweeps):
        yield from figures(bar_plot(bars))
        yield note(
            "A bar is the mean of the three ROUGE scores, each divided by the first bar's unless that is 0. "
            "The lines are 95% bootstrap intervals over test documents and seeds; "
            "with one seed, they leave out the luck of training."
        )
        rows = [[bar.group, bar.model, f"{bar.height:.3f}", f"{bar.low:.3f} to {bar.high:.3f}"] for bar in bars]
        yield folded("The bars as numbers", table(Table(["Data set", "Model", "Bar", "Interval"], rows, range(2, 4))))


def analyses(runs: Mapping[str, Run]) -> Iterator[Html]:
    """The runs share their test documents."""
    if not (scored := {name: run for name, run in runs.items() if run.scores}):
        return
    columns = {name: run.scores["analyses"]["predictions"] for name, run in scored.items()}
    if lead := lead_of(scored.values()):
        columns[lead[0]] = lead[1]["analyses"]["predictions"]
    columns["References"] = next(iter(scored.values())).scores["analyses"]["references"]
    rows = [
        [label, *(_number(column.get(measure), decimals) for column in columns.values())]
        for measure, (label, decimals) in MEASURES.items()
        if any(measure in column for column in columns.values())
    ]
    yield table(Table(["", *columns], rows, range(1, len(columns) + 1)))


def samples(runs: Mapping[str, Run], count: int) -> Iterator[Html]:
    """The runs share their test documents."""
    predictions = {name: rows for name, run in runs.items() if (rows := run.predictions(count))}
    if predictions:
        yield note("The first test documents, not picked for their scores.")
    for rows in zip(*predictions.values(), strict=False):
        first = rows[0]
        references = first["reference"] if isinstance(first["reference"], list) else [first["reference"]]
        yield _side_by_side(
            [(f"Document {first['id']}", first["document"])],
            [("Reference", reference) for reference in references],
            [(name, row["prediction"]) for name, row in zip(predictions, rows, strict=True)],
        )


def training_samples(run: Run) -> Iterator[Html]:
    """What pretraining wrote at its last validation."""
    if line := next((line for line in reversed(run.metrics) if line.get("samples")), None):
        yield note(f"At step {line['step']:,}.")
        for sample in line["samples"]:
            yield _side_by_side(*([(name.capitalize(), text)] for name, text in sample.items()))


def settings(run: Run) -> Iterator[Html]:
    rows = [
        [name.replace("_", "-"), _setting(value)] for name, value in run.settings.items() if value not in (None, [])
    ]
    yield table(Table(["Setting", "Value"], rows))


def _side_by_side(*columns: Sequence[tuple[str, str]]) -> Html:
    cells = (tag("div", *(part for title, text in column for part in _text(title, text))) for column in columns)
    return tag("div", *cells, css="sample")


def _text(title: str, text: str) -> Iterator[Html]:
    yield tag("h4", title)
    yield tag("p", text[:_LONGEST_TEXT]) if text.strip() else note("(empty)")
    if len(text) > _LONGEST_TEXT:
        yield note(f"({len(text) - _LONGEST_TEXT:,} more characters)")


def _number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _setting(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
