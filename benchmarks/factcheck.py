"""How well `support` tells faithful summaries from others, beside word overlap.

    gapsum factcheck qags.jsonl.gz --model CHECKER > checked.jsonl
    python -m benchmarks.factcheck checked.jsonl ...

The rows need `faithful` and `source`. The checker was designed on the first, third, fifth row and so on of QAGS. The
others are held out: their balanced accuracy is at 0.5, and at the threshold that is best on the first kind. A
baseline is the share of a summary's stemmed words, or pairs of words, that stand in its document.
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


def overlap(row: dict[str, Any], pairs: bool) -> float:
    summary, document = (mixed_stems(row[name]) for name in ("summary", "document"))
    units, known = (list(itertools.pairwise(it)) if pairs else it for it in (summary, document))
    return float(np.mean([*map(set(known).__contains__, units)]))


def auc(scores: Floats, faithful: Any) -> float:
    """How often a faithful summary scores above an unfaithful one."""
    return float(np.sign(scores[faithful][:, None] - scores[~faithful]).mean() + 1) / 2


def recalls(scores: Floats, faithful: Any, threshold: float) -> tuple[float, float]:
    return float((scores[faithful] >= threshold).mean()), float((scores[~faithful] < threshold).mean())


def print_source(source: str, systems: dict[str, Floats], faithful: Any, is_held_out: Any) -> None:
    labels, baselines = faithful[is_held_out], [systems[name][is_held_out] for name in list(systems)[:2]]
    baseline = max(baselines, key=lambda scores: auc(scores, labels))
    draws = np.random.default_rng(0).integers(len(labels), size=(RESAMPLES, len(labels)))
    for name, scores in systems.items():
        seen, held_out = scores[~is_held_out], scores[is_held_out]
        best = max(seen, key=lambda threshold: sum(recalls(seen, faithful[~is_held_out], threshold)))
        gains = [auc(held_out[it], labels[it]) - auc(baseline[it], labels[it]) for it in draws]
        passed, caught = recalls(held_out, labels, SUPPORTED)
        print(
            f"| {source} | {name} | {auc(scores, faithful):.3f} | {auc(held_out, labels):.3f} "
            "| {:+.2f} to {:+.2f} ".format(*np.percentile(gains, [2.5, 97.5]))
            + f"| {50 * sum(recalls(held_out, labels, best)):.1f} at {best:.2f} | {50 * (passed + caught):.1f} "
            f"| {1 - passed:.0%} | {1 - caught:.0%} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", metavar="FILE")
    files = {Path(path).stem: [it.fields for it in read_records(path)] for path in parser.parse_args().files}
    rows = next(iter(files.values()))
    systems = {name: np.array([overlap(row, name == "pairs") for row in rows]) for name in ("words", "pairs")}
    systems |= {name: np.array([row["support"] for row in checked]) for name, checked in files.items()}
    faithful, sources = (np.array([row[name] for row in rows]) for name in ("faithful", "source"))
    print(
        "| Source | Score | AUC, all | AUC, held out | Gain on the better baseline, 95% interval "
        "| Balanced accuracy, tuned | At 0.5 | Faithful ones doubted | Others passed |\n" + "|---" * 9 + "|"
    )
    for source in dict.fromkeys(sources):
        own = sources == source
        own_systems = {name: scores[own] for name, scores in systems.items()}
        print_source(source, own_systems, faithful[own], (np.arange(len(rows)) % 2 == 1)[own])


if __name__ == "__main__":
    main()
