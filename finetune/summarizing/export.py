"""Runs `gapsum export`, which writes a model for CTranslate2 or transformers, with its tokenizer and its decoding."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from finetune.models.decoding import (
    read_decoding,
    resolve_decoding,
    save_decoding,
    warn_of_ignored_settings,
    within_positions,
)
from finetune.models.generation_config import config_with_decoding
from finetune.models.model_card import export_card
from finetune.models.settings import DecodingSettings
from finetune.summarizing.backends.exported import search_options
from finetune.summarizing.transformers_export import (
    TRANSFORMERS_RECORD,
    require_transformers_weights,
    write_transformers_folder,
)
from gapsum.commands.command import Command, JobProgress
from gapsum.commands.settings import identity_values, setting, setting_specs
from gapsum.io import formats, storage
from gapsum.io.folder import own_folder, require_same_settings, require_unused_folder
from gapsum.io.models.checkpoint import checkpoint_folder
from gapsum.io.models.fingerprint import fingerprint_of
from gapsum.io.models.model_card import name_for_card, save_card
from gapsum.io.models.model_source import EXPORT_FILE, fetch_model
from gapsum.io.tensor_file import checksum
from gapsum.model.checkpoints.source import run_and_step
from gapsum.model.config import portable_config
from gapsum.model.resolve import Model, ModelKind, resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.runtime.progress import say, warn
from gapsum.training.run import RunFolder
from tokenizer.loading import load_model_tokenizer

# The stock encoder-decoders that can be exported.
_STOCK_TYPES = ("bart", "mbart", "t5", "mt5")
# CTranslate2 limits the attention of the modern architecture to a window of this many tokens.
_MAX_ROTARY_POSITIONS = 4096
_CONFIG_FILE = "config.json"
_WEIGHTS_FILE = "model.bin"
_VOCABULARY_FILE = "shared_vocabulary.json"
# The keys under which an export stores the two parts of its original's fingerprint.
_FINGERPRINT_KEYS = ("init_weights", "init_settings")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(DecodingSettings):
    """The settings of `gapsum export`."""

    model: str = setting("a run, a checkpoint, a transformers folder or a hub name", positional=True, may_change=True)
    out: str = setting("the folder to write", metavar="DIR", may_change=True)
    format: Literal["ctranslate2", "transformers"] = setting("the library that will run the export", "ctranslate2")
    quantize: Literal["int8"] | None = setting(
        "quantize the weights, for a quarter of the size and more speed; this changes some summaries", None
    )
    average: int = setting(
        "average the weights of the run's last N checkpoints, up to MODEL", 1, minimum=1, metavar="N"
    )

    def _check_together(self) -> None:
        super()._check_together()
        if self.format != "transformers":
            return
        if self.quantize:
            raise GapsumError("--quantize needs --format ctranslate2.")
        for spec in setting_specs(DecodingSettings):
            if getattr(self, spec.name) != spec.default:
                raise GapsumError(
                    f"--format transformers keeps the model's own decoding, so {spec.label} does not apply. "
                    "Give that flag to `gapsum summarize` or `gapsum serve`."
                )


def _export(settings: ExportSettings) -> None:
    """Write the export, unless it is there and whole."""
    model = _check(settings).fixed(settings.average)
    if model.written_folder:  # The check has read no checkpoint's weights.
        _require_free_or_same(settings, model)
    if settings.format == "transformers":
        _export_for_transformers(settings, model)
    else:
        _export_for_ctranslate2(settings, model, _checked_decoding(settings, model))


def _export_for_transformers(settings: ExportSettings, model: Model) -> None:
    """Write a plain transformers folder. Its record is a hidden file, so the folder is a model like any other."""
    out, record = settings.out, _stored_record(settings.out)
    if record and _is_complete(out, record):
        say(f"{out} is finished.")
        return
    fingerprint = dict(zip(_FINGERPRINT_KEYS, model.fingerprint(), strict=True))
    write_transformers_folder(model, out, _deciding_settings(settings, model) | fingerprint)
    say(f"The model is in {out}, and loads in transformers.")


def _export_for_ctranslate2(settings: ExportSettings, model: Model, decoding: Decoding) -> None:
    out = settings.out
    record = _stored_record(out)
    if record and _is_complete(out, record):
        if not record["settings"]["init_weights"]:
            _require_same_conversion(settings, model, decoding)
        say(f"{out} is finished.")
        return
    if record:
        say(f"{out} is not whole, so it is written again.")
    if decoding.suppressed_first:
        warn("An export does not follow begin_suppress_tokens.")
    warn_of_ignored_settings(decoding, model.name)
    with own_folder(out), tempfile.TemporaryDirectory(prefix="gapsum-export-") as staging_folder:
        card = _write_files(settings, model, decoding, staging_folder)
        # The record goes first, to mark the folder as an export. The config goes last, to mark it as complete.
        storage.copy_file(os.path.join(staging_folder, EXPORT_FILE), storage.join(out, EXPORT_FILE))
        storage.remove(storage.join(out, _CONFIG_FILE))
        save_card(out, card)
        other_files = sorted(set(os.listdir(staging_folder)) - {EXPORT_FILE, _CONFIG_FILE})
        for name in [*other_files, _CONFIG_FILE]:
            storage.copy_file(os.path.join(staging_folder, name), storage.join(out, name))
        size = os.path.getsize(os.path.join(staging_folder, _WEIGHTS_FILE))
    say(f"The export is in {out}, with {size / 1e6:,.1f} MB of weights.")


# Checks


def _check(settings: ExportSettings) -> Model:
    """Return the model, or raise if it cannot be exported into `--out`. This reads no checkpoint's weights."""
    model = resolve_model(settings.model)
    source = model.checkpoint_source(settings.average)
    if source:
        source.steps(settings.average)
    else:
        model.require_newest()
    if settings.format == "transformers":
        require_transformers_weights(model)
    else:
        _checked_decoding(settings, model)
    if source is None or _stored_record(settings.out) is None:
        _require_free_or_same(settings, model)
    return model


