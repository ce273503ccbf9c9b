"""The task of a model of any family, and what it shares with BERTSUM's abstractors, which also write summaries."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from finetune.data.dataset import LabelledExample
from finetune.models.decoding import save_decoding, warn_of_ignored_settings
from finetune.models.generation import generate_summaries, resolve_chunking
from finetune.models.generation_config import config_with_decoding
from finetune.models.long_documents import LongDocuments
from finetune.models.model_card import transformers_usage_section
from finetune.models.summary import Summary
from finetune.training.plan import RunPlan
from finetune.training.splits import Splits
from finetune.training.start import ModelStart
from finetune.training.tasks.base import FinetuneTask
from gapsum.io import storage
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES
from gapsum.model.resolve import resolve_model
from gapsum.model.search.decoding import Decoding
from gapsum.model.spec import Network
from gapsum.training.run import RunFolder
from gapsum.training.task import RankBatch
from tokenizer.loading import load_model_tokenizer
from tokenizer.model_tokenizer import ModelTokenizer


class GenerativeTask(FinetuneTask):
    """Trains a model that writes its summaries token by token, with cross-entropy on the references."""

    tokenizer: ModelTokenizer

    @abstractmethod
    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[Any]:
        """Group the pairs into micro-batches that fit the budget."""

    @abstractmethod
    def training_flops(self, source_tokens: int, target_tokens: int) -> float:
        """Return the FLOPs of training on one example of these lengths."""

    def make_batch(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        """Tokenize each document and its first reference. The loss is divided by the number of target tokens."""
        tokenizer, decoding = self.tokenizer, self.decoding
        sources = [tokenizer.encode_document(example.document, decoding) for example in examples]
        targets = [tokenizer.encode_target(example.references[0], decoding.target_tokens) for example in examples]
        pairs = [
            TokenizedPair(np.array(source.ids), np.array(target.ids))
            for source, target in zip(sources, targets, strict=True)
        ]
        return RankBatch(
            micro_batches=self.micro_batches(pairs, budget),
            divisors=(sum(len(target.ids) for target in targets),),
            counts={
                "tokens": sum(len(text.ids) for text in sources + targets),
                "cut_inputs": sum(source.cut for source in sources),
                "cut_targets": sum(target.cut for target in targets),
            },
            flops=sum(self.training_flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def count_unknown(self, examples: Sequence[LabelledExample]) -> int:
        tokenizer, limit = self.tokenizer, self.decoding.target_tokens
        return sum(
            tokenizer.unknown in tokenizer.encode_target(example.references[0], limit).ids for example in examples
        )

    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        """Generate the summaries. A document beyond the test's window is cut, or shortened to selected sentences."""
        assert isinstance(model, Network)
        decoding = dataclasses.replace(self.decoding, input_tokens=self.start.test_window)
        long_documents: LongDocuments = "cut" if self.settings.cut else "select"
        return generate_summaries(model, self.tokenizer, decoding, documents, long_documents=long_documents)


class Seq2SeqTask(GenerativeTask):
    """Fine-tunes an encoder-decoder, such as PEGASUS or T5, or a decoder-only model, with or without LoRA."""

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        super().__init__(plan, start, splits, run)
        settings = plan.settings
        warn_of_ignored_settings(self.decoding, str(settings.init))
        self.family = FAMILIES[start.family]
        vocabulary = run.tokenizer if self.family.has_own_vocabulary else str(settings.init)
        self.tokenizer = load_model_tokenizer(resolve_model(vocabulary), start.language)
        self.spec = self.family.spec(
            start.architecture,
            settings.init,
            settings.dropout,
            settings.label_smoothing,
            settings.lora,
            plan.model.decoder_layers,
        )
        self.chunking = resolve_chunking(self.tokenizer, self.decoding)
        self.tokenizer_fingerprint = self.tokenizer.fingerprint
        self.footprint = self.spec.footprint(self.decoding.encoder_positions)

    def build_model(self, resuming: bool) -> nn.Module:
        """Return the network, which computes its own loss. With `--lora`, the spec adds the adapters."""
        # Chunks overlap by half, so a long document would otherwise keep the activations of twice its tokens.
        recompute = self.settings.activation_checkpointing or self.chunking is not None
        model = self.spec.network_for_training(resuming=resuming, recompute=recompute)
        model.chunking = self.chunking
        return model

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[Any]:
        return self.spec.micro_batches(pairs, budget)

    def training_flops(self, source_tokens: int, target_tokens: int) -> float:
        """Return the FLOPs of one example, in which each further chunk of a long input costs one more encoder pass."""
        chunking = self.chunking
        if not chunking or source_tokens <= chunking.tokens:
            return self.spec.training_flops(source_tokens, target_tokens)
        further_chunks = sum(1 for _ in chunking.spans(source_tokens)) - 1
        of_first_chunk = self.spec.training_flops(chunking.tokens, target_tokens)
        return of_first_chunk + further_chunks * self.spec.training_flops(chunking.tokens, 0)

    def usage_section(self) -> str:
        return transformers_usage_section(self._saved_decoding(), self.tokenizer)

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """Write the tokenizer, the decoding settings and the weights, as a folder that transformers loads."""
        decoding = self._saved_decoding()
        self.tokenizer.save(folder, decoding.encoder_positions)
        save_decoding(decoding, folder)
        self.spec.save(folder, weights)
        config_path = storage.join(folder, "config.json")
        if storage.exists(config_path):  # An adapter has none.
            storage.write_json(config_path, config_with_decoding(storage.read_json(config_path), decoding))

    def _saved_decoding(self) -> Decoding:
        return dataclasses.replace(self.decoding, input_tokens=self.start.saved_window)
