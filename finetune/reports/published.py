"""The scores that authors report, to show beside measured ones.

They are those of PEGASUS (arXiv 1912.08777), BERTSUM (1908.08345) and XL-Sum (https://github.com/csebuetnlp/xl-sum).
"""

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
# The F1 of one mT5-base that was fine-tuned on all 45 sets of XL-Sum 2.0 together. The authors' ROUGE has a stemmer or
# a word segmenter for many languages, so gapsum would give the same summaries other scores.
_MT5_MODEL = "mT5-base (45 languages)"
_MT5: dict[str, _Triple] = {
    "xlsum:amharic": (20.05, 7.41, 18.08),
    "xlsum:arabic": (34.91, 14.79, 29.16),
    "xlsum:azerbaijani": (21.42, 9.52, 19.33),
    "xlsum:bengali": (29.57, 12.11, 25.13),
    "xlsum:burmese": (15.96, 5.15, 14.18),
    "xlsum:chinese_simplified": (39.41, 17.79, 33.41),
    "xlsum:chinese_traditional": (37.19, 17.14, 31.62),
    "xlsum:english": (37.60, 15.15, 29.88),
    "xlsum:french": (35.34, 16.17, 28.20),
    "xlsum:gujarati": (21.96, 7.74, 19.86),
    "xlsum:hausa": (39.44, 17.68, 31.67),
    "xlsum:hindi": (38.59, 16.88, 32.01),
    "xlsum:igbo": (31.61, 10.16, 24.53),
    "xlsum:indonesian": (37.00, 17.02, 30.76),
    "xlsum:japanese": (48.15, 23.85, 37.36),
    "xlsum:kirundi": (31.99, 14.37, 25.83),
    "xlsum:korean": (23.67, 11.45, 22.36),
    "xlsum:kyrgyz": (18.38, 7.96, 16.50),
    "xlsum:marathi": (22.01, 9.54, 19.92),
    "xlsum:nepali": (26.65, 10.25, 24.28),
    "xlsum:oromo": (18.70, 6.17, 16.19),
    "xlsum:pashto": (38.47, 15.55, 31.91),
    "xlsum:persian": (36.94, 16.19, 30.07),
    "xlsum:pidgin": (37.96, 15.12, 29.87),
    "xlsum:portuguese": (37.17, 15.90, 28.56),
    "xlsum:punjabi": (30.70, 12.21, 25.52),
    "xlsum:russian": (32.22, 13.64, 26.17),
    "xlsum:scottish_gaelic": (29.02, 10.99, 22.88),
    "xlsum:serbian_cyrillic": (23.78, 7.98, 20.14),
    "xlsum:serbian_latin": (21.64, 6.66, 18.23),
    "xlsum:sinhala": (27.29, 13.38, 23.47),
    "xlsum:somali": (31.56, 11.58, 24.22),
    "xlsum:spanish": (31.51, 11.88, 24.07),
    "xlsum:swahili": (37.67, 17.85, 30.91),
    "xlsum:tamil": (24.33, 11.06, 22.07),
    "xlsum:telugu": (19.86, 7.03, 17.61),
    "xlsum:thai": (37.40, 17.28, 28.88),
    "xlsum:tigrinya": (25.32, 8.02, 21.17),
    "xlsum:turkish": (32.93, 15.57, 29.26),
    "xlsum:ukrainian": (23.99, 10.14, 20.92),
    "xlsum:urdu": (39.56, 18.37, 32.84),
    "xlsum:uzbek": (16.83, 6.34, 15.41),
    "xlsum:vietnamese": (32.88, 16.22, 26.08),
    "xlsum:welsh": (32.66, 11.60, 26.12),
    "xlsum:yoruba": (31.66, 11.66, 25.09),
}


class PublishedTable(NamedTuple):
    """A paper's scores on one data set."""

    # Completes the phrase "Published by the authors of".
    paper: str
    table: ScoreTable


def published_table(run: RunFolder) -> PublishedTable | None:
    """Return the scores that were published for the run's data set, if possible those of its kind of system."""
    known = catalog_entry(run)
    if known is None:
        return None
    is_bertsum = run.settings.get("system", "seq2seq") != "seq2seq"
    if is_bertsum and known.name in _BERTSUM:
        rows = [_row([system], _BERTSUM_METRICS, scores) for system, scores in _BERTSUM[known.name].items()]
        return PublishedTable("BERTSUM, from the Perl ROUGE,", ScoreTable(["Published system"], rows, _BERTSUM_METRICS))
    metrics = paper_metrics(run)
    if known.name in _MT5:
        rows = [_row([_MT5_MODEL, "all"], metrics, _MT5[known.name])]
        table = ScoreTable(["Published system", "Examples"], rows, metrics)
        return PublishedTable("XL-Sum, with their own stemmers and word segmenters, which change ROUGE,", table)
    if known.name not in _PEGASUS:
        return None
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
    """Return the published scores after fine-tuning on a whole data set, by model. Plots show the first."""
    if known is None:
        return {}
    if known.name in _MT5:
        return {f"{_MT5_MODEL}, in the authors' ROUGE": _MT5[known.name]}
    scores = dict(zip(_PEGASUS_MODELS, _PEGASUS.get(known.name, ()), strict=False))
    if known.name != "big_patent":
        return scores
    # Only the mixed model was scored on the later, cased version of this data set.
    mixed = _PEGASUS_MODELS[-1]
    cased = {f"{mixed} on cased text, as on the hub": scores.pop(mixed)}
    return cased | {f"{model} on lower-cased text": values for model, values in scores.items()}
