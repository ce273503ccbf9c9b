"""What all tasks on labelled examples share: the batches' order, validation, the test and the model card."""

import dataclasses
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import nn

from finetune.data.dataset import LabelledExample
from finetune.evaluation.scoring import ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.models.decoding import describe_decoding
from finetune.models.model_card import USAGE_TITLE
from finetune.models.summary import Summary
from finetune.training.parts import DistributedParts
from finetune.training.plan import RunPlan
from finetune.training.score_text import data_and_score_sections
from finetune.training.splits import Splits
from finetune.training.start import ModelStart
from finetune.training.testing import Tester
from gapsum.io import storage
from gapsum.model.batches.budget import UNLIMITED, MicroBatchBudget
from gapsum.model.resolve import ModelKind
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.text.rouge import rouge_f1
from gapsum.training.distributed.world import World
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.run import RunFolder
from gapsum.training.task import ParameterGroup, RankBatch, Task, ValidationResult, sum_losses_over_ranks
from tokenizer.spelling import UNKNOWN_MARK

# --select-by rouge takes the mean of these.
_SELECTING_SCORES = ("rouge1", "rouge2", "rougeL")
# In a larger split, cut examples are counted in a sample of this size.
_MAX_COUNTED_EXAMPLES = 20_000
_COUNTED_AT_ONCE = 256


