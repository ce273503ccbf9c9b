"""Decides the model that a run starts from: its kind, its sizes, its vocabulary and its decoding. Needs no torch.

`plan_start` decides what the flags and --init give, so that a run can be checked before its data exists. `store_start`
adds what depends on the data and the vocabulary, and stores the result with the run.
"""

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from finetune.data.dataset import Dataset, sample_indices
from finetune.data.split_rules import resolve_split_rules
from finetune.models.bertsum import presets as bertsum
from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.models.decoding import (
    DEFAULTS_ORIGIN,
    DecodingPreset,
    read_decoding,
    resolve_decoding,
    within_positions,
)
from finetune.models.generation_config import max_positions
from finetune.training.language import choose_run_language, language_for_token
from finetune.training.plan import RunPlan
from finetune.training.presets import FEW_SHOT, INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import CalibrateSettings
from finetune.training.splits import Splits
from gapsum.io import formats
from gapsum.labelled.catalog import find_known_dataset
from gapsum.model.architecture import Architecture
from gapsum.model.family import CAUSAL, FAMILIES, architecture_of_size, load_architecture
from gapsum.model.prompt import shared_positions
from gapsum.model.resolve import BERTSUM_KEY, Model, ModelKind, resolve_model
from gapsum.model.search.decoding import DECODING_FILE, Decoding
from gapsum.model.shrinking import decoder_depth
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder
from tokenizer import Tokenizer, TokenizerSettings, VocabularySizeError, train_tokenizer
from tokenizer.loading import load_model_tokenizer

# The size of the vocabulary that is trained for a model from scratch, and the most text that it is trained on.
OWN_VOCABULARY = 32_000
_VOCABULARY_BYTES, _VOCABULARY_DOCUMENTS = 50_000_000, 500_000
# With --preset few-shot, these shares of the documents and of the summaries fit into their lengths uncut.
_WHOLE_DOCUMENTS, _WHOLE_SUMMARIES = 0.8, 0.98
_BERTSUM = "bertsum"


@dataclass(frozen=True, kw_only=True)
class ModelStart:
    """The model that a run trains. With this stored, a PEGASUS or a BERTSUM resumes even if --init is gone."""

    # The name of a model family, or "bertsum".
    family: str
    # The decoding, with the window that training reads.
    decoding: Decoding
    # The windows of the test and of the saved model, in tokens. `store_start` decides them.
    test_window: int = 0
    saved_window: int = 0
    # The language whose token a multilingual stock tokenizer puts into each text. With None it keeps its own.
    language: str | None = None
    # The sizes of a model of one of gapsum's own families.
    architecture: Architecture | None = None
    # A BERTSUM's own parts, and the transformers config of its encoder.
    design: BertsumDesign | None = None
    encoder: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def kind(self) -> ModelKind:
        """Return the kind of model, which decides the task that trains it."""
        if self.design:
            return ModelKind.BERTSUM_EXTRACTOR if self.design.extracts else ModelKind.BERTSUM_ABSTRACTOR
        if self.family == CAUSAL.name:
            return ModelKind.DECODER_ONLY
        return ModelKind.OWN_FAMILY if FAMILIES[self.family].architecture else ModelKind.STOCK_ENCODER_DECODER

    def dump(self) -> dict[str, Any]:
        """Return the form in which `config.json` has this, as `derived.start`."""
        stored: dict[str, Any] = {
            "kind": self.family,
            "decoding": self.decoding.option_values() | {"ignored": self.decoding.ignored},
            "origins": dict(self.decoding.origins),
            "language": self.language,
            "windows": {"test": self.test_window, "saved": self.saved_window},
        }
        if self.architecture:
            stored["architecture"] = formats.ARCHITECTURE.dump(self.architecture)
        if self.design:
            stored |= {"design": formats.BERTSUM_DESIGN.dump(self.design), "encoder": dict(self.encoder)}
        return stored

    @classmethod
    def of_run(cls, run: RunFolder) -> Self:
        """Return the start that `store_start` has stored with the run."""
        stored = run.derived_values["start"]
        start = cls(
            family=stored["kind"],
            decoding=Decoding(**stored["decoding"], origins=stored["origins"]),
            test_window=stored["windows"]["test"],
            saved_window=stored["windows"]["saved"],
            language=stored["language"],
        )
        if start.family == _BERTSUM:
            design = formats.BERTSUM_DESIGN.load(BertsumDesign, stored["design"])
            return dataclasses.replace(start, design=design, encoder=stored["encoder"])
        if FAMILIES[start.family].architecture:
            return dataclasses.replace(start, architecture=load_architecture(stored["architecture"]))
        return start


