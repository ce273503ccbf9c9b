"""Estimates for `gapsum plan`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from finetune.bertsum.presets import decoding_values
from finetune.data.catalog import known_of, path_of
from finetune.data.dataset import load_dataset, read_labelled
from finetune.reports.sweep_folder import SweepFolder
from finetune.sweeps.plan import plan
from finetune.sweeps.settings import SweepSettings
from finetune.training.bertsum_start import planned_design, planned_encoder
from finetune.training.presets import INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import FinetuneSettings
from finetune.training.start import OWN_VOCABULARY
from gapsum.io import storage
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.architecture import Architecture
from gapsum.model.family import family_of, new_shape
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Cost, Planned, TrainingCost
from tokenizer.ids import OFFSET
from tokenizer.tokenizer import Tokenizer

_BERT_ROWS = 30_522
_ASSUMPTION = (
    "Fine-tuning takes all its steps, with every example at the length limits: an upper bound. "
    "A model of another family has its true parameters, and the FLOPs of a PEGASUS with as many in its blocks."
)


def finetuning_costs(settings: FinetuneSettings, planned: Planned) -> list[Cost]:
    known = known_of(settings.dataset)
    source = settings.input_tokens or (known.input_tokens if known else INPUT_TOKENS)
    target = settings.target_tokens or (known.target_tokens if known else TARGET_TOKENS)
    if settings.system == "seq2seq":
        shape = dataclasses.replace(_shape(settings, planned), positions=source)
    else:
        limits = decoding_values(known)
        source, shape = settings.input_tokens or limits["input_tokens"], _bertsum_shape(settings, planned)
        target = settings.target_tokens or limits["target_tokens"] if shape.decoder_layers else 0
    planned.shapes[storage.absolute(settings.out)] = shape
    batch = min(settings.batch_size, _training_examples(settings) or settings.batch_size)
    return [TrainingCost(settings, shape, batch, source, target, _ASSUMPTION)]


def sweep_costs(settings: SweepSettings, planned: Planned) -> list[Cost]:
    cells = plan(settings, SweepFolder(settings.out), {})
    return [cost for cell in cells for cost in finetuning_costs(FinetuneSettings(**cell.values), planned)]


def _shape(settings: FinetuneSettings, planned: Planned) -> Architecture:
    if settings.init is None:
        rows = OWN_VOCABULARY + OFFSET
        if source := settings.tokenizer:
            rows = planned.embedding_rows.get(storage.absolute(source)) or Tokenizer.load(source).size
        return new_shape(settings.preset, rows, (), settings.decoder_layers)
    if shape := planned.shapes.get(storage.absolute(settings.init)):
        return shape
    config = read_config(local_folder(settings.init, weights=False), settings.init)
    if shape := family_of(config).shape_of(config, settings.init):
        return shape
    from gapsum.model.stock.outline import outline_of

    return outline_of(local_folder(settings.init, weights=False), settings.init)


def _training_examples(settings: FinetuneSettings) -> int | None:
    """None where a data set is not at hand, or so large that preparing it would take long and change nothing."""
    if settings.examples is not None or path_of(settings.dataset) is None:
        return settings.examples
    try:
        rows = read_labelled(settings.dataset, settings)
        if next(itertools.islice(rows, 20 * settings.batch_size, None), None):
            return None
        return len(load_dataset(settings.dataset, settings).splits["train"])
    except GapsumError:
        return None


def _bertsum_shape(settings: FinetuneSettings, planned: Planned) -> Architecture:
    """An extractor's sentence layers see too few vectors to count."""
    design = planned_design(settings, 0)
    if not (shape := settings.init and planned.shapes.get(storage.absolute(settings.init))):
        config = {"vocab_size": _BERT_ROWS} | planned_encoder(settings)
        names = ("vocab_size",), ("num_hidden_layers", "n_layers"), ("hidden_size", "dim")
        more = ("intermediate_size", "hidden_dim"), ("num_attention_heads", "n_heads")
        shape = PegasusArchitecture.symmetric(*(_first_of(config, it, str(settings.init)) for it in (*names, *more)))
    layers = 0 if design.extracts else design.layers
    return dataclasses.replace(shape, decoder_layers=layers, decoder_feed_forward=design.feed_forward)


def _first_of(config: Mapping[str, Any], names: tuple[str, ...], source: str) -> int:
    for name in names:
        if name in config:
            return int(config[name])
    raise GapsumError(f"The cost of {source} cannot be estimated: its config.json has no {' or '.join(names)}.")
