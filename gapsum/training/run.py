"""Reads a run's folder: its `config.json`, its metrics and its test results. This module does not import torch.

The rules about whether a run may continue are in `resume.py`.
"""

import functools
import itertools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from gapsum.io import formats, storage
from gapsum.io.models.model_source import ADAPTER_FOLDER, TRAINED_WITH_FILE
from gapsum.runtime.errors import GapsumError

T = TypeVar("T")

FOLDS_FOLDER = "folds"
# Names the part of candidates, checks or test summaries that was stored last, so that a scheduler sees the progress.
LATEST_PART = ".latest_part.json"
# The settings that may name local files.
PATH_SETTINGS = ("shards", "dataset", "init", "tokenizer", "probe")


@dataclass(frozen=True)
class DatasetInfo:
    """What a fine-tuning or calibration run has recorded about its data set."""

    name: str
    # The data set's name in the catalog, or None for a user's own files.
    catalog_name: str | None
    train_examples: int
    # The number of sentences that the LEAD baseline takes.
    lead_sentences: int

    @property
    def lead_name(self) -> str:
        """Return the name of the LEAD baseline, such as "LEAD-3"."""
        return f"LEAD-{self.lead_sentences}"


@dataclass(frozen=True)
class InferenceCost:
    """What it takes to run a model, as its test has measured."""

    # With LoRA, this is the size of the merged model.
    parameters: int
    # The speed of one device. It is None if an earlier start had made all the test's summaries.
    documents_per_second: float | None
    # The name of the GPU, or "CPU" with its number of threads.
    device: str