def plan_start(plan: RunPlan) -> ModelStart:
    """Return the part of the start that does not depend on the data, or raise if the start cannot work."""
    if plan.model.system != "seq2seq":
        return _plan_bertsum(plan)
    if plan.settings.init is None:
        return _plan_from_scratch(plan)
    return _plan_from_model(plan, resolve_model(plan.settings.init))


def store_start(plan: RunPlan, splits: Splits, run: RunFolder) -> None:
    """Complete the start and store it with the run, along with its tokenizer. A run that has one keeps it."""
    if "start" in run.derived_values:
        return
    settings, start = plan.settings, plan_start(plan)
    start = _with_language(start, choose_run_language(plan, splits.dataset), plan)
    if plan.model.preset == FEW_SHOT:
        start = _with_fitted_lengths(start, plan, splits)
    start = _with_windows(start, plan)
    if start.kind.is_bertsum:
        start = _with_decoding(start, sentences=splits.summary_sentences(start.decoding.language))
        start = _save_bertsum_tokenizer(start, resolve_model(bertsum_vocabulary_source(plan)), run)
    elif FAMILIES[start.family].has_own_vocabulary:
        start = _save_own_tokenizer(start, plan, splits.dataset, run)
        load_model_tokenizer(resolve_model(run.tokenizer)).require_room_for_document(start.decoding)
    elif settings.init:
        init = resolve_model(settings.init)
        tokenizer = load_model_tokenizer(init, start.language)
        tokenizer.require_room_for_document(start.decoding)
        end_tokens = tokenizer.end_tokens(start.decoding.end_tokens)
        start = _with_decoding(start, end_tokens=end_tokens, **tokenizer.language_tokens(init.model_type))
    run.record_derived(start=start.dump())


def _with_language(start: ModelStart, language: str, plan: RunPlan) -> ModelStart:
    """Return the start with the run's language in its decoding, and for a stock model also as that of its token."""
    settings = plan.settings
    if language != start.decoding.language:
        start = dataclasses.replace(
            start, decoding=start.decoding.with_values({"language": language}, origin="the data")
        )
    if start.kind.is_bertsum or FAMILIES[start.family].has_own_vocabulary:
        return start
    token_language = settings.language or language_for_token(resolve_model(str(settings.init)), language)
    return dataclasses.replace(start, language=token_language)


def _with_decoding(start: ModelStart, **options: Any) -> ModelStart:
    return dataclasses.replace(start, decoding=dataclasses.replace(start.decoding, **options))


# Encoder-decoders and decoder-only models


def _plan_from_scratch(plan: RunPlan) -> ModelStart:
    """Plan an encoder-decoder with random weights. Its sizes are added once its vocabulary is known."""
    if plan.model.tokenizer:
        Tokenizer.load(plan.model.tokenizer)
    architecture = architecture_of_size(plan.model.preset, OWN_VOCABULARY)
    of_new_model = Decoding(start_token=architecture.start_token)
    decoding = resolve_decoding(of_new_model, plan.settings, _decoding_preset(plan, of_new_model))
    return ModelStart(family=architecture.family, decoding=decoding)


