"""A run's folder and its `config.json`. Needs no torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gapsum.io import formats, storage
from gapsum.io.folder import require_same, require_unused
from gapsum.io.model_source import ADAPTER, lasting_name, model_fingerprint, require_newest
from gapsum.io.tensor_file import is_whole
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.training.checkpoint.folder import finished_steps

T = TypeVar("T")

FOLDS_FOLDER = "folds"
# Names the part of candidates, checks or test summaries that was stored last, so that a scheduler sees the progress.
LATEST_PART = ".latest_part.json"
_TRAINED_WITH = "trained_with.json"
_START_KEYS = ("init_weights", "init_settings")


def start_identity(init: str | None) -> dict[str, Any]:
    """Names the starting model in a run's identity. `RunFolder` adds its fingerprint when the run begins."""
    return {"init": init and lasting_name(init)}


def start_fingerprint(init: str, like: str | None = None) -> dict[str, Any]:
    """The starting model's fingerprint, by the keys that it has in a run's identity."""
    found = model_fingerprint(init, like)
    return dict(zip(_START_KEYS, found, strict=True))


def note_optimizer(model: str, optimizer: str) -> None:
    storage.write_json(storage.join(model, _TRAINED_WITH), formats.TRAINED_WITH.header | {"optimizer": optimizer})


def noted_optimizer(init: str) -> str | None:
    """The one that last trained a model, or a run's model, if gapsum did that."""
    for path in filter(storage.exists, (storage.join(init, *inside, _TRAINED_WITH) for inside in ((), ("model",)))):
        formats.TRAINED_WITH.check(path, noted := storage.read_json(path))
        return noted.get("optimizer")
    return None


def snapshot_folder(run: str, step: int) -> str:
    return storage.join(run, "snapshots", f"step-{step}")


def restarts_of(config: Mapping[str, Any]) -> int:
    return int(config.get("restarts", max(config.get("starts", 1) - 1, 0)))


