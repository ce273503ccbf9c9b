"""How good each of a document's candidates is."""

from collections.abc import Sequence

from finetune.calibration.settings import CalibrateSettings
from finetune.data.dataset import LabelledExample
from finetune.evaluation.command import rouge_f1
from finetune.evaluation.support.checker import Checker

Rated = list[tuple[str, float]]


def rated(
    examples: Sequence[LabelledExample],
    candidates: Sequence[Sequence[str]],
    settings: CalibrateSettings,
    checker: Checker,
    language: str,
) -> list[Rated]:
    """Each example's candidates with their qualities, the best first."""
    together, results = list(zip(examples, candidates, strict=True)), []
    checks = checker.check((example.document, text) for example, texts in together for text in texts)
    for example, texts in together:
        measures = []
        if settings.rank_by != "support":
            measures.append([_rouge(text, example.references, settings.rouge_mix, language) for text in texts])
        if settings.rank_by != "rouge":
            # A candidate that the checker cannot read ranks like one without support.
            measures.append([next(checks)["support"] or 0.0 for _ in texts])
        qualities = measures[0] if len(measures) == 1 else map(sum, zip(*map(_ranks, measures), strict=True))
        results.append(sorted(zip(texts, qualities, strict=True), key=lambda it: -it[1]))
    return results


def _rouge(text: str, references: Sequence[str], mix: str, language: str) -> float:
    scores = rouge_f1(text, references, language)
    one, two = scores["rouge1"], scores["rouge2"]
    return round((one + two + scores["rougeLsum"]) / 3 if mix == "mean" else one and 2 * one * two / (one + two), 4)


def _ranks(values: Sequence[float]) -> list[float]:
    """The measures have no common scale. Equal values share their rank."""
    return [sum((other < value) + (other <= value) for other in values) / 2 for value in values]
