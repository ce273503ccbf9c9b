"""Marks the answers of a language model, local or on a server, that are no use as labels."""

import dataclasses

from finetune.models.summary import Summary
from gapsum.labelled.rows import PROBLEM_FIELD

# These two are values of a row's `problem`.
CUT_OFF_PROBLEM = "the answer was cut off"
_EMPTY_PROBLEM = "the answer is empty"


def with_any_problem(summary: Summary) -> Summary:
    """Return the summary, with a `problem` among its fields if it is cut off or empty."""
    if summary.text and not summary.hit_length_limit:
        return summary
    problem = CUT_OFF_PROBLEM if summary.hit_length_limit else _EMPTY_PROBLEM
    return dataclasses.replace(summary, extra_fields=summary.extra_fields | {PROBLEM_FIELD: problem})
