"""Writes a run's models: its result, its template, and its snapshots while it trains. Only the first rank does this."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from gapsum.io import storage
from gapsum.io.models.checkpoint import Checkpoint, finished_steps
from gapsum.io.tensor_file import StoredTensor
from gapsum.model.checkpoints.template import PLACEHOLDER_STEP, write_template
from gapsum.model.checkpoints.writing import write_model
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.training.job import TrainingJob
from gapsum.training.resume import missing_snapshots
from gapsum.training.run import RunFolder, record_optimizer, snapshot_folder

if TYPE_CHECKING:
    from gapsum.training.task import Task

# The title of the card's section with the test scores, which hold only for the run's result.
_SCORES_TITLE = "Scores"


def export_model(job: TrainingJob, task: "Task", weights: Mapping[str, StoredTensor], step: int, folder: str) -> None:
    """Write the model of a step into `folder`, with its card and the name of its optimizer."""
    sections = task.card_sections()
    if step == PLACEHOLDER_STEP and _SCORES_TITLE in sections:
        sections[_SCORES_TITLE] = "It was not tested."
    job.write_model_card(folder, step, sections, task.card_languages())
    record_optimizer(folder, job.settings.optimizer)
    task.export(weights, folder)


def export_template(job: TrainingJob, task: "Task", weight_names: Sequence[str], folder: str) -> None:
    """Write the template with which any of the run's checkpoints becomes the model that `export_model` would write."""

    def export(placeholders: Mapping[str, StoredTensor], scratch_folder: str) -> None:
        export_model(job, task, placeholders, PLACEHOLDER_STEP, scratch_folder)

    # Adapters are merged into the weights of --init, and so have no names in the model.
    write_template(folder, export, () if job.settings.lora else weight_names, task.tokenizer_fingerprint)


class SnapshotWriter:
    """Writes the model of each step in `--snapshots` once its checkpoint is complete, while training continues."""

    def __init__(self, run: RunFolder, steps: Sequence[int], uses_lora: bool) -> None:
        self._run = run
        self._steps = steps
        self._uses_lora = uses_lora
        self._background = ThreadPoolExecutor(1)

    def start_missing(self) -> None:
        """Start writing the snapshots that have a checkpoint, and that a killed job has left undone."""
        saved_steps = finished_steps(self._run.checkpoints)
        for step in missing_snapshots(self._run, [step for step in self._steps if step in saved_steps]):
            self.start(step)

    def start(self, step: int) -> None:
        """Start writing the snapshot of a step that has just been saved, if it is to have one."""
        if step not in self._steps:
            return
        if self._uses_lora:  # Merging builds a model, which must not share torch's global state with a training step.
            self._try_writing(step)
        else:
            self._background.submit(self._try_writing, step)

    def wait(self) -> None:
        """Return when every snapshot that was started is written, or has failed. No more can be started."""
        self._background.shutdown()

    def write_missing(self) -> None:
        """Write each snapshot that is still missing at the run's end. Here a failure to write is an error."""
        for step in missing_snapshots(self._run, self._steps):
            self._write(step)

    def remove_rolled_back(self) -> None:
        """Remove the snapshots after the last checkpoint, whose steps a run that has diverged will take again."""
        last_step = max(finished_steps(self._run.checkpoints), default=0)
        for step in self._steps:
            if step > last_step:
                storage.remove(snapshot_folder(self._run.path, step))

    def _try_writing(self, step: int) -> None:
        try:
            self._write(step)
        except (GapsumError, OSError) as error:  # The checkpoint stays, so this is no reason to end the training.
            warn(f"The snapshot of step {step:,} is put off until the run ends or resumes: {error}")

    def _write(self, step: int) -> None:
        checkpoint = Checkpoint.at(self._run.checkpoints, step)
        if checkpoint is None or not all(map(checkpoint.is_intact, checkpoint.parts)):
            warn(f"There is no snapshot of step {step:,}, since its checkpoint is damaged or gone.")
            return
        folder = snapshot_folder(self._run.path, step)
        write_model(self._run.path, [checkpoint], folder)
        say(f"The snapshot of step {step:,} is in {folder}")
