"""Gap-sentence generation as a task of the training loop."""

import dataclasses
import itertools
import posixpath
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import nn

from gapsum.io import storage
from gapsum.io.model_card import shown_name
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.architecture import Architecture
from gapsum.model.batches.budget import UNLIMITED, MicroBatchBudget
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.family import FAMILIES, STOCK
from gapsum.model.packed.network import PackedNetwork
from gapsum.model.resolve import resolve_model
from gapsum.model.search.beams import best_outputs
from gapsum.model.search.decoding import Decoding
from gapsum.model.spec import Network
from gapsum.runtime.progress import warn
from gapsum.training.distributed.world import World
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.run import RunFolder
from gapsum.training.task import LossTerm, ParameterGroup, RankBatch, Task, ValidationResult, sum_losses_over_ranks
from pretrain.gaps.masking import GAP_PARTS, Masked
from pretrain.shards.folder import ShardFolder
from pretrain.shards.stream import Stream
from pretrain.training.doubts import doubts
from pretrain.training.settings import PretrainSettings, masker_of
from tokenizer.ids import EOS, PAD
from tokenizer.stock import load_tokenizer

_SAMPLES, _SAMPLE_TOKENS = 2, 48
_GENERATION = "generation_config.json"


class PretrainTask(Task):
    def __init__(
        self, settings: PretrainSettings, folders: Sequence[ShardFolder], shape: Architecture | None, run: RunFolder
    ) -> None:
        self._settings, self._folders, self._shape = settings, folders, shape
        self._tokenizer = load_tokenizer(folders[0].tokenizer_folder, folders[0].language)
        masker = masker_of(settings, self._tokenizer)
        self._end_token = masker.marks.target.after[0]
        self._stream = Stream(folders, settings.weights, masker, settings.batch_size, settings.seed, settings.steps)
        self._warmup = run.derived("warmup_steps", self._fitting_warmup)
        asked = settings.validation_examples
        self._validation_examples = min(8 * settings.batch_size, 8192) if asked is None else asked
        self.validate_every = settings.validate_every or min(max(settings.steps // 5, 50), 2000)
        self.tokenizer_fingerprint = self._tokenizer.fingerprint
        self.snapshots, self._has_gaps = settings.snapshots, settings.strategy != "none"
        self.longest = settings.input_tokens, settings.target_tokens
        family = FAMILIES[shape.family] if shape else STOCK
        self._spec = family.spec(shape, settings.init, settings.dropout, lora=settings.lora)
        if self._has_gaps and settings.kept_share:
            self.terms += tuple(LossTerm(name, weight=0) for name in GAP_PARTS)
        self._examples = sum(folder.count("train") for folder in folders)
        names = [posixpath.basename(folder.path) for folder in folders]
        self._corpora = [name if names.count(name) == 1 else f"{name}-{n}" for n, name in enumerate(names, 1)]
        self.footprint, self._has_warned = self._spec.footprint(settings.input_tokens), False

    def _fitting_warmup(self) -> int:
        """The paper has none. AdamW and Muon need one, and so do trained weights that meet a fresh optimizer."""
        settings = self._settings
        if settings.warmup_steps is not None:
            return settings.warmup_steps
        return min(settings.steps // 10, 2000) if settings.optimizer != "adafactor" or settings.init else 0

    def data_progress(self, step: int) -> dict[str, float]:
        return {"epoch": round(step * self._settings.batch_size / self._examples, 6)}

    def build_model(self, resuming: bool) -> nn.Module:
        model = self._spec.network_for_training(resuming=resuming, recompute=self._settings.activation_checkpointing)
        model.loss_parts = len(self.terms) - 1
        if not self._has_gaps:
            assert isinstance(model, PackedNetwork)
            model.train_encoder_only()
        return model

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return [
            ParameterGroup(
                dict(model.named_parameters()), InverseSqrtSchedule(self._settings.learning_rate, self._warmup)
            )
        ]

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        examples = self._stream.of_rank(step, world.rank, world.size)
        if world.is_first_rank and examples and not self._has_warned:
            self._has_warned = True
            for doubt in doubts(self._settings, self._folders, examples):
                warn(doubt)
        return self._work_of(examples, budget)

    def _work_of(self, examples: Sequence[Masked], budget: MicroBatchBudget) -> RankBatch:
        pairs = [example.pair for example in examples]
        predictions = sum(self._has_gaps * len(pair.target) + len(pair.masked_labels) for pair in pairs)
        parts = np.concatenate([[0], *(pair.parts for pair in pairs)])
        return RankBatch(
            micro_batches=self._spec.micro_batches(pairs, budget),
            flops=sum(map(self._flops, pairs)),
            divisors=(predictions, *(int((parts == part).sum()) for part in range(1, len(self.terms)))),
            counts={
                "tokens": sum(len(pair.source) + len(pair.target) for pair in pairs),
                "gaps": sum(example.gaps for example in examples),
                "gaps_left_out": sum(example.gaps_left_out for example in examples),
                "cut_tokens": sum(example.cut_tokens for example in examples),
            },
        )

    def _flops(self, pair: TokenizedPair) -> float:
        masked_words = 6 * len(pair.masked_labels) * self.footprint.embedding_parameters
        if self._has_gaps or not self._shape:
            return self._spec.training_flops(len(pair.source), len(pair.target)) + masked_words
        return dataclasses.replace(self._shape, decoder_layers=0).training_flops(len(pair.source), 0) + masked_words

    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        most = self._validation_examples
        ends = [0, *itertools.accumulate(self._stream.validation_sizes(most))]
        by_corpus = [self._validated(model, world, budget, range(*own)) for own in itertools.pairwise(ends)]
        sums, divisors = torch.stack(by_corpus).sum(0).tolist()
        names = ["validation_loss", *(f"validation_loss_{term.name}" for term in self.terms[1:])]
        found = list(zip(names, sums, divisors, strict=True))
        if len(by_corpus) > 1:
            for name, (own_sums, own_divisors) in zip(self._corpora, by_corpus, strict=True):
                found.append((f"validation_loss/{name}", own_sums[0].item(), own_divisors[0].item()))
        shown = world.is_first_rank and most and self._has_gaps
        samples = world.run_on_all_ranks(lambda: self._samples(model, ends[-1]) if shown else [])
        return ValidationResult({name: total / divisor for name, total, divisor in found if divisor}, samples)

    def _validated(self, model: nn.Module, world: World, budget: MicroBatchBudget, places: range) -> torch.Tensor:
        share = world.share(len(places))
        own = places[share.start : share.stop]
        examples = world.run_on_all_ranks(lambda: self._stream.validation(self._validation_examples, own))
        return sum_losses_over_ranks(model, self._work_of(examples, budget), world)

    def _samples(self, model: nn.Module, validation_count: int) -> list[dict[str, str]]:
        assert isinstance(model, Network)
        if validation_count:
            examples = self._stream.validation(self._validation_examples, range(min(_SAMPLES, validation_count)))
        else:
            examples = self._stream.training(1, range(min(_SAMPLES, self._settings.batch_size)))
        pairs = [example.pair for example in examples]
        steps = model.steps([pair.source for pair in pairs])
        most = min(_SAMPLE_TOKENS, self._settings.target_tokens)
        start = int(self._spec.micro_batches(pairs, UNLIMITED)[0].target.tokens[0])
        greedy = Decoding(start_token=start, end_tokens=(self._end_token,), target_tokens=most)
        outputs = best_outputs(steps, len(pairs), greedy)
        decode = self._tokenizer.decode
        return [
            {
                "input": decode(pair.source.tolist(), keep_masks=True),
                "target": decode(pair.target.tolist()),
                "output": decode(output),
            }
            for pair, output in zip(pairs, outputs, strict=True)
        ]

    def card_sections(self) -> dict[str, str]:
        settings, corpora = self._settings, ", ".join(map(shown_name, self._corpora))
        objective = f"gaps chosen by `{settings.strategy}`" if self._has_gaps else "masked words"
        return {
            "Data": f"{self._examples:,} unlabelled examples in the shards {corpora}, with {objective}.",
            "Use": "It has learnt to fill gaps, and was not scored. Give it to `gapsum finetune --init`, or open it "
            "with transformers' `AutoModelForSeq2SeqLM` and `AutoTokenizer`.",
        }

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        self._tokenizer.save(folder, max_length=self._shape.positions if self._shape else None)
        if self._shape:
            generation = {"decoder_start_token_id": self._shape.start_token, "pad_token_id": PAD, "eos_token_id": EOS}
            generation["max_length"] = self._settings.target_tokens
            storage.write_json(storage.join(folder, _GENERATION), generation)
        else:
            inherited = storage.join(resolve_model(str(self._settings.init)).folder, _GENERATION)
            if storage.exists(inherited):
                storage.copy_file(inherited, storage.join(folder, _GENERATION))
        self._spec.save(folder, weights)
