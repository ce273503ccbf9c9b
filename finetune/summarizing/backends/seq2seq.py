"""Runs the models that follow a `Decoding`, in torch: encoder-decoders, and BERTSUM's abstractors and extractors."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.kinds import checker_kind
from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.models.decoding import (
    describe_decoding,
    read_decoding,
    resolve_decoding,
    warn_of_ignored_settings,
    within_positions,
)
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import Backend, refuse_flag
from finetune.summarizing.reranking import rerank_by_consensus, rerank_by_support
from finetune.summarizing.settings import DEFAULT_CHOICE, ModelSettings
from gapsum.model.device import resolve_device
from gapsum.model.resolve import Model
from gapsum.model.search.decoding import Decoding
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from tokenizer.loading import load_model_tokenizer
from tokenizer.model_tokenizer import ModelTokenizer


class Seq2SeqBackend(Backend):
    """Runs an encoder-decoder with gapsum's beam search. Subclasses load or run the network in other ways."""

    # Whether the model extracts sentences, and does not generate text.
    extracts = False

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        self._model_decoding = read_decoding(model)
        # A call may bring other settings, and then has a decoding of its own.
        self._decoding = self._resolve_decoding(settings)
        self._lock = threading.RLock()
        self._get_checker = functools.lru_cache(1)(self._create_checker)

    def _create_checker(self, name: str | None) -> Checker:
        """Return the fact checker for `--choose support`. Its model is loaded when it is first needed."""
        return Checker(name, self.settings.device, self._decoding.language)

    def _resolve_decoding(self, settings: ModelSettings) -> Decoding:
        """Return the decoding for these settings, or raise if they do not suit the model."""
        settings._refuse_unused_decoding_flags(self.extracts, self.model.name)
        if settings.choose == "support":
            checker_kind(settings.checker)  # This raises for a model that cannot check facts.
        return within_positions(resolve_decoding(self._model_decoding, settings), settings, self.model)

    def print_settings(self) -> None:
        """Print the decoding options with their origins, and any warning about them or the device."""
        if self.cpu_fallback_warning:
            warn(self.cpu_fallback_warning)
        decoding = self._decoding
        if self.settings.language and self.language_origin:
            decoding = decoding.with_values({"language": decoding.language}, origin=self.language_origin)
        say(describe_decoding(decoding, extracts=self.extracts))
        warn_of_ignored_settings(self._decoding, self.model.name)

    def load(self) -> None:
        """Load the tokenizer and the weights, and the fact checker if one is asked for."""
        settings = self.settings
        model = self.model
        self._device = resolve_device("cpu" if self.cpu_fallback_warning else settings.device)
        self._tokenizer = self._load_tokenizer()
        self._tokenizer.require_room_for_document(self._decoding)
        self._language_tokens = self._tokenizer.language_tokens(model.model_type) if settings.language else {}
        self._load_weights(self._decoding.encoder_positions, self._decoding.target_tokens)
        if settings.choose == "support":
            self._get_checker(settings.checker).load()

        token_count = self._tokenizer.size
        embedding_rows = model.embedding_rows or token_count
        # Other families may have special tokens beyond their embedding matrix, as bart-large-cnn has <mask>.
        if model.family.has_own_vocabulary and token_count > embedding_rows:
            raise GapsumError(
                f"The tokenizer in {model.name} has {token_count:,} ids, but its model only {embedding_rows:,}. "
                "Restore the tokenizer that the model was trained with."
            )

    def _load_tokenizer(self) -> ModelTokenizer:
        return load_model_tokenizer(self.model, self.settings.language)

    def _load_weights(self, input_tokens: int, target_tokens: int) -> None:
        """Put the network on its device, with positions for inputs and targets of these lengths."""
        positions = max(input_tokens, target_tokens)
        network = self._build_network(positions, target_tokens)
        if self.settings.precision == "bf16":
            for parameter in network.parameters():  # Buffers, such as the sinusoids, stay exact.
                parameter.data = parameter.data.bfloat16()
        self._network = network.to(self._device).eval()
        self._loaded_positions = positions
        self._loaded_target_tokens = target_tokens

    def _build_network(self, positions: int, target_tokens: int) -> Any:
        """Return the network with its weights, on the CPU."""
        model = self.model
        architecture = model.architecture
        if architecture:
            if positions > architecture.positions:
                warn(f"{model.name} has {architecture.positions:,} positions. Those up to {positions:,} are new to it.")
            architecture = architecture.with_positions(positions)
        return model.family.spec(architecture, model.folder_with_weights).network()

    def _decoding_for_call(self, settings: ModelSettings) -> Decoding:
        """Return the decoding for one call, with the tokens that the tokenizer and `--language` decide."""
        decoding = self._resolve_decoding(settings)
        self._tokenizer.require_room_for_document(decoding)
        end_tokens = self._tokenizer.end_tokens(decoding.end_tokens)
        return dataclasses.replace(decoding, end_tokens=end_tokens, **self._language_tokens)

    def summarize(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """Yield each document's summary, in order. Several threads take turns on the one network."""
        from finetune.models.generation import resolve_chunking

        decoding = self._decoding_for_call(settings)
        self._grow_positions(decoding)
        network = self._network
        chunking = resolve_chunking(self._tokenizer, decoding)
        summaries = self._run_network(network, decoding, documents, settings)
        while True:
            with self._lock:  # Decoding puts hooks on the network, so threads take turns.
                network.chunking = chunking
                summary = next(summaries, None)
            if summary is None:
                return
            yield summary

    def _grow_positions(self, decoding: Decoding) -> None:
        """Load the network again if a call needs more positions than its position embeddings have."""
        with self._lock:
            positions = max(decoding.encoder_positions, self._loaded_positions)
            target_tokens = max(decoding.target_tokens, self._loaded_target_tokens)
            if positions > self._loaded_positions or target_tokens > self._loaded_target_tokens:
                self._load_weights(positions, target_tokens)

    def _run_network(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        """Return an iterator that runs the network as it is advanced, and chooses among any candidates."""
        from finetune.models.generation import generate_summaries

        if settings.choose == "support":
            documents, documents_to_check = itertools.tee(documents)
        summaries = generate_summaries(
            network,
            self._tokenizer,
            decoding,
            documents,
            long_documents=settings._long_documents,
            candidates=settings._candidate_search(settings.seed),
        )
        if settings.choose == "support":
            checker = self._get_checker(settings.checker).for_language(decoding.language)
            return rerank_by_support(zip(documents_to_check, summaries, strict=True), checker)
        choice = settings.choose or DEFAULT_CHOICE
        if settings.candidates and choice == "consensus":
            return rerank_by_consensus(summaries, decoding.language)
        return summaries

    def long_document_warning(self, settings: ModelSettings) -> str:
        """Return what was done with documents over the model's window, and how to have more of them read."""
        decoding = within_positions(resolve_decoding(self._model_decoding, settings), settings, self.model)
        window = f"{decoding.input_tokens:,} tokens"
        flag = "--windows" if self.extracts else "--two-stage"
        remedy = f"{flag} reads the whole of each."
        if settings.two_stage:
            return f"were cut to {window}. The summaries of their windows stayed too long; lower --target-tokens."
        if decoding.windows:
            return f"were cut to {window}. Each has a sentence longer than that, which was scored by its beginning."
        if settings.cut:
            return f"were cut to {window}. {remedy}"
        return f"have over {window}, so the model read sentences chosen from all parts of them. {remedy}"


class BertsumAbstractorBackend(Seq2SeqBackend):
    """Runs a BERTSUM abstractor, which is searched like any encoder-decoder."""

    _tokenizer: BertsumTokenizer

    def _resolve_decoding(self, settings: ModelSettings) -> Decoding:
        for name in ("chunk_tokens", "gap_marks"):
            refuse_flag(settings, name, "a BERTSUM")
        return super()._resolve_decoding(settings)

    def _load_tokenizer(self) -> BertsumTokenizer:
        return BertsumTokenizer(self.model.folder, self._decoding.language)

    def _build_network(self, positions: int, target_tokens: int) -> Any:
        from finetune.models.bertsum.networks import load_bertsum

        return load_bertsum(self.model, self._tokenizer.cls, target_tokens)


class BertsumExtractorBackend(BertsumAbstractorBackend):
    """Runs a BERTSUM extractor, which scores the document's own sentences."""

    extracts = True

    def _run_network(
        self, network: Any, decoding: Decoding, documents: Iterable[str], settings: ModelSettings
    ) -> Iterator[Summary]:
        from finetune.models.bertsum.extraction import extract_summaries

        return extract_summaries(network, self._tokenizer, decoding, documents, cut=bool(settings.cut))
