"""Runs the models that follow a `Decoding`, in torch: encoder-decoders, and BERTSUM's abstractors and extractors."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.codec import Codec, load_codec
from finetune.models.decoding import (
    describe_decoding,
    read_decoding,
    require_positions,
    resolve_decoding,
    warn_of_ignored,
)
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import Backend, refuse
from finetune.summarizing.choosing import by_consensus, by_support
from finetune.summarizing.settings import DEFAULT_CHOICE, ModelSettings
from gapsum.model.device import resolve_device
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn


class NetworkBackend(Backend):
    """Runs an encoder-decoder. Its subclasses load another network, or search in another way."""

    extracts = False

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        self._models_decoding = read_decoding(model)
        # A call may bring other settings, and then has a decoding of its own.
        self._decoding = self._checked_decoding(settings)
        self._lock = threading.RLock()
        self._checker = functools.lru_cache(1)(lambda name: Checker(name, settings.device, self._decoding.language))

    def _checked_decoding(self, settings: ModelSettings) -> Decoding:
        """Return the decoding for these settings, or raise if they do not suit the model."""
        refuse(settings, "prompt", "no chat model. Give --prefix for text before each document")
        settings._refuse_unused_decoding_flags(self.extracts, self.model.name)
        if settings.choose == "support":
            checker_kind(settings.checker)
        decoding = resolve_decoding(self._models_decoding, settings)
        require_positions(decoding, self.model)
        return decoding

    def introduce(self) -> None:
        if self.fallback:
            warn(self.fallback)
        say(describe_decoding(self._decoding, extracts=self.extracts))
        warn_of_ignored(self._decoding, self.model.name)

    def load(self) -> None:
        settings, model = self.settings, self.model
        self._device = resolve_device("cpu" if self.fallback else settings.device)
        self._codec = self._load_codec()
        self._language_tokens = self._codec.language_tokens(model.model_type) if settings.language else {}
        self._load_weights(self._decoding.encoder_positions, self._decoding.target_tokens)
        if settings.choose == "support":
            self._checker(settings.checker).load()
        ids = self._codec.size
        rows = model.config.get("vocab_size", ids)
        # Other families may have special tokens beyond their rows, as bart-large-cnn has <mask>.
        if model.family.has_own_vocabulary and ids > rows:
            raise GapsumError(f"The tokenizer in {model.name} has {ids:,} ids, but its model only {rows:,}.")

    def _load_codec(self) -> Codec:
        return load_codec(self.model, self.settings.language)

    def _load_weights(self, input_tokens: int, target_tokens: int) -> None:
        """Put the network on its device, with positions for inputs and targets of these lengths."""
        positions = max(input_tokens, target_tokens)
        network = self._build_network(positions, target_tokens)
        if self.settings.precision == "bf16":
            for weights in network.parameters():  # Buffers, such as the sinusoids, stay exact.
                weights.data = weights.data.bfloat16()
        self._network = network.to(self._device).eval()
        self._loaded_for = (positions, target_tokens)

    def _build_network(self, positions: int, target_tokens: int) -> Any:
        """Return the network with its weights, on the CPU."""
        model = self.model
        architecture = model.architecture
        if architecture:
            if positions > architecture.positions:
                warn(f"{model.name} has {architecture.positions:,} positions. Those up to {positions:,} are new to it.")
            architecture = architecture.with_positions(positions)
        return model.family.spec(architecture, model.folder_with_weights).network()

    def _decoding_of_call(self, settings: ModelSettings) -> Decoding:
        """Return the decoding for one call, with the tokens of `--language` in it."""
        return dataclasses.replace(self._checked_decoding(settings), **self._language_tokens)

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        from finetune.models.writer import chunking_of

        decoding = self._decoding_of_call(settings)
        with self._lock:  # gapsum's own networks have a table of positions, which a call may outgrow.
            positions, target_tokens = self._loaded_for
            if decoding.encoder_positions > positions or decoding.target_tokens > target_tokens:
                self._load_weights(
                    max(decoding.encoder_positions, positions), max(decoding.target_tokens, target_tokens)
                )
        network, chunking = self._network, chunking_of(self._codec, decoding)
        summaries = self._summarize(network, decoding, documents, settings)
        while True:
            with self._lock:  # Decoding puts hooks on the network, so threads take turns.
                network.chunking = chunking
                summary = next(summaries, None)
            if summary is None:
                return
            yield summary

    def _summarize(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        """Return an iterator that runs the network as it is advanced, and chooses among any candidates."""
        from finetune.models.writer import write_summaries

        if settings.choose == "support":
            documents, documents_to_check = itertools.tee(documents)
        summaries = write_summaries(
            network,
            self._codec,
            decoding,
            documents,
            long_documents=settings._long_documents,
            candidates=settings._candidate_search(settings.seed),
        )
        if settings.choose == "support":
            return by_support(zip(documents_to_check, summaries, strict=True), self._checker(settings.checker))
        if settings.candidates and (settings.choose or DEFAULT_CHOICE) == "consensus":
            return by_consensus(summaries, decoding.language)
        return summaries

    def warning_of_long_documents(self, settings: ModelSettings) -> str:
        decoding = resolve_decoding(self._models_decoding, settings)
        window = f"{decoding.input_tokens:,} tokens"
        reads_all = f"{'--windows' if self.extracts else '--two-stage'} reads the whole of each."
        if settings.two_stage:
            return f"were cut to {window}. The summaries of their windows stayed too long; lower --target-tokens."
        if decoding.windows:
            return f"were cut to {window}. Each has a sentence longer than that, which was scored by its beginning."
        if settings.cut:
            return f"were cut to {window}. {reads_all}"
        return f"have over {window}, so the model read sentences chosen from all parts of them. {reads_all}"


class BertsumBackend(NetworkBackend):
    """Runs a BERTSUM abstractor, which is searched like any encoder-decoder."""

    _codec: SentenceCodec

    def _checked_decoding(self, settings: ModelSettings) -> Decoding:
        refuse(settings, "chunk_tokens", "a BERTSUM")
        return super()._checked_decoding(settings)

    def _load_codec(self) -> SentenceCodec:
        return SentenceCodec(self.model.folder, self._decoding.language)

    def _build_network(self, positions: int, target_tokens: int) -> Any:
        from finetune.models.bertsum.models import load_bertsum

        return load_bertsum(self.model, self._codec.cls, target_tokens)


class BertsumExtractorBackend(BertsumBackend):
    """Runs a BERTSUM extractor, which scores the document's own sentences."""

    extracts = True

    def _summarize(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        from finetune.models.bertsum.extraction import extract_summaries

        return extract_summaries(network, self._codec, decoding, documents, cut=bool(settings.cut))