class RunFolder:
    """The folder of a run of any training command. The run may be finished, under way, or not there yet.

    `config.json` is read at once. The metrics and scores are read on first use, and kept until `reload` or `save`.
    """

    def __init__(self, path: str) -> None:
        self.path = storage.absolute(path)
        self.model = storage.join(self.path, "model")
        self.adapter = storage.join(self.path, ADAPTER_FOLDER)
        self.checkpoints = storage.join(self.path, "checkpoints")
        self.tokenizer = storage.join(self.path, "tokenizer")
        self.metrics = storage.join(self.path, "metrics.jsonl")
        self.test_results = storage.join(self.path, "eval", "test")
        self.validation_results = storage.join(self.path, "eval", "validation")
        self.comparison_results = storage.join(self.path, "eval", "comparison")
        self._config_path = storage.join(self.path, "config.json")
        self.config: dict[str, Any] = {}
        self.reload()

    def reload(self) -> None:
        """Read the folder again, since another process may have written to it."""
        if storage.exists(self._config_path):
            self.config = formats.RUN.read(self._config_path)
        self._clear_cache()

    def save(self, **changes: Any) -> None:
        """Set these keys of `config`, and write `config.json`."""
        self.config = formats.RUN.header | self.config | changes
        storage.write_json(self._config_path, self.config)
        self._clear_cache()

    def _clear_cache(self) -> None:
        for cached_property in ("logged_metrics", "test_scores", "lead_scores", "oracle_scores", "validation_scores"):
            self.__dict__.pop(cached_property, None)

    # What the run was asked to do

    @property
    def exists(self) -> bool:
        """Return whether a training command has written its `config.json` here."""
        return bool(self.config)

    @property
    def command(self) -> str | None:
        """Return "pretrain", "finetune" or "calibrate", or None if there is no run."""
        return self.config.get("command")

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings of the latest start, by name."""
        return self.config.get("settings", {})

    @property
    def identity(self) -> dict[str, Any]:
        """Return the settings and fingerprints that decide the result. They are recorded when the run begins."""
        return self.config.get("identity", {})

    @property
    def is_branch(self) -> bool:
        """Return whether the run was asked to start from another run's checkpoint."""
        return bool(self.settings.get("branch_from") or self.settings.get("cool_down_from"))

    @property
    def branch_step(self) -> int:
        """Return the last step that the run has copied from another, or 0."""
        return self.derived_values.get("branch", {}).get("step", 0)

    @property
    def dataset(self) -> DatasetInfo | None:
        """Return the labelled data set, or None if the run is pretraining or has not yet recorded one."""
        stored = self.derived_values.get("dataset")
        return formats.RUN_DATASET.load(DatasetInfo, stored) if stored else None

    def record_dataset(self, dataset: DatasetInfo) -> None:
        """Note the labelled data set, which the next `save` stores."""
        self.record_derived(dataset=formats.RUN_DATASET.dump(dataset))

    @property
    def derived_values(self) -> dict[str, Any]:
        """Return what the run has decided or counted beyond its settings, such as the rest of its plan."""
        return self.config.get("derived", {})

    def record_derived(self, **values: Any) -> None:
        """Add to `derived_values`, which the next `save` stores."""
        self.config.setdefault("derived", {}).update(values)

    def derived(self, name: str, derive: Callable[[], T]) -> T:
        """Return one of `derived_values`, and call `derive` for it if this is the first start."""
        if name not in self.derived_values:
            self.record_derived(**{name: derive()})
        return self.derived_values[name]

    def stored_settings(self, command: str) -> dict[str, Any]:
        """Return the settings that continue this run of `command` from any working folder, or {} for another run."""
        if self.command != command:
            return {}
        working_folder = self.config["working_folder"] if self.has_begun else ""
        settings = {name: value for name, value in self.settings.items() if value is not None}
        return with_resolved_paths(settings, working_folder, PATH_SETTINGS)

    # How far it has come

    @property
    def starts(self) -> int:
        """Return how often training has started, whether at first, after a stop, or to extend the finished run."""
        return self.config.get("starts", 0)

    @property
    def has_begun(self) -> bool:
        """Return whether training has started. Until then the run has nothing to lose, and its settings may change."""
        return self.starts > 0

    @property
    def restarts(self) -> int:
        """Return how often training has started again after a stop or a failure."""
        return self.config["restarts"] if self.has_begun else 0

    @property
    def has_diverged(self) -> bool:
        """Return whether the latest start ended because training diverged."""
        return self.config.get("diverged", False)

    @property
    def finished_steps(self) -> int | None:
        """Return the step at which the run finished, or None while it is unfinished or being extended."""
        return self.config.get("finished_steps")

    @property
    def is_finished(self) -> bool:
        """Return whether the latest start ran to its end. More `--steps` may still extend the run."""
        return self.finished_steps is not None

    # What it recorded when it last finished

    @property
    def has_exported_model(self) -> bool:
        """Return whether the run has kept its result in `model/`, which depends on `--keep-weights`."""
        return self.config.get("exported", False)

    @property
    def best_step(self) -> int | None:
        """Return the step of the checkpoint that validation chose, or None if validation chose none."""
        best = self.config.get("best")
        return best["step"] if best else None

    @property
    def best_criterion(self) -> float | None:
        """Return the validation loss, or the negated ROUGE, of the best checkpoint. Lower is better."""
        best = self.config.get("best")
        return best["criterion"] if best else None

    @property
    def validations_since_best(self) -> int:
        """Return the number of validations without improvement, which `--patience` is compared with."""
        return self.config.get("validations_since_best", 0)

    # Its metrics and test results

    @functools.cached_property
    def logged_metrics(self) -> list[dict[str, Any]]:
        """Return the lines of `metrics.jsonl`."""
        return read_metrics(self.metrics)

    @property
    def training_seconds(self) -> float:
        """Return how long the run's steps took, without its start-up, validations, checkpoints and test."""
        seconds, last_step = 0.0, self.branch_step
        for line in self.logged_metrics:
            if "seconds_per_step" in line and line["step"] > last_step:
                seconds += line["seconds_per_step"] * (line["step"] - last_step)
                last_step = line["step"]
        return seconds

    # A run that is being extended still holds its earlier test results. Those count only while the run is finished.

    @functools.cached_property
    def test_scores(self) -> dict[str, Any]:
        """Return the finished run's test scores as `evaluate --json` prints them, or {} if there are none."""
        return self.read_scores("scores") if self.is_finished else {}

    @functools.cached_property
    def validation_scores(self) -> dict[str, Any]:
        """Return the finished run's scores from `--score-validation`, in the form of `test_scores`, or {}."""
        path = storage.join(self.validation_results, "scores.json")
        return storage.read_json(path) if self.is_finished and storage.exists(path) else {}

    @property
    def comparison_scores(self) -> dict[str, Any]:
        """Return the finished run's scores on `--compare-examples`, which are often its validation examples, or {}."""
        path = storage.join(self.comparison_results, "scores.json")
        if self.is_finished and storage.exists(path):
            return storage.read_json(path)
        is_drawn_by_seed = self.settings.get("cap_validation") and not self.settings.get("compare_examples")
        return {} if is_drawn_by_seed else self.validation_scores

    @property
    def inference_cost(self) -> InferenceCost | None:
        """Return the size and the speed of the finished run's model, or None if its test has not recorded them."""
        path = storage.join(self.test_results, "cost.json")
        if not self.is_finished or not storage.exists(path):
            return None
        return formats.INFERENCE_COST_RECORD.load(InferenceCost, formats.INFERENCE_COST.read(path))

    @functools.cached_property
    def lead_scores(self) -> dict[str, Any]:
        """Return the LEAD baseline's scores on the finished run's test documents, or {}."""
        return self.read_scores("lead") if self.is_finished else {}

    @functools.cached_property
    def oracle_scores(self) -> dict[str, Any]:
        """Return the extractive oracle's scores on the test documents, or {}. Only extractive runs have them."""
        return self.read_scores("oracle") if self.is_finished else {}

    @property
    def baseline_scores(self) -> dict[str, dict[str, Any]]:
        """Return the scores of LEAD and the oracle, as far as the run has them, by their names in tables."""
        baselines = {}
        if self.lead_scores and self.dataset:
            baselines[self.dataset.lead_name] = self.lead_scores
        if self.oracle_scores:
            baselines["Oracle"] = self.oracle_scores
        return baselines

    def read_scores(self, name: Literal["scores", "lead", "oracle"]) -> dict[str, Any]:
        """Return the scores in `eval/test/NAME.json`, or {}, whether or not the run is marked as finished."""
        path = storage.join(self.test_results, f"{name}.json")
        return storage.read_json(path) if storage.exists(path) else {}

    def read_predictions(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Return the first `limit` rows, or all rows, of the finished run's test predictions."""
        path = storage.join(self.test_results, "predictions.jsonl")
        if not self.test_scores or not storage.exists(path):
            return []
        store, path_in_store = storage.filesystem(path)
        with storage.reading_errors(path), store.open(path_in_store, "rb") as file:
            lines = list(itertools.islice(file, limit))
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise GapsumError(f"{path} is damaged: it is not valid JSON Lines ({error}).") from error


def with_resolved_paths(settings: dict[str, Any], working_folder: str, names: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings with those of these names, which were given in `working_folder`, as paths that hold here."""
    resolved = dict(settings)
    for name in settings.keys() & names:
        if isinstance(settings[name], str):
            resolved[name] = _resolve_path(settings[name], working_folder)
        else:
            resolved[name] = [_resolve_path(value, working_folder) for value in settings[name]]
    return resolved


def _resolve_path(value: str, working_folder: str) -> str:
    """Return a PATH or NAME=PATH that was given in `working_folder`, so that it names the same file from here.

    A value that names no file there, such as a hub name, stays as it is.
    """
    name_and_equals = value[: value.find("=") + 1]
    for prefix in ("", name_and_equals):
        path = value.removeprefix(prefix)
        resolved = os.path.join(working_folder, path)
        if os.path.exists(resolved):
            is_same_from_here = storage.absolute(resolved) == storage.absolute(path)
            return value if is_same_from_here else prefix + resolved
    return value


def read_metrics(path: str, last_bytes: int | None = None) -> list[dict[str, Any]]:
    """Return the lines of a `metrics.jsonl`, or of its end, without any that a killed job left incomplete."""
    if not storage.exists(path):
        return []
    offset = max(storage.size(path) - last_bytes, 0) if last_bytes else 0
    lines = []
    for text in storage.read_bytes(path, offset).split(b"\n"):
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def snapshot_folder(run: str, step: int) -> str:
    """Return the folder of the model that `--snapshots` keeps for this step."""
    return storage.join(run, "snapshots", f"step-{step}")


def fold_folder(run: str, fold: int) -> str:
    """Return the folder of the run that `--folds` makes for this fold."""
    return storage.join(run, FOLDS_FOLDER, str(fold))


def record_optimizer(model: str, optimizer: str) -> None:
    """Record in a model's folder which optimizer trained it."""
    storage.write_json(storage.join(model, TRAINED_WITH_FILE), formats.TRAINED_WITH.header | {"optimizer": optimizer})
