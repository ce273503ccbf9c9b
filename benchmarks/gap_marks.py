"""Measures what gap marks before the document do to ROUGE, by the number of labels.

    python -m benchmarks.gap_marks MODEL train.jsonl validation.jsonl --out DIR --input-tokens 168 --target-tokens 40

Each cell is a run of `gapsum finetune --preset few-shot`, whose last step is scored on validation documents, with
greedy decoding. A difference is from the first of --marks. It is averaged over the seeds, and its 95% interval is
paired over the documents. The same command continues after a stop.
"""

import argparse
import os
from typing import Any

import numpy as np

from finetune import FinetuneSettings, finetune
from finetune.data.documents import read_labelled
from finetune.evaluation.statistics import FloatArray, bootstrap_intervals
from gapsum.io import storage
from gapsum.labelled.rows import InputSettings
from gapsum.records import read_records
from gapsum.text.rouge import ROUGE_TYPES

_SCORES = ("rouge1", "rouge2", "rougeL")
_SCORE_COLUMNS = [ROUGE_TYPES.index(name) for name in _SCORES]


def labelled_rows(path: str) -> list[dict[str, Any]]:
    """Return the documents of a file, each with all its references."""
    examples = read_labelled(path, InputSettings())
    return [{"document": example.document, "summary": list(example.references)} for example in examples]


def run_cell(arguments: argparse.Namespace, splits: Any, examples: int, marks: int, seed: int) -> str:
    """Train and score one cell, unless that is done, and return the folder of its results."""
    out = os.path.join(arguments.out, f"examples-{examples}-marks-{marks}-seed-{seed}")
    settings = FinetuneSettings(
        dataset=splits,
        init=arguments.model,
        out=out,
        preset="few-shot",
        examples=examples,
        seed=seed,
        gap_marks=marks,
        input_tokens=arguments.input_tokens,
        target_tokens=arguments.target_tokens,
        beams=1,
        cut=True,
        validation_examples=0,
        test_examples=arguments.documents,
        keep_weights="none",
    )
    finetune(settings)
    return os.path.join(out, "eval", "test")


def scores_by_document(folder: str) -> FloatArray:
    """Return a cell's scores, with the shape [documents, scores]."""
    return np.load(os.path.join(folder, "rouge.npy"))[:, _SCORE_COLUMNS].astype(np.float64)


def mean_words(folders: list[str]) -> float:
    """Return the mean length of the cells' summaries."""
    rows = [row for folder in folders for row in read_records(os.path.join(folder, "predictions.jsonl"))]
    return float(np.mean([len(row.fields["prediction"].split()) for row in rows]))


def format_scores(scores: FloatArray, baseline: FloatArray) -> list[str]:
    """Return each score's mean, with its difference from the baseline unless these are the baseline's own."""
    means = [f"{mean:.2f}" for mean in scores.mean(0)]
    if scores is baseline:
        return means
    differences = scores - baseline
    return [
        f"{mean}, {difference:+.2f} ({low:.2f} to {high:.2f})"
        for mean, difference, (low, high) in zip(
            means, differences.mean(0), bootstrap_intervals(differences, seed=0), strict=True
        )
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("train")
    parser.add_argument("validation")
    parser.add_argument("--out", required=True)
    parser.add_argument("--examples", type=int, nargs="+", default=[0, 10, 100])
    parser.add_argument("--marks", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--documents", type=int, default=600)
    parser.add_argument("--input-tokens", type=int)
    parser.add_argument("--target-tokens", type=int)
    arguments = parser.parse_args()
    # A run writes summaries only for its test split, so the validation file takes that place.
    validation = labelled_rows(arguments.validation)
    splits = {"train": labelled_rows(arguments.train), "validation": validation, "test": validation}

    print("| Labels | Marks | ROUGE-1 | ROUGE-2 | ROUGE-L | ROUGE-1 by seed | Words |\n" + "|---" * 7 + "|")
    for examples in arguments.examples:
        seeds = range(arguments.seeds if examples else 1)
        scores_by_marks = {}
        for marks in arguments.marks:
            folders = [run_cell(arguments, splits, examples, marks, seed) for seed in seeds]
            scores_by_seed = [scores_by_document(folder) for folder in folders]
            scores_by_marks[marks] = np.mean(scores_by_seed, axis=0)
            scores = format_scores(scores_by_marks[marks], baseline=scores_by_marks[arguments.marks[0]])
            rouge1_by_seed = ", ".join(f"{of_seed[:, 0].mean():.2f}" for of_seed in scores_by_seed)
            cells = [str(examples), str(marks), *scores, rouge1_by_seed, f"{mean_words(folders):.1f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    lead = storage.read_json(os.path.join(folders[0], "lead.json"))
    print(f"| LEAD | | {' | '.join(f'{lead[name]:.2f}' for name in _SCORES)} | | |")


if __name__ == "__main__":
    main()
