"""Estimates for `gapsum plan` what fine-tuning and calibration cost."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from finetune.data.documents import read_labelled
from finetune.models.bertsum.presets import decoding_values
from finetune.models.settings import CHUNKED_INPUT_TOKENS
from finetune.training.cross_validation import fold_settings
from finetune.training.plan import RunPlan, load_run_dataset, resolve
from finetune.training.presets import INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import CalibrateSettings, FinetuneSettings, SupervisedSettings
from finetune.training.start import OWN_VOCABULARY, bertsum_design, bertsum_encoder_config
from gapsum.io import storage
from gapsum.labelled.catalog import KnownDataset, dataset_path, find_known_dataset
from gapsum.model.architecture import Architecture
from gapsum.model.family import architecture_of_size
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.costs import Cost, PlannedOutputs, TrainingCost
from tokenizer.ids import OFFSET
from tokenizer.tokenizer import Tokenizer

_BERT_VOCAB_SIZE = 30_522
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
    "Another encoder-decoder has its true parameters, and the FLOPs of a PEGASUS with as many in its blocks."
)
_CALIBRATION_ASSUMPTION = "Calibration counts its candidates as targets. The time to write them is not included."


def finetuning_costs(settings: FinetuneSettings, planned: PlannedOutputs) -> list[Cost]:
    """Return the cost of each fold, and then that of the run itself."""
    return [_cost(run, planned) for run in (*fold_settings(settings), settings)]


def calibration_costs(settings: CalibrateSettings, planned: PlannedOutputs) -> list[Cost]:
    """Return the cost of fine-tuning with each document's candidates as further targets."""
    cost = _cost(settings, planned)
    target_tokens = cost.target_tokens * (1 + settings.candidates)
    assumption = f"{cost.assumption} {_CALIBRATION_ASSUMPTION}"
    return [dataclasses.replace(cost, target_tokens=target_tokens, assumption=assumption)]


def _cost(settings: SupervisedSettings, planned: PlannedOutputs) -> TrainingCost:
    """Return the cost of one run, and note its model's sizes for later stages that start from it."""
    known, examples = find_known_dataset(settings.dataset), _count_few_examples(settings)
    train_examples = examples
    if examples is None and known and known.sizes:
        train_examples, _, _ = known.sizes
    plan = resolve(settings, train_examples=train_examples, is_estimate=True)

    source_tokens, target_tokens = _lengths(plan, known)
    is_seq2seq = plan.model.system == "seq2seq"
    if is_seq2seq:
        shape = dataclasses.replace(_seq2seq_shape(plan, planned), positions=settings.chunk_tokens or source_tokens)
    else:
        shape = _bertsum_shape(plan, planned)
    if not shape.decoder_layers:  # An extractor writes nothing.
        target_tokens = 0
    planned.shapes[storage.absolute(settings.out)] = shape

    batch_size = plan.settings.batch_size
    if examples:
        batch_size = min(batch_size, examples)
    return TrainingCost(
        plan.settings, shape, batch_size, source_tokens, target_tokens, _ASSUMPTION, can_compile=is_seq2seq
    )


def _count_few_examples(settings: SupervisedSettings) -> int | None:
    """Return the number of training examples, or else `--examples`, which may be None.

    The rows are not counted where the data set is not at hand, or is so large that preparing it would take long and
    change nothing.
    """
    if dataset_path(settings.dataset) is None:
        return settings.examples
    smallest_batch = resolve(settings, train_examples=0, is_estimate=True).settings.batch_size
    many_rows = max(20 * smallest_batch, 2 * (settings.examples or 0))
    try:
        rows = read_labelled(settings.dataset, settings)
        if next(itertools.islice(rows, many_rows, None), None):
            return settings.examples
        available = len(load_run_dataset(settings).splits["train"])
    except GapsumError:
        return settings.examples
    return available if settings.examples is None else min(available, settings.examples)


def _lengths(plan: RunPlan, known: KnownDataset | None) -> tuple[int, int]:
    """Return the limits of a source and of a target, without reading --init, which may not exist yet."""
    settings = plan.settings
    if plan.model.system != "seq2seq":
        preset = decoding_values(known)
        source_tokens, target_tokens = preset["input_tokens"], preset["target_tokens"]
    elif known:
        source_tokens, target_tokens = known.input_tokens, known.target_tokens
    else:
        source_tokens, target_tokens = INPUT_TOKENS, TARGET_TOKENS
    if settings.chunk_tokens:
        source_tokens = CHUNKED_INPUT_TOKENS
    return settings.input_tokens or source_tokens, settings.target_tokens or target_tokens


def _seq2seq_shape(plan: RunPlan, planned: PlannedOutputs) -> Architecture:
    """Return the model's sizes: from the preset, from the stage that will make --init, or from --init."""
    init, options = plan.settings.init, plan.model
    if init is None:
        vocab_size = OWN_VOCABULARY + OFFSET
        if tokenizer := options.tokenizer:
            vocab_size = planned.embedding_rows.get(storage.absolute(tokenizer)) or Tokenizer.load(tokenizer).size
        return architecture_of_size(options.preset, vocab_size, (), options.decoder_layers)
    shape = planned.shape_of(init)
    if shape is None:
        shape = resolve_model(init).estimated_architecture()
    return dataclasses.replace(shape, decoder_layers=options.decoder_layers or shape.decoder_layers)


def _bertsum_shape(plan: RunPlan, planned: PlannedOutputs) -> Architecture:
    """Return a BERTSUM's sizes. An extractor's sentence layers see too few vectors to count."""
    init, design = plan.settings.init, bertsum_design(plan, 0)
    shape = planned.shape_of(init) if init else None
    if shape is None:
        config = {"vocab_size": _BERT_VOCAB_SIZE} | bertsum_encoder_config(plan)
        sizes = [_first_of(config, keys, str(init)) for keys in _ENCODER_SIZE_KEYS]
        shape = PegasusArchitecture.symmetric(*sizes)
    decoder_layers = 0 if design.extracts else design.layers
    return dataclasses.replace(shape, decoder_layers=decoder_layers, decoder_feed_forward=design.feed_forward)


def _first_of(config: Mapping[str, Any], keys: tuple[str, ...], source: str) -> int:
    """Return the value of the first of these keys that the config has."""
    for key in keys:
        if key in config:
            return int(config[key])
    raise GapsumError(f"The cost of {source} cannot be estimated: its config.json has no {' or '.join(keys)}.")