def _is_whole_model(folder: str) -> bool:
    return storage.exists(storage.join(folder, "config.json")) and is_whole(storage.join(folder, "model.safetensors"))


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = storage.absolute(path)
        self.model = storage.join(self.path, "model")
        self.adapter = storage.join(self.path, ADAPTER)
        self.checkpoints = storage.join(self.path, "checkpoints")
        self.tokenizer = storage.join(self.path, "tokenizer")
        self.metrics = storage.join(self.path, "metrics.jsonl")
        self._config_path = storage.join(self.path, "config.json")
        self.config: dict[str, Any] = {}
        self.reload()

    def reload(self) -> None:
        if storage.exists(self._config_path):
            self.config = storage.read_json(self._config_path)
            formats.RUN.check(self._config_path, self.config)

    @property
    def has_begun(self) -> bool:
        """A start that failed before training has nothing to protect, and may be made again with other settings."""
        return "starts" in self.config

    @property
    def identity(self) -> dict[str, Any]:
        return formats.LATER_SETTINGS | self.config["identity"]

    def require_continuable(self, command: str, identity: Mapping[str, Any]) -> None:
        """`identity` is everything that decides the run's result."""
        if not self.config:
            require_unused(self.path, "a run", [FOLDS_FOLDER] if identity.get("folds") else [])
        elif self.config["command"] != command:
            raise GapsumError(f"{self.path} is a run of `gapsum {self.config['command']}`. Choose another --out.")
        elif self.has_begun:
            # The same rate would diverge at the same step, so the run could never go on.
            free = {"learning_rate"} if self.config.get("diverged") else set()
            require_same(self.path, self.identity, {k: v for k, v in identity.items() if k not in free})
            is_under_way = self.config.get("finished_steps") is None and storage.exists(self.checkpoints)
            if not is_under_way:
                self.require_same_start()
            elif identity.get("lora"):  # Any other run has all that it needs in its checkpoints.
                self.require_same_start(weights_only=True)
        if init := self._pending_start(identity):
            require_newest(init)

    def _pending_start(self, identity: Mapping[str, Any]) -> str | None:
        """The model that the run has yet to begin from. A cool-down needs none, unless it trains adapters."""
        has_whole_checkpoint = identity.get("cool_down_from") and not identity.get("lora")
        return None if self.has_begun or has_whole_checkpoint else identity.get("init")

    def require_same_start(self, *, weights_only: bool = False) -> None:
        """Refuse if the model that the run began from has changed since. It may have been removed."""
        stored = self.config.get("identity", {})
        if not stored.get("init_weights"):
            return
        try:
            present = start_fingerprint(stored["init"], like=stored["init_weights"])
        except JobFailedError:  # A store that is down does not say that the model is gone.
            raise
        except GapsumError:
            return
        if weights_only:
            del present["init_settings"]
        if present["init_weights"]:
            remedy = f"{stored['init']} has changed since that run began from it. Restore it, or choose another --out."
            require_same(self.path, stored, present, remedy)

    def require_untrained(self) -> None:
        """For a run without checkpoints, which would start from the beginning."""
        if storage.exists(self.model) and not _is_whole_model(self.model):
            raise GapsumError(
                f"{self.model} is damaged, and no checkpoint is left. Restore it, or choose another --out."
            )
        if storage.exists(self.model):
            raise GapsumError(
                f"{self.path} has a trained model but no checkpoint to continue from. "
                f"To train it further, give `--init {self.path}` and another --out."
            )
        if self.config.get("finished_steps") is not None:
            raise GapsumError(f"{self.path} is finished and has no weights to continue from. Choose another --out.")

    def require_reachable(self, snapshots: Sequence[int], steps: int) -> None:
        """Refuse a snapshot of a step that the run has left behind."""
        saved = finished_steps(self.checkpoints) if snapshots else []
        for step in filter(self.lacks_snapshot, snapshots):
            if self.is_finished(steps) or (step not in saved and step < max(saved, default=0)):
                raise GapsumError(
                    f"{self.path} is past step {step:,} and has no snapshot of it. Take it out of --snapshots."
                )

    def lacks_snapshot(self, step: int) -> bool:
        return not _is_whole_model(snapshot_folder(self.path, step))

    def is_finished(self, steps: int, patience: int = 0) -> bool:
        finished = self.config.get("finished_steps")
        if finished is None or (finished < steps and not 0 < patience <= self.config["validations_since_best"]):
            return False
        return not self.config["exported"] or _is_whole_model(self.model)

    def derived(self, name: str, derive: Callable[[], T]) -> T:
        """A value that is worked out once, when the run starts, and stored with it."""
        stored = self.config.setdefault("derived", {})
        if name not in stored:
            stored[name] = derive()
        return stored[name]

    def save_start(self, identity: Mapping[str, Any], **description: Any) -> None:
        """The first start fingerprints the starting model. Extending a finished run is no restart."""
        fingerprint = {key: value for key, value in self.config.get("identity", {}).items() if key in _START_KEYS}
        if init := self._pending_start(identity):
            fingerprint = start_fingerprint(init)
        description["identity"] = {**identity, **fingerprint}
        is_restart = self.has_begun and self.config["finished_steps"] is None
        counts = {"starts": self.config.get("starts", 0) + 1, "restarts": restarts_of(self.config) + is_restart}
        self.save(**description, **counts, working_folder=os.getcwd(), finished_steps=None, diverged=False)

    def stored_settings(self, command: str) -> dict[str, Any]:
        """With paths that mean the same from any working folder."""
        if self.config.get("command") != command:
            return {}

        def rooted(text: str) -> str:
            for name, path in (("", text), (text[: text.find("=") + 1], text[text.find("=") + 1 :])):  # Or NAME=PATH.
                if os.path.exists(there := os.path.join(self.config.get("working_folder", ""), path)):
                    return text if storage.absolute(there) == storage.absolute(path) else name + there
            return text

        values = {name: value for name, value in self.config["settings"].items() if value is not None}
        for name in values.keys() & {"shards", "dataset", "init", "tokenizer"}:
            values[name] = rooted(values[name]) if isinstance(values[name], str) else [*map(rooted, values[name])]
        return values

    def save(self, **changes: Any) -> None:
        self.config = formats.RUN.header | self.config | changes
        storage.write_json(self._config_path, self.config)
