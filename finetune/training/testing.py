"""Ends a run: decodes the test split with the best checkpoints, scores it, and writes RUN/eval/test."""

import dataclasses
import functools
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
from gapsum.records import read_records
from gapsum.runtime.output import json_line
from gapsum.runtime.pulse import PULSE
from gapsum.text.lead import lead
from gapsum.text.rouge import ROUGE_TYPES
from gapsum.training.distributed.world import World
from gapsum.training.run import RunFolder, fold_folder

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
    # These two are the task's methods.
    predict: Callable[[nn.Module, Iterable[str]], Iterator[Summary]]
    oracle: Callable[[LabelledExample], Summary | None]

    def test(self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]) -> None:
        """Test the models, which come with their steps and from the best down. All ranks call this."""
        folds = self.plan.folds
        if folds and not self.plan.fold:
            world.run_on_first_rank(lambda: self._write_results({0: list(self._summaries_of_folds(folds))}))
        elif self.splits.size("test"):
            parts = DistributedParts(world, self.run.path, stop_requested)
            summaries_by_step: dict[int, list[Summary]] = {}
            for step, model in models:
                checker = None if summaries_by_step else self.checker
                summaries_by_step[step] = self._predict(step, model, parts, checker)
            world.run_on_first_rank(lambda: self._write_results(summaries_by_step))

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
        summaries = self.predict(model, documents)
        if checker:
            summaries = _with_support(list(summaries), documents, checker)
        return map(formats.TEST_SUMMARY.dump, summaries)

    def _write_results(self, summaries_by_step: Mapping[int, Sequence[Summary]]) -> None:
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

        with storage.writing(self._path("rouge.npy")) as file:
            np.save(file, mean_scores.by_row().astype(np.float32), allow_pickle=False)
        storage.write_json(self._path("scores.json"), result)
        storage.remove(self._path(".parts"))

    def _path(self, *names: str) -> str:
        return storage.join(self.run.test_results, *names)

    def _examples(self) -> Iterator[LabelledExample]:
        """Yield the test examples one at a time, and show the watchdog that the job is alive."""
        for index in range(self.splits.size("test")):
            PULSE.beat()
            yield from self.splits.examples("test", [index])

    def _rows(self, summaries: Iterable[Summary]) -> Iterator[dict[str, Any]]:
        """Yield a row of predictions.jsonl for each test example."""
        for example, summary in zip(self._examples(), summaries, strict=True):
            yield build_output_row(example, summary.text) | summary.extra_fields

    def _score_baseline(self, summaries: Iterable[Summary]) -> dict[str, Any]:
        return score_rows(self._rows(summaries), **dataclasses.asdict(self.rules))

    def _score(self, summaries: Iterable[Summary], analysed: bool) -> Scores:
        rows = (parse_prediction_row(row, f"Test document {row['id']}") for row in self._rows(summaries))
        return Scores(rows, self.rules, analysed=analysed)


def _with_support(summaries: Sequence[Summary], documents: Sequence[str], checker: Checker) -> Iterator[Summary]:
    """Yield each summary with the checker's findings among its details."""
    checks = checker.check(zip(documents, (summary.text for summary in summaries), strict=True))
    for summary, findings in zip(summaries, checks, strict=True):
        yield dataclasses.replace(summary, extra_fields=summary.extra_fields | findings)


def _count_positions(summaries: Iterable[Summary]) -> dict[str, list[int]]:
    """Return how often the first sentence of a document was extracted, how often the second, and so on."""
    counts = Counter(number for summary in summaries for number in summary.extra_fields["selected"])
    return {"positions": [counts[number] for number in range(max(counts, default=-1) + 1)]}
