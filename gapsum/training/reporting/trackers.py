"""Sends a run's metrics to W&B or MLflow, from a thread, so that a tracker can neither stop nor slow down training."""

import contextlib
import json
import os
import posixpath
import queue
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, Protocol

from gapsum.io import formats, storage
from gapsum.runtime.credentials import has_credentials, redact_values
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder

# How a start of a run has ended, in MLflow's words. KILLED means that it was stopped, and can be continued.
RunOutcome = Literal["FINISHED", "KILLED", "FAILED"]

# How long the end of training waits for the tracker to take the last metrics.
_LAST_WAIT_SECONDS = 20.0


class Tracker:
    """Logs all starts of a run to one run of the tracker. It sends numbers and settings, and never a document."""

    def __init__(self, name: str, run: RunFolder) -> None:
        self._name = name
        self._has_warned = False
        # The queue holds pairs of a step and its metrics, and last the outcome.
        self._queue: queue.SimpleQueue[tuple[int, Mapping[str, float]] | RunOutcome] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send_queue, args=(run,), daemon=True)
        self._thread.start()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        """Queue a line of metrics, unless connecting to the tracker has failed."""
        if self._thread.is_alive():
            self._queue.put((step, values))

    def end(self, outcome: RunOutcome) -> None:
        """Close the tracker's run, and wait a short while for the queue to be sent."""
        self._queue.put(outcome)
        self._thread.join(_LAST_WAIT_SECONDS)
        if self._thread.is_alive():
            warn(f"{self._name} is slow to answer, so it lacks the last metrics. metrics.jsonl has them all.")

    def _send_queue(self, run: RunFolder) -> None:
        """Connect, and send what is queued until the outcome comes. A line that fails does not stop the later ones."""
        with self._warning_on_failure():
            client = self._connect(run)
            while True:
                item = self._queue.get()
                if isinstance(item, str):
                    client.end(item)
                    return
                step, values = item
                with self._warning_on_failure():
                    client.add(step, values)

    def _connect(self, run: RunFolder) -> "_TrackerClient":
        """Open the tracker's run that `tracker.json` names, or else create one and store its id there."""
        path = storage.join(run.path, "tracker.json")
        run_ids = formats.TRACKER.read(path) if storage.exists(path) else formats.TRACKER.header
        client = _CLIENTS[self._name](run, run_ids.get(self._name))
        with contextlib.suppress(GapsumError, OSError):  # If the disk is full, the run's own writes will report it.
            storage.write_json(path, run_ids | {self._name: client.run_id})
        return client

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """Swallow any error, and warn of the first."""
        try:
            yield
        except Exception as error:  # Each client has its own exception classes.
            if not self._has_warned:
                warn(f"Training goes on, but {self._name} has failed: {error}")
            self._has_warned = True


class _TrackerClient(Protocol):
    """One run in a tracker."""

    run_id: str

    def add(self, step: int, values: Mapping[str, float]) -> None: ...
    def end(self, outcome: RunOutcome) -> None: ...


class _Wandb:
    """A run in Weights & Biases."""

    def __init__(self, run: RunFolder, run_id: str | None) -> None:
        import wandb

        local_folder = None if storage.is_remote(run.path) else run.path
        # The console shows samples of the user's text, and the metadata includes the command line.
        command_has_credentials = any(has_credentials(argument) for argument in sys.argv)
        self.run_id = run_id or uuid.uuid4().hex
        self._run = wandb.init(
            id=self.run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or posixpath.basename(run.path),
            project=os.environ.get("WANDB_PROJECT", "gapsum"),
            dir=os.environ.get("WANDB_DIR") or local_folder,
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=command_has_credentials),
        )
        self._run.config.update(_settings_without_credentials(run), allow_val_change=True)
        # W&B's own step may never go back, but ours does when a run resumes from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def end(self, outcome: RunOutcome) -> None:
        if outcome == "KILLED":
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if outcome == "FINISHED" else 1)


class _Mlflow:
    """A run in MLflow."""

    def __init__(self, run: RunFolder, run_id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = mlflow.MlflowClient()
        self.run_id = run_id or os.environ.get("MLFLOW_RUN_ID") or self._create_run(posixpath.basename(run.path))
        self._client.update_run(self.run_id, status="RUNNING")
        # The settings become tags, because MLflow's parameters cannot change, and --steps or --learning-rate may.
        settings = _settings_without_credentials(run)
        tags = [mlflow.entities.RunTag(name, json.dumps(value)) for name, value in settings.items()]
        self._client.log_batch(self.run_id, tags=tags)

    def _create_run(self, run_name: str) -> str:
        """Create a run, and its experiment if there is none. Return the run's id."""
        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "gapsum")
        experiment = self._client.get_experiment_by_name(experiment_name)
        experiment_id = experiment.experiment_id if experiment else self._client.create_experiment(experiment_name)
        return str(self._client.create_run(experiment_id, run_name=run_name).info.run_id)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        milliseconds = int(time.time() * 1000)
        metrics = []
        for name, value in values.items():
            allowed_name = re.sub(r"[^\w./ -]", "_", name)  # MLflow refuses all other characters.
            metrics.append(Metric(allowed_name, value, milliseconds, step))
        self._client.log_batch(self.run_id, metrics)

    def end(self, outcome: RunOutcome) -> None:
        self._client.set_terminated(self.run_id, outcome)


_CLIENTS: dict[str, Callable[[RunFolder, str | None], _TrackerClient]] = {"wandb": _Wandb, "mlflow": _Mlflow}


def _settings_without_credentials(run: RunFolder) -> dict[str, Any]:
    return redact_values(run.settings)
