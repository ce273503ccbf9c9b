"""The task of pretraining: the model learns to write the gap sentences that are masked in its input."""

import dataclasses
import functools
import itertools
import posixpath
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from gapsum.io import storage
from gapsum.io.models.model_card import name_for_card
from gapsum.io.tensor_file import StoredTensor
from gapsum.labelled.rows import LabelledExample
from gapsum.model.architecture import Architecture
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES
from gapsum.model.language import store_language
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.resolve import resolve_model
from gapsum.model.search.beams import beam_search
from gapsum.model.spec import Network
from gapsum.runtime.progress import say
from gapsum.text.language import announce_language
from gapsum.training.distributed.world import World
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import LossTerm, ParameterGroup, RankBatch, Task, ValidationResult, sum_losses_over_ranks
from pretrain.gaps.masking import GAP_PARTS, MaskedExample
from pretrain.shards.data_order import OrderStart
from pretrain.shards.folder import ShardFolder
from pretrain.shards.stream import ExampleStream
from pretrain.training.asking import asking_of, describe_gap_marks, save_asking
from pretrain.training.labelled_rows import read_probe_rows
from pretrain.training.objective import masker_of, warn_of_waste
from pretrain.training.plan import PretrainPlan
from pretrain.training.probe import Probe, greedy_decoding
from tokenizer.ids import EOS, PAD
from tokenizer.language import has_token_for
from tokenizer.loading import load_model_tokenizer
from tokenizer.model_tokenizer import ModelTokenizer, TransformersTokenizer
from tokenizer.stock import StockTokenizer, load_tokenizer

# Each validation logs this many of the model's outputs, of at most this many tokens.
_SAMPLES, _SAMPLE_TOKENS = 2, 48
# The samples are chosen among this many examples.
_CANDIDATES = 16
_GENERATION_CONFIG = "generation_config.json"


