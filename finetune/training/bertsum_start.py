"""How a run's settings decide the design and the encoder of a BERTSUM. Needs no torch."""

import dataclasses
import os
from typing import Any

from finetune.models.bertsum.design import CONFIG_KEY, Design
from finetune.models.bertsum.presets import DEFAULT_ENCODER, FEED_FORWARD, is_pretrained, kind_of, untrained_sizes
from finetune.training.settings import FinetuneSettings
from gapsum.io.model_source import local_folder, read_config
from gapsum.runtime.errors import GapsumError


def vocabulary_source(settings: FinetuneSettings) -> str:
    return settings.init or settings.tokenizer or DEFAULT_ENCODER


def start_design(settings: FinetuneSettings) -> Design | None:
    """That of --init, if it is a BERTSUM whose weights are used."""
    if settings.init is None or not is_pretrained(settings.system):
        return None
    return Design.of_config(read_config(local_folder(settings.init, weights=False), settings.init), settings.init)


def planned_design(settings: FinetuneSettings, positions: int, earlier: Design | None = None) -> Design:
    """A start of the same kind is trained on as a whole."""
    tiny, extracts = settings.preset == "tiny", kind_of(settings.system).extracts
    segments = settings.interval_segments and (earlier is None or earlier.interval_segments)
    if earlier and earlier.extracts == extracts:
        if settings.sentence_layers not in (None, earlier.layers):
            raise GapsumError(f"--sentence-layers cannot change the {earlier.layers} that {settings.init} has.")
        return dataclasses.replace(earlier, interval_segments=segments, positions=positions)
    return Design(
        extracts=extracts,
        layers=(settings.sentence_layers or 2) if extracts else 2 if tiny else 6,
        feed_forward=512 if tiny else FEED_FORWARD,
        interval_segments=segments,
        positions=positions,
    )


def planned_encoder(settings: FinetuneSettings) -> dict[str, Any]:
    """The encoder's config. That of an untrained one lacks its vocabulary's size."""
    source = vocabulary_source(settings)
    folder = local_folder(source, weights=False)
    if not is_pretrained(settings.system):
        has_config = os.path.exists(os.path.join(folder, "config.json"))
        if settings.init and has_config and CONFIG_KEY in read_config(folder, source):
            raise GapsumError(
                f"{settings.system} starts from random weights, and would drop those of {source}. To train them on, "
                f"give --system {settings.system.replace('transformer', 'bertsum')}. "
                "For the vocabulary alone, give --tokenizer in place of --init."
            )
        return {"model_type": "bert", **untrained_sizes(settings.system, settings.preset == "tiny")}
    config = read_config(folder, source)
    is_causal = any(name.endswith(("CausalLM", "LMHeadModel")) for name in config.get("architectures") or ())
    if config.get("is_encoder_decoder") or (is_causal and "bert" not in config.get("model_type", "")):
        raise GapsumError(
            f"{source} is a '{config.get('model_type')}' model, and {settings.system} needs an encoder like BERT. "
            f"Give one as --init, or leave --init out for {DEFAULT_ENCODER}."
        )
    earlier = Design.of_config(config, source)
    if settings.system == "bertsum-ext-abs" and not (earlier and earlier.extracts):
        raise GapsumError(
            f"bertsum-ext-abs starts from a run of bertsum-ext, and {source} is not one. "
            "Train that first, or give --system bertsum-abs."
        )
    return {name: value for name, value in config.items() if name not in (CONFIG_KEY, "architectures")}