def _checked_decoding(settings: ExportSettings, model: Model) -> Decoding:
    """Return how the model will decode in CTranslate2, or raise if that cannot run it."""
    require_extra("ctranslate2", "export", "gapsum export")
    _require_exportable(model)
    settings._refuse_unused_decoding_flags(extracts=False, model=model.name)
    decoding = resolve_decoding(read_decoding(model), settings)
    if decoding.chunk_tokens:
        raise GapsumError("An export cannot read in chunks. With --chunk-tokens 0 it cuts a long document.")
    decoding = within_positions(decoding, settings, model)
    if model.model_type == "t5gemma" and max(decoding.input_tokens, decoding.target_tokens) > _MAX_ROTARY_POSITIONS:
        raise GapsumError(f"An export of a modern model reads {_MAX_ROTARY_POSITIONS} tokens. Lower --input-tokens.")
    return decoding


def _require_exportable(model: Model) -> None:
    """Raise for a model that CTranslate2 cannot run."""
    if model.kind is ModelKind.EXPORT:
        raise GapsumError(f"{model.name} is an export already. Name the model that it was made from.")
    is_known_stock_type = model.kind is ModelKind.STOCK_ENCODER_DECODER and model.model_type in _STOCK_TYPES
    if model.kind is not ModelKind.OWN_FAMILY and not is_known_stock_type:
        raise GapsumError(
            f"{model.name} cannot be exported for CTranslate2. PEGASUS, the modern models, BART and T5 can. "
            "Other summarizers take --format transformers."
        )
    if model.config.get("encoder_attention_heads") != model.config.get("decoder_attention_heads"):
        raise GapsumError(f"{model.name} cannot be exported: CTranslate2 needs equally many heads on both sides.")


def _require_free_or_same(settings: ExportSettings, model: Model) -> None:
    """Raise unless `--out` is unused, or is an export of this model with these settings."""
    record = _stored_record(settings.out)
    if record is None:
        run, _ = run_and_step(storage.absolute(settings.out)) or ("", 0)
        if run and RunFolder(run).exists:
            raise GapsumError(f"{settings.out} is a folder that the run {run} may replace. Choose another --out.")
        require_unused_folder(settings.out, "an export")
        return
    stored = record["settings"]
    require_same_settings(settings.out, stored, _deciding_settings(settings, model), "Choose another --out.")
    if stored["init_weights"]:
        model.require_unchanged(settings.out, stored, _FINGERPRINT_KEYS, _changed_model_message(settings))


