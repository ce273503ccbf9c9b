"""Defines what a training command hands to `runner.run_job`, and through that to each rank. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from gapsum.commands.settings import setting_values
from gapsum.io.folder import require_same_settings
from gapsum.io.models.model_card import name_for_card, render_card, save_card
from gapsum.training.branching.origin import Origin, copy_origin, discard_copy, open_origin
from gapsum.training.branching.phases import phases_for_card
from gapsum.training.branching.record import Branch, phases_of, schedule_of
from gapsum.training.branching.schedule import cool_down_segment
from gapsum.training.resume import require_continuable, require_same_start_model
from gapsum.training.run import RunFolder
from gapsum.training.settings import TrainingSettings

if TYPE_CHECKING:
    from gapsum.training.task import Task

_BRANCH_SETTINGS = ("branch_from", "cool_down_from", "cool_down_steps")
_SCHEDULE_SETTINGS = (*_BRANCH_SETTINGS, "learning_rate", "warmup_steps", "schedule")


@dataclass
class TrainingJob(ABC):
    """One run that is ready to train. A command subclasses this to say which task each rank makes."""

    # The command's name, such as "finetune".
    command: str
    # The resolved settings, in which nothing is left to the presets.
    settings: TrainingSettings
    # Everything that decides the result: settings, and fingerprints of the data and the tokenizer.
    identity: Mapping[str, Any]
    keep_weights: Literal["all", "model", "none"] = "all"
    patience: int = 0

    def store_plan(self, run: RunFolder) -> None:  # noqa: B027
        """Store with the run what the tasks will read from it. The first rank calls this before any task is made."""

    @abstractmethod
    def make_task(self, run: RunFolder) -> "Task":
        """Return the task to train. Every rank calls this, and only here may a command import torch."""

    def open_folder(self) -> RunFolder:
        """Return the run's folder, or raise if this job may not begin or continue there."""
        self.settings._require_extras()
        run = RunFolder(self.settings.out)
        require_continuable(run, self.command, self.identity)
        if self.settings._origin_checkpoint and not run.has_begun:
            origin = open_origin(self.settings, self.command)
            self.plan_branch(origin)
            if self.settings.lora:  # The checkpoint holds only the adapters.
                require_same_start_model(origin.run, weights_only=True)
        return run

    def create_run(self, run: RunFolder) -> None:
        """Write the first files of a run that has not begun, in place of any from an earlier attempt."""
        origin = open_origin(self.settings, self.command) if self.settings._origin_checkpoint else None
        discard_copy(run)
        run.config = {}
        run.save(command=self.command, settings=setting_values(self.settings), finished_steps=None)
        if origin:
            others = self.identity.keys() - _SCHEDULE_SETTINGS
            is_same_loss = all(origin.run.identity.get(name) == self.identity[name] for name in others)
            copy_origin(origin, run, is_same_loss=is_same_loss, new_tensors=self.branch_tensors(origin))
            self.plan_branch(origin).store(run)

    def plan_branch(self, origin: Origin) -> Branch:
        """Return how the run goes on from its origin, or raise if it cannot. By default it may only cool down."""
        shared = {name: value for name, value in self.identity.items() if name not in _BRANCH_SETTINGS}
        remedy = "A cool-down needs the settings of the run that it branches from."
        require_same_settings(origin.run.path, origin.run.identity, shared, remedy)
        schedule = [*schedule_of(origin.run), cool_down_segment(origin.step, self.settings.steps)]
        return Branch(step=origin.step, schedule=schedule, earlier_phases=phases_of(origin.run, origin.step))

    def branch_tensors(self, origin: Origin) -> Mapping[str, NDArray[np.float32]]:
        """Return the tensors that a branch needs in place of those in the origin's checkpoint, by their names there."""
        return {}

    def write_model_card(
        self, folder: str, step: int, task_sections: Mapping[str, str], languages: Sequence[str]
    ) -> None:
        """Write the card of the model of this step: where the model came from, and then the task's sections."""
        settings, base_model = self.settings, self.identity.get("init")
        start = name_for_card(base_model) if base_model else "random weights"
        origin = f"`gapsum {self.command}` trained it from {start}, for {step:,} steps with {settings.optimizer}, "
        phases = phases_for_card(RunFolder(settings.out), step)
        if phases:
            origin += "in the phases below. The section on its data is about the last of them."
        else:
            origin += f"batches of {settings.batch_size:,} and a rate of {settings.learning_rate:g}."
        if settings.lora:
            origin += f" Only LoRA adapters of rank {settings.lora} were trained."
        sections = {"Origin": origin, "Phases": phases, **task_sections}
        save_card(folder, render_card(sections, base=base_model, languages=languages))
