"""ROUGE and the oracle beside rouge-score, the baselines' scores, and the distance to the Perl script's scores."""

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
from finetune.evaluation.command import rouge_f1, score_rows
from finetune.evaluation.oracle import oracle
from gapsum.records import read_records
from gapsum.text.rouge import KINDS, rouge, sentences_of
from gapsum.text.rouge_words import mixed_stems, porter_stem
from gapsum.text.sentences import split_sentences

T = TypeVar("T")
Rows = Sequence[Mapping[str, Any]]

PEER_SCRIPT = f"""
import json, sys
from rouge_score.rouge_scorer import RougeScorer
scorer = RougeScorer({KINDS}, use_stemmer=True)
for prediction, *references in map(json.loads, sys.stdin):
    scorer.score_multi(references, prediction)
"""


class WholeWords:
    """What English scores would be if accented words were kept whole."""

    tokenize = staticmethod(mixed_stems)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """The result and its CPU seconds, from an empty cache of stems."""
    porter_stem.cache_clear()
    started = time.process_time()
    return work(), time.process_time() - started


def process_seconds(arguments: Sequence[str], lines: Iterable[object]) -> float:
    """The CPU seconds of a new Python process that reads the lines as JSON."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    data = "".join(json.dumps(line) + "\n" for line in lines).encode()
    subprocess.run([sys.executable, *arguments], input=data, capture_output=True, check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def references_of(row: Mapping[str, Any]) -> list[str]:
    return [row["reference"]] if isinstance(row["reference"], str) else row["reference"]


def own_scores(rows: Rows) -> list[list[float]]:
    return [list(rouge_f1(row["prediction"], references_of(row)).values()) for row in rows]


def peer_scores(scorer: RougeScorer, texts: Iterable[list[str]]) -> list[list[float]]:
    scores = (scorer.score_multi(references, prediction) for prediction, *references in texts)
    return [[100 * score[kind].fmeasure for kind in KINDS] for score in scores]


def compare_scorers(systems: Mapping[str, Rows]) -> None:
    speeds = ["| Rows | rouge-score, rows/s | Times as fast: ROUGE | With intervals and analyses | Whole processes |"]
    distances = ["| Rows | Differ from rouge-score | Largest shift of a mean | With whole words: differ | Shift |"]
    for name, rows in systems.items():
        texts = [["\n".join(sentences_of(text)) for text in (row["prediction"], *references_of(row))] for row in rows]
        expected, peer = timed(partial(peer_scores, RougeScorer(KINDS, use_stemmer=True), texts))
        scores, alone = timed(partial(own_scores, rows))
        _, analysed = timed(partial(score_rows, rows))
        whole = process_seconds(["-c", PEER_SCRIPT], texts) / process_seconds(["-m", "gapsum", "evaluate"], rows)
        ratios = " | ".join(f"{ratio:.1f}" for ratio in (peer / alone, peer / analysed, whole))
        speeds.append(f"| {name} ({len(rows):,}) | {len(rows) / peer:,.0f} | {ratios} |")
        unsplit = peer_scores(RougeScorer(KINDS, tokenizer=WholeWords()), texts)
        shifts = (np.subtract(found, expected) for found in (scores, unsplit))
        figures = " | ".join(f"{shift.any(axis=1).sum()} | {abs(shift.mean(axis=0)).max():.3f}" for shift in shifts)
        distances.append(f"| {name} ({len(rows):,}) | {figures} |")
    for heading, *lines in (speeds, distances):
        print("", heading, "|---|---|---|---|---|", *lines, sep="\n")


def brute_force_oracle(scorer: RougeScorer, sentences: Sequence[str], reference: str, most: int) -> list[int]:
    def score(numbers: list[int]) -> float:
        scores = scorer.score(reference, "\n".join(sentences[number] for number in numbers))
        return round(scores["rouge1"].fmeasure + scores["rouge2"].fmeasure, 12)

    chosen: list[int] = []
    for _ in range(most):
        larger = (sorted([*chosen, number]) for number in range(len(sentences)) if number not in chosen)
        if (best := max([chosen, *larger], key=score)) == chosen:
            break
        chosen = best
    return chosen


def compare_oracles(name: str, rows: Rows, documents: int) -> None:
    """gapsum labels the whole file, since its stems are cached; the brute force gets documents spread over it."""
    cases = [(split_sentences(row["document"]), references_of(row)[0], 3) for row in rows]
    scorer, step = RougeScorer(["rouge1", "rouge2"], use_stemmer=True), max(1, len(cases) // documents)
    expected, peer = timed(lambda: [brute_force_oracle(scorer, *case) for case in cases[::step]])
    chosen, own = timed(lambda: [oracle(*case) for case in cases])
    same = sum(first == second for first, second in zip(chosen[::step], expected, strict=True))
    slow, fast = len(expected) / peer, len(chosen) / own
    print(f"| {name} | {slow:,.1f} | {fast:,.0f} | {fast / slow:.0f} | {same} of {len(expected)} |")


def compare_with_perl(path: str) -> Rows:
    records = [record.fields for record in read_records(path) if record.fields["reference_sentences_from"] == "tags"]
    rows = [{"prediction": "\n".join(r["summary"]), "reference": "\n".join(r["reference"])} for r in records]
    scores = dict(zip(KINDS, np.transpose(own_scores(rows)), strict=True))
    unsplit = np.array([100 * rouge(record["summary"], [record["reference"]])[-1].f1 for record in records])
    print(f"\n| {len(rows):,} summaries | Perl | gapsum | Difference | Mean distance of a row | Correlation |")
    print("|---|---|---|---|---|---|")
    for label, own, name in (
        ("ROUGE-1", scores["rouge1"], "rouge_1_f_score"),
        ("ROUGE-2", scores["rouge2"], "rouge_2_f_score"),
        ("ROUGE-Lsum", scores["rougeLsum"], "rouge_l_f_score"),
        ("ROUGE-Lsum, --no-split-sentences", unsplit, "rouge_l_f_score"),
    ):
        perl = np.array([100 * record["rouge"][name] for record in records])
        figures = f"{perl.mean():.2f} | {own.mean():.2f} | {(own - perl).mean():+.2f} | {abs(own - perl).mean():.2f}"
        print(f"| {label} | {figures} | {np.corrcoef(own, perl)[0, 1]:.3f} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="+", metavar="FILE:N", help="labelled documents, and LEAD's sentences")
    parser.add_argument("--perl", metavar="FILE", help="REALSumm's summaries with their ROUGE-1.5.5 scores")
    parser.add_argument("--documents", type=int, default=100, help="how many the brute-force oracle gets")
    arguments = parser.parse_args()
    systems: dict[str, Rows] = {}
    print("| File | Baseline | ROUGE-1 / -2 / -L / -Lsum |\n|---|---|---|")
    for corpus in arguments.corpus:
        path, _, sentences = corpus.rpartition(":")
        name = "/".join(path.split(os.sep)[-2:])
        systems[name] = list(baseline(BaselineSettings(system="lead", file=path, sentences=int(sentences))))
        best = list(baseline(BaselineSettings(system="oracle", file=path)))
        for label, rows in ((f"LEAD-{sentences}", systems[name]), ("ORACLE", best)):
            print(f"| {name} | {label} | {' / '.join(f'{mean:.2f}' for mean in np.mean(own_scores(rows), axis=0))} |")
    print("\n| Oracle | Brute force, documents/s | gapsum | Times | Same choice |\n|---|---|---|---|---|")
    for name, labelled in systems.items():
        compare_oracles(name, labelled, arguments.documents)
    if arguments.perl:
        systems["REALSumm, without documents"] = compare_with_perl(arguments.perl)
    compare_scorers(systems)


if __name__ == "__main__":
    main()