class FinetuneTask(Task):
    """Trains a model on labelled examples.

    A subclass sets `tokenizer_fingerprint` and `footprint`, and writes `build_model`, `make_batch`, `predict` and
    `export`.
    """

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        self.plan, self.start, self.splits, self.run = plan, start, splits, run
        self.settings, self.decoding = plan.settings, start.decoding
        self.longest = self.decoding.input_tokens, self.decoding.target_tokens
        self.validate_every = plan.validate_every
        self.keep_best, self.patience = self.settings.best_checkpoints, self.settings.patience

    # What each kind of model does in its own way

    @abstractmethod
    def make_batch(self, examples: Sequence[LabelledExample], budget: MicroBatchBudget) -> RankBatch:
        """Tokenize the examples into micro-batches. The counts are `tokens`, `cut_inputs` and `cut_targets`."""

    @abstractmethod
    def predict(self, model: nn.Module, documents: Iterable[str]) -> Iterator[Summary]:
        """Yield the model's summary of each document."""

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        """Return one group with all parameters, and with the plan's peak learning rate and warm-up.

        With LoRA these are only the adapters, because the model holds its frozen weights as buffers.
        """
        schedule = InverseSqrtSchedule(self.settings.learning_rate, self.plan.warmup_steps)
        return [ParameterGroup(dict(model.named_parameters()), schedule)]

    def count_cut(self, examples: Sequence[LabelledExample]) -> tuple[int, int]:
        """Return how many inputs and how many targets are over their limits."""
        counts = self.make_batch(examples, UNLIMITED).counts
        return counts["cut_inputs"], counts["cut_targets"]

    def count_unknown(self, examples: Sequence[LabelledExample]) -> int:
        """Return how many targets hold a character that the vocabulary lacks."""
        return 0

    def oracle(self, example: LabelledExample) -> Summary | None:
        """Return the sentences that an extractor is trained to choose, and None for any other model."""
        return None

    def usage_section(self) -> str:
        """Return the section of the model card that shows how to use the model."""
        return "`gapsum summarize FOLDER FILE`. transformers has no class for this system."

    # Set-up

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:
        """Check that the fact checker can read the data, and apply `--clean-references`."""
        if self.plan.checker and not self.run.has_begun:  # Once it has begun, the run is bound to this checker.
            checker = Checker(self.plan.checker, "cpu", self.decoding.language)
            sample = ((example.document, example.references[0]) for example in self.splits.sample())
            world.run_on_first_rank(lambda: checker.require_readable(sample))
        if self.settings.clean_references and self.settings.steps:
            self._leave_out_unsupported(DistributedParts(world, self.run.path, stop_requested))

    def make_checker(self, world: World) -> Checker:
        """Return the run's fact checker, on this rank's device."""
        return Checker(self.plan.checker, str(world.device), self.decoding.language)

    def _leave_out_unsupported(self, parts: DistributedParts) -> None:
        """Drop the training examples whose document does not support the reference, which teach a model to invent.

        The scores are stored, so that every start leaves out the same examples.
        """
        splits, checker = self.splits, self.make_checker(parts.world)
        splits.restore_training_examples()  # After running out of memory, a run starts again in the same process.
        key = splits.key_of_training(checker.name, checker.language)
        folder = storage.join(self.run.path, "reference_support", key)
        check_part = functools.partial(self._check_references, checker)
        supports = list(parts.items(folder, splits.size("train"), check_part, "Checking references", "references"))

        min_support = self.settings.min_support
        kept = [index for index, support in enumerate(supports) if support is None or support >= min_support]
        parts.world.run_on_first_rank(lambda: self._report_left_out(supports, kept, checker))
        splits.keep_for_training(kept)
        dataset = self.run.dataset
        assert dataset is not None, "A fine-tuning run records its data set before it trains."
        self.run.record_dataset(dataclasses.replace(dataset, train_examples=len(kept)))

    def _check_references(self, checker: Checker, indexes: Sequence[int]) -> Iterator[float | None]:
        """Yield the support of each of these training references, or None where the checker cannot read one."""
        examples = self.splits.examples("train", indexes)
        for findings in checker.check((example.document, example.references[0]) for example in examples):
            yield findings["support"]

    def _report_left_out(self, supports: Sequence[float | None], kept: Sequence[int], checker: Checker) -> None:
        """Write the ids of the examples that are left out, and tell the user. Raise if none is kept."""
        left_out = sorted(set(range(len(supports))).difference(kept))
        ids = [self.splits.examples("train", [index])[0].id for index in left_out]
        path = storage.join(self.run.path, "left_out_ids.json")
        storage.write_json(path, ids, indent=0)
        say(
            f"{len(ids):,} of {len(supports):,} training references have a support under "
            f"{self.settings.min_support:g} and are left out: {path}"
        )
        if unchecked := supports.count(None):
            warn(f"{unchecked:,} training references stay unchecked, since {checker.name} cannot read them.")
        if not kept:
            raise GapsumError("No training reference is left. Lower --min-support, or drop --clean-references.")
        if len(kept) < len(left_out):
            warn("That is most of them. The references may be very abstractive; a lower --min-support keeps more.")

    def introduce(self) -> None:
        """Print each split's size and how much of it is cut, and the decoding settings."""
        for split, cut in self.run.derived("cut", self._count_cut_by_split).items():
            size = self.splits.size(split)
            sample = "" if cut["of"] == size else f", in a sample of {cut['of']:,}"
            say(f"{split}: {size:,} examples; cut: {cut['inputs']:,} inputs and {cut['targets']:,} targets{sample}")
            if cut["unknown"]:
                warn(
                    f"{cut['unknown']:,} of {cut['of']:,} {split} targets have characters that the vocabulary lacks. "
                    f"A summary can only copy those from its document, and otherwise shows {UNKNOWN_MARK}."
                )
        start = self.start
        say(describe_decoding(self.decoding, extracts=start.kind is ModelKind.BERTSUM_EXTRACTOR))
        if start.saved_window != self.decoding.input_tokens:
            say(
                f"Training reads {self.decoding.input_tokens:,} tokens of a document, "
                f"the test {start.test_window:,}, and the saved model {start.saved_window:,}."
            )

    def _count_cut_by_split(self) -> dict[str, dict[str, int]]:
        """Count in each split the inputs and targets that are cut, and the targets with unknown characters."""
        counts_by_split = {}
        for split in ("train", "validation", "test"):
            size = self.splits.size(split)
            indexes = range(0, size, max(math.ceil(size / _MAX_COUNTED_EXAMPLES), 1))
            counts = {"of": len(indexes), "inputs": 0, "targets": 0, "unknown": 0}
            for first in range(0, len(indexes), _COUNTED_AT_ONCE):
                examples = self.splits.examples(split, indexes[first : first + _COUNTED_AT_ONCE])
                cut_inputs, cut_targets = self.count_cut(examples)
                counts["inputs"] += cut_inputs
                counts["targets"] += cut_targets
                counts["unknown"] += self.count_unknown(examples)
            counts_by_split[split] = counts
        return counts_by_split

    # Train

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        """Read this rank's equal share of the step's examples, and tokenize them with `make_batch`."""
        examples = self.splits.batch(step, world.share(self.splits.batch_size))
        return self.make_batch(examples, budget)

    def data_progress(self, step: int) -> dict[str, float]:
        return {"epoch": round(step * self.splits.batch_size / self.splits.size("train"), 6)}

    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        """Return the validation loss, and with `--select-by rouge` also the ROUGE that then ranks the checkpoints."""
        count = self.splits.size("validation")
        if not count:
            return ValidationResult({})
        examples = self.splits.examples("validation", world.share(count))
        batch = self.make_batch(examples, budget)
        loss_sum, predictions = sum_losses_over_ranks(model, batch, world)[:, 0].tolist()
        scores = {"validation_loss": loss_sum / max(predictions, 1)}
        if self.settings.select_by == "loss":
            return ValidationResult(scores, criterion=scores["validation_loss"])

        summaries = self.predict(model, (example.document for example in examples))
        rouge_by_example = [
            rouge_f1(summary.text, example.references, self.decoding.language)
            for summary, example in zip(summaries, examples, strict=True)
        ]
        shares_of_means = [sum(rouge[name] for rouge in rouge_by_example) / count for name in _SELECTING_SCORES]
        means = world.gather_numbers(shares_of_means).sum(0).tolist()
        scores |= {f"validation_{name}": mean for name, mean in zip(_SELECTING_SCORES, means, strict=True)}
        return ValidationResult(scores, criterion=-sum(means) / len(means))

    # Test and finish

    def test(self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]) -> None:
        """Summarize the test split with each of the best checkpoints, and store the scores."""
        tester = Tester(
            plan=self.plan,
            splits=self.splits,
            run=self.run,
            rules=ScoringRules(self.decoding.language, limited_recall=self.settings.limited_recall),
            checker=self.make_checker(world) if self.settings.support else None,
            parameters=self.footprint.frozen_parameters or self.footprint.parameters,
            predict=self.predict,
            oracle=self.oracle,
        )
        tester.test(models, world, stop_requested)

    def card_languages(self) -> list[str]:
        return [self.decoding.language]

    def card_sections(self) -> dict[str, str]:
        """Return the sections on the data, the scores and the model's use."""
        return data_and_score_sections(self.run) | {USAGE_TITLE: self.usage_section()}
