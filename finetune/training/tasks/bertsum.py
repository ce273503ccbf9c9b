"""The tasks of BERTSUM's extractive and abstractive models."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from finetune.data.dataset import LabelledExample
from finetune.models.bertsum.design import BertsumDesign
from finetune.models.bertsum.encoder import SentenceEncoder, build_encoder_config
from finetune.models.bertsum.extraction import extract_summaries
from finetune.models.bertsum.networks import Abstractor, Extractor, load_bertsum_weights, save_bertsum
from finetune.models.bertsum.presets import has_pretrained_encoder
from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.models.decoding import save_decoding
from finetune.models.summary import Summary
from finetune.training.plan import RunPlan
from finetune.training.splits import Splits
from finetune.training.start import ModelStart
from finetune.training.tasks.base import FinetuneTask
from finetune.training.tasks.oracle_labels import OracleLabels
from finetune.training.tasks.seq2seq import GenerativeTask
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


class _BertsumTask(FinetuneTask):
    """What both kinds of BERTSUM share: an encoder like BERT that reads a document sentence by sentence."""

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        super().__init__(plan, start, splits, run)
        assert start.design is not None
        self.design = start.design
        self.bertsum_tokenizer = BertsumTokenizer(resolve_model(run.tokenizer).folder, self.decoding.language)
        self.tokenizer_fingerprint = self.bertsum_tokenizer.fingerprint
        self._encoder_config = build_encoder_config(start.encoder, self.design.positions, self.settings.dropout)
        # The saved config keeps its own dropout rates. Otherwise a model that was trained without dropout would seem
        # to have none to set.
        self._saved_encoder_config = build_encoder_config(start.encoder, self.design.positions)

        with torch.device("meta"):
            model = self._network(self._new_encoder())
        self.footprint = self._footprint(model)
        output_parameters = 0 if self.design.extracts else self.footprint.embedding_parameters
        self._flops_per_source_token, self._flops_per_target_token = estimate_flops_per_token(
            model, model.encoder, output_parameters
        )

    @abstractmethod
    def _network(self, encoder: SentenceEncoder) -> Extractor | Abstractor:
        """Return the whole model around the encoder, with random weights for its own parts."""

    def _new_encoder(self) -> SentenceEncoder:
        return SentenceEncoder(self._encoder_config, self.design, self.bertsum_tokenizer.cls)

    def _footprint(self, model: nn.Module) -> MemoryFootprint:
        config = self._encoder_config
        decoder_blocks = 0 if self.design.extracts else self.design.layers // 2
        return MemoryFootprint(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            embedding_parameters=config.vocab_size * config.hidden_size,
            blocks=config.num_hidden_layers + decoder_blocks,
            hidden=config.hidden_size,
            activations_per_block=24 * config.hidden_size,
            attention_weights=3 * config.num_attention_heads * self.decoding.input_tokens,
        )

    def build_model(self, resuming: bool) -> nn.Module:
        """Return the network, with the weights of --init if its encoder is pretrained and the run is not resuming."""
        encoder = self._new_encoder()
        model = self._network(encoder)
        if has_pretrained_encoder(self.plan.model.system) and not resuming:
            self._load_init(model)
        if self.settings.activation_checkpointing:
            enable_checkpointing(model)
            if encoder.model.supports_gradient_checkpointing:
                encoder.model.gradient_checkpointing_enable({"use_reentrant": False})
        hold_frozen_weights_as_buffers(model)  # RoFormer's sinusoids are such weights.
        return model

    def _load_init(self, model: Extractor | Abstractor) -> None:
        """Load the encoder from --init, and the other parts too if that is a BERTSUM of the same kind."""
        init = resolve_model(str(self.settings.init))
        model.encoder.load_pretrained_weights(init.folder_with_weights)
        model.encoder.require_usable(self.design.positions, init.name)
        earlier_design = BertsumDesign.of_model(init)
        if earlier_design and earlier_design.extracts == self.design.extracts:
            load_bertsum_weights(init.folder_with_weights, model, with_encoder=False)
        elif isinstance(model, Abstractor):
            model.copy_encoder_embedding()

    def micro_batches(self, pairs: Sequence[TokenizedPair], budget: MicroBatchBudget) -> list[PackedBatch]:
        """Group the pairs by length, since the encoder pads them."""
        return [PackedBatch.of(group, self.bertsum_tokenizer.cls) for group in padded_groups(pairs, budget.tokens)]

    def training_flops(self, source_tokens: int, target_tokens: int) -> float:
        """Return the FLOPs of training on one example of these lengths."""
        return self._flops_per_source_token * source_tokens + self._flops_per_target_token * target_tokens

    def filler(self) -> PackedBatch:
        """Return a micro-batch of one empty sentence, whose label the loss ignores."""
        empty_sentence = np.array([self.bertsum_tokenizer.cls, self.bertsum_tokenizer.sep])
        batch = PackedBatch.of([TokenizedPair(empty_sentence, empty_sentence[:1])])
        return dataclasses.replace(batch, labels=torch.tensor([IGNORE_INDEX]))

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """Write the tokenizer, the decoding settings and the weights, in gapsum's layout for BERTSUM."""
        self.bertsum_tokenizer.save(folder, self.decoding.input_tokens)
        save_decoding(self.decoding, folder)
        save_bertsum(folder, weights, self._saved_encoder_config, self.design)


