"""Decides `--cut`, `--choose` and `--checker` where they are not given, so that a job stores and keeps them."""

import dataclasses
from typing import Any

from finetune.data.catalog import known_of
from finetune.evaluation.support.settings import DEFAULT_CHECKER
from finetune.summarizing.batch.output import Output
from finetune.summarizing.batch.settings import SummarizeSettings
from finetune.summarizing.settings import USUAL_CHOICE
from gapsum.io.folder import require_same


def with_decided_defaults(settings: SummarizeSettings) -> SummarizeSettings:
    """A flag comes first, then the value that the job in `--out` has stored, and then the default."""
    if settings._is_remote:  # A server gets whole documents, and writes no candidates.
        return settings
    stored = _stored_values(settings.out) if settings.out else {}
    are_known_sets = all(known_of(path) for path in settings._inputs)
    decided: dict[str, Any] = {"cut": settings.cut, "choose": settings.choose}
    if settings.cut is None:
        decided["cut"] = stored.get("cut", are_known_sets) and not (settings.two_stage or settings.windows)
    if settings.choose is None and settings.candidates:
        decided["choose"] = stored.get("choose") or USUAL_CHOICE
    if settings.choose == "support":
        decided["checker"] = settings.checker or stored.get("checker") or DEFAULT_CHECKER
    require_same(str(settings.out), stored, decided)
    return dataclasses.replace(settings, **decided)


def _stored_values(out: str) -> dict[str, Any]:
    output = Output(out, {})
    return output.stored_settings if output.is_continued else {}
