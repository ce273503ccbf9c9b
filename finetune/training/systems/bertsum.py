"""The extractive and the abstractive systems, as fine-tuning sees them."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from finetune.data.dataset import Dataset, LabelledExample
from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.encoder import SentenceEncoder, encoder_config
from finetune.models.bertsum.extraction import extract_summaries
from finetune.models.bertsum.labels import OracleLabels
from finetune.models.bertsum.models import Abstractor, Extractor, fill_from, save_bertsum
from finetune.models.bertsum.presets import (
    ABSTRACTIVE,
    DECODER_WARMUP,
    default_decoder_learning_rate,
    is_pretrained,
    preset_of,
)
from finetune.models.decoding import save_decoding
from finetune.models.summary import Summary
from finetune.training.settings import FinetuneSettings
from finetune.training.start import training_decoding
from finetune.training.systems.base import System
from finetune.training.systems.seq2seq import WritingSystem
from gapsum.io import formats
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import IGNORE_INDEX, PackedBatch, padded_groups
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.memory import MemoryFootprint
from gapsum.model.packed.layers import enable_checkpointing
from gapsum.model.resolve import resolve_model
from gapsum.model.stock.network import estimate_flops_per_token
from gapsum.model.weights import hold_frozen_weights_as_buffers
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.run import RunFolder
from gapsum.training.task import ParameterGroup, RankBatch


class _Bertsum(System):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        self.settings, self._kind = settings, preset_of(settings.system)
        self._decoding = training_decoding(start)
        self._design = formats.BERTSUM_DESIGN.load(BertsumDesign, start["design"])
        self._sentences = SentenceCodec(resolve_model(run.tokenizer).folder, self._decoding.language)
        self._config = encoder_config(start["encoder"], self._design.positions, settings.dropout)
        # With its own dropout rates, or a model trained without dropout would seem to have none to set.
        self._saved_config = encoder_config(start["encoder"], self._design.positions)
        self.tokenizer_fingerprint = self._sentences.fingerprint
        self.longest_validation_interval = self._kind.validate_every
        with torch.device("meta"):
            model = self._model(self._encoder())
        self.footprint = self._footprint(model)
        self._flops_by_token = estimate_flops_per_token(
            model, model.encoder, 0 if self._design.extracts else self.footprint.embedding_parameters
        )

    @abstractmethod
    def _model(self, encoder: SentenceEncoder) -> Extractor | Abstractor: ...

    def _flops(self, source: int, target: int) -> float:
        return self._flops_by_token[0] * source + self._flops_by_token[1] * target

    def _encoder(self) -> SentenceEncoder:
        return SentenceEncoder(self._config, self._design, self._sentences.cls)

    def _footprint(self, model: nn.Module) -> MemoryFootprint:
        config = self._config
        return MemoryFootprint(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            embedding_parameters=config.vocab_size * config.hidden_size,
            blocks=config.num_hidden_layers + (0 if self._design.extracts else self._design.layers // 2),
            hidden=config.hidden_size,
            activations_per_block=24 * config.hidden_size,
            attention_weights=3 * config.num_attention_heads * self._decoding.input_tokens,
        )

    def build_model(self, resuming: bool) -> nn.Module:
        model = self._model(encoder := self._encoder())
        if is_pretrained(self.settings.system) and not resuming:
            assert self.settings.init is not None
            init = resolve_model(self.settings.init)
            encoder.load_start(init.folder_with_weights)
            encoder.require_usable(self._design.positions, init.name)
            earlier = BertsumDesign.of_model(init)
            if earlier and earlier.extracts == self._design.extracts:
                fill_from(init.folder_with_weights, model, with_encoder=False)
            elif isinstance(model, Abstractor):
                model.copy_word_vectors()
        if self.settings.activation_checkpointing:
            enable_checkpointing(model)
            if encoder.model.supports_gradient_checkpointing:
                encoder.model.gradient_checkpointing_enable({"use_reentrant": False})
        hold_frozen_weights_as_buffers(model)  # Such as RoFormer's sinusoids.
        return model

    def fitting_warmup(self) -> int:
        """The paper's, or in a shorter run the same share of it."""
        return self._kind.warmup * min(self.settings.steps, self._kind.steps) // self._kind.steps

    def _micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Grouped by length, since the encoder pads."""
        return [PackedBatch.of(group, self._sentences.cls) for group in padded_groups(pairs, budget.tokens)]

    def filler(self) -> PackedBatch:
        empty = np.array([self._sentences.cls, self._sentences.sep])
        return dataclasses.replace(
            PackedBatch.of([TokenizedPair(empty, empty[:1])]), labels=torch.tensor([IGNORE_INDEX])
        )

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        self._sentences.save(folder, self._decoding.input_tokens)
        save_decoding(self._decoding, folder)
        save_bertsum(folder, weights, self._saved_config, self._design)


def _schedule(peak: float, warmup: int) -> InverseSqrtSchedule:
    """r * min(step^-0.5, step * warmup^-1.5), with peak = r / √warmup. Without a warm-up, the loop's usual one."""
    return InverseSqrtSchedule(peak, warmup, decay_from=warmup) if warmup else InverseSqrtSchedule(peak)


