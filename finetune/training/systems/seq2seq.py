"""Encoder-decoders to fine-tune: PEGASUS on packed batches, and any other of transformers' on padded ones."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from finetune.data.dataset import Dataset, Labelled
from finetune.decoding.codec import Codec, load_codec
from finetune.decoding.settings import Decoding
from finetune.decoding.writer import Summary, write_summaries
from finetune.training.settings import FinetuneSettings
from finetune.training.start import tokenizer_folder
from finetune.training.systems.base import System
from gapsum.io.model_source import local_folder, read_config
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.memory import Footprint
from gapsum.model.packing import PackedBatch, packed_batches
from gapsum.model.pair import Pair
from gapsum.model.pegasus.architecture import Architecture
from gapsum.model.pegasus.blocks import recompute_blocks
from gapsum.model.pegasus.spec import pegasus_to_train, save_model, save_pegasus
from gapsum.model.static_shape import Budget
from gapsum.model.stock.padded import PaddedBatch, PaddedModel, dropout_options, flops_by_token, padded_groups
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder
from gapsum.training.task import Work


class Seq2Seq(System):
    _codec: Codec
    _decoding: Decoding

    def _open(self, settings: FinetuneSettings, start: Mapping[str, Any], folder: str) -> None:
        self.settings = settings
        self._decoding = Decoding(**start["decoding"])
        if ignored := self._decoding.ignored:
            warn(f"gapsum does not follow these generation settings of {settings.init}: {', '.join(ignored)}.")
        self._codec = load_codec(folder)
        self.tokenizer_fingerprint = self._codec.fingerprint

    @abstractmethod
    def _micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[Any]: ...

    def work(self, examples: Sequence[Labelled], budget: Budget) -> Work:
        codec, limits = self._codec, self._decoding
        sources = [codec.source(example.document, limits.input_tokens, limits.prefix) for example in examples]
        targets = [codec.target(example.references[0], limits.target_tokens) for example in examples]
        pairs = [Pair(np.array(s.ids), np.array(t.ids)) for s, t in zip(sources, targets, strict=True)]
        return Work(
            micro_batches=self._micro_batches(pairs, budget),
            divisors=(sum(len(target.ids) for target in targets),),
            counts={
                "tokens": sum(len(side.ids) for side in sources + targets),
                "cut_inputs": sum(source.cut for source in sources),
                "cut_targets": sum(target.cut for target in targets),
            },
            flops=sum(self._flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        writer = model.model if isinstance(model, PaddedModel) else model
        return write_summaries(writer, self._codec, self._decoding, documents)

    def _export_text_handling(self, folder: str) -> None:
        self._codec.save(folder, self._decoding.input_tokens)
        self._decoding.save(folder)


class PegasusSystem(Seq2Seq):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        self._open(settings, start, local_folder(tokenizer_folder(run), weights=False))
        self._shape = Architecture(**start["architecture"])
        self.footprint = Footprint.of_pegasus(self._shape)

    def build_model(self, resuming: bool) -> nn.Module:
        settings = self.settings
        model = pegasus_to_train(self._shape, settings.init, resuming, settings.dropout, settings.label_smoothing)
        if settings.activation_checkpointing:
            recompute_blocks(model)
        return model

    def _micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PackedBatch]:
        return packed_batches(pairs, budget, self._shape.start_token)

    def _flops(self, source: int, target: int) -> float:
        return self._shape.training_flops(source, target)

    def filler(self) -> PackedBatch:
        return PackedBatch.filler()

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        self._export_text_handling(folder)
        save_pegasus(folder, weights, self._shape, self.settings.dropout)


class TransformersSystem(Seq2Seq):
    def __init__(self, settings: FinetuneSettings, start: Mapping[str, Any], run: RunFolder, dataset: Dataset) -> None:
        assert settings.init is not None
        folder = local_folder(settings.init, weights=True)
        self._open(settings, start, folder)
        config = read_config(folder, settings.init)
        self._model = PaddedModel.load(folder, config, settings.dropout, settings.label_smoothing)
        # With its own dropout rates, or a model trained without dropout would seem to have none to set.
        own_rates = {name: config[name] for name in dropout_options(config, 0.0)}
        self._config = json.loads(self._model.model.config.to_json_string()) | own_rates
        self.footprint = self._model.footprint(self._decoding.input_tokens)
        self._flops_by_token = flops_by_token(self._model, self._model.model.get_encoder())

    def build_model(self, resuming: bool) -> nn.Module:
        if self.settings.activation_checkpointing:
            self._model.model.gradient_checkpointing_enable({"use_reentrant": False})
        return self._model

    def _micro_batches(self, pairs: Sequence[Pair], budget: Budget) -> list[PaddedBatch]:
        return [PaddedBatch.of(group, self._model.pad_token) for group in padded_groups(pairs, budget.tokens)]

    def filler(self) -> PaddedBatch:
        return PaddedBatch.filler(self._model.pad_token)

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        self._export_text_handling(folder)
        save_model(folder, {name.removeprefix("model."): tensor for name, tensor in weights.items()}, self._config)
