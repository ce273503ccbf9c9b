"""`--choose`: picks which of its candidates becomes a document's summary. Among equals the likeliest wins."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.evaluation.command import rouge_f1
from finetune.evaluation.support.checker import Checker
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary


def by_consensus(summaries: Iterable[Summary], language: str) -> Iterator[Summary]:
    """Choose by minimum Bayes risk: the candidate with the best mean ROUGE against the others. Duplicates are votes."""
    for summary in summaries:
        texts = _candidate_texts(summary)
        likeness = functools.cache(functools.partial(_likeness, language))
        means = []
        for number, text in enumerate(texts):
            others = texts[:number] + texts[number + 1 :] if len(texts) > 1 else texts
            total = sum(likeness(*sorted((text, other))) for other in others)  # Sorted, so each pair is scored once.
            means.append(round(total / len(others), 4))
        yield _with_best_candidate(summary, "consensus", means)


def by_support(written: Iterable[tuple[str, Summary]], checker: Checker) -> Iterator[Summary]:
    """Choose the candidate that its document supports best, and give the summary the fields of `factcheck`.

    `written` has each document with its summary. A candidate that the checker cannot read ranks like one without
    support, so of several such the likeliest stays.
    """
    waiting, to_check = itertools.tee(written)
    all_checks = checker.check((document, text) for document, summary in to_check for text in _candidate_texts(summary))
    for _, summary in waiting:
        checks = list(itertools.islice(all_checks, len(_candidate_texts(summary))))
        best = _with_best_candidate(summary, "support", [check["support"] for check in checks])
        best_check = max(checks, key=lambda check: check["support"] or 0.0)
        yield dataclasses.replace(best, details=best.details | best_check)


def _likeness(language: str, one: str, other: str) -> float:
    """Return the mean of ROUGE-1, ROUGE-2 and ROUGE-L between two texts, from 0 to 1."""
    scores = rouge_f1(one, [other], language)
    return (scores["rouge1"] + scores["rouge2"] + scores["rougeL"]) / 300


def _candidate_texts(summary: Summary) -> list[str]:
    """Return the texts of a summary's candidates. An empty document has none, so its own summary stands in."""
    candidates = summary.details.get(CANDIDATES)
    return [candidate["prediction"] for candidate in candidates] if candidates else [summary.text]


def _with_best_candidate(summary: Summary, measure: str, values: Sequence[float | None]) -> Summary:
    """Return the summary with the text of the candidate that has the highest value, and note each one's value."""
    if CANDIDATES not in summary.details:
        return summary
    rated: list[dict[str, Any]] = [
        candidate | {measure: value} for candidate, value in zip(summary.details[CANDIDATES], values, strict=True)
    ]
    best = max(rated, key=lambda candidate: candidate[measure] or 0.0)
    return Summary(best["prediction"], summary.share_read, best[HIT_LENGTH_LIMIT], {CANDIDATES: rated})
