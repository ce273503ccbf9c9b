"""Estimates for `gapsum plan` what fine-tuning and sweeps cost."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from finetune.data.catalog import KnownDataset, dataset_path, find_known_dataset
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
from gapsum.model.family import architecture_of_size
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Cost, Planned, TrainingCost
from tokenizer.ids import OFFSET
from tokenizer.tokenizer import Tokenizer

_BERT_ROWS = 30_522
# The keys under which BERT's and DistilBERT's configs give their sizes, in the order that `symmetric` takes them.
_ENCODER_SIZE_KEYS = (
    ("vocab_size",),
    ("num_hidden_layers", "n_layers"),
    ("hidden_size", "dim"),
    ("intermediate_size", "hidden_dim"),
    ("num_attention_heads", "n_heads"),
)
_ASSUMPTION = (
    "Fine-tuning takes all its steps, with every example at the length limits: an upper bound. "
    "A model of another family has its true parameters, and the FLOPs of a PEGASUS with as many in its blocks."
)


def finetuning_costs(settings: FinetuneSettings, planned: Planned) -> list[Cost]:
    """Return the cost of each fold, and then that of the run itself."""
    return [_cost(run, planned) for run in (*fold_settings(settings), settings)]


def _cost(settings: FinetuneSettings, planned: Planned) -> Cost:
    """Return the cost of one run, and note its model's sizes for later stages that start from it."""
    known, examples = find_known_dataset(settings.dataset), _training_examples(settings)
    if settings.epochs or settings.preset == FEW_SHOT:
        size = known.sizes[0] if examples is None and known and known.sizes else examples
        settings = fitted_to_data(settings, size)
    source, target = _lengths(settings, known)
    if settings.system == "seq2seq":
        shape = dataclasses.replace(_seq2seq_shape(settings, planned), positions=settings.chunk_tokens or source)
    else:
        shape = _bertsum_shape(settings, planned)
    if not shape.decoder_layers:  # An extractor writes nothing.
        target = 0
    planned.shapes[storage.absolute(settings.out)] = shape
    batch = min(settings.batch_size, examples or settings.batch_size)
    return TrainingCost(settings, shape, batch, source, target, _ASSUMPTION, can_compile=settings.system == "seq2seq")


def _lengths(settings: FinetuneSettings, known: KnownDataset | None) -> tuple[int, int]:
    """Return the limits of a source and of a target, without reading --init, which may not exist yet."""
    if settings.system != "seq2seq":
        preset = decoding_values(known)
        source, target = preset["input_tokens"], preset["target_tokens"]
    elif known:
        source, target = known.input_tokens, known.target_tokens
    else:
        source, target = INPUT_TOKENS, TARGET_TOKENS
    if settings.chunk_tokens:
        source = CHUNKED_INPUT_TOKENS
    return settings.input_tokens or source, settings.target_tokens or target


def sweep_costs(settings: SweepSettings, planned: Planned) -> list[Cost]:
    """Return the costs of all the runs of a sweep."""
    cells = plan(settings, SweepFolder(settings.out), {})
    return [cost for cell in cells for cost in finetuning_costs(FinetuneSettings(**cell.values), planned)]


def _seq2seq_shape(settings: FinetuneSettings, planned: Planned) -> Architecture:
    """Return an encoder-decoder's sizes: from the preset, from the stage that will make --init, or from --init."""
    if settings.init is None:
        rows = OWN_VOCABULARY + OFFSET
        if source := settings.tokenizer:
            rows = planned.embedding_rows.get(storage.absolute(source)) or Tokenizer.load(source).size
        return architecture_of_size(settings.preset, rows, (), settings.decoder_layers)
    shape = planned.shapes.get(storage.absolute(settings.init))
    if shape is None:
        shape = resolve_model(settings.init).estimated_architecture()
    return dataclasses.replace(shape, decoder_layers=settings.decoder_layers or shape.decoder_layers)


def _training_examples(settings: FinetuneSettings) -> int | None:
    """Return the number of training examples, or else `--examples`, which may be None.

    The rows are not counted where the data set is not at hand, or is so large that preparing it would take long and
    change nothing.
    """
    if dataset_path(settings.dataset) is None:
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
    """Return a BERTSUM's sizes. An extractor's sentence layers see too few vectors to count."""
    design = planned_design(settings, 0)
    shape = planned.shapes.get(storage.absolute(settings.init)) if settings.init else None
    if shape is None:
        config = {"vocab_size": _BERT_ROWS} | planned_encoder(settings)
        sizes = [_first_of(config, keys, str(settings.init)) for keys in _ENCODER_SIZE_KEYS]
        shape = PegasusArchitecture.symmetric(*sizes)
    decoder_layers = 0 if design.extracts else design.layers
    return dataclasses.replace(shape, decoder_layers=decoder_layers, decoder_feed_forward=design.feed_forward)


def _first_of(config: Mapping[str, Any], keys: tuple[str, ...], source: str) -> int:
    """Return the value of the first of these keys that the config has."""
    for key in keys:
        if key in config:
            return int(config[key])
    raise GapsumError(f"The cost of {source} cannot be estimated: its config.json has no {' or '.join(keys)}.")
