"""Decides what a run starts from: the kind of model, its sizes, its vocabulary and its decoding. Needs no torch.

The result is a dict that the run stores as `derived.start`. Its `kind` is the name of a model family, or "bertsum".
"""

import dataclasses
import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from finetune.data.catalog import find_known_dataset
from finetune.data.dataset import Dataset, sample_indices
from finetune.data.split_rules import resolve_split_rules
from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.bertsum.presets import decoding_values
from finetune.models.codec import load_codec
from finetune.models.decoding import (
    DECODING_FILE,
    DEFAULTS,
    DecodingPreset,
    read_decoding,
    require_positions,
    resolve_decoding,
)
from finetune.models.generation_config import max_positions
from finetune.training.bertsum_start import planned_design, planned_encoder, start_design, vocabulary_source
from finetune.training.few_shot import suited_lengths
from finetune.training.presets import FEW_SHOT, INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import FinetuneSettings
from finetune.training.splits import Splits
from gapsum.io import formats
from gapsum.model.family import FAMILIES, architecture_of_size, load_architecture
from gapsum.model.resolve import Model, ModelKind, resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.shrinking import decoder_depth
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder
from tokenizer import Tokenizer, TokenizerSettings, VocabularySizeError, train_tokenizer

OWN_VOCABULARY = 32_000
_OWN_VOCABULARY_BYTES = 50_000_000
_BERTSUM = "bertsum"


def trained_kind(start: Mapping[str, Any]) -> ModelKind:
    """Return the kind of model that a run trains. The stored start tells it, since --init may be gone."""
    if start["kind"] == _BERTSUM:
        return ModelKind.BERTSUM_EXTRACTOR if start["design"]["extracts"] else ModelKind.BERTSUM_ABSTRACTOR
    return ModelKind.OWN_FAMILY if FAMILIES[start["kind"]].architecture else ModelKind.STOCK_ENCODER_DECODER


def training_decoding(start: Mapping[str, Any]) -> Decoding:
    """Return the decoding in a start. Its window is that of training."""
    return Decoding(**start["decoding"], origins=start["origins"])


# What the settings and --init decide


def plan_start(settings: FinetuneSettings) -> dict[str, Any]:
    """Return the part of the start that does not depend on the data, or raise if the start cannot work."""
    if settings.system != "seq2seq":
        return _plan_bertsum(settings)
    if settings.init is None:
        return _plan_from_scratch(settings)
    return _plan_from_model(settings, resolve_model(settings.init))


def _plan_from_scratch(settings: FinetuneSettings) -> dict[str, Any]:
    """Plan an encoder-decoder with random weights. Its sizes are added once its vocabulary is known."""
    if settings.tokenizer:
        Tokenizer.load(settings.tokenizer)
    architecture = architecture_of_size(settings.preset, OWN_VOCABULARY)
    of_new_model = Decoding(start_token=architecture.start_token)
    decoding = resolve_decoding(of_new_model, settings, _seq2seq_preset(settings, of_new_model))
    return _start(architecture.family, decoding)


def _plan_from_model(settings: FinetuneSettings, init: Model) -> dict[str, Any]:
    """Plan an encoder-decoder that starts from the weights of --init."""
    init.require_trainable_encoder_decoder("For an encoder like BERT, give --system bertsum-ext or bertsum-abs.")
    if init.family.has_own_vocabulary:
        Tokenizer.load(init.folder)
    of_init = read_decoding(init)
    if architecture := init.architecture:
        if settings.decoder_layers:
            _require_decoder_layers(settings, architecture.decoder_layers)
            architecture = dataclasses.replace(architecture, decoder_layers=settings.decoder_layers, shared=False)
        decoding = resolve_decoding(of_init, settings, _seq2seq_preset(settings, of_init))
        return _start(init.family.name, decoding, architecture=formats.ARCHITECTURE.dump(architecture))
    if settings.decoder_layers:
        _, depth = decoder_depth(init.config) or ("", 0)
        _require_decoder_layers(settings, depth)
    decoding = resolve_decoding(of_init, settings, _seq2seq_preset(settings, of_init, max_positions(init.config)))
    require_positions(decoding, init)
    return _start(init.family.name, decoding)


