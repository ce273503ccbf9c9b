"""Ends a run: decodes the test split with the best checkpoints, scores it, and writes RUN/eval/test.

With `--score-validation`, the best checkpoint is scored on the validation examples too, in RUN/eval/validation.
The scores of `--compare-examples` are in RUN/eval/comparison, unless those are the same examples. With `--folds`, the
cross-validated scores serve as those of validation too.
"""

import dataclasses
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from finetune.data.dataset import LabelledExample, fold_numbers
from finetune.evaluation.command import score_rows
from finetune.evaluation.rows import build_output_row, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.models.summary import Summary
from finetune.training.parts import DistributedParts
from finetune.training.plan import RunPlan
from finetune.training.splits import Splits
from gapsum.io import formats, storage
from gapsum.model.device import describe_device
from gapsum.records import read_records
from gapsum.runtime.output import json_line
from gapsum.runtime.pulse import PULSE
from gapsum.text.lead import lead
from gapsum.text.rouge import ROUGE_TYPES
from gapsum.training.distributed.world import World
from gapsum.training.run import InferenceCost, RunFolder, fold_folder

# Any other key in a row of predictions.jsonl is one of the summary's details.
_ROW_KEYS = ("id", "document", "prediction", "reference")


@dataclasses.dataclass(kw_only=True)
class Tester:
    """Tests one run, beside the LEAD baseline and, for an extractor, the oracle."""

    plan: RunPlan
    splits: Splits
    run: RunFolder
    rules: ScoringRules
    # With --support, this checks the best checkpoint's summaries.
    checker: Checker | None
    # The size of the model that the run saves.
    parameters: int
    # These two are the task's methods.
    predict: Callable[[nn.Module, Iterable[str]], Iterator[Summary]]
    oracle: Callable[[LabelledExample], Summary | None]
    # How many test documents this rank has summarized since the job started, and how long that took.
    _timed_documents: int = 0
    _timed_seconds: float = 0.0

    def test(self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]) -> None:
        """Test the models, which come with their steps and from the best down. All ranks call this."""
        folds = self.plan.folds
        if folds and not self.plan.fold:
            world.run_on_first_rank(lambda: self._write_results_of_folds(folds))
            return
        world.run_on_first_rank(self._remove_validation_results)
        if not self.splits.size("test"):
            return

        parts = DistributedParts(world, self.run.path, stop_requested)
        summaries_by_step: dict[int, list[Summary]] = {}
        for step, model in models:
            is_best = not summaries_by_step
            for split in self.splits.scored_beside_test() if is_best else ():
                self._score_validation(split, step, model, parts)
            summaries_by_step[step] = self._predict(step, model, parts, self.checker if is_best else None)

        documents, seconds = world.gather_numbers([self._timed_documents, self._timed_seconds]).sum(0).tolist()
        cost = InferenceCost(self.parameters, documents / seconds if documents else None, describe_device(world.device))
        world.run_on_first_rank(lambda: self._write_results(summaries_by_step, cost))

    # Validation

    def _remove_validation_results(self) -> None:
        """Remove the scores of the model that an extended run had before."""
        for folder in (self.run.validation_results, self.run.comparison_results):
            for name in ("scores.json", "rouge.npy"):
                storage.remove(storage.join(folder, name))

    def _score_validation(self, split: str, step: int, model: nn.Module, parts: DistributedParts) -> None:
        """Summarize the examples of "validation" or "comparison" as the test does, and write their scores."""

        def predict_part(indexes: Sequence[int]) -> list[str]:
            documents = [example.document for example in self.splits.examples(split, indexes)]
            return [summary.text for summary in self.predict(model, documents)]

        count = self.splits.size(split)
        folder = self._path(".parts", f"{split}-{count}-step-{step}")
        texts = list(parts.items(folder, count, predict_part, "Summarizing for validation", "validation documents"))

        def write_scores() -> None:
            rows = map(build_output_row, self._examples(split), texts)
            parsed_rows = (parse_prediction_row(row, f"Validation document {row['id']}") for row in rows)
            scores = Scores(parsed_rows, self.rules, analysed=False)
            results = self.run.validation_results if split == "validation" else self.run.comparison_results
            _write_scores(results, scores, scores.summary())

        parts.world.run_on_first_rank(write_scores)

    # The test

    def _write_results_of_folds(self, folds: int) -> None:
        """Write the results of the final run of `--folds`, which takes its summaries and its speed from the folds."""
        first_fold = RunFolder(fold_folder(self.run.path, 1))
        self._write_results({0: list(self._summaries_of_folds(folds))}, first_fold.inference_cost)

    def _summaries_of_folds(self, folds: int) -> Iterator[Summary]:
        """Yield for each row the summary of the fold that was tested on it, since the final model has seen all rows."""
        records_by_fold = {}
        for fold in range(1, folds + 1):
            predictions = storage.join(fold_folder(self.run.path, fold), "eval", "test", "predictions.jsonl")
            records_by_fold[fold] = iter(list(read_records(predictions)))
        for fold in fold_numbers(self.splits.dataset, folds):
            row = next(records_by_fold[fold]).fields
            yield Summary(row["prediction"], extra_fields={name: row[name] for name in row if name not in _ROW_KEYS})

    def _predict(self, step: int, model: nn.Module, parts: DistributedParts, checker: Checker | None) -> list[Summary]:
        """Return one checkpoint's summaries. They are stored in parts, so that a stopped test continues."""
        folder, count = self._path(".parts", f"step-{step}"), self.splits.size("test")
        predict_part = functools.partial(self._predict_part, model, checker)
        stored = parts.items(folder, count, predict_part, f"Testing step {step:,}", "test documents")
        return [formats.TEST_SUMMARY.load(Summary, summary) for summary in stored]

    def _predict_part(
        self, model: nn.Module, checker: Checker | None, indexes: Sequence[int]
    ) -> Iterator[dict[str, Any]]:
        documents = [example.document for example in self.splits.examples("test", indexes)]
        summaries = self._timed(self.predict(model, documents))
        if checker:
            summaries = _with_support(list(summaries), documents, checker)
        return map(formats.TEST_SUMMARY.dump, summaries)

    def _timed(self, summaries: Iterator[Summary]) -> Iterator[Summary]:
        """Yield the summaries, and count the time that it takes to make them."""
        started = time.perf_counter()
        for summary in summaries:
            self._timed_documents += 1
            self._timed_seconds += time.perf_counter() - started
            yield summary
            started = time.perf_counter()

    def _write_results(self, summaries_by_step: Mapping[int, Sequence[Summary]], cost: InferenceCost | None) -> None:
        """Write the predictions of the first step, which is the best, and each document's mean scores over all."""
        best_summaries = next(iter(summaries_by_step.values()))
        with storage.writing(self._path("predictions.jsonl")) as file:
            file.writelines(map(json_line, self._rows(best_summaries)))

        dataset = self.run.dataset
        assert dataset is not None, "A fine-tuning run records its data set before it trains."
        leads = (lead(example.document, dataset.lead_sentences, self.rules.language) for example in self._examples())
        storage.write_json(self._path("lead.json"), self._score_baseline(map(Summary, leads)))

        scores_by_step = {
            step: self._score(summaries, analysed=summaries is best_summaries)
            for step, summaries in summaries_by_step.items()
        }
        mean_scores = Scores.mean_of(list(scores_by_step.values()))
        result = mean_scores.summary()
        if len(scores_by_step) > 1:
            result["checkpoints"] = [
                {"step": step, **dict(zip(ROUGE_TYPES, scores.by_row().mean(0).tolist(), strict=True))}
                for step, scores in scores_by_step.items()
            ]

        oracles = [oracle for oracle in map(self.oracle, self._examples()) if oracle]
        if oracles:
            storage.write_json(self._path("oracle.json"), self._score_baseline(oracles) | _count_positions(oracles))
            result |= _count_positions(best_summaries)

        if cost:
            stored_cost = formats.INFERENCE_COST.header | formats.INFERENCE_COST_RECORD.dump(cost)
            storage.write_json(self._path("cost.json"), stored_cost)
        if self.plan.fold == 0 and self.plan.settings.score_validation:
            _write_scores(self.run.validation_results, mean_scores, mean_scores.summary())
        _write_scores(self.run.test_results, mean_scores, result)
        storage.remove(self._path(".parts"))

    def _path(self, *names: str) -> str:
        return storage.join(self.run.test_results, *names)

    def _examples(self, split: str = "test") -> Iterator[LabelledExample]:
        """Yield a split's examples one at a time, and show the watchdog that the job is alive."""
        for index in range(self.splits.size(split)):
            PULSE.beat()
            yield from self.splits.examples(split, [index])

    def _rows(self, summaries: Iterable[Summary]) -> Iterator[dict[str, Any]]:
        """Yield a row of predictions.jsonl for each test example."""
        for example, summary in zip(self._examples(), summaries, strict=True):
            yield build_output_row(example, summary.text) | summary.extra_fields

    def _score_baseline(self, summaries: Iterable[Summary]) -> dict[str, Any]:
        return score_rows(self._rows(summaries), **dataclasses.asdict(self.rules))

    def _score(self, summaries: Iterable[Summary], analysed: bool) -> Scores:
        rows = (parse_prediction_row(row, f"Test document {row['id']}") for row in self._rows(summaries))
        return Scores(rows, self.rules, analysed=analysed)


def _write_scores(folder: str, scores: Scores, result: Mapping[str, Any]) -> None:
    """Write each document's ROUGE, and then the `result`, which marks the folder as complete."""
    with storage.writing(storage.join(folder, "rouge.npy")) as file:
        np.save(file, scores.by_row().astype(np.float32), allow_pickle=False)
    storage.write_json(storage.join(folder, "scores.json"), result)


def _with_support(summaries: Sequence[Summary], documents: Sequence[str], checker: Checker) -> Iterator[Summary]:
    """Yield each summary with the checker's findings among its details."""
    checks = checker.check(zip(documents, (summary.text for summary in summaries), strict=True))
    for summary, findings in zip(summaries, checks, strict=True):
        yield dataclasses.replace(summary, extra_fields=summary.extra_fields | findings)


def _count_positions(summaries: Iterable[Summary]) -> dict[str, list[int]]:
    """Return how often the first sentence of a document was extracted, how often the second, and so on."""
    counts = Counter(number for summary in summaries for number in summary.extra_fields["selected"])
    return {"positions": [counts[number] for number in range(max(counts, default=-1) + 1)]}
