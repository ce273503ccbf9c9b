"""The settings that depend on the data: `--epochs`, and those of `--preset few-shot`."""

import dataclasses
import math
from typing import Any

import numpy as np

from finetune.models.codec import Codec
from finetune.training.presets import FEW_SHOT
from finetune.training.settings import FinetuneSettings
from finetune.training.splits import Splits, dataset_of
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.progress import warn
from gapsum.training.stored_settings import with_stored_values

# Steps, batch and rate grow with the root of the number of examples.
_STEPS_BY_ROOT, _LEAST_BATCH, _ROOT_FOR_LEAST_BATCH, _ROOT_FOR_FULL_RATE = 4, 8, 25, 10
# The shares of the documents and of the summaries that are not cut.
_WHOLE_DOCUMENTS, _WHOLE_SUMMARIES = 0.8, 0.98


def settled(settings: FinetuneSettings) -> FinetuneSettings:
    """Return the settings with all that a stored run, the start and the data decide. It may read all three."""
    settings = with_stored_values(settings)._following_start()
    fitted = fitted_to_data(settings)
    if "learning_rate" not in settings._left_open:
        return fitted
    return fitted._with(learning_rate=min(fitted.learning_rate, settings._highest_default_rate()))


def fitted_to_data(settings: FinetuneSettings, examples: int | None = None) -> FinetuneSettings:
    """Return the settings with what the number of training `examples` decides. Without that, it reads the data."""
    is_open = settings._left_open & {"steps", "batch_size", "learning_rate"} if settings.preset == FEW_SHOT else ()
    if not (is_open or settings.epochs):
        return settings
    if examples is None:
        examples = len(dataset_of(settings).splits["train"])
        examples = examples if settings.examples is None else min(examples, settings.examples)
    root, changes = math.sqrt(examples), dict[str, Any](epochs=None)
    if "batch_size" in is_open:
        changes["batch_size"] = _LEAST_BATCH * max(round(root / _ROOT_FOR_LEAST_BATCH), 1)
    if "learning_rate" in is_open:
        changes["learning_rate"] = float(f"{settings.learning_rate * min(root / _ROOT_FOR_FULL_RATE, 1):.2g}")
    if settings.epochs:
        batch = max(min(changes.get("batch_size", settings.batch_size), examples), 1)
        changes["steps"] = math.ceil(round(settings.epochs * examples / batch, 6))
        if "steps" not in settings._left_open and settings.steps != changes["steps"]:
            warn(f"--epochs {settings.epochs:g} takes the place of --steps {settings.steps:,}.")
    elif "steps" in is_open:
        changes["steps"] = round(_STEPS_BY_ROOT * root)
    return dataclasses.replace(settings, **changes)


def suited_lengths(splits: Splits, codec: Codec, most: Decoding) -> dict[str, int]:
    """Never above the usual limits. A run reads no summaries but those that it trains on."""
    documents = [] if most.chunk_tokens else splits.sample()
    labelled = splits.examples("train", range(0, size := splits.size("train"), size // 200 + 1))
    sources = [len(codec.source(it.document, most.input_tokens, most.prefix).ids) for it in documents]
    targets = [len(codec.target(it.references[0], most.target_tokens).ids) for it in labelled]
    return {
        name: min(8 * (int(np.quantile(lengths, share)) // 8 + 1), getattr(most, name))
        for name, lengths, share in (
            ("input_tokens", sources, _WHOLE_DOCUMENTS),
            ("target_tokens", targets, _WHOLE_SUMMARIES),
        )
        if lengths
    }
