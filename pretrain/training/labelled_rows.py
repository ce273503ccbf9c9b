"""Reads the labelled rows of `--probe` and `--gaps-like`, and decides how many the probe takes. Needs no torch."""

import dataclasses
from typing import Any

from gapsum.labelled.first_rows import read_first_rows
from gapsum.labelled.rows import InputSettings, LabelledExample
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder
from pretrain.training.settings import PretrainSettings

# To probe a row takes the time of training on up to four examples. So by default the probe has one row for so many
# of the examples between two validations, which keeps it under 2% of the run.
_TRAINING_EXAMPLES_PER_ROW = 400
_MIN_DEFAULT_ROWS, _MAX_DEFAULT_ROWS = 8, 256


def read_labelled_rows(path: str, settings: PretrainSettings, count: int) -> list[LabelledExample]:
    """Return the first rows of a file or a folder, with the run's encoding and columns."""
    input_settings = InputSettings(
        encoding=settings.encoding, document_field=settings.document_field, summary_field=settings.summary_field
    )
    return read_first_rows(path, input_settings, count)


def read_probe_rows(settings: PretrainSettings) -> list[LabelledExample]:
    """Return the rows that resolved settings probe, or none without `--probe`. Raise if they cannot be read."""
    if settings.probe is None:
        return []
    assert settings.probe_examples, "`with_probe_examples` decides this."
    return read_labelled_rows(settings.probe, settings, settings.probe_examples)


def with_probe_examples(
    settings: PretrainSettings, validate_every: int, stored_run: RunFolder | None
) -> PretrainSettings:
    """Return the settings with the number of rows to probe, or without a probe for `--probe-examples 0`.

    A run that has probed before keeps its number, so that its scores still compare when it is extended.
    """
    if settings.probe_examples == 0:
        if settings._origin_checkpoint:  # Without the 0, the ranks would inherit the origin's probe again.
            return without_labelled_file(settings, probe=None)
        return without_labelled_file(settings, probe=None, probe_examples=None)
    if settings.probe is None or settings.probe_examples:
        return settings
    training_examples = min(validate_every, settings.steps) * settings.batch_size
    default = min(max(training_examples // _TRAINING_EXAMPLES_PER_ROW, _MIN_DEFAULT_ROWS), _MAX_DEFAULT_ROWS)
    stored = stored_run.settings.get("probe_examples") if stored_run else None
    return dataclasses.replace(settings, probe_examples=stored or default)


def without_labelled_file(settings: PretrainSettings, **cleared: None) -> PretrainSettings:
    """Return the settings with these flags cleared, and the column flags too if no file is left for them."""
    values: dict[str, Any] = vars(settings) | cleared
    if values["probe"] is None and values["gaps_like"] is None:
        values |= {"document_field": None, "summary_field": None}
    return PretrainSettings._from_values(values)


def warn_of_unscored_probe(settings: PretrainSettings, run: RunFolder) -> None:
    """Warn if a finished run has not scored the probe that resolved settings ask for, since it validates no more."""
    names = ("probe", "probe_examples", "document_field", "summary_field")
    stored = run.stored_settings("pretrain")
    is_scored = all(getattr(settings, name) in (run.settings.get(name), stored.get(name)) for name in names)
    if settings.probe and not is_scored:
        warn(
            "--probe is scored while a run trains, and this one is finished. Extend it with more --steps, "
            "or score its model with `gapsum summarize` and `gapsum evaluate`."
        )
