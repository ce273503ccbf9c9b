"""Measures how well `support` tells faithful summaries from others, compared with word overlap.

    gapsum factcheck labelled.jsonl --model CHECKER > checked.jsonl
    python -m benchmarks.factcheck checked.jsonl ...

The rows need `faithful` and `source`. The two baselines are the share of a summary's words, and of its pairs of words,
that occur in its document. The ROC AUC is taken within each source and then averaged, so that a score gains nothing by
telling the sources apart. Its gain over the better baseline has a paired bootstrap interval, which draws whole
documents, since several summaries may share one.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from finetune.evaluation.statistics import RESAMPLES, FloatArray
from finetune.evaluation.support.settings import SUPPORT_THRESHOLD
from gapsum.records import read_records
from gapsum.text.rouge_words import whole_words

_BASELINES = {"Share of words": False, "Share of word pairs": True}


def overlap(row: dict[str, Any], pairs: bool) -> float:
    """Return the share of the summary's words, or of its pairs of words, that occur in the document."""

    def units_of(text: str) -> list[Any]:
        words = whole_words(text)
        return list(itertools.pairwise(words) if pairs else words)

    document_units = set(units_of(row["document"]))
    return float(np.mean([unit in document_units for unit in units_of(row["summary"])]))


def auc(scores: FloatArray, faithful: Any) -> float:
    """Return how often a faithful summary scores above an unfaithful one, with a tie counted as half."""
    return float(np.sign(scores[faithful][:, None] - scores[~faithful]).mean() + 1) / 2


def resamples(documents: Any) -> list[Any]:
    """Return the row numbers of each bootstrap sample."""
    rows_by_document = [np.flatnonzero(documents == document) for document in np.unique(documents)]
    count = len(rows_by_document)
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    return [np.concatenate([rows_by_document[number] for number in draw]) for draw in draws]


def print_table(systems: dict[str, FloatArray], faithful: Any, sources: Any, documents: Any) -> None:
    """Print a row for each system. `faithful`, `sources`, `documents` and each system have an entry per summary."""
    source_names = np.unique(sources)
    every_row = np.arange(len(sources))
    samples = resamples(documents)

    def by_source(rows: Any) -> list[Any]:
        return [rows[sources[rows] == name] for name in source_names]

    def mean_auc(scores: FloatArray, rows: Any) -> float:
        return float(np.mean([auc(scores[source_rows], faithful[source_rows]) for source_rows in by_source(rows)]))

    baseline = max((systems[name] for name in _BASELINES), key=lambda scores: mean_auc(scores, every_row))
    print(
        f"| Score | ROC AUC: {'; '.join(source_names)} | Mean | Its gain on the better baseline, 95% interval | Pooled "
        f"| Faithful ones doubted at {SUPPORT_THRESHOLD} | Others passed |\n" + "|---" * 7 + "|"
    )
    for name, scores in systems.items():
        gains = [mean_auc(scores, rows) - mean_auc(baseline, rows) for rows in samples]
        low, high = np.percentile(gains, [2.5, 97.5])
        source_results = [(scores[rows], faithful[rows]) for rows in by_source(every_row)]
        cells = [
            name,
            "; ".join(f"{auc(values, labels):.3f}" for values, labels in source_results),
            f"{mean_auc(scores, every_row):.3f}",
            f"{low:+.3f} to {high:+.3f}",
            f"{auc(scores, faithful):.3f}",
            "; ".join(f"{(values[labels] < SUPPORT_THRESHOLD).mean():.0%}" for values, labels in source_results),
            "; ".join(f"{(values[~labels] >= SUPPORT_THRESHOLD).mean():.0%}" for values, labels in source_results),
        ]
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    files = {Path(path).stem: [record.fields for record in read_records(path)] for path in parser.parse_args().files}
    rows = next(iter(files.values()))
    systems = {name: np.array([overlap(row, pairs) for row in rows]) for name, pairs in _BASELINES.items()}
    systems |= {name: np.array([row["support"] or 0.0 for row in checked]) for name, checked in files.items()}
    faithful, sources, documents = (
        np.array([row[name] for row in rows]) for name in ("faithful", "source", "document")
    )
    print_table(systems, faithful, sources, documents)


if __name__ == "__main__":
    main()
