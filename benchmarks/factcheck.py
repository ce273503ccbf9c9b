"""How well `support` tells faithful summaries from others, beside word overlap.

    gapsum factcheck labelled.jsonl --model CHECKER > checked.jsonl
    python -m benchmarks.factcheck checked.jsonl ...

The rows need `faithful` and `source`. The two baselines are the share of a summary's words, and of its pairs of words,
that stand in its document. The ROC AUC is taken within each source and then averaged, so that a score gains nothing by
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
    summary, document = (whole_words(row[name]) for name in ("summary", "document"))
    units, known = (list(itertools.pairwise(words)) if pairs else words for words in (summary, document))
    return float(np.mean([*map(set(known).__contains__, units)]))


def auc(scores: FloatArray, faithful: Any) -> float:
    """How often a faithful summary scores above an unfaithful one."""
    return float(np.sign(scores[faithful][:, None] - scores[~faithful]).mean() + 1) / 2


def resamples(documents: Any) -> list[Any]:
    """Return the row numbers of each bootstrap sample."""
    rows_by_document = [np.flatnonzero(documents == document) for document in np.unique(documents)]
    count = len(rows_by_document)
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    return [np.concatenate([rows_by_document[number] for number in draw]) for draw in draws]


def print_table(systems: dict[str, FloatArray], faithful: Any, sources: Any, documents: Any) -> None:
    names, every_row, samples = np.unique(sources), np.arange(len(sources)), resamples(documents)

    def by_source(rows: Any) -> list[Any]:
        return [rows[sources[rows] == name] for name in names]

    def mean_auc(scores: FloatArray, rows: Any) -> float:
        return float(np.mean([auc(scores[own], faithful[own]) for own in by_source(rows)]))

    baseline = max((systems[name] for name in _BASELINES), key=lambda scores: mean_auc(scores, every_row))
    print(
        f"| Score | ROC AUC: {'; '.join(names)} | Mean | Its gain on the better baseline, 95% interval | Pooled "
        f"| Faithful ones doubted at {SUPPORT_THRESHOLD} | Others passed |\n" + "|---" * 7 + "|"
    )
    for name, scores in systems.items():
        low, high = np.percentile([mean_auc(scores, rows) - mean_auc(baseline, rows) for rows in samples], [2.5, 97.5])
        each = [(scores[own], faithful[own]) for own in by_source(every_row)]
        cells = [
            name,
            "; ".join(f"{auc(own, labels):.3f}" for own, labels in each),
            f"{mean_auc(scores, every_row):.3f}",
            f"{low:+.3f} to {high:+.3f}",
            f"{auc(scores, faithful):.3f}",
            "; ".join(f"{(own[labels] < SUPPORT_THRESHOLD).mean():.0%}" for own, labels in each),
            "; ".join(f"{(own[~labels] >= SUPPORT_THRESHOLD).mean():.0%}" for own, labels in each),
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
