"""A model that is ready to summarize. torch is imported only when one is made."""

import dataclasses
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

from finetune.bertsum.codec import SentenceCodec
from finetune.bertsum.design import Design
from finetune.data.dataset import ColumnSettings, read_labelled
from finetune.data.in_memory import file_of, is_table
from finetune.data.rows import DOCUMENT_FIELDS
from finetune.decoding.codec import load_codec
from finetune.decoding.lost_characters import UNKNOWN_MARK
from finetune.decoding.origins import origins_line
from finetune.decoding.settings import Decoding, DecodingSettings
from gapsum.commands.settings import setting
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn

if TYPE_CHECKING:
    from finetune.decoding.writer import Summary


@dataclass(frozen=True, kw_only=True)
class SummarizerSettings(ColumnSettings, DecodingSettings):
    model: str = setting(
        "a run, a transformers folder or a hub name; its own settings are the default", positional=True
    )
    two_stage: bool = setting(
        "summarize a long document in windows and then their summaries, instead of cutting", False, topic="Decoding"
    )
    precision: Literal["fp32", "bf16"] = setting("bf16 halves the memory, and changes some summaries", "fp32")
    device: str | None = setting(
        "cpu, cuda or cuda:N (default: a GPU if there is one)", None, topic="Memory and speed", convert=str
    )

    def _check_together(self) -> None:
        super()._check_together()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device or "cpu"):
            raise GapsumError(f"--device must be cpu, cuda or cuda:N, not '{self.device}'.")


