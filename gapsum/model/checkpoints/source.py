"""Finds the checkpoints that a name stands for, and opens them safely while their run may still be training."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gapsum.io import formats, storage
from gapsum.io.models.checkpoint import MANIFEST, Checkpoint, checkpoint_folder, finished_steps
from gapsum.io.models.checkpoint_readers import holding
from gapsum.io.models.model_source import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER, canonical_path
from gapsum.runtime.errors import GapsumError, JobFailedError, MissingInputError
from gapsum.runtime.progress import say, warn

_STEP_OF_RUN = re.compile(r"(?P<run>.+)/(?P<kind>checkpoints|snapshots)/step-(?P<step>\d+)")
# How often the newest checkpoint is looked for again, if the run has removed it before it could be held.
_ATTEMPTS = 5


class _DamagedError(GapsumError):
    """A checkpoint does not match its checksums."""


class _RemovedError(GapsumError):
    """A checkpoint was there a moment ago, and its run has removed it."""


def run_and_step(path: str) -> tuple[str, int] | None:
    """Return the run and the step in the absolute path of a checkpoint or a snapshot, and None for any other path."""
    match = _STEP_OF_RUN.fullmatch(path)
    return (match["run"], int(match["step"])) if match else None


def step_name(run: str, step: int) -> str:
    """Return a short name for a run's model of one step, such as "large-step-1000"."""
    return f"{posixpath.basename(run)}-step-{step}"


def find_checkpoint_source(name: str) -> "CheckpointSource | None":
    """Return the source that a checkpoint or an unfinished run is, and None for any other model."""
    path = canonical_path(name)
    has_manifest = storage.exists(storage.join(path, MANIFEST))
    if has_manifest and os.path.islink(path) and not run_and_step(path):
        path = os.path.realpath(path)

    config = storage.join(path, "config.json")
    if storage.exists(config):  # Other trainers keep whole models in folders such as checkpoints/step-100.
        has_trained = any(storage.exists(storage.join(path, name)) for name in ("checkpoints", "metrics.jsonl"))
        run = formats.RUN.peek(config) if has_trained else {}
        return CheckpointSource(path) if run and run.get("finished_steps") is None else None

    match = _STEP_OF_RUN.fullmatch(path)
    if match and match["kind"] == "checkpoints" and formats.RUN.peek(storage.join(match["run"], "config.json")):
        return CheckpointSource(match["run"], int(match["step"]))
    if has_manifest:
        raise GapsumError(
            f"{name} is a checkpoint outside its run, and holds no tokenizer or config. Put it back as "
            "RUN/checkpoints/step-N. To move a model alone, use `gapsum export --format transformers`."
        )
    return None


