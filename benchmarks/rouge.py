"""Compares gapsum's ROUGE and oracle with rouge-score and the Perl script, and scores the baselines.

    python -m benchmarks.rouge FILE:N... [--perl FILE]

Each FILE has labelled documents, and N is the number of sentences that its LEAD baseline takes.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from finetune.evaluation.baseline import BaselineSettings, baseline
from finetune.evaluation.command import score_rows
from finetune.evaluation.oracle import oracle
from gapsum.records import read_records
from gapsum.text.rouge import ROUGE_TYPES, rouge, rouge_f1, split_summary
from gapsum.text.rouge_words import mixed_stems, porter_stem
from gapsum.text.sentences import split_sentences

T = TypeVar("T")
Rows = Sequence[Mapping[str, Any]]

PEER_SCRIPT = f"""
import json, sys
from rouge_score.rouge_scorer import RougeScorer
scorer = RougeScorer({ROUGE_TYPES}, use_stemmer=True)
for prediction, *references in map(json.loads, sys.stdin):
    scorer.score_multi(references, prediction)
"""


class WholeWords:
    """A tokenizer for rouge-score that keeps accented words whole, to show how English scores would then change."""

    tokenize = staticmethod(mixed_stems)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `work` and its CPU seconds, starting from an empty cache of stems."""
    porter_stem.cache_clear()
    started = time.process_time()
    return work(), time.process_time() - started


def process_seconds(arguments: Sequence[str], lines: Iterable[object]) -> float:
    """Return the CPU seconds of a new Python process that gets `lines` as JSON Lines on its standard input."""
    before = _child_cpu_seconds()
    data = "".join(json.dumps(line) + "\n" for line in lines).encode()
    subprocess.run([sys.executable, *arguments], input=data, capture_output=True, check=True)
    return _child_cpu_seconds() - before


def _child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def references_of(row: Mapping[str, Any]) -> list[str]:
    """Return a row's references as a list."""
    return [row["reference"]] if isinstance(row["reference"], str) else row["reference"]


def gapsum_scores(rows: Rows) -> list[list[float]]:
    """Return each row's F1 scores from gapsum."""
    return [list(rouge_f1(row["prediction"], references_of(row)).values()) for row in rows]


def peer_scores(scorer: RougeScorer, texts: Iterable[list[str]]) -> list[list[float]]:
    """Return each row's F1 scores from rouge-score. A row is a prediction followed by its references."""
    scores = (scorer.score_multi(references, prediction) for prediction, *references in texts)
    return [[100 * score[kind].fmeasure for kind in ROUGE_TYPES] for score in scores]


def compare_scorers(systems: Mapping[str, Rows]) -> None:
    """Print how much faster gapsum scores than rouge-score, and how far their scores differ."""
    speeds = ["| Rows | rouge-score, rows/s | Times as fast: ROUGE | With intervals and analyses | Whole processes |"]
    distances = ["| Rows | Differ from rouge-score | Largest shift of a mean | With whole words: differ | Shift |"]
    for name, rows in systems.items():
        texts = [["\n".join(split_summary(text)) for text in (row["prediction"], *references_of(row))] for row in rows]
        expected, peer_seconds = timed(partial(peer_scores, RougeScorer(ROUGE_TYPES, use_stemmer=True), texts))
        scores, rouge_seconds = timed(partial(gapsum_scores, rows))
        _, analysed_seconds = timed(partial(score_rows, rows))
        peer_process_seconds = process_seconds(["-c", PEER_SCRIPT], texts)
        gapsum_process_seconds = process_seconds(["-m", "gapsum", "evaluate"], rows)
        speed_ups = [
            peer_seconds / rouge_seconds,
            peer_seconds / analysed_seconds,
            peer_process_seconds / gapsum_process_seconds,
        ]
        ratios = " | ".join(f"{speed_up:.1f}" for speed_up in speed_ups)
        speeds.append(f"| {name} ({len(rows):,}) | {len(rows) / peer_seconds:,.0f} | {ratios} |")
        whole_word_scores = peer_scores(RougeScorer(ROUGE_TYPES, tokenizer=WholeWords()), texts)
        shifts = (np.subtract(other_scores, expected) for other_scores in (scores, whole_word_scores))
        figures = " | ".join(f"{shift.any(axis=1).sum()} | {abs(shift.mean(axis=0)).max():.3f}" for shift in shifts)
        distances.append(f"| {name} ({len(rows):,}) | {figures} |")
    for heading, *lines in (speeds, distances):
        print("", heading, "|---|---|---|---|---|", *lines, sep="\n")


