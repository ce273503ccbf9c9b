"""Reranks a document's candidates for `--choose`, to pick its summary. Among equals the likeliest wins."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.evaluation.support.checker import Checker
from finetune.models.summary import CANDIDATES, HIT_LENGTH_LIMIT, Summary
from gapsum.text.rouge import rouge_f1


def rerank_by_consensus(summaries: Iterable[Summary], language: str) -> Iterator[Summary]:
    """Choose by minimum Bayes risk: the candidate with the best mean ROUGE against the others. Duplicates are votes."""
    for summary in summaries:
        texts = _candidate_texts(summary)
        mean_rouge = functools.cache(functools.partial(_mean_rouge, language))
        consensus_scores = []
        for index, text in enumerate(texts):
            others = texts[:index] + texts[index + 1 :]
            if not others:
                others = [text]
            # Each pair is sorted, so that the cache scores it only once.
            total = sum(mean_rouge(*sorted((text, other))) for other in others)
            consensus_scores.append(round(total / len(others), 4))
        yield _with_best_candidate(summary, "consensus", consensus_scores)


def rerank_by_support(pairs: Iterable[tuple[str, Summary]], checker: Checker) -> Iterator[Summary]:
    """Choose the candidate that its document supports best, and give the summary the fields of `factcheck`.

    `pairs` has each document with its summary. A candidate that the checker cannot read ranks like one without
    support, so of several such the likeliest stays.
    """
    # The checker reads ahead, to batch the candidates of several documents.
    to_yield, to_check = itertools.tee(pairs)
    all_checks = checker.check((document, text) for document, summary in to_check for text in _candidate_texts(summary))
    for _, summary in to_yield:
        checks = list(itertools.islice(all_checks, len(_candidate_texts(summary))))
        best = _with_best_candidate(summary, "support", [check["support"] for check in checks])
        best_check = max(checks, key=lambda check: check["support"] or 0.0)
        yield dataclasses.replace(best, extra_fields=best.extra_fields | best_check)


def _mean_rouge(language: str, one: str, other: str) -> float:
    """Return the mean of ROUGE-1, ROUGE-2 and ROUGE-L between two texts, from 0 to 1."""
    scores = rouge_f1(one, [other], language)
    return (scores["rouge1"] + scores["rouge2"] + scores["rougeL"]) / 300  # Each of the three is in percent.


def _candidate_texts(summary: Summary) -> list[str]:
    """Return the texts of a summary's candidates. An empty document has none, so its own summary stands in."""
    candidates = summary.extra_fields.get(CANDIDATES)
    return [candidate["prediction"] for candidate in candidates] if candidates else [summary.text]


def _with_best_candidate(summary: Summary, measure: str, values: Sequence[float | None]) -> Summary:
    """Return the summary with the text of the candidate that has the highest value, and note each one's value."""
    if CANDIDATES not in summary.extra_fields:
        return summary
    scored: list[dict[str, Any]] = [
        candidate | {measure: value} for candidate, value in zip(summary.extra_fields[CANDIDATES], values, strict=True)
    ]
    best = max(scored, key=lambda candidate: candidate[measure] or 0.0)
    return Summary(best["prediction"], summary.share_read, best[HIT_LENGTH_LIMIT], {CANDIDATES: scored})
