"""The scores that the papers report, to show beside measured ones: PEGASUS (arXiv 1912.08777), BERTSUM (1908.08345)."""

from collections.abc import Sequence
from typing import NamedTuple

from finetune.display.score_table import ScoreRow, ScoreTable, format_score
from finetune.reports.runs import catalog_entry, paper_metrics
from gapsum.labelled.catalog import KnownDataset
from gapsum.training.run import RunFolder

# ROUGE-1, ROUGE-2 and the data set's third kind of ROUGE. None stands for a score that the paper does not give.
_Triple = tuple[float | None, float | None, float | None]

_PEGASUS_MODELS = ("PEGASUS-large (C4)", "PEGASUS-large (HugeNews)", "PEGASUS-large (mixed)")
# The F1 of those models after fine-tuning on the whole training split. Where the mixed model is left out, the paper
# scored it on text that was prepared differently.
_PEGASUS: dict[str, list[_Triple]] = {
    "xsum": [(45.20, 22.06, 36.99), (47.21, 24.56, 39.25), (47.60, 24.83, 39.64)],
    "cnn_dailymail": [(43.90, 21.20, 40.76), (44.17, 21.47, 41.11), (44.16, 21.56, 41.30)],
    "newsroom": [(45.07, 33.39, 41.28), (45.15, 33.51, 41.33), (45.98, 34.20, 42.18)],
    "multi_news": [(46.74, 17.95, 24.26), (47.52, 18.72, 24.91), (47.65, 18.75, 24.95)],
    "gigaword": [(38.75, 19.96, 36.14), (39.12, 19.86, 36.24), (39.65, 20.47, 36.76)],
    "wikihow": [(43.07, 19.70, 34.79), (41.35, 18.51, 33.42)],
    "reddit_tifu": [(26.54, 8.94, 21.64), (26.63, 9.01, 21.60), (27.99, 9.81, 22.94)],
    "big_patent": [(53.63, 33.16, 42.25), (53.41, 32.89, 42.07), (52.29, 33.08, 41.66)],
    "arxiv": [(44.70, 17.27, 25.80), (44.67, 17.18, 25.73), (44.21, 16.95, 25.67)],
    "pubmed": [(45.49, 19.90, 27.69), (45.09, 19.56, 27.42), (45.97, 20.15, 28.25)],
    "aeslc": [(37.69, 21.85, 36.84), (37.40, 21.22, 36.45), (37.68, 21.25, 36.51)],
    "billsum": [(57.20, 39.56, 45.80), (57.31, 40.19, 45.82), (59.67, 41.58, 47.59)],
}
# The F1 of PEGASUS-large, by data set and number of training examples.
_FEW_SHOT: dict[str, dict[int, _Triple]] = {
    "xsum": {0: (19.27, 3.00, 12.72)},
    "cnn_dailymail": {0: (32.90, 13.28, 29.38), 1000: (None, 19.35, None)},
}
# The scores of BERTSUM and its baselines, by data set and `--system`.
_BERTSUM_METRICS = ("rouge1", "rouge2", "rougeLsum")
_BERTSUM: dict[str, dict[str, _Triple]] = {
    "cnn_dailymail": {
        "oracle": (52.59, 31.24, 48.87),
        "lead": (40.42, 17.62, 36.67),
        "transformer-ext": (40.90, 18.02, 37.17),
        "transformer-abs": (40.21, 17.76, 37.09),
        "bertsum-ext": (43.25, 20.24, 39.63),
        "bertsum-abs": (41.72, 19.39, 38.76),
        "bertsum-ext-abs": (42.13, 19.60, 39.18),
    },
    "nyt": {
        "oracle": (49.18, 33.24, 46.02),
        "lead": (39.58, 20.11, 35.78),
        "transformer-ext": (41.95, 22.68, 38.51),
        "transformer-abs": (35.75, 17.23, 31.41),
        "bertsum-ext": (46.66, 26.35, 42.62),
        "bertsum-abs": (48.92, 30.84, 45.41),
        "bertsum-ext-abs": (49.02, 31.02, 45.55),
    },
    "xsum": {
        "oracle": (29.79, 8.81, 22.66),
        "lead": (16.30, 1.60, 11.95),
        "transformer-abs": (29.41, 9.77, 23.01),
        "bertsum-abs": (38.76, 16.33, 31.15),
        "bertsum-ext-abs": (38.81, 16.50, 31.27),
    },
}


class PublishedTable(NamedTuple):
    """A paper's scores on one data set."""

    # Completes the phrase "Published by the authors of".
    paper: str
    table: ScoreTable


def published_table(run: RunFolder) -> PublishedTable | None:
    """Return the scores that the paper about the run's kind of system reports for its data set, or else PEGASUS's."""
    known = catalog_entry(run)
    if known is None:
        return None
    is_bertsum = run.settings.get("system", "seq2seq") != "seq2seq"
    if is_bertsum and known.name in _BERTSUM:
        rows = [_row([system], _BERTSUM_METRICS, scores) for system, scores in _BERTSUM[known.name].items()]
        return PublishedTable("BERTSUM, from the Perl ROUGE,", ScoreTable(["Published system"], rows, _BERTSUM_METRICS))
    if known.name not in _PEGASUS:
        return None
    metrics = paper_metrics(run)
    rows = [_row(["PEGASUS-large", f"{size:,}"], metrics, scores) for size, scores in few_shot_scores(known).items()]
    rows += [_row([model, "all"], metrics, scores) for model, scores in full_data_scores(known).items()]
    return PublishedTable("PEGASUS", ScoreTable(["Published system", "Examples"], rows, metrics))


def _row(labels: Sequence[str], metrics: Sequence[str], values: _Triple) -> ScoreRow:
    scores = {metric: value for metric, value in zip(metrics, values, strict=True) if value is not None}
    return ScoreRow(labels, scores, format_score)


def few_shot_scores(known: KnownDataset | None) -> dict[int, _Triple]:
    """Return the published scores of PEGASUS-large on a data set, by the number of training examples."""
    return _FEW_SHOT.get(known.name, {}) if known else {}


def full_data_scores(known: KnownDataset | None) -> dict[str, _Triple]:
    """Return PEGASUS's published scores after fine-tuning on a whole data set, by model. Plots show the first."""
    if known is None:
        return {}
    scores = dict(zip(_PEGASUS_MODELS, _PEGASUS.get(known.name, ()), strict=False))
    if known.name != "big_patent":
        return scores
    # Only the mixed model was scored on the later, cased version of this data set.
    mixed = _PEGASUS_MODELS[-1]
    cased = {f"{mixed} on cased text, as on the hub": scores.pop(mixed)}
    return cased | {f"{model} on lower-cased text": values for model, values in scores.items()}
