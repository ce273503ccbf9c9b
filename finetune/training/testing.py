"""The end of a run: the test split, decoded by its best checkpoints and scored."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from finetune.data.dataset import LabelledExample, fold_numbers
from finetune.evaluation.baseline import lead
from finetune.evaluation.command import score_rows
from finetune.evaluation.rows import build_output_row, parse_prediction_row
from finetune.evaluation.scoring import Scores, ScoringRules
from finetune.evaluation.support.checker import Checker
from finetune.models.summary import Summary
from finetune.training.cross_validation import fold_folder
from finetune.training.parts import DistributedParts
from finetune.training.splits import Splits
from finetune.training.systems.base import System
from gapsum.io import formats, storage
from gapsum.records import read_records
from gapsum.runtime.output import json_line
from gapsum.runtime.pulse import PULSE
from gapsum.text.rouge import KINDS
from gapsum.training.distributed.world import World
from gapsum.training.run import RunFolder

_ROW_KEYS = ("id", "document", "prediction", "reference")


@dataclasses.dataclass
class Tester:
    system: System
    splits: Splits
    run: RunFolder
    rules: ScoringRules
    checker: Checker | None

    def test(self, models: Iterator[tuple[int, nn.Module]], world: World, stop_requested: Callable[[], bool]) -> None:
        settings = self.system.settings
        if settings.folds and not settings.fold:
            world.run_on_first_rank(lambda: self._write({0: list(self._held_out(settings.folds or 0))}))
        elif self.splits.size("test"):
            parts, by_step = DistributedParts(world, self.run.path, stop_requested), dict[int, list[Summary]]()
            for step, model in models:
                by_step[step] = self._summaries(step, model, parts, None if by_step else self.checker)
            world.run_on_first_rank(lambda: self._write(by_step))

    def _held_out(self, folds: int) -> Iterator[Summary]:
        """This model has seen every row, so each one's summary is that of the fold that was tested on it."""
        tests = {it: storage.join(fold_folder(self.run.path, it), "eval", "test") for it in range(1, folds + 1)}
        records = {it: iter([*read_records(storage.join(test, "predictions.jsonl"))]) for it, test in tests.items()}
        for fold in fold_numbers(self.splits.dataset, folds):
            row = next(records[fold]).fields
            yield Summary(row["prediction"], details={name: row[name] for name in row if name not in _ROW_KEYS})

    def _path(self, *names: str) -> str:
        return storage.join(self.run.path, "eval", "test", *names)

    def _summaries(
        self, step: int, model: nn.Module, parts: DistributedParts, checker: Checker | None
    ) -> list[Summary]:
        def predict(places: Sequence[int]) -> Iterator[dict[str, Any]]:
            documents = [example.document for example in self.splits.examples("test", places)]
            summaries = self.system.predict(model, documents)
            return map(formats.TEST_SUMMARY.dump, _checked(summaries, documents, checker) if checker else summaries)

        folder, count = self._path(".parts", f"step-{step}"), self.splits.size("test")
        stored = parts.items(folder, count, predict, f"Testing step {step:,}", "test documents")
        return [formats.TEST_SUMMARY.load(Summary, summary) for summary in stored]

    def _examples(self) -> Iterator[LabelledExample]:
        for place in range(self.splits.size("test")):
            PULSE.beat()
            yield self.splits.examples("test", [place])[0]

    def _rows(self, summaries: Iterable[Summary]) -> Iterator[dict[str, Any]]:
        return (
            build_output_row(it, made.text) | made.details for it, made in zip(self._examples(), summaries, strict=True)
        )

    def _baseline(self, summaries: Iterable[Summary]) -> dict[str, Any]:
        return score_rows(self._rows(summaries), **dataclasses.asdict(self.rules))

    def _scores(self, summaries: Iterable[Summary], analysed: bool) -> Scores:
        rows = (parse_prediction_row(row, f"Test document {row['id']}") for row in self._rows(summaries))
        return Scores(rows, self.rules, analysed=analysed)

    def _write(self, by_step: Mapping[int, Sequence[Summary]]) -> None:
        """The first step is the best, and its predictions are kept. Scores are each document's mean over all."""
        best = next(iter(by_step.values()))
        with storage.writing(self._path("predictions.jsonl")) as file:
            file.writelines(map(json_line, self._rows(best)))
        sentences = self.run.config["derived"]["dataset"]["lead_sentences"]
        leads = (Summary(lead(it.document, sentences, self.rules.language)) for it in self._examples())
        storage.write_json(self._path("lead.json"), self._baseline(leads))
        each = {step: self._scores(summaries, analysed=summaries is best) for step, summaries in by_step.items()}
        mean = Scores.mean_of(list(each.values()))
        result = mean.summary()
        if len(each) > 1:
            result["checkpoints"] = [
                {"step": step, **dict(zip(KINDS, scores.by_row().mean(0).tolist(), strict=True))}
                for step, scores in each.items()
            ]
        if oracles := list(filter(None, map(self.system.oracle, self._examples()))):
            storage.write_json(self._path("oracle.json"), self._baseline(oracles) | _positions(oracles))
            result |= _positions(best)
        with storage.writing(self._path("rouge.npy")) as file:
            np.save(file, mean.by_row().astype(np.float32), allow_pickle=False)
        storage.write_json(self._path("scores.json"), result)
        storage.remove(self._path(".parts"))


def _checked(summaries: Iterable[Summary], documents: Sequence[str], checker: Checker) -> Iterator[Summary]:
    written = list(summaries)
    found = checker.check(zip(documents, (it.text for it in written), strict=True))
    return (dataclasses.replace(it, details=it.details | its) for it, its in zip(written, found, strict=True))


def _positions(summaries: Iterable[Summary]) -> dict[str, list[int]]:
    """How often each sentence of a document was extracted, from the first on."""
    counts = Counter(number for summary in summaries for number in summary.details["selected"])
    return {"positions": [counts[number] for number in range(max(counts, default=-1) + 1)]}
