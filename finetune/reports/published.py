"""What the papers report, to stand beside measured scores: PEGASUS (arXiv 1912.08777) and BERTSUM (1908.08345)."""

from finetune.data.catalog import Known
from finetune.display.tables import Table
from finetune.reports.run import SCORES

_Triple = tuple[float | None, float | None, float | None]  # ROUGE-1, ROUGE-2 and the set's third score.

_PEGASUS_MODELS = ("PEGASUS-large (C4)", "PEGASUS-large (HugeNews)", "PEGASUS-large (mixed)")
# F1 of those models, after fine-tuning on the whole training part. Where the mixed model is left out, its score was
# taken on text that was prepared in another way.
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
# Of PEGASUS-large, by the number of examples.
_FEW_SHOT: dict[str, dict[int, _Triple]] = {
    "xsum": {0: (19.27, 3.00, 12.72)},
    "cnn_dailymail": {0: (32.90, 13.28, 29.38), 1000: (None, 19.35, None)},
}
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


def published_few_shot(known: Known | None) -> dict[int, _Triple]:
    """By the number of examples."""
    return _FEW_SHOT.get(known.name, {}) if known else {}


def published_on_all(known: Known | None) -> dict[str, _Triple]:
    """By model. Plots show the first."""
    scores = dict(zip(_PEGASUS_MODELS, _PEGASUS.get(known.name, ()), strict=False)) if known else {}
    if known and known.name == "big_patent":  # Only the mixed model was scored on the later version, which is cased.
        cased = {f"{_PEGASUS_MODELS[-1]} on cased text, as on the hub": scores.pop(_PEGASUS_MODELS[-1])}
        return cased | {f"{model} on lower-cased text": values for model, values in scores.items()}
    return scores


def published_table(known: Known) -> Table:
    systems = [("PEGASUS-large", f"{size:,}", scores) for size, scores in published_few_shot(known).items()]
    systems += [(system, "all", scores) for system, scores in published_on_all(known).items()]
    rows = [
        [system, size, *("" if score is None else f"{score:.2f}" for score in scores)]
        for system, size, scores in systems
    ]
    return Table(["Published system", "Examples", "ROUGE-1", "ROUGE-2", SCORES[known.third_score]], rows, range(1, 5))


def published_bertsum_table(known: Known) -> Table | None:
    rows = [[system, *(f"{score:.2f}" for score in scores)] for system, scores in _BERTSUM.get(known.name, {}).items()]
    return Table(["Published system", "ROUGE-1", "ROUGE-2", "ROUGE-Lsum"], rows, range(1, 4)) if rows else None