class Summarizer:
    """`Summarizer(MODEL)("text")` is a summary with one sentence a line. Texts, rows or a table give a list.

    The keywords are the flags of `gapsum summarize`, as in `Summarizer(MODEL, beams=4, device="cpu")`. A call takes
    them too, but for those that decide how the model is loaded.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = SummarizerSettings._from_values(settings | {"model": model})
        self._config, decoding = checked_model(self._settings)
        self._folder = local_folder(self._settings.model, weights=True)
        design = Design.of_config(self._config, self._settings.model)
        self._extracts, self._lock = bool(design and design.extracts), threading.RLock()
        self._load(decoding)
        self._decoding = self._in_language(decoding)
        rows = self._config.get("vocab_size", self._codec.size)
        # Other kinds may have special tokens beyond their rows, as bart-large-cnn has <mask>.
        if family_of(self._config).has_own_vocabulary and self._codec.size > rows:
            raise GapsumError(f"The tokenizer in {model} has {self._codec.size:,} ids, but its model only {rows:,}.")
        say(origins_line(self._decoding, self._extracts))
        self._decoding.warn_of_ignored(model)

    @overload
    def __call__(self, documents: str, **settings: Any) -> str: ...

    @overload
    def __call__(self, documents: Iterable[Any], **settings: Any) -> list[str]: ...

    def __call__(self, documents: str | Iterable[Any], **settings: Any) -> str | list[str]:
        summaries = list(self.stream(documents, **settings))
        return summaries[0] if isinstance(documents, str) else summaries

    def stream(self, documents: Iterable[Any], **settings: Any) -> Iterator[str]:
        """The summaries, in order, while the documents are read. A warning at the end counts those that were cut."""
        return (summary.text for summary in self._summaries(documents, settings))

    def _load(self, decoding: Decoding) -> None:
        self._codec, self._model = _loaded(self._folder, self._config, decoding, self._settings)
        self._positions = max(decoding.encoder_positions, decoding.target_tokens), decoding.target_tokens

    def _in_language(self, decoding: Decoding) -> Decoding:
        opening = self._codec.opening(self._config["model_type"]) if self._settings.language else {}
        return dataclasses.replace(decoding, **opening)

    def _for_call(self, changes: Mapping[str, Any]) -> tuple[SummarizerSettings, Decoding]:
        if not changes:
            return self._settings, self._decoding
        if fixed := [name for name in ("model", "device", "precision", "language") if name in changes]:
            raise GapsumError(f"'{fixed[0]}' cannot change from call to call. Give it to Summarizer(...).")
        settings = SummarizerSettings._from_values({**vars(self._settings), **changes})
        decoding = self._in_language(checked_model(settings)[1])
        with self._lock:  # gapsum's own models have a table of positions.
            if decoding.encoder_positions > self._positions[0] or decoding.target_tokens > self._positions[1]:
                longest = (
                    max(decoding.encoder_positions, self._positions[0]),
                    max(decoding.target_tokens, self._positions[1]),
                )
                self._load(
                    dataclasses.replace(decoding, chunk_tokens=0, input_tokens=longest[0], target_tokens=longest[1])
                )
        return settings, decoding

    def _summaries(self, documents: Iterable[Any], changes: Mapping[str, Any]) -> Iterator["Summary"]:
        from finetune.decoding.writer import chunking_of, write_summaries

        settings, decoding = self._for_call(changes)
        model, texts, chunking = self._model, _texts(documents, settings), chunking_of(self._codec, decoding)
        if self._extracts:
            from finetune.bertsum.extraction import extract_summaries

            summaries = extract_summaries(model, self._codec, decoding, texts)
        else:
            summaries = write_summaries(model, self._codec, decoding, texts, two_stage=settings.two_stage)
        count = cut = marked = 0
        while True:
            with self._lock:  # Decoding puts hooks on the model, so threads take turns.
                model.chunking = chunking
                summary = next(summaries, None)
            if summary is None:
                break
            count, cut, marked = count + 1, cut + summary.cut, marked + (UNKNOWN_MARK in summary.text)
            yield summary
        if cut:
            remedy = self._remedy_for_cutting(settings, decoding)
            warn(f"{cut:,} of {count:,} documents were cut to {decoding.input_tokens:,} tokens. {remedy}")
        if marked:
            warn(f"{marked:,} of {count:,} summaries have {UNKNOWN_MARK} for a character that the vocabulary lacks.")

    def _remedy_for_cutting(self, settings: SummarizerSettings, decoding: Decoding) -> str:
        if settings.two_stage:
            return "The summaries of their windows stayed too long; lower --target-tokens."
        if decoding.windows:
            return "Each has a sentence longer than that, which was scored by its beginning."
        return f"{'--windows' if self._extracts else '--two-stage'} reads the whole of each."


def _texts(documents: Any, columns: ColumnSettings) -> Iterator[str]:
    if hasattr(documents, "iloc") and not is_table(documents) and set(DOCUMENT_FIELDS) & set(documents.index):
        documents = documents.to_dict()  # One row of a DataFrame.
    if not is_table(documents):
        items = iter([documents] if isinstance(documents, str) else documents)
        documents = itertools.chain(first := list(itertools.islice(items, 1)), items)
        if not any(isinstance(item, Mapping) for item in first):
            return map(_text, documents)
    with file_of(documents) as path:
        return iter([example.document for example in read_labelled(path, columns)])


def _text(document: object) -> str:
    if not isinstance(document, str):
        raise GapsumError(f"A document must be text, not {type(document).__name__}.")
    return document


def checked_model(settings: SummarizerSettings) -> tuple[dict[str, Any], Decoding]:
    """The model's config and how it will decode, without its weights."""
    folder = local_folder(settings.model, weights=False)
    config = read_config(folder, settings.model)
    design = Design.of_config(config, settings.model) if isinstance(config, dict) else None
    if not design and not (isinstance(config, dict) and _may_be_encoder_decoder(config)):
        raise GapsumError(
            f"{settings.model} is not an encoder-decoder model, such as PEGASUS, BART or T5, nor a BERTSUM."
        )
    if design and settings.chunk_tokens:
        raise GapsumError(f"--chunk-tokens does not apply to {settings.model}, which is a BERTSUM.")
    settings._require_suited(bool(design and design.extracts), settings.model)
    decoding = Decoding.of_model(folder).overridden(settings)
    decoding.require_positions(
        {"max_encoder_position_embeddings": design.positions} if design else config, settings.model
    )
    return config, decoding


def _may_be_encoder_decoder(config: Mapping[str, Any]) -> bool:
    signs = ("is_encoder_decoder", "decoder_layers", "num_decoder_layers", "decoder")
    return "model_type" in config and any(config.get(sign) for sign in signs)


def _loaded(
    folder: str, config: Mapping[str, Any], decoding: Decoding, settings: SummarizerSettings
) -> tuple[Any, Any]:
    """The codec and the model."""
    import torch

    device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise GapsumError(f"--device is {device}, but this machine has {gpus} GPU(s).")
    design = Design.of_config(config, settings.model)
    codec: Any = SentenceCodec(folder, decoding.language) if design else load_codec(folder, settings.language)
    model: Any
    if design:
        from finetune.bertsum.models import load_bertsum

        model = load_bertsum(folder, config, design, codec.cls, decoding.target_tokens)
    else:
        family, longest = family_of(config), max(decoding.encoder_positions, decoding.target_tokens)
        shape = family.shape_of(config, settings.model)
        if shape and longest > shape.positions:
            warn(f"{settings.model} has {shape.positions:,} positions. Those up to {longest:,} are new to it.")
        model = family.spec(shape and shape.with_positions(longest), folder).network()
    if settings.precision == "bf16":
        for weights in model.parameters():  # Buffers, such as the sinusoids, stay exact.
            weights.data = weights.data.bfloat16()
    return codec, model.to(device).eval()