def _plan_bertsum(settings: FinetuneSettings) -> dict[str, Any]:
    """Plan a BERTSUM. Of an earlier BERTSUM's decoding it keeps the language, and a window above the preset's."""
    earlier_design = start_design(settings)
    of_init, preset_values = Decoding(min_spares_short=True), decoding_values(find_known_dataset(settings.dataset))
    if earlier_design and settings.init:
        earlier = read_decoding(resolve_model(settings.init))
        kept = {"language": earlier.language, "input_tokens": earlier.input_tokens}
        of_init = of_init.with_values(kept, origin=DECODING_FILE)
        if earlier.input_tokens > preset_values["input_tokens"]:
            del preset_values["input_tokens"]
    decoding = resolve_decoding(of_init, settings, DecodingPreset("BERTSUM's preset", preset_values))
    design = formats.BERTSUM_DESIGN.dump(planned_design(settings, decoding.input_tokens, earlier_design))
    encoder = planned_encoder(settings)
    return _start(_BERTSUM, decoding, design=design, encoder=encoder)


def _seq2seq_preset(
    settings: FinetuneSettings, of_model: Decoding, positions: tuple[int | None, int | None] = (None, None)
) -> DecodingPreset | None:
    """Return the decoding that the data set asks for, within the `positions` of the encoder and the decoder.

    It replaces the lengths that the model has learnt on other data.
    """
    if settings._command == "calibrate":  # The model goes on with the task that it has.
        return None
    known = find_known_dataset(settings.dataset)
    values: dict[str, Any] = {"min_tokens": 0, "min_spares_short": False}
    if settings.init and settings.decoder_layers and not known:  # A student does its teacher's task.
        return DecodingPreset(DEFAULTS, values)

    values |= {"input_tokens": INPUT_TOKENS, "target_tokens": TARGET_TOKENS}
    if known:
        values |= {"input_tokens": known.input_tokens, "target_tokens": known.target_tokens}
        values |= {"beams": 8, "alpha": known.alpha, "length_penalty": "paper", "early_stopping": "never"}
    for name, limit in zip(("input_tokens", "target_tokens"), positions, strict=True):
        if limit:
            values[name] = min(values[name], limit)
    if of_model.chunk_tokens:  # The model has learnt to read long documents.
        del values["input_tokens"]
    return DecodingPreset(f"the preset of {known.name}" if known else DEFAULTS, values)


def _require_decoder_layers(settings: FinetuneSettings, depth: int) -> None:
    """Raise unless a decoder of this depth has the `--decoder-layers` that are to be kept. 0 is an unknown depth."""
    if not depth:
        raise GapsumError(f"--decoder-layers cannot shrink {settings.init}, whose config does not name that depth.")
    if depth < (settings.decoder_layers or 0):
        raise GapsumError(f"--decoder-layers is {settings.decoder_layers}, but {settings.init} has only {depth}.")


def _start(kind: str, decoding: Decoding, **parts: Any) -> dict[str, Any]:
    """Return a start in its stored form. Its `language` is that of a stock tokenizer's language token, if chosen."""
    values = decoding.option_values() | {"ignored": decoding.ignored}
    return {"kind": kind, "decoding": values, "origins": dict(decoding.origins), "language": None, **parts}


# What the data and the vocabulary add


def keep_start(settings: FinetuneSettings, splits: Splits, run: RunFolder) -> None:
    """Store the start with the run, so that a PEGASUS or a BERTSUM resumes without the model that it began from."""

    def derive() -> dict[str, Any]:
        start = plan_start(settings)
        if settings.preset == FEW_SHOT:
            _suit_lengths(start, settings, splits)
        start["windows"] = _windows(start, settings)
        if trained_kind(start).is_bertsum:
            start["decoding"]["sentences"] = splits.summary_sentences()
            _keep_sentence_vocabulary(resolve_model(vocabulary_source(settings)), start, run)
        elif FAMILIES[start["kind"]].has_own_vocabulary:
            _keep_own_vocabulary(start, settings, splits.dataset, run)
        elif settings.init:
            init = resolve_model(settings.init)
            start["decoding"] |= load_codec(init, settings.language).language_tokens(init.model_type)
            start["language"] = settings.language
        return start

    run.derived("start", derive)


