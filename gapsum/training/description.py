"""What a training command asks of its ranks. Needs no torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gapsum.training.branch import checked_origin
from gapsum.training.resume import require_continuable
from gapsum.training.run import RunFolder
from gapsum.training.settings import TrainingSettings

if TYPE_CHECKING:
    from gapsum.training.task import Task


@dataclass(frozen=True)
class JobDescription:
    command: str
    settings: TrainingSettings
    # Everything that decides the result: settings, and fingerprints of the data and the tokenizer.
    identity: Mapping[str, Any]
    make_task: Callable[[RunFolder], "Task"]
    # Runs on the first rank before the task is made, and may add files to the run.
    prepare: Callable[[RunFolder], None] | None = None
    keep_weights: Literal["all", "model", "none"] = "all"
    patience: int = 0

    def checked_folder(self) -> RunFolder:
        self.settings._require_extras()
        run = RunFolder(self.settings.out)
        require_continuable(run, self.command, self.identity)
        if self.settings.cool_down_from and not run.has_begun:
            checked_origin(self.settings.cool_down_from, self.command, self.identity)
        return run
