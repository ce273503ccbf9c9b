"""How a run's settings decide the design and the encoder of a BERTSUM. Needs no torch."""

import dataclasses
from typing import Any

from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.presets import DEFAULT_ENCODER, FEED_FORWARD, is_pretrained, preset_of, untrained_sizes
from finetune.training.settings import FinetuneSettings
from gapsum.model.resolve import BERTSUM_KEY, ModelKind, resolve_model
from gapsum.runtime.errors import GapsumError


def vocabulary_source(settings: FinetuneSettings) -> str:
    """Return the name of the model whose tokenizer a BERTSUM run uses."""
    return settings.init or settings.tokenizer or DEFAULT_ENCODER


def start_design(settings: FinetuneSettings) -> BertsumDesign | None:
    """Return the design of --init, if that is a BERTSUM whose weights are used."""
    if settings.init is None or not is_pretrained(settings.system):
        return None
    return BertsumDesign.of_model(resolve_model(settings.init))


def planned_design(settings: FinetuneSettings, positions: int, earlier: BertsumDesign | None = None) -> BertsumDesign:
    """A start of the same kind is trained on as a whole."""
    tiny, extracts = settings.preset == "tiny", preset_of(settings.system).extracts
    segments = settings.interval_segments and (earlier is None or earlier.interval_segments)
    if earlier and earlier.extracts == extracts:
        if settings.sentence_layers not in (None, earlier.layers):
            raise GapsumError(f"--sentence-layers cannot change the {earlier.layers} that {settings.init} has.")
        return dataclasses.replace(earlier, interval_segments=segments, positions=positions)
    return BertsumDesign(
        extracts=extracts,
        layers=(settings.sentence_layers or 2) if extracts else 2 if tiny else 6,
        feed_forward=512 if tiny else FEED_FORWARD,
        interval_segments=segments,
        positions=positions,
    )


def planned_encoder(settings: FinetuneSettings) -> dict[str, Any]:
    """Return the encoder's config. That of an untrained encoder lacks its vocabulary's size."""
    source = resolve_model(vocabulary_source(settings))
    if not is_pretrained(settings.system):
        if source.has_config and settings.init and source.kind.is_bertsum:
            raise GapsumError(
                f"{settings.system} starts from random weights, and would drop those of {source.name}. "
                f"To train them on, give --system {settings.system.replace('transformer', 'bertsum')}. "
                "For the vocabulary alone, give --tokenizer in place of --init."
            )
        return {"model_type": "bert", **untrained_sizes(settings.system, settings.preset == "tiny")}
    if source.kind is not ModelKind.ENCODER and not source.kind.is_bertsum:
        raise GapsumError(
            f"{source.name} is a '{source.model_type}' model, and {settings.system} needs an encoder like BERT. "
            f"Give one as --init, or leave --init out for {DEFAULT_ENCODER}."
        )
    if settings.system == "bertsum-ext-abs" and source.kind is not ModelKind.BERTSUM_EXTRACTOR:
        raise GapsumError(
            f"bertsum-ext-abs starts from a run of bertsum-ext, and {source.name} is not one. "
            "Train that first, or give --system bertsum-abs."
        )
    return {name: value for name, value in source.config.items() if name not in (BERTSUM_KEY, "architectures")}
