"""`--choose`: which of its candidates becomes a document's summary. Among equals the likeliest does."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.evaluation.command import rouge_of
from finetune.evaluation.support.checker import Checker
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary


def by_consensus(summaries: Iterable[Summary], language: str) -> Iterator[Summary]:
    """Minimum Bayes risk: a candidate's mean ROUGE against the others. Duplicates are votes."""
    for summary in summaries:
        texts, likeness = _texts(summary), functools.cache(functools.partial(_likeness, language))
        others = ([*texts[:number], *texts[number + 1 :]] or [text] for number, text in enumerate(texts))
        means = [
            sum(likeness(*sorted((a, b))) for b in rest) / len(rest) for a, rest in zip(texts, others, strict=True)
        ]
        yield _best(summary, "consensus", [round(mean, 4) for mean in means])


def _likeness(language: str, one: str, other: str) -> float:
    scores = rouge_of(one, [other], language)
    return (scores["rouge1"] + scores["rouge2"] + scores["rougeL"]) / 300


def by_support(written: Iterable[tuple[str, Summary]], checker: Checker) -> Iterator[Summary]:
    """Each summary comes after its document, and gets the fields of `factcheck`.

    A candidate that the checker cannot read ranks like one without support, so of several such the likeliest stays.
    """
    waiting, read = itertools.tee(written)
    checks = checker.check((document, text) for document, summary in read for text in _texts(summary))
    for _, summary in waiting:
        found = list(itertools.islice(checks, len(_texts(summary))))
        best = _best(summary, "support", [check["support"] for check in found])
        yield dataclasses.replace(best, details=best.details | max(found, key=lambda check: check["support"] or 0.0))


def _texts(summary: Summary) -> list[str]:
    """An empty document has no candidates."""
    return [it["prediction"] for it in summary.details.get(CANDIDATES, ())] or [summary.text]


def _best(summary: Summary, measure: str, values: Sequence[float | None]) -> Summary:
    if CANDIDATES not in summary.details:
        return summary
    rated: list[Any] = [it | {measure: value} for it, value in zip(summary.details[CANDIDATES], values, strict=True)]
    best = max(rated, key=lambda candidate: candidate[measure] or 0.0)
    return Summary(best["prediction"], summary.share_read, best[HIT_LENGTH_LIMIT], {CANDIDATES: rated})