def brute_force_oracle(scorer: RougeScorer, sentences: Sequence[str], reference: str, max_sentences: int) -> list[int]:
    """Return the numbers of the sentences that a greedy oracle chooses, with one call of rouge-score per candidate."""

    def score(numbers: list[int]) -> float:
        scores = scorer.score(reference, "\n".join(sentences[number] for number in numbers))
        return round(scores["rouge1"].fmeasure + scores["rouge2"].fmeasure, 12)

    chosen: list[int] = []
    for _ in range(max_sentences):
        larger = (sorted([*chosen, number]) for number in range(len(sentences)) if number not in chosen)
        best = max([chosen, *larger], key=score)
        if best == chosen:
            break
        chosen = best
    return chosen


def compare_oracles(name: str, rows: Rows, documents: int) -> None:
    """Print the speeds of both oracles, and how often they agree.

    gapsum labels the whole file, since it caches stems. The brute force gets `documents` that are spread over the file.
    """
    cases = [(split_sentences(row["document"]), references_of(row)[0], 3) for row in rows]
    scorer = RougeScorer(["rouge1", "rouge2"], use_stemmer=True)
    step = max(1, len(cases) // documents)
    expected, peer_seconds = timed(lambda: [brute_force_oracle(scorer, *case) for case in cases[::step]])
    chosen, gapsum_seconds = timed(lambda: [oracle(*case) for case in cases])
    same = sum(first == second for first, second in zip(chosen[::step], expected, strict=True))
    peer_speed = len(expected) / peer_seconds
    gapsum_speed = len(chosen) / gapsum_seconds
    speeds = f"{peer_speed:,.1f} | {gapsum_speed:,.0f} | {gapsum_speed / peer_speed:.0f}"
    print(f"| {name} | {speeds} | {same} of {len(expected)} |")


def compare_with_perl(path: str) -> Rows:
    """Print how far gapsum's scores are from the Perl script's, which the file has stored, and return its rows."""
    records = [record.fields for record in read_records(path) if record.fields["reference_sentences_from"] == "tags"]
    rows = [
        {"prediction": "\n".join(record["summary"]), "reference": "\n".join(record["reference"])} for record in records
    ]
    scores = dict(zip(ROUGE_TYPES, np.transpose(gapsum_scores(rows)), strict=True))
    unsplit = np.array([100 * rouge(record["summary"], [record["reference"]])[-1].f1 for record in records])
    print(f"\n| {len(rows):,} summaries | Perl | gapsum | Difference | Mean distance of a row | Correlation |")
    print("|---|---|---|---|---|---|")
    for label, ours, name in (
        ("ROUGE-1", scores["rouge1"], "rouge_1_f_score"),
        ("ROUGE-2", scores["rouge2"], "rouge_2_f_score"),
        ("ROUGE-Lsum", scores["rougeLsum"], "rouge_l_f_score"),
        ("ROUGE-Lsum, --no-split-sentences", unsplit, "rouge_l_f_score"),
    ):
        perl = np.array([100 * record["rouge"][name] for record in records])
        differences = ours - perl
        figures = f"{perl.mean():.2f} | {ours.mean():.2f} | {differences.mean():+.2f} | {abs(differences).mean():.2f}"
        print(f"| {label} | {figures} | {np.corrcoef(ours, perl)[0, 1]:.3f} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", nargs="+", metavar="FILE:N", help="labelled documents, and LEAD's sentences")
    parser.add_argument("--perl", metavar="FILE", help="REALSumm's summaries with their ROUGE-1.5.5 scores")
    parser.add_argument("--documents", type=int, default=100, help="how many documents the brute-force oracle gets")
    arguments = parser.parse_args()
    systems: dict[str, Rows] = {}
    print("| File | Baseline | ROUGE-1 / -2 / -L / -Lsum |\n|---|---|---|")
    for corpus in arguments.corpus:
        path, _, sentences = corpus.rpartition(":")
        name = "/".join(path.split(os.sep)[-2:])
        systems[name] = list(baseline(BaselineSettings(system="lead", file=path, sentences=int(sentences))))
        best = list(baseline(BaselineSettings(system="oracle", file=path)))
        for label, rows in ((f"LEAD-{sentences}", systems[name]), ("ORACLE", best)):
            means = " / ".join(f"{mean:.2f}" for mean in np.mean(gapsum_scores(rows), axis=0))
            print(f"| {name} | {label} | {means} |")
    print("\n| Oracle | Brute force, documents/s | gapsum | Times | Same choice |\n|---|---|---|---|---|")
    for name, labelled in systems.items():
        compare_oracles(name, labelled, arguments.documents)
    if arguments.perl:
        systems["REALSumm, without documents"] = compare_with_perl(arguments.perl)
    compare_scorers(systems)


if __name__ == "__main__":
    main()
