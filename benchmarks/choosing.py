"""What each way to choose among candidates does to ROUGE, support and time.

    python -m benchmarks.choosing MODEL FILE --documents 50

`--checker` chooses, and another checker, `--judge`, measures the support, so that a choice does not grade itself.
Times are CPU-seconds for a document, with the models loaded. Differences are from the first row, with paired
95% intervals.
"""

import argparse
import itertools
import time
from typing import Any

import numpy as np

from finetune import Summarizer
from finetune.data.dataset import InputSettings
from finetune.data.documents import read_labelled
from finetune.evaluation.rows import build_output_row, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.statistics import bootstrap_intervals
from finetune.evaluation.support.checker import Checker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("--documents", type=int, default=50)
    parser.add_argument("--candidates", type=int, default=8)
    parser.add_argument("--checker", default="cross-encoder/nli-deberta-v3-small")
    parser.add_argument("--judge")
    parser.add_argument("--prefix")
    parser.add_argument("--target-tokens", type=int)
    given = parser.parse_args()
    examples = list(itertools.islice(read_labelled(given.file, InputSettings()), given.documents))
    documents, several = [example.document for example in examples], {"candidates": given.candidates}
    ways: dict[str, dict[str, Any]] = {
        "4 beams": {"beams": 4},
        "Likelihood": several | {"choose": "likelihood"},
        "Consensus": several | {"choose": "consensus"},
        "Consensus of samples at 0.7": several | {"choose": "consensus", "temperature": 0.7},
        "Support, by words": several | {"choose": "support", "checker": "words"},
        "Support": several | {"choose": "support", "checker": given.checker},
    }
    summarizer = Summarizer(given.model, prefix=given.prefix, target_tokens=given.target_tokens, min_tokens=0)
    judge, supports, first = Checker(given.judge), dict[tuple[str, str], float](), None
    print(
        "| Choice | ROUGE-1 | Difference | Support | Difference | Novel bigrams, % | Words | Seconds |\n"
        + "|---" * 8
        + "|"
    )
    for name, settings in ways.items():
        summarizer("Load the models.", **settings)
        started = time.process_time()
        pairs = list(zip(documents, summarizer(documents, **settings), strict=True))
        seconds = (time.process_time() - started) / len(documents)
        new = [pair for pair in pairs if pair not in supports]
        supports |= {pair: found["support"] for pair, found in zip(new, judge.check(new), strict=True)}
        scores = Scores(
            (parse_prediction_row(build_output_row(it, b), "") for it, (_, b) in zip(examples, pairs, strict=True)),
            ScoringRules(),
        )
        each = np.column_stack([scores.by_row()[:, 0], [supports[pair] for pair in pairs]])
        first = each if first is None else first
        (rouge, support), (of_rouge, of_support) = each.mean(0), bootstrap_intervals(each - first, 0)
        analyses = scores.summary()["analyses"]["predictions"]
        print(
            f"| {name} | {rouge:.1f} | {of_rouge[0]:+.1f} to {of_rouge[1]:+.1f} | {support:.2f} "
            f"| {of_support[0]:+.2f} to {of_support[1]:+.2f} | {analyses['novel_2grams']:.0f} "
            f"| {analyses['words']:.0f} | {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
