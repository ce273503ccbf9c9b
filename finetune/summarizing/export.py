"""`gapsum export`: a model as a CTranslate2 folder, with its tokenizer and decoding settings."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from finetune.models.card import export_card, with_decoding
from finetune.models.codec import load_codec
from finetune.models.settings import DECODING_FILE, Decoding, DecodingSettings
from finetune.summarizing.backends.exported import search_options
from gapsum.commands.command import Command
from gapsum.commands.fetch import fetch_model
from gapsum.commands.settings import deciding_values, setting
from gapsum.io import formats, storage
from gapsum.io.folder import owned, require_same, require_unused
from gapsum.io.model_card import save_card, shown_name
from gapsum.io.model_source import EXPORT_FILE, is_export, lasting_name, local_folder, read_config, require_newest
from gapsum.io.tensor_file import checksum
from gapsum.model.config import portable_config
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.runtime.progress import say, warn
from gapsum.training.resume import start_fingerprint

_STOCK_TYPES = ("bart", "mbart", "t5", "mt5")
# CTranslate2 gives the modern architecture a window of attention that is so long.
_MOST_ROTARY_POSITIONS = 4096
_CONFIG, _WEIGHTS, _VOCABULARY = "config.json", "model.bin", "shared_vocabulary.json"
# For an export whose record does not list its files.
_USUAL_FILES = (_WEIGHTS, _VOCABULARY, DECODING_FILE, "generation_config.json", "tokenizer_config.json", _CONFIG)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(DecodingSettings):
    model: str = setting("a run, a transformers folder or a hub name", positional=True, may_change=True)
    out: str = setting("the folder to write", metavar="DIR", may_change=True)
    format: Literal["ctranslate2"] = setting("the library that will run it", "ctranslate2")
    quantize: Literal["int8"] | None = setting("a quarter of the size and faster; it changes some summaries", None)


def _checked(settings: ExportSettings) -> tuple[dict[str, Any], Decoding]:
    """The model's config, and how the export will decode."""
    require_newest(settings.model)
    require_extra("ctranslate2", "export", "gapsum export")
    config = read_config(folder := local_folder(settings.model, weights=False), settings.model)
    if is_export(folder):
        raise GapsumError(f"{settings.model} is an export already. Name the model that it was made from.")
    if not family_of(config).architecture and config.get("model_type") not in _STOCK_TYPES:
        raise GapsumError(f"{settings.model} cannot be exported. PEGASUS, the modern models, BART and T5 can.")
    if config.get("encoder_attention_heads") != config.get("decoder_attention_heads"):
        raise GapsumError(f"{settings.model} cannot be exported: CTranslate2 needs equally many heads on both sides.")
    settings._require_suited(False, settings.model)
    decoding = Decoding.of_model(folder).overridden(settings)
    if decoding.chunk_tokens:
        raise GapsumError("An export cannot read in chunks. With --chunk-tokens 0 it cuts a long document.")
    decoding.require_positions(config, settings.model)
    if (
        config["model_type"] == "t5gemma"
        and max(decoding.input_tokens, decoding.target_tokens) > _MOST_ROTARY_POSITIONS
    ):
        raise GapsumError(f"An export of a modern model reads {_MOST_ROTARY_POSITIONS} tokens. Lower --input-tokens.")
    if stored := _stored_identity(settings):
        present = _identity(settings, like=stored.get("init_weights"))
        named = {name: value for name, value in present.items() if name not in ("init_weights", "init_settings")}
        require_same(settings.out, stored, named, "Choose another --out.")
        require_same(settings.out, stored, present, _changed(settings))
    else:
        require_unused(settings.out, "an export")
    return config, decoding


def _identity(settings: ExportSettings, like: str | None = None) -> dict[str, Any]:
    """An export may be published, so it holds no path."""
    name = shown_name(lasting_name(settings.model)).strip("`")
    return deciding_values(settings) | {"init": name} | start_fingerprint(settings.model, like)


def _stored_identity(settings: ExportSettings) -> dict[str, Any]:
    record = storage.join(settings.out, EXPORT_FILE)
    return formats.EXPORT.read(record)["settings"] if storage.exists(record) else {}


def _changed(settings: ExportSettings) -> str:
    return f"{settings.model} has changed since it was exported. Remove {settings.out}, or choose another --out."


def _is_finished(settings: ExportSettings) -> bool:
    _checked(settings)
    return "init_weights" in _stored_identity(settings) and _is_whole(settings.out)


def _is_whole(out: str) -> bool:
    """Whether the export has all its files and loads. A copy of it may have been cut off in any of them."""
    import ctranslate2

    files = formats.EXPORT.read(storage.join(out, EXPORT_FILE)).get("files", _USUAL_FILES)
    if not set(files) <= set(storage.list_names(out)):
        return False
    folder = local_folder(out, weights=True)
    try:
        for name in files:
            if name.endswith(".json"):
                storage.read_json(os.path.join(folder, name))
        load_codec(folder)
        ctranslate2.Translator(folder)
    except (GapsumError, RuntimeError, ValueError):
        return False
    return True


