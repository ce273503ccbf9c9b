"""Files of `summarize --out` side by side: each system's ROUGE, size and speed."""

import posixpath
from collections.abc import Sequence

from finetune.display.tables import Table
from finetune.evaluation.files import read_predictions
from finetune.evaluation.score_table import LABELS, with_interval
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.reports.run import MAIN_SCORES
from finetune.summarizing.batch.output import job_record
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError


def is_summaries_file(path: str) -> bool:
    return path.lower().endswith(".jsonl")


def systems_table(files: Sequence[str]) -> Table | None:
    """The shares are of the first file's figures. Speed is one worker's, without the loading of its model."""
    names = [posixpath.basename(redacted(path)).removesuffix(".jsonl") for path in files]
    if not (scored := [Scores(read_predictions(path, unlabelled=True), ScoringRules()) for path in files]):
        return None
    for path, scores in zip(files, scored, strict=True):
        scores.require_rows(path)
        if len(scores) != len(scored[0]):
            raise GapsumError(
                f"{path} has {len(scores):,} rows with a reference, and {files[0]} has {len(scored[0]):,}. "
                "Systems are compared on the same examples."
            )
        scores.partners_in(scored[0])
    results, jobs = [scores.summary() for scores in scored], [job_record(path) or {} for path in files]
    kinds = [kind for kind in (*MAIN_SCORES, "support") if any(kind in result for result in results)]
    speeds = [job["rows"] / job["seconds"] if job.get("seconds") else None for job in jobs]
    rows = [
        [
            name if names.count(name) == 1 else redacted(path),
            *(with_interval(result, kind) for kind in kinds),
            f"{result['rouge1'] / results[0]['rouge1']:.1%}" if results[0].get("rouge1") else "",
            f"{job['weight_bytes'] / 1e6:,.1f}" if job.get("weight_bytes") else "",
            f"{speed:,.1f}" if speed else "",
            f"{speed / speeds[0]:.2f}" if speed and speeds[0] else "",
        ]
        for name, path, result, job, speed in zip(names, files, results, jobs, speeds, strict=True)
    ]
    header = [f"On {results[0]['count']:,} documents", *(LABELS[kind] for kind in kinds)]
    header += ["ROUGE-1 kept", "MB", "Documents/s", "Speed-up"]
    filled = [number for number, column in enumerate(zip(*rows, strict=True)) if any(column)]
    header, *rows = ([row[number] for number in filled] for row in (header, *rows))
    return Table(header, rows, range(1, len(header)))
