"""Files of `summarize --out` side by side: each system's ROUGE, size and speed."""

import posixpath
from collections.abc import Sequence

from finetune.display.tables import Table
from finetune.evaluation.command import EvaluateSettings, evaluate
from finetune.evaluation.score_table import with_interval
from finetune.inference.batch.output import job_record
from finetune.reports.results import MAIN_SCORES, SCORES


def is_summaries_file(path: str) -> bool:
    return path.lower().endswith(".jsonl")


def systems_table(files: Sequence[str]) -> Table | None:
    """The shares are of the first file's figures. Speed is one worker's, without the loading of its model."""
    names = [posixpath.basename(path).removesuffix(".jsonl") for path in files]
    rows, first_rouge, first_speed = [], 0.0, None
    for number, path in enumerate(files):
        scores = evaluate(EvaluateSettings(file=path, against=files[0] if number else None))
        job = job_record(path) or {}
        speed, size = job["rows"] / job["seconds"] if job.get("seconds") else None, job.get("weight_bytes")
        if not number:
            first_rouge, first_speed = scores["rouge1"], speed
        rows.append(
            [
                names[number] if names.count(names[number]) == 1 else path,
                *(with_interval(scores, kind) for kind in MAIN_SCORES),
                f"{scores['rouge1'] / first_rouge:.1%}" if first_rouge else "",
                f"{size / 1e6:,.1f}" if size else "",
                f"{speed:,.1f}" if speed else "",
                f"{speed / first_speed:.2f}" if speed and first_speed else "",
            ]
        )
    if not rows:
        return None
    header = [f"On {scores['count']:,} documents", *(SCORES[kind] for kind in MAIN_SCORES)]
    return Table([*header, "ROUGE-1 kept", "MB", "Documents/s", "Speed-up"], rows, range(1, 8))
