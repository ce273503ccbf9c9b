"""Names the scores of `pretrain --probe` in the metrics, and finds the latest. This module needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

# The keys on a validation line, with their titles. ROUGE is F1, from 0 to 100.
PROBE_TITLES = {
    "probe_rouge1": "ROUGE-1",
    "probe_lead_rouge1": "LEAD's ROUGE-1",
    "probe_rouge2": "ROUGE-2",
    "probe_rougeL": "ROUGE-L",
    "probe_bits_per_byte": "Bits per byte",
}


def probe_scores_in(line: Mapping[str, Any]) -> dict[str, float]:
    """Return the probe's scores in a line of metrics. Most lines have none."""
    return {key: line[key] for key in PROBE_TITLES if key in line}


def last_probe_line(lines: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """Return the last of these lines of metrics that has the probe's scores, or {}."""
    return next((line for line in reversed(lines) if probe_scores_in(line)), {})


def format_probe_score(key: str, score: float) -> str:
    """Return a score with as many digits as are of use."""
    return f"{score:.3f}" if key == "probe_bits_per_byte" else f"{score:.2f}"
