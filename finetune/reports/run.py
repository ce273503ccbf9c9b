"""Reads what a run has left in its folder."""

import functools
import io
import itertools
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from finetune.data.catalog import KNOWN, Known
from finetune.evaluation.score_table import LABELS
from finetune.evaluation.scoring import ScoringRules
from gapsum.io import storage
from gapsum.runtime.credentials import redacted_values
from gapsum.runtime.errors import GapsumError
from gapsum.text.rouge import KINDS
from gapsum.training.metrics import read_metrics
from gapsum.training.run import RunFolder

MAIN_SCORES = ("rouge1", "rouge2", "rougeL")
SCORES = {kind: LABELS[kind] for kind in KINDS}


class Run:
    """A run of any training command, finished or not. Each file is read when it is first needed."""

    def __init__(self, path: str) -> None:
        self._folder = RunFolder(path)
        self.path, self.config = self._folder.path, redacted_values(self._folder.config)
        self.settings: dict[str, Any] = self.config.get("settings", {})
        self.dataset: dict[str, Any] = self.config.get("derived", {}).get("dataset", {})
        self.best: dict[str, Any] = self.config.get("best") or {}
        self.finished = self.config.get("finished_steps") is not None

    @property
    def known(self) -> Known | None:
        return KNOWN.get(self.dataset.get("known") or "")

    @functools.cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self._folder.metrics)

    @functools.cached_property
    def scores(self) -> dict[str, Any]:
        return self._test_scores("scores.json")

    @functools.cached_property
    def lead(self) -> dict[str, Any]:
        return self._test_scores("lead.json")

    @functools.cached_property
    def oracle(self) -> dict[str, Any]:
        """Only an extractive system has one."""
        return self._test_scores("oracle.json")

    @property
    def baselines(self) -> dict[str, dict[str, Any]]:
        """Their scores on this run's test documents, by name."""
        return dict(filter(None, [lead_of([self])])) | ({"Oracle": self.oracle} if self.oracle else {})

    def marked(self, name: str) -> str:
        """For a table that may also hold F1 scores."""
        return f"{name} (limited recall)" if self.settings.get("limited_recall") else name

    @property
    def test_identity(self) -> tuple[Any, ...]:
        """Equal for runs that were scored in one way on the same documents."""
        fingerprint = self.config.get("identity", {}).get("dataset_fingerprint")
        return fingerprint, self.scores["count"], self.settings.get("limited_recall")

    @property
    def rules(self) -> ScoringRules:
        return ScoringRules.of_signature(self.scores["signature"])

    def scores_by_document(self) -> Any:
        """An array of [documents, kinds], or None."""
        path = self._test_file("rouge.npy")
        try:
            return np.load(io.BytesIO(storage.read_bytes(path))).astype(float) if storage.exists(path) else None
        except (ValueError, EOFError) as error:
            raise GapsumError(f"{path} is damaged ({error}).") from error

    def predictions(self, count: int | None) -> list[dict[str, Any]]:
        """The first of the test set's."""
        if not self.scores or not storage.exists(path := self._test_file("predictions.jsonl")):
            return []
        store, inner = storage.filesystem(path)
        with storage.reading_errors(path), store.open(inner, "rb") as file:
            lines = list(itertools.islice(file, count))
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise GapsumError(f"{path} is damaged: it is not valid JSON Lines ({error}).") from error

    def _test_file(self, name: str) -> str:
        return storage.join(self.path, "eval", "test", name)

    def _test_scores(self, name: str) -> dict[str, Any]:
        # A run that is being extended still holds the scores of its shorter self.
        path = self._test_file(name)
        return storage.read_json(path) if self.finished and storage.exists(path) else {}


def lead_of(runs: Iterable[Run]) -> tuple[str, dict[str, Any]] | None:
    """The name and the scores of LEAD on the test documents that these runs share."""
    run = next((run for run in runs if run.lead), None)
    return None if run is None else (f"LEAD-{run.dataset['lead_sentences']}", run.lead)
