"""Defines what a training command hands to `runner.run_job`, and through that to each rank. Needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gapsum.io.models.model_card import name_for_card, render_card, save_card
from gapsum.training.cool_down import open_origin
from gapsum.training.resume import require_continuable
from gapsum.training.run import RunFolder
from gapsum.training.settings import TrainingSettings

if TYPE_CHECKING:
    from gapsum.training.task import Task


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
        if self.settings.cool_down_from and not run.has_begun:
            open_origin(self.settings.cool_down_from, self.command, self.identity)
        return run

    def write_model_card(self, folder: str, step: int, task_sections: Mapping[str, str]) -> None:
        """Write the card of the model of this step: where the model came from, and then the task's sections."""
        settings, base_model = self.settings, self.identity.get("init")
        start = name_for_card(base_model) if base_model else "random weights"
        origin = (
            f"`gapsum {self.command}` trained it from {start}, for {step:,} steps with {settings.optimizer}, "
            f"batches of {settings.batch_size:,} and a rate of {settings.learning_rate:g}."
        )
        if settings.lora:
            origin += f" Only LoRA adapters of rank {settings.lora} were trained."
        save_card(folder, render_card({"Origin": origin, **task_sections}, base=base_model))
