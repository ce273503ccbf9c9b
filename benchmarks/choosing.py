"""Measures what each way to choose among candidate summaries does to ROUGE, support and time.

    python -m benchmarks.choosing MODEL FILE --documents 50

`--checker` chooses, and another checker, `--judge`, measures the support, so that a choice does not grade itself. Times
are CPU seconds per document, with the models loaded. Differences are from the first row, with paired 95% intervals.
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
    arguments = parser.parse_args()
    examples = list(itertools.islice(read_labelled(arguments.file, InputSettings()), arguments.documents))
    documents = [example.document for example in examples]
    candidates = {"candidates": arguments.candidates}
    ways: dict[str, dict[str, Any]] = {
        "4 beams": {"beams": 4},
        "Likelihood": candidates | {"choose": "likelihood"},
        "Consensus": candidates | {"choose": "consensus"},
        "Consensus of samples at 0.7": candidates | {"choose": "consensus", "temperature": 0.7},
        "Support, by words": candidates | {"choose": "support", "checker": "words"},
        "Support": candidates | {"choose": "support", "checker": arguments.checker},
    }
    summarizer = Summarizer(
        arguments.model, prefix=arguments.prefix, target_tokens=arguments.target_tokens, min_tokens=0
    )
    judge = Checker(arguments.judge)
    # The judge's verdict on each (document, summary). Several ways may choose the same summary.
    supports: dict[tuple[str, str], float] = {}
    first_way_scores = None
    print("| Choice | ROUGE-1 | Difference | Support | Difference | Novel bigrams, % | Words | Seconds |")
    print("|---" * 8 + "|")
    for name, settings in ways.items():
        summarizer("Load the models.", **settings)
        started = time.process_time()
        summaries = summarizer(documents, **settings)
        seconds = (time.process_time() - started) / len(documents)

        pairs = list(zip(documents, summaries, strict=True))
        unjudged = [pair for pair in pairs if pair not in supports]
        supports |= {pair: verdict["support"] for pair, verdict in zip(unjudged, judge.check(unjudged), strict=True)}
        rows = map(build_output_row, examples, summaries)
        scores = Scores((parse_prediction_row(row, "") for row in rows), ScoringRules())

        # A row for each document, with its ROUGE-1 and its support.
        document_scores = np.column_stack([scores.by_row()[:, 0], [supports[pair] for pair in pairs]])
        if first_way_scores is None:
            first_way_scores = document_scores
        rouge, support = document_scores.mean(0)
        (rouge_low, rouge_high), (support_low, support_high) = bootstrap_intervals(
            document_scores - first_way_scores, 0
        )
        analyses = scores.summary()["analyses"]["predictions"]
        print(
            f"| {name} | {rouge:.1f} | {rouge_low:+.1f} to {rouge_high:+.1f} | {support:.2f} "
            f"| {support_low:+.2f} to {support_high:+.2f} | {analyses['novel_2grams']:.0f} "
            f"| {analyses['words']:.0f} | {seconds:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
