"""Encoder-decoders and BERTSUM's models, in torch."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.bertsum.design import Design
from finetune.models.codec import load_codec
from finetune.models.origins import origins_line
from finetune.models.settings import Decoding
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import Backend, refuse
from finetune.summarizing.choosing import by_consensus, by_support
from finetune.summarizing.settings import USUAL_CHOICE, ModelSettings
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.device import device_named
from gapsum.model.family import family_of
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn


class NetworkBackend(Backend):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        folder = local_folder(settings.model, weights=False)
        self._config, self._own = read_config(folder, settings.model), Decoding.of_model(folder)
        self._design = Design.of_config(self._config, settings.model)
        self._extracts, self._lock = bool(self._design and self._design.extracts), threading.RLock()
        self._checked = self._decoding(settings)
        self._checker = functools.lru_cache(1)(lambda name: Checker(name, settings.device, self._checked.language))

    def _decoding(self, settings: ModelSettings) -> Decoding:
        refuse(settings, "prompt", "no chat model. Give --prefix for text before each document")
        if self._design:
            refuse(settings, "chunk_tokens", "a BERTSUM")
        settings._require_suited(self._extracts, settings.model)
        if settings.choose == "support":
            checker_kind(settings.checker)
        decoding = self._own.overridden(settings)
        limits = {"max_encoder_position_embeddings": self._design.positions} if self._design else self._config
        decoding.require_positions(limits, settings.model)
        return decoding

    def introduce(self) -> None:
        if self.fallback:
            warn(self.fallback)
        say(origins_line(self._checked, self._extracts))
        self._checked.warn_of_ignored(self.settings.model)

    def load(self) -> None:
        settings = self.settings
        self._device = device_named("cpu" if self.fallback else settings.device)
        self._folder = folder = local_folder(settings.model, weights=True)
        self._codec: Any = (
            SentenceCodec(folder, self._checked.language) if self._design else load_codec(folder, settings.language)
        )
        self._opening = self._codec.opening(self._config["model_type"]) if settings.language else {}
        self._load_model(self._checked.encoder_positions, self._checked.target_tokens)
        if settings.choose == "support":
            self._checker(settings.checker).load()
        size = self._codec.size
        # Other kinds may have special tokens beyond their rows, as bart-large-cnn has <mask>.
        if family_of(self._config).has_own_vocabulary and size > (rows := self._config.get("vocab_size", size)):
            raise GapsumError(f"The tokenizer in {settings.model} has {size:,} ids, but its model only {rows:,}.")

    def _load_model(self, inputs: int, targets: int) -> None:
        name, longest = self.settings.model, max(inputs, targets)
        model: Any
        if self._design:
            from finetune.models.bertsum.models import load_bertsum

            model = load_bertsum(self._folder, self._config, self._design, self._codec.cls, targets)
        else:
            family = family_of(self._config)
            shape = family.shape_of(self._config, name)
            if shape and longest > shape.positions:
                warn(f"{name} has {shape.positions:,} positions. Those up to {longest:,} are new to it.")
            model = family.spec(shape and shape.with_positions(longest), self._folder).network()
        if self.settings.precision == "bf16":
            for weights in model.parameters():  # Buffers, such as the sinusoids, stay exact.
                weights.data = weights.data.bfloat16()
        self._model, self._positions = model.to(self._device).eval(), (longest, targets)

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        from finetune.models.writer import chunking_of, write_summaries

        decoding = dataclasses.replace(self._decoding(settings), **self._opening)
        with self._lock:  # gapsum's own models have a table of positions.
            needed = tuple(map(max, (decoding.encoder_positions, decoding.target_tokens), self._positions))
            if needed != self._positions:
                self._load_model(*needed)
        model, chunking = self._model, chunking_of(self._codec, decoding)
        if self._extracts:
            from finetune.models.bertsum.extraction import extract_summaries

            summaries = extract_summaries(model, self._codec, decoding, documents, cut=bool(settings.cut))
        else:
            if settings.choose == "support":
                documents, checked = itertools.tee(documents)
            variety, long_documents = settings._variety(settings.seed), settings._long_documents
            summaries = write_summaries(
                model, self._codec, decoding, documents, long_documents=long_documents, variety=variety
            )
            if settings.choose == "support":
                summaries = by_support(zip(checked, summaries, strict=True), self._checker(settings.checker))
            elif settings.candidates and (settings.choose or USUAL_CHOICE) == "consensus":
                summaries = by_consensus(summaries, decoding.language)
        while True:
            with self._lock:  # Decoding puts hooks on the model, so threads take turns.
                model.chunking = chunking
                summary = next(summaries, None)
            if summary is None:
                return
            yield summary

    def warning_of_long_documents(self, settings: ModelSettings) -> str:
        decoding = self._own.overridden(settings)
        window = f"{decoding.input_tokens:,} tokens"
        reads_all = f"{'--windows' if self._extracts else '--two-stage'} reads the whole of each."
        if settings.two_stage:
            return f"were cut to {window}. The summaries of their windows stayed too long; lower --target-tokens."
        if decoding.windows:
            return f"were cut to {window}. Each has a sentence longer than that, which was scored by its beginning."
        if settings.cut:
            return f"were cut to {window}. {reads_all}"
        return f"have over {window}, so the model read sentences chosen from all parts of them. {reads_all}"