def _plan_from_model(plan: RunPlan, init: Model) -> ModelStart:
    """Plan a model that starts from the weights of --init."""
    settings, decoder_layers = plan.settings, plan.model.decoder_layers
    is_decoder_only = init.kind is ModelKind.DECODER_ONLY
    if isinstance(settings, CalibrateSettings) and (init.kind.is_bertsum or is_decoder_only):
        what_it_is = "decoder-only" if is_decoder_only else "a BERTSUM"
        raise GapsumError(f"{init.name} is {what_it_is}. Calibration takes PEGASUS, T5, BART and their like.")
    if decoder_layers and is_decoder_only:
        raise GapsumError(f"--decoder-layers shrinks an encoder-decoder, and {init.name} is decoder-only.")
    init.require_trainable("For an encoder like BERT, give --system bertsum-ext or bertsum-abs.")
    if init.family.has_own_vocabulary:
        Tokenizer.load(init.folder)
    of_init = read_decoding(init)

    if architecture := init.architecture:
        if decoder_layers:
            _require_decoder_layers(init, architecture.decoder_layers, decoder_layers)
            architecture = dataclasses.replace(architecture, decoder_layers=decoder_layers, shared=False)
        decoding = resolve_decoding(of_init, settings, _decoding_preset(plan, of_init))
        return ModelStart(family=init.family.name, decoding=decoding, architecture=architecture)

    if decoder_layers:
        _, depth = decoder_depth(init.config) or ("", 0)
        _require_decoder_layers(init, depth, decoder_layers)
    # The summaries of a decoder-only model may take half of its positions, as the prompt needs the others.
    positions = (None, (shared_positions(init.config) or 0) // 2) if is_decoder_only else max_positions(init.config)
    decoding = resolve_decoding(of_init, settings, _decoding_preset(plan, of_init, positions))
    decoding = within_positions(decoding, settings, init)
    if is_decoder_only:
        _require_room_in_prompt(init.canonical_name, decoding)
    return ModelStart(family=init.family.name, decoding=decoding)


@functools.lru_cache(maxsize=64)
def _require_room_in_prompt(init: str, decoding: Decoding) -> None:
    """Raise if the prompt fills the window. A sweep asks for each of its cells, and loading a tokenizer is slow."""
    load_model_tokenizer(resolve_model(init)).require_room_for_document(decoding)


def _decoding_preset(
    plan: RunPlan, of_model: Decoding, positions: tuple[int | None, int | None] = (None, None)
) -> DecodingPreset | None:
    """Return the decoding that the data set asks for, within the `positions` of the encoder and the decoder.

    It replaces the lengths that the model has learnt on other data.
    """
    settings = plan.settings
    if isinstance(settings, CalibrateSettings):  # The model goes on with the task that it has.
        return None
    known = find_known_dataset(settings.dataset)
    values: dict[str, Any] = {"min_tokens": 0, "min_spares_short": False}
    if settings.init and plan.model.decoder_layers and not known:  # A student does its teacher's task.
        return DecodingPreset(DEFAULTS_ORIGIN, values)

    values |= {"input_tokens": INPUT_TOKENS, "target_tokens": TARGET_TOKENS}
    if known:
        values |= {"input_tokens": known.input_tokens, "target_tokens": known.target_tokens}
        values |= {"beams": 8, "alpha": known.alpha, "length_penalty": "paper", "early_stopping": "never"}
    for name, limit in zip(("input_tokens", "target_tokens"), positions, strict=True):
        if limit:
            values[name] = min(values[name], limit)
    if of_model.chunk_tokens:  # The model has learnt to read long documents.
        del values["input_tokens"]
    return DecodingPreset(f"the preset of {known.name}" if known else DEFAULTS_ORIGIN, values)


def _require_decoder_layers(init: Model, depth: int, kept_layers: int) -> None:
    """Raise unless a decoder of this depth has the layers that are to be kept. 0 is an unknown depth."""
    if not depth:
        raise GapsumError(f"--decoder-layers cannot shrink {init.name}, whose config does not name that depth.")
    if depth < kept_layers:
        raise GapsumError(f"--decoder-layers is {kept_layers}, but {init.name} has only {depth}.")


def _with_fitted_lengths(start: ModelStart, plan: RunPlan, splits: Splits) -> ModelStart:
    """Shorten the lengths that no flag has given to what the examples need."""
    settings, decoding = plan.settings, start.decoding
    tokenizer = load_model_tokenizer(resolve_model(str(settings.init)), start.language)
    lengths = {}

    documents = [example.document for example in splits.sample()]
    if documents and settings.input_tokens is None and not decoding.chunk_tokens:
        sources = [tokenizer.encode_document(document, decoding).ids for document in documents]
        lengths["input_tokens"] = _covering_length(sources, _WHOLE_DOCUMENTS, decoding.input_tokens)

    # A few-shot run may read no summaries but those that it trains on.
    count = splits.size("train")
    examples = splits.examples("train", range(0, count, count // 200 + 1))
    if examples and settings.target_tokens is None:
        targets = [tokenizer.encode_target(example.references[0], decoding.target_tokens).ids for example in examples]
        target_tokens = _covering_length(targets, _WHOLE_SUMMARIES, decoding.target_tokens)
        if target_tokens > (settings.min_tokens or 0):
            lengths["target_tokens"] = target_tokens
    return dataclasses.replace(start, decoding=decoding.with_values(lengths, origin="the data"))


def _covering_length(sequences: list[list[int]], share: float, limit: int) -> int:
    """Return the next multiple of 8 above the lengths of this share of the sequences, but at most `limit`."""
    length = int(np.quantile([len(ids) for ids in sequences], share))
    return min(8 * (length // 8 + 1), limit)


def _with_windows(start: ModelStart, plan: RunPlan) -> ModelStart:
    """Decide the input tokens of the test and of the saved model, which keeps the window that it came with.

    Training may read less, to save time. A known data set is tested at no more than the paper's length.
    """
    settings, training_window = plan.settings, start.decoding.input_tokens
    if settings.init is None or start.kind.is_bertsum:
        return dataclasses.replace(start, test_window=training_window, saved_window=training_window)

    saved_window = training_window
    if settings.input_tokens is None and settings.chunk_tokens is None:
        init = resolve_model(settings.init)
        own_window = read_decoding(init).input_tokens
        if start.kind is ModelKind.DECODER_ONLY:  # Longer summaries leave it fewer positions.
            with_own_window = dataclasses.replace(start.decoding, input_tokens=own_window)
            own_window = within_positions(with_own_window, settings, init).input_tokens
        saved_window = max(own_window, training_window)

    if resolve_split_rules(settings) == formats.FIRST_SPLIT_RULES:  # Its scores join those of runs that tested so.
        test_window = training_window
    elif known := find_known_dataset(settings.dataset):
        test_window = max(min(saved_window, known.input_tokens), training_window)
    else:
        test_window = saved_window
    return dataclasses.replace(start, test_window=test_window, saved_window=saved_window)


def _save_own_tokenizer(start: ModelStart, plan: RunPlan, dataset: Dataset, run: RunFolder) -> ModelStart:
    """Save the tokenizer of one of gapsum's own families with the run, and return the start with the model's sizes."""
    source = plan.settings.init or plan.model.tokenizer
    tokenizer = Tokenizer.load(source) if source else _train_own_tokenizer(dataset, start.decoding.language)
    tokenizer.save(run.tokenizer)
    architecture = start.architecture
    if architecture is None:
        architecture = architecture_of_size(plan.model.preset, tokenizer.size, (), plan.model.decoder_layers)
    architecture = architecture.with_positions(start.decoding.encoder_positions, start.decoding.target_tokens)
    return dataclasses.replace(start, architecture=architecture)


def _train_own_tokenizer(dataset: Dataset, language: str) -> Tokenizer:
    """Train a vocabulary on a sample of the training documents."""
    split = dataset.splits["train"]
    with tempfile.TemporaryDirectory(prefix="gapsum-vocabulary-") as folder:
        corpus, out = os.path.join(folder, "documents.jsonl"), os.path.join(folder, "tokenizer")
        with open(corpus, "w") as file:
            for number in sample_indices(len(split), min(len(split), _VOCABULARY_DOCUMENTS), 0):
                file.write(json.dumps({"text": split[number].document}) + "\n")
                if file.tell() > _VOCABULARY_BYTES:
                    break
        try:
            train_tokenizer(
                TokenizerSettings(
                    corpus=(corpus,), out=out, vocab_size=OWN_VOCABULARY, fit_vocab_size=True, language=language
                )
            )
        except VocabularySizeError as error:
            raise GapsumError(
                f"{dataset.name} has too little text to learn a vocabulary from. Give --init or --tokenizer."
            ) from error
        return Tokenizer.load(out)


# BERTSUM


def _plan_bertsum(plan: RunPlan) -> ModelStart:
    """Plan a BERTSUM. Of an earlier BERTSUM's decoding it keeps the language, and a window above the preset's."""
    settings = plan.settings
    of_init = Decoding(min_spares_short=True)
    preset_values = bertsum.decoding_values(find_known_dataset(settings.dataset))
    earlier_design = None
    if settings.init and bertsum.has_pretrained_encoder(plan.model.system):
        init = resolve_model(settings.init)
        earlier_design = BertsumDesign.of_model(init)
        if earlier_design:
            earlier = read_decoding(init)
            kept = {"language": earlier.language, "input_tokens": earlier.input_tokens}
            of_init = of_init.with_values(kept, origin=DECODING_FILE)
            if earlier.input_tokens > preset_values["input_tokens"]:
                del preset_values["input_tokens"]
    decoding = resolve_decoding(of_init, settings, DecodingPreset("BERTSUM's preset", preset_values))
    design = bertsum_design(plan, decoding.input_tokens, earlier_design)
    return ModelStart(family=_BERTSUM, decoding=decoding, design=design, encoder=bertsum_encoder_config(plan))


def bertsum_vocabulary_source(plan: RunPlan) -> str:
    """Return the name of the model whose tokenizer a BERTSUM run uses."""
    return plan.settings.init or plan.model.tokenizer or bertsum.DEFAULT_ENCODER


def bertsum_design(plan: RunPlan, positions: int, earlier: BertsumDesign | None = None) -> BertsumDesign:
    """Return the parts that a BERTSUM has beside its encoder. An `earlier` one of the same kind keeps its own."""
    options = plan.model
    is_tiny, extracts = options.preset == "tiny", bertsum.is_extractive(options.system)
    interval_segments = options.interval_segments and (earlier is None or earlier.interval_segments)
    if earlier and earlier.extracts == extracts:
        if options.sentence_layers not in (None, earlier.layers):
            raise GapsumError(f"--sentence-layers cannot change the {earlier.layers} that {plan.settings.init} has.")
        return dataclasses.replace(earlier, interval_segments=interval_segments, positions=positions)

    sentence_layers, decoder_layers = options.sentence_layers or 2, 2 if is_tiny else 6
    return BertsumDesign(
        extracts=extracts,
        layers=sentence_layers if extracts else decoder_layers,
        feed_forward=512 if is_tiny else bertsum.FEED_FORWARD,
        interval_segments=interval_segments,
        positions=positions,
    )


def bertsum_encoder_config(plan: RunPlan) -> dict[str, Any]:
    """Return the config of a BERTSUM's encoder. That of an untrained encoder lacks its vocabulary's size."""
    system, source = plan.model.system, resolve_model(bertsum_vocabulary_source(plan))
    if not bertsum.has_pretrained_encoder(system):
        if source.has_config and plan.settings.init and source.kind.is_bertsum:
            raise GapsumError(
                f"{system} starts from random weights, and would drop those of {source.name}. "
                f"To train them on, give --system {system.replace('transformer', 'bertsum')}. "
                "For the vocabulary alone, give --tokenizer in place of --init."
            )
        return {"model_type": "bert", **bertsum.untrained_encoder_sizes(system, plan.model.preset == "tiny")}
    if source.kind is not ModelKind.ENCODER and not source.kind.is_bertsum:
        raise GapsumError(
            f"{source.name} is a '{source.model_type}' model, and {system} needs an encoder like BERT. "
            f"Give one as --init, or leave --init out for {bertsum.DEFAULT_ENCODER}."
        )
    if system == "bertsum-ext-abs" and source.kind is not ModelKind.BERTSUM_EXTRACTOR:
        raise GapsumError(
            f"bertsum-ext-abs starts from a run of bertsum-ext, and {source.name} is not one. "
            "Train that first, or give --system bertsum-abs."
        )
    return {name: value for name, value in source.config.items() if name not in (BERTSUM_KEY, "architectures")}


def _save_bertsum_tokenizer(start: ModelStart, source: Model, run: RunFolder) -> ModelStart:
    """Save a BERTSUM's tokenizer with the run, and return the start with its special tokens and its size."""
    tokenizer = BertsumTokenizer(source.folder, name=source.name)
    tokenizer.save(run.tokenizer, start.decoding.input_tokens)
    encoder = {"vocab_size": tokenizer.size, "pad_token_id": tokenizer.pad, **start.encoder}
    if tokenizer.size > encoder["vocab_size"]:
        raise GapsumError(
            f"The tokenizer of {source.name} has {tokenizer.size:,} ids, but its model only {encoder['vocab_size']:,}."
        )
    start = _with_decoding(start, start_token=tokenizer.cls, end_tokens=(tokenizer.sep,), pad_token=tokenizer.pad)
    return dataclasses.replace(start, encoder=encoder)