def _require_same_conversion(settings: ExportSettings, model: Model, decoding: Decoding) -> None:
    """Raise if converting the model again gives other weights. This is for an export that has no fingerprint."""
    with tempfile.TemporaryDirectory(prefix="gapsum-export-") as staging_folder:
        _write_files(settings, model, decoding, staging_folder)
        if checksum(os.path.join(staging_folder, _WEIGHTS_FILE)) != checksum(storage.join(settings.out, _WEIGHTS_FILE)):
            raise GapsumError(_changed_model_message(settings))


def _changed_model_message(settings: ExportSettings) -> str:
    return f"{settings.model} has changed since it was exported. Remove {settings.out}, or choose another --out."


def _deciding_settings(settings: ExportSettings, model: Model) -> dict[str, Any]:
    """Return the settings that an export stores. It may be published, so they hold no path."""
    return identity_values(settings) | {"init": name_for_card(model.canonical_name).strip("`")}


def _stored_record(out: str) -> dict[str, Any] | None:
    """Return the record of the export in `out`, if there is one."""
    paths = (storage.join(out, name) for name in (EXPORT_FILE, TRANSFORMERS_RECORD))
    return next((formats.EXPORT.read(path) for path in paths if storage.exists(path)), None)


def _is_finished(settings: ExportSettings) -> bool:
    """Return whether the export is whole, and is known to be of this model."""
    model = _check(settings)
    record = _stored_record(settings.out)
    if record is None or not record["settings"]["init_weights"]:
        return False
    if source := model.checkpoint_source(settings.average):  # Its step tells it apart without reading its weights.
        last_checkpoint = resolve_model(checkpoint_folder(source.checkpoints, source.steps()[-1]))
        require_same_settings(settings.out, record["settings"], _deciding_settings(settings, last_checkpoint))
    return _is_complete(settings.out, record)


def _is_complete(out: str, record: Mapping[str, Any]) -> bool:
    """Return whether an export has all the files in its record, whole. A copy may have been cut off in any of them."""
    files = record["files"]
    if not set(files) <= set(storage.list_names(out)):
        return False
    if record["settings"].get("format") == "transformers":  # Users may edit its configs, as those of any model.
        return fingerprint_of([out]).weights == record["weights"]

    import ctranslate2

    # A fault in fetching the files is raised here, since it does not say that they are damaged.
    local_copy = resolve_model(resolve_model(out).folder_with_weights)
    try:
        for name in files:
            if name.endswith(".json"):
                storage.read_json(os.path.join(local_copy.folder, name))
        load_model_tokenizer(local_copy)
        ctranslate2.Translator(local_copy.folder)
    except (GapsumError, RuntimeError, ValueError):
        return False
    return True


# Conversion


def _write_files(settings: ExportSettings, model: Model, decoding: Decoding, out: str) -> str:
    """Write all files but the card into the local folder `out`, and return the card's text."""
    fingerprint = dict(zip(_FINGERPRINT_KEYS, model.fingerprint(), strict=True))
    tokenizer = load_model_tokenizer(model, settings.language)
    tokenizer.require_room_for_document(decoding)
    if settings.language:
        decoding = dataclasses.replace(decoding, **tokenizer.language_tokens(model.model_type))
    tokenizer.save(out, decoding.input_tokens)
    save_decoding(decoding, out)
    converted = _convert(model.folder_with_weights, out, portable_config(model.config), decoding, settings.quantize)
    # The config keeps transformers' keys, from which gapsum picks the tokenizer. CTranslate2 ignores them.
    storage.write_json(os.path.join(out, _CONFIG_FILE), config_with_decoding(model.config, decoding) | converted.config)
    record = {
        "settings": _deciding_settings(settings, model) | fingerprint,
        "positions": converted.positions,
        "files": sorted(os.listdir(out)),
    }
    storage.write_json(os.path.join(out, EXPORT_FILE), formats.EXPORT.header | record)
    return export_card(model, settings.quantize, decoding, tokenizer, search_options(decoding, converted.tokens))