class ExtractiveBertsumTask(_BertsumTask):
    """Trains a model to choose the sentences that the ROUGE oracle chooses."""

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        super().__init__(plan, start, splits, run)
        self._labels = OracleLabels(splits.dataset.folder, self.decoding.sentences, self.decoding.language)

    def _network(self, encoder: SentenceEncoder) -> Extractor:
        return Extractor(encoder, self.design, self.settings.dropout)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Return one group, with the paper's schedule, which decays from the end of the warm-up."""
        schedule = _papers_schedule(self.settings.learning_rate, self.plan.warmup_steps)
        return [ParameterGroup(dict(model.named_parameters()), schedule)]

    def make_batch(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        """Return a batch whose targets have a label for each sentence that fits: 1 if the oracle chooses it."""
        tokenizer = self.bertsum_tokenizer
        pairs, cut_inputs = [], 0
        for example in examples:
            sentences = tokenizer.sentences(example.document)
            source = tokenizer.encode_sentences(sentences, self.decoding.input_tokens)
            sentence_numbers = np.arange(source.ids.count(tokenizer.cls))
            labels = np.isin(sentence_numbers, self._labels.of(example, sentences)).astype(int)
            pairs.append(TokenizedPair(np.array(source.ids), labels))
            cut_inputs += source.cut
        return RankBatch(
            micro_batches=self.micro_batches(pairs, budget),
            divisors=(sum(len(pair.target) for pair in pairs),),
            counts={"tokens": sum(len(pair.source) for pair in pairs), "cut_inputs": cut_inputs, "cut_targets": 0},
            flops=sum(self.training_flops(len(pair.source), len(pair.target)) for pair in pairs),
        )

    def count_cut(self, examples: Sequence[LabelledExample]) -> tuple[int, int]:
        """Count without making a batch, which would search for the oracle's sentences."""
        sources = (
            self.bertsum_tokenizer.encode_source(example.document, self.decoding.input_tokens) for example in examples
        )
        return sum(source.cut for source in sources), 0

    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        assert isinstance(model, Extractor)
        return extract_summaries(model, self.bertsum_tokenizer, self.decoding, documents, cut=self.settings.cut)

    def oracle(self, example: LabelledExample) -> Summary:
        sentences = self.bertsum_tokenizer.sentences(example.document)
        chosen = self._labels.of(example, sentences)
        return Summary("\n".join(sentences[number] for number in chosen), extra_fields={"selected": chosen})


class AbstractiveBertsumTask(_BertsumTask, GenerativeTask):
    """Trains a new decoder on top of the encoder, each with its own learning rate and warm-up."""

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        super().__init__(plan, start, splits, run)
        self.tokenizer = self.bertsum_tokenizer

    def _network(self, encoder: SentenceEncoder) -> Abstractor:
        settings = self.settings
        return Abstractor(encoder, self.design, self.decoding.target_tokens, settings.dropout, settings.label_smoothing)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Return two groups. Adam keeps its moments by weight, so they equal the paper's two optimizers."""
        plan, parameters = self.plan, dict(model.named_parameters())
        assert plan.decoder_learning_rate is not None and plan.decoder_warmup_steps is not None
        encoder = {name: parameter for name, parameter in parameters.items() if name.startswith("encoder.")}
        decoder = {name: parameter for name, parameter in parameters.items() if name not in encoder}
        return [
            ParameterGroup(encoder, _papers_schedule(self.settings.learning_rate, plan.warmup_steps)),
            ParameterGroup(decoder, _papers_schedule(plan.decoder_learning_rate, plan.decoder_warmup_steps), "decoder"),
        ]


def _papers_schedule(peak: float, warmup_steps: int) -> InverseSqrtSchedule:
    """Return the paper's r * min(step^-0.5, step * warmup^-1.5), with peak = r / √warmup, if there is a warm-up."""
    if not warmup_steps:
        return InverseSqrtSchedule(peak)
    return InverseSqrtSchedule(peak, warmup_steps, decay_from=warmup_steps)
