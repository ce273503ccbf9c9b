"""What the papers report, to stand beside measured scores: PEGASUS (arXiv 1912.08777) and BERTSUM (1908.08345)."""

from finetune.data.catalog import Known
from finetune.display.tables import Table
from finetune.reports.results import SCORES

_Triple = tuple[float | None, float | None, float | None]

_FEW_SHOT: dict[str, dict[int, _Triple]] = {"cnn_dailymail": {1000: (None, 19.35, None)}}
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
    """ROUGE-1, ROUGE-2 and the set's third score, by the number of examples."""
    if known is None:
        return {}
    zero_shot: dict[int, _Triple] = {0: known.published_zero_shot} if known.published_zero_shot else {}
    return zero_shot | _FEW_SHOT.get(known.name, {})


def published_table(known: Known) -> Table:
    systems: list[tuple[str, str, _Triple]]
    systems = [("PEGASUS-large", f"{size:,}", scores) for size, scores in published_few_shot(known).items()]
    systems += [(system, "all", scores) for system, scores in known.published.items()]
    rows = [
        [system, size, *("" if score is None else f"{score:.2f}" for score in scores)]
        for system, size, scores in systems
    ]
    return Table(["Published system", "Examples", "ROUGE-1", "ROUGE-2", SCORES[known.third_score]], rows, range(1, 5))


def published_bertsum_table(known: Known) -> Table | None:
    rows = [[system, *(f"{score:.2f}" for score in scores)] for system, scores in _BERTSUM.get(known.name, {}).items()]
    return Table(["Published system", "ROUGE-1", "ROUGE-2", "ROUGE-Lsum"], rows, range(1, 4)) if rows else None