class _Conversion(NamedTuple):
    """Holds what the conversion has found out, beside the files that it wrote."""

    tokens: list[str]
    # The longest input or output, or None if there is no limit.
    positions: int | None
    # CTranslate2's own keys for config.json.
    config: dict[str, Any]


def _convert(folder: str, out: str, config: Mapping[str, Any], decoding: Decoding, quantize: str | None) -> _Conversion:
    """Write the weights and the vocabulary in CTranslate2's format."""
    import torch
    import transformers
    from ctranslate2.converters import TransformersConverter

    from gapsum.model.pegasus.blocks import sinusoids
    from gapsum.model.weights import load_pretrained

    network = load_pretrained(folder)
    model_type = config["model_type"]
    network.config.update({key: config[key] for key in ("normalize_before", "normalize_embedding") if key in config})
    positions = _MAX_ROTARY_POSITIONS if model_type == "t5gemma" else config.get("max_position_embeddings")
    if model_type == "pegasus":  # Its positions are sinusoids, so more can be added.
        positions = max(network.config.max_position_embeddings, decoding.input_tokens, decoding.target_tokens)
        table = sinusoids(positions, network.config.d_model)
        for embedding in (network.get_encoder().embed_positions, network.get_decoder().embed_positions):
            embedding.weight.data = torch.cat([embedding.weight.data, table[len(embedding.weight) :]])
    embedding_rows = len(network.get_input_embeddings().weight)
    vocabulary = _ConverterTokenizer(transformers.AutoTokenizer.from_pretrained(out), embedding_rows, decoding)

    class Converter(TransformersConverter):
        """Converts the network and the vocabulary that were prepared above, and loads nothing itself."""

        def load_model(self, *_: Any, **__: Any) -> Any:
            return network

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return vocabulary

    with tempfile.TemporaryDirectory(dir=out) as converted:
        Converter(folder).convert(converted, quantization=quantize, force=True)
        for name in (_WEIGHTS_FILE, _VOCABULARY_FILE):
            os.replace(os.path.join(converted, name), os.path.join(out, name))
        written_config = storage.read_json(os.path.join(converted, _CONFIG_FILE))
    added_config = {key: value for key, value in written_config.items() if value is not None}
    return _Conversion(vocabulary.tokens, positions, added_config | {"decoder_start_token": vocabulary.bos_token})


class _ConverterTokenizer:
    """Stands in for the tokenizer in CTranslate2's converter, with a token for each row of the embedding matrix.

    The converter numbers the tokens by their order, so an id without a token would shift all later ones.
    """

    def __init__(self, tokenizer: Any, embedding_rows: int, decoding: Decoding) -> None:
        token_by_id = {token_id: token for token, token_id in tokenizer.get_vocab().items()}
        self.tokens = [token_by_id.get(token_id, f"<no_token_{token_id}>") for token_id in range(embedding_rows)]
        self.bos_token = self.tokens[decoding.start_token]
        self.eos_token = self.tokens[decoding.end_tokens[0]]
        self.pad_token = tokenizer.pad_token
        self.unk_token = tokenizer.unk_token or self.eos_token
        self.tgt_lang = None

    def get_vocab(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens)}

    def convert_ids_to_tokens(self, token_id: int | None) -> str:
        return self.bos_token if token_id is None else self.tokens[token_id]


def _progress(folder: str) -> JobProgress:
    """Return the progress in an export's folder, which gets its record first and its config last."""
    names = storage.list_names(folder)
    has_begun = EXPORT_FILE in names or TRANSFORMERS_RECORD in names
    return JobProgress(has_begun=has_begun, finish_mark=0 if has_begun and _CONFIG_FILE in names else None)


COMMAND = Command(
    ExportSettings,
    _export,
    check=_check,
    fetch=lambda settings: fetch_model(settings.model, weights=True),
    owns_folder=True,
    finished=_is_finished,
    progress=_progress,
)