class ExtractiveSystem(_Bertsum):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        super().__init__(settings, start, run, dataset)
        self._labels = OracleLabels(dataset.folder, self._decoding.sentences, self._decoding.language)

    def _model(self, encoder: SentenceEncoder) -> Extractor:
        return Extractor(encoder, self._design, self.settings.dropout)

    def groups(self, model: nn.Module, warmup: int) -> list[ParameterGroup]:
        return [ParameterGroup(dict(model.named_parameters()), _schedule(self.settings.learning_rate, warmup))]

    def work(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        pairs, cut = [], 0
        for example in examples:
            sentences = self._sentences.sentences(example.document)
            source = self._sentences.beginning(sentences, self._decoding.input_tokens)
            numbers = np.arange(source.ids.count(self._sentences.cls))
            pairs.append(
                TokenizedPair(np.array(source.ids), np.isin(numbers, self._labels.of(example, sentences)).astype(int))
            )
            cut += source.cut
        return RankBatch(
            micro_batches=self._micro_batches(pairs, budget),
            divisors=(sum(len(pair.target) for pair in pairs),),
            counts={"tokens": sum(len(pair.source) for pair in pairs), "cut_inputs": cut, "cut_targets": 0},
            flops=sum(self._flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def count_cut(self, examples: Sequence[LabelledExample]) -> tuple[int, int]:
        return sum(self._sentences.source(it.document, self._decoding.input_tokens).cut for it in examples), 0

    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        assert isinstance(model, Extractor)
        return extract_summaries(model, self._sentences, self._decoding, documents, cut=self.settings.cut)

    def oracle(self, example: LabelledExample) -> Summary:
        sentences = self._sentences.sentences(example.document)
        chosen = self._labels.of(example, sentences)
        return Summary("\n".join(sentences[number] for number in chosen), details={"selected": chosen})


class AbstractiveSystem(_Bertsum, WritingSystem):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        super().__init__(settings, start, run, dataset)
        self._codec, self._windows = self._sentences, start["windows"]

    def _model(self, encoder: SentenceEncoder) -> Abstractor:
        settings = self.settings
        return Abstractor(
            encoder, self._design, self._decoding.target_tokens, settings.dropout, settings.label_smoothing
        )

    def groups(self, model: nn.Module, warmup: int) -> list[ParameterGroup]:
        """Adam keeps its moments by weight, so two groups of one Adam are the paper's two optimizers."""
        settings, parameters = self.settings, dict(model.named_parameters())
        encoder = {name: parameters.pop(name) for name in list(parameters) if name.startswith("encoder.")}
        rate, own_warmup = settings.decoder_learning_rate, settings.decoder_warmup_steps
        decoder = _schedule(
            default_decoder_learning_rate(settings.optimizer == "adafactor") if rate is None else rate,
            warmup * DECODER_WARMUP // ABSTRACTIVE.warmup if own_warmup is None else own_warmup,
        )
        return [
            ParameterGroup(encoder, _schedule(settings.learning_rate, warmup)),
            ParameterGroup(parameters, decoder, "decoder"),
        ]
