"""`gapsum calibrate`, which is `finetune` with another task."""

import dataclasses
from typing import Any

from finetune.calibration.settings import CalibrateSettings
from finetune.costs import finetuning_costs
from finetune.training import command as finetuning
from gapsum.commands.command import Command, imported_later
from gapsum.commands.fetch import fetch_model
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Cost, Planned, TrainingCost
from gapsum.training.progress import run_progress
from gapsum.training.run import RunFolder

_ASSUMPTION = "Calibration counts its candidates as targets. The time to write them is not included."


def calibrate(settings: CalibrateSettings) -> dict[str, Any]:
    """Calibrate, or continue the run in `settings.out`. Returns the test scores, as `finetune` does."""
    if settings.on == "local":
        _refuse_bertsum(settings)
    return finetuning.train(settings, imported_later("finetune.calibration.task", "CalibrationTask"))


def _refuse_bertsum(settings: CalibrateSettings) -> None:
    """Raise if a new run would start from a BERTSUM. Fine-tuning's checks refuse the other unsuitable kinds."""
    if not RunFolder(settings.out).has_begun and resolve_model(settings.init).kind.is_bertsum:
        raise GapsumError(f"{settings.init} is a BERTSUM. Calibration takes PEGASUS, T5, BART and their like.")


def _check(settings: CalibrateSettings) -> None:
    _refuse_bertsum(settings)
    finetuning.check(settings)


def _fetch(settings: CalibrateSettings) -> None:
    finetuning.fetch(settings)
    fetch_model(settings.init, weights=True)  # A run that is extended writes more candidates.


def _costs(settings: CalibrateSettings, planned: Planned) -> list[Cost]:
    (cost,) = finetuning_costs(settings, planned)
    assert isinstance(cost, TrainingCost)
    tokens, assumption = cost.target_tokens * (1 + settings.candidates), f"{cost.assumption} {_ASSUMPTION}"
    return [dataclasses.replace(cost, target_tokens=tokens, assumption=assumption)]


COMMAND = Command(
    CalibrateSettings,
    lambda settings: finetuning.print_scores(settings, calibrate(settings)),
    check=_check,
    fetch=_fetch,
    kind="ranks",
    owns_folder=True,
    finished=finetuning.is_finished,
    progress=run_progress,
    stored=lambda out: RunFolder(out).stored_settings("calibrate"),
    costs=_costs,
)