def _windows(start: Mapping[str, Any], settings: FinetuneSettings) -> dict[str, int]:
    """Return the input tokens of the test and of the saved model, which keeps the window that it came with.

    Training may read less, to save time. A known data set is tested at no more than the paper's length.
    """
    of_training = start["decoding"]["input_tokens"]
    if settings.init is None or trained_kind(start).is_bertsum:
        return {"test": of_training, "saved": of_training}
    of_init = read_decoding(resolve_model(settings.init)).input_tokens
    is_given = settings.input_tokens is not None or settings.chunk_tokens is not None
    saved = of_training if is_given else max(of_init, of_training)
    known = find_known_dataset(settings.dataset)
    of_test = max(min(saved, known.input_tokens), of_training) if known else saved
    if resolve_split_rules(settings) == formats.FIRST_SPLIT_RULES:  # Its scores join those of runs that tested so.
        of_test = of_training
    return {"test": of_test, "saved": saved}


def _suit_lengths(start: dict[str, Any], settings: FinetuneSettings, splits: Splits) -> None:
    """Shorten the lengths that no flag has given to what the examples need."""
    codec = load_codec(resolve_model(str(settings.init)), settings.language)
    lengths = suited_lengths(splits, codec, training_decoding(start))
    if lengths.get("target_tokens", 0) <= (settings.min_tokens or 0):
        lengths.pop("target_tokens", None)
    for name, tokens in lengths.items():
        if getattr(settings, name) is None:
            start["decoding"][name] = tokens
            start["origins"][name] = "the data"


def _keep_sentence_vocabulary(source: Model, start: dict[str, Any], run: RunFolder) -> None:
    """Save a BERTSUM's tokenizer with the run, and put its special tokens and its size into the start."""
    codec = SentenceCodec(source.folder, name=source.name)
    codec.save(run.tokenizer, start["decoding"]["input_tokens"])
    start["decoding"] |= {"start_token": codec.cls, "end_tokens": [codec.sep], "pad_token": codec.pad}
    start["encoder"] = {"vocab_size": codec.size, "pad_token_id": codec.pad} | start["encoder"]
    rows = start["encoder"]["vocab_size"]
    if codec.size > rows:
        raise GapsumError(f"The tokenizer of {source.name} has {codec.size:,} ids, but its model only {rows:,}.")


def _keep_own_vocabulary(start: dict[str, Any], settings: FinetuneSettings, dataset: Dataset, run: RunFolder) -> None:
    """Save the tokenizer of one of gapsum's own families with the run, and put the model's sizes into the start."""
    source = settings.init or settings.tokenizer
    tokenizer = Tokenizer.load(source) if source else _own_tokenizer(dataset)
    tokenizer.save(run.tokenizer)
    if settings.init:
        architecture = load_architecture(start["architecture"])
    else:
        architecture = architecture_of_size(settings.preset, tokenizer.size, (), settings.decoder_layers)
    decoding = training_decoding(start)
    architecture = architecture.with_positions(decoding.encoder_positions, decoding.target_tokens)
    start["architecture"] = formats.ARCHITECTURE.dump(architecture)


def _own_tokenizer(dataset: Dataset) -> Tokenizer:
    """Train a vocabulary on a sample of the training documents."""
    split = dataset.splits["train"]
    with tempfile.TemporaryDirectory(prefix="gapsum-vocabulary-") as folder:
        corpus, out = os.path.join(folder, "documents.jsonl"), os.path.join(folder, "tokenizer")
        with open(corpus, "w") as file:
            for number in sample_indices(len(split), min(len(split), 500_000), 0):
                file.write(json.dumps({"text": split[number].document}) + "\n")
                if file.tell() > _OWN_VOCABULARY_BYTES:
                    break
        try:
            train_tokenizer(
                TokenizerSettings(corpus=(corpus,), out=out, vocab_size=OWN_VOCABULARY, fit_vocab_size=True)
            )
        except VocabularySizeError as error:
            raise GapsumError(
                f"{dataset.name} has too little text to learn a vocabulary from. Give --init or --tokenizer."
            ) from error
        return Tokenizer.load(out)
