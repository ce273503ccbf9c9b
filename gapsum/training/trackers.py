"""W&B and MLflow. A tracker works in a thread of its own, and so can neither stop nor hold up training."""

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
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gapsum.io import formats, storage
from gapsum.runtime.credentials import has_credentials, redacted_values
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import warn
from gapsum.training.run import RunFolder

_LAST_WAIT_SECONDS = 20.0


class _Client(Protocol):
    id: str

    def add(self, step: int, values: Mapping[str, float]) -> None: ...
    def end(self, outcome: str) -> None: ...


def _settings_of(run: RunFolder) -> dict[str, Any]:
    return redacted_values(run.settings)


class _Wandb:
    def __init__(self, run: RunFolder, id: str | None) -> None:
        import wandb

        self.id = id or uuid.uuid4().hex
        self._run = wandb.init(
            id=self.id,
            resume="allow",
            name=os.environ.get("WANDB_NAME") or posixpath.basename(run.path),
            project=os.environ.get("WANDB_PROJECT", "gapsum"),
            dir=os.environ.get("WANDB_DIR") or (None if storage.is_remote(run.path) else run.path),
            reinit="create_new",
            # The console shows samples of the user's text, and the metadata has the command line.
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=any(map(has_credentials, sys.argv))),
        )
        self._run.config.update(_settings_of(run), allow_val_change=True)
        # Its own step may never go back, as ours does after a resume.
        self._run.define_metric("*", step_metric="step")

    def add(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def end(self, outcome: str) -> None:
        if outcome == "KILLED":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(outcome != "FINISHED"))


class _Mlflow:
    def __init__(self, run: RunFolder, id: str | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if not (id := id or os.environ.get("MLFLOW_RUN_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "gapsum")
            found = client.get_experiment_by_name(name)
            experiment = found.experiment_id if found else client.create_experiment(name)
            id = client.create_run(experiment, run_name=posixpath.basename(run.path)).info.run_id
        self.id = str(id)
        client.update_run(self.id, status="RUNNING")
        # As tags, since a parameter could never change, and the steps or the rate may.
        tags = [mlflow.entities.RunTag(name, json.dumps(value)) for name, value in _settings_of(run).items()]
        client.log_batch(self.id, tags=tags)

    def add(self, step: int, values: Mapping[str, float]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        self._client.log_batch(self.id, [Metric(re.sub(r"[^\w./ -]", "_", n), v, now, step) for n, v in values.items()])

    def end(self, outcome: str) -> None:
        self._client.set_terminated(self.id, outcome)


_CLIENTS: dict[str, Callable[[RunFolder, str | None], _Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}


class Tracker:
    """One tracker run for all starts of a run. It gets numbers and settings, and never a document's text."""

    def __init__(self, name: str, run: RunFolder) -> None:
        self._name = name
        # Lines of metrics, and last how the start ended.
        self._queue: queue.SimpleQueue[tuple[int, Mapping[str, float]] | str] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, args=(run,), daemon=True)
        self._thread.start()

    def add(self, step: int, values: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._queue.put((step, values))

    def end(self, outcome: str) -> None:
        """FINISHED, KILLED for a run that stopped to go on later, or FAILED."""
        self._queue.put(outcome)
        self._thread.join(_LAST_WAIT_SECONDS)
        if self._thread.is_alive():
            warn(f"{self._name} is slow, and lacks the last figures. metrics.jsonl has them all.")

    def _send(self, run: RunFolder) -> None:
        has_warned = False

        def attempt(action: Callable[..., Any], *arguments: object) -> Any:
            nonlocal has_warned
            try:
                return action(*arguments)
            except Exception as error:  # Each client has its own exception classes.
                if not has_warned:
                    warn(f"Training goes on, but {self._name} has failed: {error}")
                has_warned = True

        if client := attempt(self._connected, run):
            while not isinstance(item := self._queue.get(), str):
                attempt(client.add, *item)
            attempt(client.end, item)

    def _connected(self, run: RunFolder) -> _Client:
        path = storage.join(run.path, "tracker.json")
        noted = formats.TRACKER.read(path) if storage.exists(path) else formats.TRACKER.header
        client = _CLIENTS[self._name](run, noted.get(self._name))
        with contextlib.suppress(GapsumError, OSError):  # The run's own writes tell of a full disk.
            storage.write_json(path, noted | {self._name: client.id})
        return client
