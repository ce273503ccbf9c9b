"""Compares files of `summarize --out` or `factcheck`, each as one system: its ROUGE, support, size and speed."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from finetune.display.score_table import MAIN_METRICS, ScoreRow, ScoreTable, metrics_in
from finetune.evaluation.files import language_of_predictions, read_predictions
from finetune.evaluation.rows import choose_language_of_rows
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.summarizing.batch.output import read_job_record
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError

_EXTRA_TITLES = ("ROUGE-1 kept", "MB", "Documents/s", "Speed-up")


def is_summary_file(path: str) -> bool:
    """Return whether an argument of `report` names a file of summaries, and not a folder."""
    return path.lower().endswith(".jsonl")


def compare_summary_files(files: Sequence[str]) -> ScoreTable:
    """Return a table with a row for each file. "ROUGE-1 kept" and "Speed-up" are relative to the first file.

    A column is left out if no file has a value for it.
    """
    scores = _score_on_same_examples(files)
    jobs = [read_job_record(path) or {} for path in files]
    first_rouge1, first_speed = scores[0].get("rouge1"), _documents_per_second(jobs[0])
    rows = []
    for name, file_scores, job in zip(_row_names(files), scores, jobs, strict=True):
        extras = {}
        if first_rouge1:
            extras["ROUGE-1 kept"] = f"{file_scores['rouge1'] / first_rouge1:.1%}"
        if job.get("weight_bytes"):
            extras["MB"] = f"{job['weight_bytes'] / 1e6:,.1f}"
        if speed := _documents_per_second(job):
            extras["Documents/s"] = f"{speed:,.1f}"
            if first_speed:
                extras["Speed-up"] = f"{speed / first_speed:.2f}"
        rows.append(ScoreRow([name], file_scores, extras=extras))
    metrics = metrics_in(rows, (*MAIN_METRICS, "support"))
    extra_titles = [title for title in _EXTRA_TITLES if any(title in row.extras for row in rows)]
    return ScoreTable([f"On {scores[0]['count']:,} documents"], rows, metrics, extra_titles)


def _score_on_same_examples(files: Sequence[str]) -> list[dict[str, Any]]:
    """Return each file's scores. Raise unless all files have the same examples."""
    first_rows = read_predictions(files[0], unlabelled=True)
    language, first_rows = choose_language_of_rows(None, language_of_predictions(files[0]), first_rows)
    rows_by_file = [first_rows, *(read_predictions(path, unlabelled=True) for path in files[1:])]
    systems = [Scores(rows, ScoringRules(language)) for rows in rows_by_file]
    first = systems[0]
    for path, system in zip(files, systems, strict=True):
        system.require_rows(path)
        if len(system) != len(first):
            raise GapsumError(
                f"{path} has {len(system):,} rows with a reference, and {files[0]} has {len(first):,}. "
                "Systems are compared on the same examples."
            )
        system.match_rows(first)  # Raises if the ids or the references differ.
    return [system.summary() for system in systems]


def _row_names(files: Sequence[str]) -> list[str]:
    """Return each file's name without `.jsonl`, or its whole path if another file has the same name."""
    paths = [redact(path) for path in files]
    names = [posixpath.basename(path).removesuffix(".jsonl") for path in paths]
    return [name if names.count(name) == 1 else path for name, path in zip(names, paths, strict=True)]


def _documents_per_second(job: Mapping[str, Any]) -> float | None:
    """Return one worker's speed, not counting the loading of its model, if the job recorded its time."""
    return job["rows"] / job["seconds"] if job.get("seconds") else None