class PretrainTask(Task):
    """Trains a model on masked examples from shards. `architecture` is None if transformers builds it."""

    def __init__(
        self,
        plan: PretrainPlan,
        folders: Sequence[ShardFolder],
        architecture: Architecture | None,
        order_start: OrderStart | None = None,
    ) -> None:
        settings = plan.settings
        self._plan, self._settings, self._folders, self._architecture = plan, settings, folders, architecture
        self._has_gaps = settings.strategy != "none"
        self._has_checked_for_waste = False
        self._probe: Probe | None = None

        self._language = settings.language or folders[0].language
        self._tokenizer = load_tokenizer(folders[0].tokenizer_folder, settings.language)
        # The language whose token a multilingual tokenizer puts into each text.
        self._token_language = settings.language
        if settings.language is None and has_token_for(self._tokenizer, self._language):
            self._token_language = self._language
            self._tokenizer = load_tokenizer(folders[0].tokenizer_folder, self._language)
        self._asking = asking_of(settings, self._tokenizer)
        self._is_decoder_only = self._asking.prompt is not None
        if self._is_decoder_only:  # It is saved with its own chat template, whichever the shards' copy has.
            self._tokenizer = load_tokenizer(str(settings.init))
        masker = masker_of(settings, self._tokenizer)
        self._marks = masker.marks
        self._gap_marks_note = describe_gap_marks(settings, masker.marks)
        self._stream = ExampleStream(
            folders, settings.weights, masker, settings.batch_size, settings.seed, settings.steps, order_start
        )
        self._example_count = sum(folder.count("train") for folder in folders)
        self._corpus_names = _distinct_names(folders)

        family = FAMILIES[architecture.family] if architecture else resolve_model(str(settings.init)).family
        self._spec = family.spec(architecture, settings.init, settings.dropout, lora=settings.lora)

        self.tokenizer_fingerprint = self._tokenizer.fingerprint
        self.footprint = self._spec.footprint(settings.input_tokens)
        self.longest = settings.input_tokens, settings.target_tokens
        self.validate_every, self.snapshots = plan.validate_every, settings.snapshots
        if self._has_gaps and settings.kept_share:  # The loss of each kind of gap is logged too.
            self.terms += tuple(LossTerm(name, weight=0) for name in GAP_PARTS)

    # Set-up

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:
        """Read the rows of `--probe`, and tokenize this rank's share of them."""
        if self._settings.probe is None:
            return
        rows = world.run_on_first_rank(lambda: read_probe_rows(self._settings))
        self._probe = world.run_on_all_ranks(lambda: self._make_probe(rows, world))

    def _make_probe(self, rows: Sequence[LabelledExample], world: World) -> Probe:
        """Return a probe that reads with the shards' vocabulary, as `summarize` will."""
        vocabulary = resolve_model(self._folders[0].tokenizer_folder)
        tokenizer: ModelTokenizer
        if self._is_decoder_only:
            tokenizer = load_model_tokenizer(resolve_model(str(self._settings.init)))
        elif isinstance(self._tokenizer, StockTokenizer):
            embedding_rows = resolve_model(str(self._settings.init)).embedding_rows
            tokenizer = TransformersTokenizer(vocabulary.folder, self._token_language, embedding_rows)
        else:
            tokenizer = load_model_tokenizer(vocabulary)
        return Probe(rows, self._settings, self._spec, tokenizer, self._marks, self._asking, self._language, world)

    def introduce(self) -> None:
        """Say which language the run takes from its shards, and what the probe scores."""
        if self._settings.language is None:
            languages = self.card_languages()
            source = "the shards" if len(languages) == 1 else f"the first of the shards in {', '.join(languages)}"
            announce_language(self._language, f"from {source}")
        if self._probe:
            say(self._probe.describe())

    # Restore

    def build_model(self, resuming: bool) -> nn.Module:
        """Return the network. Without gaps, only its encoder is trained, on the masked words."""
        model = self._spec.network_for_training(resuming=resuming, recompute=self._settings.activation_checkpointing)
        model.loss_parts = len(self.terms) - 1
        if not self._has_gaps:
            assert isinstance(model, PackedNetwork)
            model.train_encoder_only()
        return model

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Return one group with all trained parameters, and with the plan's peak learning rate and warm-up."""
        schedule = InverseSqrtSchedule(self._settings.learning_rate, self._plan.warmup_steps)
        return [ParameterGroup(dict(model.named_parameters()), schedule)]

    # Train

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        """Read and mask this rank's examples. The first batch also shows whether the settings waste the run."""
        examples = self._stream.rank_batch(step, world.rank, world.size)
        if world.is_first_rank and examples and not self._has_checked_for_waste:
            self._has_checked_for_waste = True
            warn_of_waste(self._plan.own_share, self._folders, examples)
        return self._make_batch(examples, budget, loss_parts=len(self.terms) - 1)

    def _make_batch(self, examples: Sequence[MaskedExample], budget: MicroBatchBudget, loss_parts: int) -> RankBatch:
        pairs = [example.pair for example in examples]
        predictions = sum(len(pair.masked_labels) for pair in pairs)
        if self._has_gaps:
            predictions += sum(len(pair.target) for pair in pairs)
        # Each target token has the number of the term that logs it. The 0 lets an empty batch be concatenated.
        part_numbers = np.concatenate([[0], *(pair.parts for pair in pairs)])
        tokens_by_part = [int((part_numbers == part).sum()) for part in range(1, loss_parts + 1)]
        return RankBatch(
            micro_batches=self._spec.micro_batches(pairs, budget),
            flops=sum(map(self._training_flops, pairs)),
            divisors=(predictions, *tokens_by_part),
            counts={
                "tokens": sum(len(pair.source) + len(pair.target) for pair in pairs),
                "gaps": sum(example.gaps for example in examples),
                "gaps_left_out": sum(example.gaps_left_out for example in examples),
                "cut_tokens": sum(example.cut_tokens for example in examples),
            },
        )

    def _training_flops(self, pair: TokenizedPair) -> float:
        of_masked_words = 6 * len(pair.masked_labels) * self.footprint.embedding_parameters
        if self._has_gaps or not self._architecture:
            return self._spec.training_flops(len(pair.source), len(pair.target)) + of_masked_words
        encoder = dataclasses.replace(self._architecture, decoder_layers=0)
        return encoder.training_flops(len(pair.source), 0) + of_masked_words

    def data_progress(self, step: int) -> dict[str, float]:
        return {"epoch": round(self._stream.epochs_after(step), 6)}

    # Validate

    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        """Return the loss in all, on each kind of gap and on each of several shard folders, and the probe's scores."""
        assert isinstance(model, Network)
        sizes = self._stream.validation_sizes(self._plan.validation_examples)
        bounds = [0, *itertools.accumulate(sizes)]
        by_corpus = [
            self._sum_validation_losses(model, world, budget, range(start, stop))
            for start, stop in itertools.pairwise(bounds)
        ]
        loss_sums, divisors = torch.stack(by_corpus).sum(0).tolist()
        names = ["validation_loss", *(f"validation_loss_{part}" for part in self._validated_parts)]
        totals = list(zip(names, loss_sums, divisors, strict=True))
        if len(by_corpus) > 1:
            for name, (corpus_sums, corpus_divisors) in zip(self._corpus_names, by_corpus, strict=True):
                totals.append((f"validation_loss/{name}", corpus_sums[0].item(), corpus_divisors[0].item()))
        scores = {name: loss_sum / divisor for name, loss_sum, divisor in totals if divisor}
        if self._probe:
            scores |= self._probe.score(model, budget)

        shows_samples = world.is_first_rank and self._plan.validation_examples > 0 and self._has_gaps
        samples = world.run_on_all_ranks(lambda: self._write_samples(model, bounds[-1]) if shows_samples else [])
        return ValidationResult(scores, samples)

    @property
    def _validated_parts(self) -> Sequence[str]:
        """Return the kinds of gap whose loss validation reports. It does so under any kept share, to compare runs."""
        return GAP_PARTS if self._has_gaps else ()

    def _sum_validation_losses(
        self, model: Network, world: World, budget: MicroBatchBudget, indexes: range
    ) -> torch.Tensor:
        """Return the loss sums and their divisors over these validation examples, which the ranks share."""
        share = world.share(len(indexes))
        rank_indexes = indexes[share.start : share.stop]
        examples = world.run_on_all_ranks(lambda: self._stream.validation(self._plan.validation_examples, rank_indexes))
        training_parts, model.loss_parts = model.loss_parts, len(self._validated_parts)
        sums = sum_losses_over_ranks(model, self._make_batch(examples, budget, model.loss_parts), world)
        model.loss_parts = training_parts
        return sums

    @functools.cached_property
    def _sample_stream(self) -> ExampleStream:
        """Return a stream whose gaps all leave the input, since a kept gap shows only that the model can copy."""
        settings = self._settings
        if settings.kept_share in (0, 1):  # With 1 the model has never seen a removed gap.
            return self._stream
        masker = masker_of(dataclasses.replace(settings, kept_share=0.0), self._tokenizer)
        return ExampleStream(self._folders, settings.weights, masker, settings.batch_size, settings.seed)

    def _write_samples(self, model: Network, validation_count: int) -> list[dict[str, str]]:
        """Return a few inputs with their removed gaps and the model's greedy outputs, for the log."""
        stream = self._sample_stream
        if validation_count:
            examples = stream.validation(self._plan.validation_examples, range(min(_CANDIDATES, validation_count)))
        else:
            examples = stream.training(1, range(min(_CANDIDATES, self._settings.batch_size)))
        # An input that is shorter than its gaps comes last, since it may be no more than a gap mark.
        candidates = (example.pair for example in examples)
        pairs = sorted(candidates, key=lambda pair: len(pair.source) < len(pair.target))[:_SAMPLES]
        greedy = greedy_decoding(self._spec, self._marks, pairs[0], min(_SAMPLE_TOKENS, self._settings.target_tokens))
        outputs = beam_search(model.steps([pair.source for pair in pairs]), len(pairs), greedy)
        decode = self._tokenizer.decode
        # A chat template would fill the line that the log has for an input.
        template = self._marks.source
        text = slice(len(template.before), -len(template.after) or None) if self._is_decoder_only else slice(None)
        return [
            {
                "input": decode(pair.source[text].tolist(), keep_masks=True),
                "target": decode(pair.target.tolist()),
                "output": decode(output),
            }
            for pair, output in zip(pairs, outputs, strict=True)
        ]

    # Finish

    def card_sections(self) -> dict[str, str]:
        """Return the sections on the shards and the objective, and on the model's use."""
        corpora = ", ".join(map(name_for_card, self._corpus_names))
        objective = f"gaps chosen by `{self._settings.strategy}`" if self._has_gaps else "masked words"
        auto_class = "AutoModelForCausalLM" if self._is_decoder_only else "AutoModelForSeq2SeqLM"
        prompt_note = " The prompt that it has learnt is in `decoding.json`." if self._is_decoder_only else ""
        return {
            "Data": f"{self._example_count:,} unlabelled examples in the shards {corpora}, with {objective}.",
            "Use": "It has learnt to fill gaps, and was not scored. Give it to `gapsum finetune --init`, or open it "
            f"with transformers' `{auto_class}` and `AutoTokenizer`.{prompt_note}{self._gap_marks_note}",
        }

    def card_languages(self) -> list[str]:
        """Return the run's language, and then those of any shards that differ from the first."""
        others = (folder.language for folder in self._folders if folder.language != self._folders[0].language)
        return list(dict.fromkeys([self._language, *others]))

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        """Write the tokenizer, a generation config and the weights, as a folder that transformers loads."""
        architecture = self._architecture
        self._tokenizer.save(folder, max_length=architecture.positions if architecture else None)
        if architecture:
            generation_config = {
                "decoder_start_token_id": architecture.start_token,
                "pad_token_id": PAD,
                "eos_token_id": EOS,
                "max_length": self._settings.target_tokens,
            }
            storage.write_json(storage.join(folder, _GENERATION_CONFIG), generation_config)
        else:
            inherited = storage.join(resolve_model(str(self._settings.init)).folder, _GENERATION_CONFIG)
            if storage.exists(inherited):
                storage.copy_file(inherited, storage.join(folder, _GENERATION_CONFIG))
        save_asking(self._asking, folder)
        store_language(folder, self._language)
        self._spec.save(folder, weights)


def _distinct_names(folders: Sequence[ShardFolder]) -> list[str]:
    """Return the folders' names. A name that several have gets the folder's number appended."""
    names = [posixpath.basename(folder.path) for folder in folders]
    return [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
