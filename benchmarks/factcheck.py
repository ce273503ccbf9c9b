"""How well `support` tells faithful summaries from others, beside word overlap.

    gapsum factcheck labelled.jsonl --model CHECKER > checked.jsonl
    python -m benchmarks.factcheck checked.jsonl ...

The rows need `faithful` and `source`. The two baselines are the share of a summary's stemmed words, and of its pairs of
words, that stand in its document. Each gain is over the baseline that is better on those rows, with a paired bootstrap
interval. It draws whole documents, since several summaries may share one.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from finetune.evaluation.statistics import RESAMPLES, Floats
from finetune.evaluation.support.settings import SUPPORTED
from gapsum.records import read_records
from gapsum.text.rouge_words import mixed_stems

_BASELINES = {"Share of words": False, "Share of word pairs": True}


def overlap(row: dict[str, Any], pairs: bool) -> float:
    summary, document = (mixed_stems(row[name]) for name in ("summary", "document"))
    units, known = (list(itertools.pairwise(stems)) if pairs else stems for stems in (summary, document))
    return float(np.mean([*map(set(known).__contains__, units)]))


def auc(scores: Floats, faithful: Any) -> float:
    """How often a faithful summary scores above an unfaithful one."""
    return float(np.sign(scores[faithful][:, None] - scores[~faithful]).mean() + 1) / 2


def resamples(documents: Any) -> list[Any]:
    """Return the row numbers of each bootstrap sample."""
    rows_by_document = [np.flatnonzero(documents == document) for document in np.unique(documents)]
    count = len(rows_by_document)
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    return [np.concatenate([rows_by_document[number] for number in draw]) for draw in draws]


def print_source(source: str, systems: dict[str, Floats], faithful: Any, documents: Any) -> None:
    baseline = max((systems[name] for name in _BASELINES), key=lambda scores: auc(scores, faithful))
    samples = resamples(documents)
    baseline_aucs = np.array([auc(baseline[rows], faithful[rows]) for rows in samples])
    for name, scores in systems.items():
        gains = np.array([auc(scores[rows], faithful[rows]) for rows in samples]) - baseline_aucs
        low, high = np.percentile(gains, [2.5, 97.5])
        doubted, passed = (scores[faithful] < SUPPORTED).mean(), (scores[~faithful] >= SUPPORTED).mean()
        print(
            f"| {source} | {name} | {auc(scores, faithful):.3f} | {low:+.3f} to {high:+.3f} "
            f"| {100 - 50 * (doubted + passed):.1f} | {doubted:.0%} | {passed:.0%} |"
        )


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
    print(
        "| Source | Score | ROC AUC | Gain on the better baseline, 95% interval | Balanced accuracy at 0.5 "
        "| Faithful ones doubted | Others passed |\n" + "|---" * 7 + "|"
    )
    subsets = {"all": np.full(len(rows), True)} | {source: sources == source for source in dict.fromkeys(sources)}
    for source, own in subsets.items():
        print_source(source, {name: scores[own] for name, scores in systems.items()}, faithful[own], documents[own])


if __name__ == "__main__":
    main()