@dataclass(frozen=True)
class CheckpointSource:
    """One checkpoint of a run. Without a `step`, it is the newest intact one at the moment when it is opened."""

    run: str
    step: int | None = None

    @property
    def checkpoints(self) -> str:
        """The folder with all of the run's checkpoints."""
        return storage.join(self.run, "checkpoints")

    @property
    def has_older_model(self) -> bool:
        """Whether this is a run that is being extended, and so still has the model with which it once finished."""
        last_files = ("model/config.json", f"{ADAPTER_FOLDER}/{ADAPTER_CONFIG_FILE}")
        return self.step is None and any(storage.exists(storage.join(self.run, name)) for name in last_files)

    def steps(self, count: int = 1, damaged: Sequence[int] = ()) -> list[int]:
        """Return the last `count` steps that have a checkpoint, up to this one. This reads no weights."""
        kept = [step for step in finished_steps(self.checkpoints) if step not in damaged]
        if self.step is not None and self.step not in kept:
            folder = checkpoint_folder(self.checkpoints, self.step)
            raise MissingInputError(
                f"{folder} does not exist, or is not complete. The steps that the run has: {list_steps(kept)}. "
                "A run keeps only its last --keep-checkpoints, and those of --snapshots.",
                folder,
            )
        if damaged and not kept:
            raise GapsumError(f"Every checkpoint in {self.checkpoints} is damaged. Restore one from a backup.")
        if not kept:
            raise MissingInputError(
                f"The run {self.run} has no model yet, and no checkpoint. Wait for its first save, "
                "or run its command again.",
                self.run,
            )
        reachable = [step for step in kept if self.step is None or step <= self.step]
        if len(reachable) < count:
            raise GapsumError(
                f"--average {count} needs {count} checkpoints up to step {reachable[-1]:,}, and {self.run} has "
                f"{len(reachable)}: {list_steps(reachable)}. Average fewer, or train with more --keep-checkpoints."
            )
        return reachable[-count:]

    @contextlib.contextmanager
    def opened(self, count: int = 1) -> Iterator[list[Checkpoint]]:
        """Yield the last `count` checkpoints up to this one, verified, and held against rotation for the block."""
        with contextlib.ExitStack() as held:
            checkpoints = self._hold_intact(count, held)
            steps = [checkpoint.step for checkpoint in checkpoints]
            if count > 1:
                say(f"Averaging {count} checkpoints of {self.run}, of the steps {list_steps(steps)}.")
            elif self.step is None:
                say(f"{self.run} has not finished, so its newest checkpoint is used: {checkpoints[0].folder}")
            try:
                yield checkpoints
            except (GapsumError, OSError):
                for step in steps:
                    self._require_present(step)
                raise

    def _hold_intact(self, count: int, held: contextlib.ExitStack) -> list[Checkpoint]:
        """Return intact checkpoints, which stay held until `held` closes. Only a named step must be that very one."""
        damaged: list[int] = []
        removals = 0
        while True:
            steps = self.steps(count, damaged)
            with contextlib.ExitStack() as attempt:
                try:
                    # All are held before any is verified, which takes long.
                    checkpoints = [attempt.enter_context(holding(self._open(step))) for step in steps]
                    for checkpoint in reversed(checkpoints):
                        self._verify(checkpoint)
                except _RemovedError:
                    removals += 1
                    if self.step is not None or removals == _ATTEMPTS:
                        raise
                except _DamagedError:
                    if self.step is not None or count > 1:
                        raise
                    warn(f"{checkpoint_folder(self.checkpoints, steps[0])} is damaged, so it is skipped.")
                    damaged += steps
                else:
                    held.enter_context(attempt.pop_all())
                    return checkpoints

    def _open(self, step: int) -> Checkpoint:
        """Return a step's checkpoint, of which only the manifest has been checked."""
        checkpoint = Checkpoint.at(self.checkpoints, step)
        if checkpoint is None:
            self._require_present(step)
            raise self._damaged_error(step, MANIFEST)
        return checkpoint

    def _verify(self, checkpoint: Checkpoint) -> None:
        """Raise unless every part matches its checksum."""
        for part in checkpoint.parts:
            try:
                is_intact = checkpoint.is_intact(part)
            except (MissingInputError, JobFailedError, OSError):
                self._require_present(checkpoint.step)
                raise
            if not is_intact:
                self._require_present(checkpoint.step)
                raise self._damaged_error(checkpoint.step, part)

    def _require_present(self, step: int) -> None:
        """Raise if the run has removed this checkpoint, which explains any failure to read it."""
        folder = checkpoint_folder(self.checkpoints, step)
        if not storage.exists(storage.join(folder, MANIFEST)):
            raise _RemovedError(
                f"The run removed {folder} while it was being read. Give the command again, with a newer checkpoint "
                "or a snapshot. A reader with write access to the run holds its checkpoint back."
            )

    def _damaged_error(self, step: int, file: str) -> _DamagedError:
        folder = checkpoint_folder(self.checkpoints, step)
        return _DamagedError(f"{folder} is damaged: {file} fails its checksum. Restore it, or name another checkpoint.")


def list_steps(steps: Sequence[int]) -> str:
    """Return steps as a message lists them: without separators of thousands, as in the names of their folders."""
    return ", ".join(map(str, steps)) or "none"
