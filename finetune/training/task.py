"""Fine-tuning as a task of the training loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from finetune.evaluation.command import rouge_f1
from finetune.evaluation.scoring import ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.evaluation.support.settings import DEFAULT_CHECKER
from finetune.models.card import USE
from finetune.models.decoding import describe_decoding
from finetune.models.spelling import UNKNOWN_MARK
from finetune.training.cleaning import leave_out_unsupported
from finetune.training.parts import DistributedParts
from finetune.training.score_text import data_and_score_sections
from finetune.training.settings import FinetuneSettings
from finetune.training.splits import Splits
from finetune.training.start import trained_kind, training_decoding
from finetune.training.systems.base import System
from finetune.training.systems.seq2seq import Seq2SeqSystem
from finetune.training.testing import Tester
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.resolve import ModelKind
from gapsum.runtime.progress import say, warn
from gapsum.training.distributed.world import World
from gapsum.training.run import RunFolder
from gapsum.training.task import ParameterGroup, RankBatch, Task, ValidationResult, sum_losses_over_ranks

_SELECTING_SCORES = ("rouge1", "rouge2", "rougeL")
_EXAMPLES_COUNTED = 20_000


def _system_class(kind: ModelKind) -> Callable[..., System]:
    """Return the class that trains this kind of model."""
    if kind.is_encoder_decoder:
        return Seq2SeqSystem
    from finetune.training.systems import bertsum  # It imports transformers, which is slow.

    return bertsum.ExtractiveSystem if kind is ModelKind.BERTSUM_EXTRACTOR else bertsum.AbstractiveSystem


class FinetuneTask(Task):
    def __init__(
        self, settings: FinetuneSettings, splits: Splits, run: RunFolder, system: Callable[..., System] | None = None
    ) -> None:
        self._settings, self._splits, self._run = settings, splits, run
        start = run.config["derived"]["start"]
        self._kind, self._decoding, self._windows = trained_kind(start), training_decoding(start), start["windows"]
        self._system = (system or _system_class(self._kind))(settings, start, run, splits.dataset)
        self._language = self._decoding.language
        self.longest = self._decoding.input_tokens, self._decoding.target_tokens
        self.tokenizer_fingerprint, self.footprint = self._system.tokenizer_fingerprint, self._system.footprint
        self.keep_best, self.patience = settings.best_checkpoints, settings.patience
        fitting, longest = self._system.fitting_warmup(), self._system.longest_validation_interval
        self._warmup = run.derived(
            "warmup_steps", lambda: fitting if settings.warmup_steps is None else settings.warmup_steps
        )
        self.validate_every = run.derived(
            "validate_every", lambda: settings.validate_every or min(max(settings.steps // 20, 20), longest)
        )

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:
        if self._settings._needs_checker and not self._run.has_begun:  # Afterwards, the run is bound to this checker.
            on_cpu = Checker(self._checker_name(), "cpu", self._language)
            sample = ((example.document, example.references[0]) for example in self._splits.sample())
            world.run_on_first_rank(lambda: on_cpu.require_readable(sample))
        if self._settings.clean_references and self._settings.steps:
            checker, parts = self._checker(world), DistributedParts(world, self._run.path, stop_requested)
            leave_out_unsupported(self._splits, checker, self._settings.min_support, parts, self._run)

    def _checker(self, world: World) -> Checker:
        return Checker(self._checker_name(), str(world.device), self._language)

    def _checker_name(self) -> str | None:
        """A run records the default checker, and so keeps it when the default changes."""
        if self._settings.checker or not self._settings._needs_checker:
            return self._settings.checker
        return self._run.derived("checker", lambda: DEFAULT_CHECKER)

    def introduce(self) -> None:
        for split, cut in self._run.derived("cut", self._count_cut).items():
            sample = "" if cut["of"] == self._splits.size(split) else f", in a sample of {cut['of']:,}"
            lost = f"{cut['inputs']:,} inputs and {cut['targets']:,} targets{sample}"
            say(f"{split}: {self._splits.size(split):,} examples; cut: {lost}")
            if cut["unknown"]:
                warn(
                    f"{cut['unknown']:,} of {cut['of']:,} {split} targets have characters that the vocabulary lacks. "
                    f"A summary can only copy those from its document, and otherwise shows {UNKNOWN_MARK}."
                )
        say(describe_decoding(self._decoding, extracts=self._kind is ModelKind.BERTSUM_EXTRACTOR))
        if self._windows["saved"] != self._decoding.input_tokens:
            say(
                f"Training reads {self._decoding.input_tokens:,} tokens of a document, "
                f"the test {self._windows['test']:,}, and the saved model {self._windows['saved']:,}."
            )

    def _count_cut(self) -> dict[str, dict[str, int]]:
        counts = {}
        for split in ("train", "validation", "test"):
            size = self._splits.size(split)
            places = range(0, size, max(-(-size // _EXAMPLES_COUNTED), 1))
            counts[split] = {"of": len(places), "inputs": 0, "targets": 0, "unknown": 0}
            for first in range(0, len(places), 256):
                examples = self._splits.examples(split, places[first : first + 256])
                inputs, targets = self._system.count_cut(examples)
                counts[split]["unknown"] += self._system.count_unknown(examples)
                counts[split]["inputs"] += inputs
                counts[split]["targets"] += targets
        return counts

    def data_progress(self, step: int) -> dict[str, float]:
        return {"epoch": round(step * self._splits.batch_size / self._splits.size("train"), 6)}

    def build_model(self, resuming: bool) -> nn.Module:
        return self._system.build_model(resuming)

    def parameter_groups(self, model: nn.Module) -> list[ParameterGroup]:
        return self._system.groups(model, self._warmup)

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        return self._system.work(self._splits.batch(step, world.share(self._splits.batch_size)), budget)

    def filler(self) -> Any:
        return self._system.filler()

    def validate(self, model: nn.Module, world: World, budget: MicroBatchBudget) -> ValidationResult:
        count = self._splits.size("validation")
        if not count:
            return ValidationResult({})
        examples = self._splits.examples("validation", world.share(count))
        work = self._system.work(examples, budget)
        loss, predictions = sum_losses_over_ranks(model, work, world)[:, 0].tolist()
        scores = {"validation_loss": loss / max(predictions, 1)}
        if self._settings.select_by == "loss":
            return ValidationResult(scores, criterion=scores["validation_loss"])
        summaries = self._system.predict(model, (example.document for example in examples))
        each = [
            rouge_f1(summary.text, example.references, self._language)
            for summary, example in zip(summaries, examples, strict=True)
        ]
        means = (
            world.gather_numbers([sum(one[name] for one in each) / count for name in _SELECTING_SCORES]).sum(0).tolist()
        )
        scores |= {f"validation_{name}": mean for name, mean in zip(_SELECTING_SCORES, means, strict=True)}
        return ValidationResult(scores, criterion=-sum(means) / len(means))

    def test(self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]) -> None:
        rules = ScoringRules(self._language, limited_recall=self._settings.limited_recall)
        checker = self._checker(world) if self._settings.support else None
        Tester(self._system, self._splits, self._run, rules, checker).test(models, world, stop_requested)

    def card_sections(self) -> dict[str, str]:
        return data_and_score_sections(self._run) | {USE: self._system.use()}

    def export(self, weights: Mapping[str, StoredTensor], folder: str) -> None:
        self._system.export(weights, folder)
