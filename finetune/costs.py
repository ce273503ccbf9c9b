"""Estimates for `gapsum plan`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from finetune.data.catalog import known_of, path_of
from finetune.data.documents import read_labelled
from finetune.models.bertsum.presets import decoding_values
from finetune.models.settings import CHUNKED_INPUT_TOKENS
from finetune.reports.sweep_folder import SweepFolder
from finetune.sweeps.plan import plan
from finetune.sweeps.settings import SweepSettings
from finetune.training.bertsum_start import planned_design, planned_encoder
from finetune.training.cross_validation import fold_settings
from finetune.training.few_shot import fitted_to_data
from finetune.training.presets import FEW_SHOT, INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import FinetuneSettings
from finetune.training.splits import dataset_of
from finetune.training.start import OWN_VOCABULARY
from gapsum.io import storage
from gapsum.model.architecture import Architecture
from gapsum.model.family import new_shape, outline_of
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
    return [_cost(run, planned) for run in (*fold_settings(settings), settings)]


def _cost(settings: FinetuneSettings, planned: Planned) -> Cost:
    known, examples = known_of(settings.dataset), _training_examples(settings)
    if settings.epochs or settings.preset == FEW_SHOT:
        size = known.sizes[0] if examples is None and known and known.sizes else examples
        settings = fitted_to_data(settings, size)
    source = settings.input_tokens or (known.input_tokens if known else INPUT_TOKENS)
    if settings.chunk_tokens:
        source = settings.input_tokens or CHUNKED_INPUT_TOKENS
    target = settings.target_tokens or (known.target_tokens if known else TARGET_TOKENS)
    if settings.system == "seq2seq":
        shape = dataclasses.replace(_shape(settings, planned), positions=settings.chunk_tokens or source)
    else:
        limits = decoding_values(known)
        source, shape = settings.input_tokens or limits["input_tokens"], _bertsum_shape(settings, planned)
        target = settings.target_tokens or limits["target_tokens"] if shape.decoder_layers else 0
    planned.shapes[storage.absolute(settings.out)] = shape
    batch = min(settings.batch_size, examples or settings.batch_size)
    return TrainingCost(settings, shape, batch, source, target, _ASSUMPTION)


def sweep_costs(settings: SweepSettings, planned: Planned) -> list[Cost]:
    cells = plan(settings, SweepFolder(settings.out), {})
    return [cost for cell in cells for cost in finetuning_costs(FinetuneSettings(**cell.values), planned)]


def _shape(settings: FinetuneSettings, planned: Planned) -> Architecture:
    if settings.init is None:
        rows = OWN_VOCABULARY + OFFSET
        if source := settings.tokenizer:
            rows = planned.embedding_rows.get(storage.absolute(source)) or Tokenizer.load(source).size
        return new_shape(settings.preset, rows, (), settings.decoder_layers)
    shape = planned.shapes.get(storage.absolute(settings.init)) or outline_of(settings.init)
    return dataclasses.replace(shape, decoder_layers=settings.decoder_layers or shape.decoder_layers)


def _training_examples(settings: FinetuneSettings) -> int | None:
    """None where a data set is not at hand, or so large that preparing it would take long and change nothing."""
    if path_of(settings.dataset) is None:
        return settings.examples
    try:
        rows = read_labelled(settings.dataset, settings)
        if next(itertools.islice(rows, max(20 * settings.batch_size, 2 * (settings.examples or 0)), None), None):
            return settings.examples
        size = len(dataset_of(settings).splits["train"])
        return size if settings.examples is None else min(size, settings.examples)
    except GapsumError:
        return settings.examples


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
