"""What a run starts from: the kind of model, its shape, its vocabulary and its decoding. Needs no torch."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from typing import Any

from finetune.data.catalog import known_of
from finetune.data.dataset import Dataset, subset
from finetune.data.split_rules import split_rules_of
from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.bertsum.presets import decoding_values
from finetune.models.codec import load_codec
from finetune.models.inherited import positions_of
from finetune.models.origins import DEFAULTS
from finetune.models.settings import DECODING_FILE, Decoding
from finetune.summarizing.settings import ENDPOINT_PREFIX
from finetune.training.bertsum_start import planned_design, planned_encoder, start_design, vocabulary_source
from finetune.training.few_shot import suited_lengths
from finetune.training.presets import FEW_SHOT, INPUT_TOKENS, TARGET_TOKENS
from finetune.training.settings import FinetuneSettings
from finetune.training.splits import Splits
from gapsum.io import formats
from gapsum.io.model_source import is_export, local_folder, read_config
from gapsum.model.family import FAMILIES, family_of, new_shape, stored_shape
from gapsum.model.shrinking import decoder_depth
from gapsum.runtime.errors import GapsumError
from gapsum.text.rules import TEXT_RULES
from gapsum.training.run import RunFolder
from tokenizer import Tokenizer, TokenizerSettings, VocabularySizeError, train_tokenizer

OWN_VOCABULARY = 32_000
_OWN_VOCABULARY_BYTES = 50_000_000


def plan_start(settings: FinetuneSettings) -> dict[str, Any]:
    """As JSON: `decoding`, and the `architecture` of --init if it has one. Raises if the start cannot work."""
    if settings.system != "seq2seq":
        earlier = start_design(settings)
        decoding = Decoding(min_spares_short=True).taking(
            "BERTSUM's preset", **decoding_values(known_of(settings.dataset))
        )
        if earlier and settings.init:
            own = Decoding.of_model(local_folder(settings.init, weights=False))
            decoding = decoding.taking(DECODING_FILE, language=own.language)
            if own.input_tokens > decoding.input_tokens:
                decoding = decoding.taking(DECODING_FILE, input_tokens=own.input_tokens)
        decoding = decoding.overridden(settings)
        design = formats.BERTSUM_DESIGN.dump(planned_design(settings, decoding.input_tokens, earlier))
        encoder = planned_encoder(settings)
        return _start("bertsum", decoding, design=design, encoder=encoder, text_rules=TEXT_RULES)
    if settings.init is None:
        if settings.tokenizer:
            Tokenizer.load(settings.tokenizer)
        new = new_shape(settings.preset, OWN_VOCABULARY)
        return _start(new.family, _decoding(Decoding(start_token=new.start_token), settings, ()))
    if settings.init.startswith(ENDPOINT_PREFIX):
        raise GapsumError(f"{settings.init} is on a server, and cannot be trained. Name an encoder-decoder.")
    folder = local_folder(settings.init, weights=False)
    if is_export(folder):
        raise GapsumError(f"{settings.init} is an export, which cannot be trained. Name the model that it came from.")
    family = family_of(config := read_config(folder, settings.init))
    if family.has_own_vocabulary:
        Tokenizer.load(folder)
    if shape := family.shape_of(config, settings.init):
        if settings.decoder_layers:
            _require_layers(settings, shape.decoder_layers)
            shape = dataclasses.replace(shape, decoder_layers=settings.decoder_layers, shared=False)
        decoding = _decoding(Decoding.of_model(folder), settings, ())
        return _start(family.name, decoding, architecture=formats.ARCHITECTURE.dump(shape))
    if not config.get("is_encoder_decoder"):
        raise GapsumError(
            f"{settings.init} is a '{config.get('model_type')}' model, which is not an encoder-decoder. "
            "For an encoder like BERT, give --system bertsum-ext or bertsum-abs."
        )
    if settings.decoder_layers:
        _require_layers(settings, (decoder_depth(config) or ("", 0))[1])
    decoding = _decoding(Decoding.of_model(folder), settings, positions_of(config))
    decoding.require_positions(config, settings.init)
    return _start(family.name, decoding)


def _require_layers(settings: FinetuneSettings, have: int) -> None:
    if not have:
        raise GapsumError(f"--decoder-layers cannot shrink {settings.init}, whose config does not name that depth.")
    if have < (settings.decoder_layers or 0):
        raise GapsumError(f"--decoder-layers is {settings.decoder_layers}, but {settings.init} has only {have}.")


def _start(kind: str, decoding: Decoding, **parts: Any) -> dict[str, Any]:
    return {"kind": kind, "decoding": formats.DECODING_VALUES.dump(decoding), "origins": decoding.origins, **parts}


def _decoding(own: Decoding, settings: FinetuneSettings, positions: Sequence[int | None]) -> Decoding:
    """Flags, then the data set's preset, then the model's own. A length that the model learnt elsewhere is dropped."""
    known = known_of(settings.dataset)
    values: dict[str, Any] = {"input_tokens": INPUT_TOKENS, "target_tokens": TARGET_TOKENS, "min_tokens": 0}
    if known:
        values |= {"input_tokens": known.input_tokens, "target_tokens": known.target_tokens}
        values |= {"beams": 8, "alpha": known.alpha, "length_penalty": "paper", "early_stopping": "never"}
    for name, most in zip(("input_tokens", "target_tokens"), positions, strict=False):
        values[name] = min(values[name], most or values[name])
    if settings._command == "calibrate":  # It goes on with the task that it has.
        return own.overridden(settings)
    if settings.init and settings.decoder_layers and not known:  # A student does its teacher's task.
        values = {"min_tokens": 0}
    elif own.chunk_tokens:  # It has learnt to read long documents.
        del values["input_tokens"]
    origin = f"the preset of {known.name}" if known else DEFAULTS
    return own.taking(origin, min_spares_short=False, **values).overridden(settings)


def keep_start(settings: FinetuneSettings, splits: Splits, run: RunFolder) -> None:
    """Store the start with the run, so that a PEGASUS or a BERTSUM resumes without the model that it began from."""

    def derive() -> dict[str, Any]:
        start = plan_start(settings)
        if settings.preset == FEW_SHOT:
            _suit_lengths(start, settings, splits)
        if settings.init and start["kind"] != "bertsum":
            start["windows"] = _windows(start["decoding"]["input_tokens"], settings)
        if start["kind"] == "bertsum":
            start["decoding"]["sentences"] = splits.summary_sentences()
            _keep_sentence_vocabulary(vocabulary_source(settings), start, run)
        elif FAMILIES[start["kind"]].has_own_vocabulary:
            source = settings.init or settings.tokenizer
            tokenizer = Tokenizer.load(source) if source else _own_tokenizer(splits.dataset)
            tokenizer.save(run.tokenizer)
            shape = (
                stored_shape(start["architecture"])
                if settings.init
                else new_shape(settings.preset, tokenizer.size, (), settings.decoder_layers)
            )
            decoding = formats.DECODING_VALUES.load(Decoding, start["decoding"])
            limits = decoding.encoder_positions, decoding.target_tokens
            start["architecture"] = formats.ARCHITECTURE.dump(shape.with_positions(*limits))
        elif settings.init:
            folder = local_folder(settings.init, weights=False)
            model_type = read_config(folder, settings.init)["model_type"]
            start["decoding"] |= load_codec(folder, settings.language).opening(model_type)
            start["language"] = settings.language  # A run that lacks this keeps its tokenizer's language token.
        return start

    run.derived("start", derive)


def _windows(of_training: int, settings: FinetuneSettings) -> dict[str, int]:
    """Return the input tokens of the test and of the saved model, which keeps the window that it came with.

    Training may read less, to save time. A known data set is tested at no more than the paper's length.
    """
    own = Decoding.of_model(local_folder(str(settings.init), weights=False))
    is_given = settings.input_tokens is not None or settings.chunk_tokens is not None
    saved = of_training if is_given else max(own.input_tokens, of_training)
    known = known_of(settings.dataset)
    of_test = max(min(saved, known.input_tokens), of_training) if known else saved
    if split_rules_of(settings) == formats.FIRST_SPLIT_RULES:  # Its scores join those of runs that tested so.
        of_test = of_training
    return {"test": of_test, "saved": saved}


def _suit_lengths(start: dict[str, Any], settings: FinetuneSettings, splits: Splits) -> None:
    codec = load_codec(local_folder(str(settings.init), weights=False), settings.language)
    lengths = suited_lengths(splits, codec, formats.DECODING_VALUES.load(Decoding, start["decoding"]))
    if lengths.get("target_tokens", 0) <= (settings.min_tokens or 0):
        lengths.pop("target_tokens", None)
    for name in (name for name in lengths if getattr(settings, name) is None):
        start["decoding"][name], start["origins"][name] = lengths[name], "the data"


def _keep_sentence_vocabulary(source: str, start: dict[str, Any], run: RunFolder) -> None:
    codec = SentenceCodec(local_folder(source, weights=False), name=source)
    codec.save(run.tokenizer, start["decoding"]["input_tokens"])
    start["decoding"] |= {"start_token": codec.cls, "end_tokens": [codec.sep], "pad_token": codec.pad}
    start["encoder"] = {"vocab_size": codec.size, "pad_token_id": codec.pad} | start["encoder"]
    if codec.size > (rows := start["encoder"]["vocab_size"]):
        raise GapsumError(f"The tokenizer of {source} has {codec.size:,} ids, but its model only {rows:,}.")


def _own_tokenizer(dataset: Dataset) -> Tokenizer:
    split = dataset.splits["train"]
    with tempfile.TemporaryDirectory(prefix="gapsum-vocabulary-") as folder:
        corpus, out = os.path.join(folder, "documents.jsonl"), os.path.join(folder, "tokenizer")
        with open(corpus, "w") as file:
            for number in subset(len(split), min(len(split), 500_000), 0):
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
