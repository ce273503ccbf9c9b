"""A model that is ready to summarize. torch is imported only when one is made."""

import dataclasses
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, overload

from finetune.bertsum.codec import SentenceCodec
from finetune.bertsum.design import Design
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
class SummarizerSettings(DecodingSettings):
    model: str = setting(
        "a run, a transformers folder or a hub name; its own settings are the default", positional=True
    )
    two_stage: bool = setting(
        "summarize a long document in windows and then their summaries, instead of cutting", False, topic="Decoding"
    )
    precision: Literal["fp32", "bf16"] = setting("bf16 halves the memory, and changes some summaries", "fp32")


class Summarizer:
    """`Summarizer(MODEL)("text")` is a summary with one sentence a line; a list of texts gives a list.

    The keywords are the flags of `gapsum summarize`, as in `Summarizer(MODEL, beams=4, two_stage=True)`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._settings = SummarizerSettings._from_values(settings | {"model": model})
        config, self._decoding = checked_model(self._settings)
        folder = local_folder(self._settings.model, weights=True)
        self._design = Design.of_config(config, self._settings.model)
        self._codec, self._model = _loaded(folder, config, self._decoding, self._settings)
        if self._settings.language:
            self._decoding = dataclasses.replace(self._decoding, **self._codec.opening(config["model_type"]))
        self._lock = threading.RLock()
        rows = config.get("vocab_size", self._codec.size)
        # Other kinds may have special tokens beyond their rows, as bart-large-cnn has <mask>.
        if family_of(config).has_own_vocabulary and self._codec.size > rows:
            raise GapsumError(f"The tokenizer in {model} has {self._codec.size:,} ids, but its model only {rows:,}.")
        say(origins_line(self._decoding, bool(self._design and self._design.extracts)))
        self._decoding.warn_of_ignored(model)

    @overload
    def __call__(self, documents: str) -> str: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, documents: Iterable[str]) -> list[str]: ...

    def __call__(self, documents: str | Iterable[str]) -> str | list[str]:
        summaries = list(self.stream(documents))
        return summaries[0] if isinstance(documents, str) else summaries

    def stream(self, documents: Iterable[str]) -> Iterator[str]:
        """The summaries, in order, while the documents are read. A warning at the end counts those that were cut."""
        return (summary.text for summary in self._summaries(documents))

    def _summaries(self, documents: Iterable[str]) -> Iterator["Summary"]:
        from finetune.decoding.writer import write_summaries

        texts = map(_text, [documents] if isinstance(documents, str) else documents)
        if self._design and self._design.extracts:
            from finetune.bertsum.extraction import extract_summaries

            summaries = extract_summaries(self._model, self._codec, self._decoding, texts)
        else:
            two_stage = self._settings.two_stage
            summaries = write_summaries(self._model, self._codec, self._decoding, texts, two_stage=two_stage)
        count = cut = marked = 0
        while True:
            with self._lock:  # Decoding puts hooks on the model, so threads take turns.
                summary = next(summaries, None)
            if summary is None:
                break
            count, cut, marked = count + 1, cut + summary.cut, marked + (UNKNOWN_MARK in summary.text)
            yield summary
        self._report_cutting(cut, count)
        if marked:
            warn(f"{marked:,} of {count:,} summaries have {UNKNOWN_MARK} for a character that the vocabulary lacks.")

    def _report_cutting(self, cut: int, count: int) -> None:
        if not cut:
            return
        remedy = f"{'--windows' if self._design and self._design.extracts else '--two-stage'} reads the whole of each."
        if self._decoding.windows:
            remedy = "Each has a sentence longer than that, which was scored by its beginning."
        if self._settings.two_stage:
            remedy = "The summaries of their windows stayed too long; lower --target-tokens."
        warn(f"{cut:,} of {count:,} documents were cut to {self._decoding.input_tokens:,} tokens. {remedy}")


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

    design = Design.of_config(config, settings.model)
    codec: Any = SentenceCodec(folder, decoding.language) if design else load_codec(folder, settings.language)
    model: torch.nn.Module
    if design:
        from finetune.bertsum.models import load_bertsum

        model = load_bertsum(folder, config, design, codec.cls, decoding.target_tokens)
    else:
        family, longest = family_of(config), max(decoding.input_tokens, decoding.target_tokens)
        shape = family.shape_of(config, settings.model)
        if shape and longest > shape.positions:
            warn(f"{settings.model} has {shape.positions:,} positions. Those up to {longest:,} are new to it.")
        model = family.spec(shape and shape.with_positions(longest), folder).network()
    if settings.precision == "bf16":
        for weights in model.parameters():  # Buffers, such as the sinusoids, stay exact.
            weights.data = weights.data.bfloat16()
    return codec, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
