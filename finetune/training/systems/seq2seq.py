"""Systems that write their summaries: an encoder-decoder of any model family."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from finetune.data.dataset import Dataset, LabelledExample
from finetune.models.card import transformers_use
from finetune.models.codec import Codec, load_codec
from finetune.models.decoding import save_decoding, warn_of_ignored
from finetune.models.generation_config import config_with_decoding
from finetune.models.summary import Summary
from finetune.models.writer import chunking_of, write_summaries
from finetune.training.settings import FinetuneSettings
from finetune.training.start import training_decoding
from finetune.training.systems.base import System
from gapsum.io import storage
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES, load_architecture
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.spec import Network
from gapsum.training.run import RunFolder
from gapsum.training.task import RankBatch


class WritingSystem(System):
    _codec: Codec
    _decoding: Decoding  # With the window of training.
    # The windows of the `test` and of the `saved` model.
    _windows: Mapping[str, int]

    @abstractmethod
    def _flops(self, source: int, target: int) -> float:
        """Of training on one example of these lengths."""

    @abstractmethod
    def _micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[Any]: ...

    def work(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        codec, limits = self._codec, self._decoding
        sources = [codec.source(example.document, limits.input_tokens, limits.prefix) for example in examples]
        targets = [codec.target(example.references[0], limits.target_tokens) for example in examples]
        pairs = [TokenizedPair(np.array(s.ids), np.array(t.ids)) for s, t in zip(sources, targets, strict=True)]
        return RankBatch(
            micro_batches=self._micro_batches(pairs, budget),
            divisors=(sum(len(target.ids) for target in targets),),
            counts={
                "tokens": sum(len(side.ids) for side in sources + targets),
                "cut_inputs": sum(source.cut for source in sources),
                "cut_targets": sum(target.cut for target in targets),
            },
            flops=sum(self._flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def count_unknown(self, examples: Sequence[LabelledExample]) -> int:
        codec, limit = self._codec, self._decoding.target_tokens
        return sum(codec.unknown in codec.target(example.references[0], limit).ids for example in examples)

    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        assert isinstance(model, Network)
        decoding = self._decoding_of("test")
        return write_summaries(
            model, self._codec, decoding, documents, long_documents="cut" if self.settings.cut else "select"
        )

    def _decoding_of(self, use: str) -> Decoding:
        return dataclasses.replace(self._decoding, input_tokens=self._windows[use])


class Seq2SeqSystem(WritingSystem):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        self.settings, family = settings, FAMILIES[start["kind"]]
        self._decoding = training_decoding(start)
        self._windows = start["windows"]
        warn_of_ignored(self._decoding, str(settings.init))
        vocabulary = run.tokenizer if family.has_own_vocabulary else str(settings.init)
        self._codec = load_codec(resolve_model(vocabulary), start["language"])
        shape = load_architecture(start["architecture"]) if family.architecture else None
        self._new_spec = functools.partial(family.spec, shape, settings.init)
        self._spec = self._new_spec(settings.dropout, settings.label_smoothing, settings.lora, settings.decoder_layers)
        self.tokenizer_fingerprint = self._codec.fingerprint
        self._chunking = chunking_of(self._codec, self._decoding)
        self.footprint = self._spec.footprint(self._decoding.encoder_positions)

    def build_model(self, resuming: bool) -> nn.Module:
        # Chunks overlap by half, so one long document would else keep the activations of twice its tokens.
        recompute = self.settings.activation_checkpointing or self._chunking is not None
        model = self._spec.network_for_training(resuming=resuming, recompute=recompute)
        model.chunking = self._chunking
        return model

    def _micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[Any]:
        return self._spec.micro_batches(pairs, budget)

    def _flops(self, source: int, target: int) -> float:
        if not self._chunking or source <= (size := self._chunking.tokens):
            return self._spec.training_flops(source, target)
        further = sum(1 for _ in self._chunking.spans(source)) - 1
        return self._spec.training_flops(size, target) + further * self._spec.training_flops(size, 0)

    def use(self) -> str:
        return transformers_use(self._decoding_of("saved"))

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        decoding = self._decoding_of("saved")
        self._codec.save(folder, decoding.encoder_positions)
        save_decoding(decoding, folder)
        self._spec.save(folder, weights)
        if storage.exists(config := storage.join(folder, "config.json")):  # An adapter has none.
            storage.write_json(config, config_with_decoding(storage.read_json(config), decoding))