def _export(settings: ExportSettings) -> None:
    config, decoding = _checked(settings)
    stored, out = _stored_identity(settings), settings.out
    if stored and _is_whole(out):
        if "init_weights" not in stored:
            _require_same_weights(settings, config, decoding)
        say(f"{out} is finished.")
        return
    if stored:
        say(f"{out} is not whole, so it is written again.")
    if decoding.suppressed_first:
        warn("An export does not follow begin_suppress_tokens.")
    decoding.warn_of_ignored(settings.model)
    with owned(out), tempfile.TemporaryDirectory(prefix="gapsum-export-") as staged:
        card = _write(settings, config, decoding, staged)
        # The record claims the folder, and the config shows it to be whole.
        storage.copy_file(os.path.join(staged, EXPORT_FILE), storage.join(out, EXPORT_FILE))
        storage.remove(storage.join(out, _CONFIG))
        save_card(out, card)
        for name in [*sorted(set(os.listdir(staged)) - {EXPORT_FILE, _CONFIG}), _CONFIG]:
            storage.copy_file(os.path.join(staged, name), storage.join(out, name))
        size = os.path.getsize(os.path.join(staged, _WEIGHTS))
    say(f"The export is in {out}, with {size / 1e6:,.1f} MB of weights.")


def _require_same_weights(settings: ExportSettings, config: dict[str, Any], decoding: Decoding) -> None:
    """Convert the model again to compare, since release 309393c noted no hash of an adapter, `.bin` or hub model."""
    with tempfile.TemporaryDirectory(prefix="gapsum-export-") as staged:
        _write(settings, config, decoding, staged)
        if checksum(os.path.join(staged, _WEIGHTS)) != checksum(storage.join(settings.out, _WEIGHTS)):
            raise GapsumError(_changed(settings))


def _write(settings: ExportSettings, config: dict[str, Any], decoding: Decoding, out: str) -> str:
    """Writes all files but the card, whose text it returns."""
    identity = _identity(settings)
    folder = local_folder(settings.model, weights=True)
    codec = load_codec(folder, settings.language)
    if settings.language:
        decoding = dataclasses.replace(decoding, **codec.opening(config["model_type"]))
    codec.save(out, decoding.input_tokens)
    decoding.save(out)
    tokens, positions, own_config = _convert(folder, out, portable_config(config), decoding, settings.quantize)
    # CTranslate2 passes over the keys of transformers, by which gapsum knows the tokenizer.
    storage.write_json(os.path.join(out, _CONFIG), with_decoding(config, decoding) | own_config)
    record = {"settings": identity, "positions": positions, "files": sorted(os.listdir(out))}
    storage.write_json(os.path.join(out, EXPORT_FILE), formats.EXPORT.header | record)
    return export_card(settings.model, folder, settings.quantize, decoding, search_options(decoding, tokens))


def _convert(
    folder: str, out: str, config: Mapping[str, Any], decoding: Decoding, quantize: str | None
) -> tuple[list[str], int | None, dict[str, Any]]:
    """Writes the weights and the vocabulary. Returns the tokens, the limit of positions and CTranslate2's config."""
    import torch
    import transformers
    from ctranslate2.converters import TransformersConverter

    from gapsum.model.pegasus.blocks import sinusoids
    from gapsum.model.weights import load_pretrained

    model, kind = load_pretrained(folder), config["model_type"]
    model.config.update({key: config[key] for key in ("normalize_before", "normalize_embedding") if key in config})
    positions = _MOST_ROTARY_POSITIONS if kind == "t5gemma" else config.get("max_position_embeddings")
    if kind == "pegasus":
        positions = max(model.config.max_position_embeddings, decoding.input_tokens, decoding.target_tokens)
        table = sinusoids(positions, model.config.d_model)
        for own in (model.get_encoder().embed_positions, model.get_decoder().embed_positions):
            own.weight.data = torch.cat([own.weight.data, table[len(own.weight) :]])
    rows = len(model.get_input_embeddings().weight)
    vocabulary = _Vocabulary(transformers.AutoTokenizer.from_pretrained(out), rows, decoding)

    class Converter(TransformersConverter):
        def load_model(self, *_: Any, **__: Any) -> Any:
            return model

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return vocabulary

    with tempfile.TemporaryDirectory(dir=out) as converted:
        Converter(folder).convert(converted, quantization=quantize, force=True)
        for name in (_WEIGHTS, _VOCABULARY):
            os.replace(os.path.join(converted, name), os.path.join(out, name))
        own_config = {key: it for key, it in storage.read_json(f"{converted}/{_CONFIG}").items() if it is not None}
    return vocabulary.tokens, positions, own_config | {"decoder_start_token": vocabulary.bos_token}


class _Vocabulary:
    """What the converter asks of a tokenizer, with a token for each row of the model. A gap would shift the rest."""

    def __init__(self, tokenizer: Any, rows: int, decoding: Decoding) -> None:
        known = {number: token for token, number in tokenizer.get_vocab().items()}
        self.tokens = [known.get(number, f"<no_token_{number}>") for number in range(rows)]
        self.bos_token, self.eos_token = self.tokens[decoding.start_token], self.tokens[decoding.end_tokens[0]]
        self.pad_token, self.unk_token = tokenizer.pad_token, tokenizer.unk_token or self.eos_token
        self.tgt_lang = None

    def get_vocab(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def convert_ids_to_tokens(self, number: int | None) -> str:
        return self.bos_token if number is None else self.tokens[number]


COMMAND = Command(
    ExportSettings,
    _export,
    check=_checked,
    fetch=lambda settings: fetch_model(settings.model, weights=True),
    owns_folder=True,
    finished=_is_finished,
)
