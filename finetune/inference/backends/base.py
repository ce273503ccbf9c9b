"""What `Summarizer` needs of a model."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from finetune.decoding.summary import Summary
from finetune.inference.settings import ModelSettings
from gapsum.commands.settings import flag_of, specs_of
from gapsum.io.model_source import lasting_name, local_folder
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import start_identity


class Backend(ABC):
    """Making one checks the settings against the model, without its weights and without torch."""

    # How many documents a job hands it at once, by device. A kill costs no more than that.
    at_once = {"cpu": 64, "cuda": 1024}  # noqa: RUF012

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    @abstractmethod
    def load(self) -> None: ...

    @abstractmethod
    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """In order. `settings` may differ from its own, but not in how it is loaded. Threads may call this."""

    def introduce(self) -> None:  # noqa: B027
        """Tell the user which settings are in force."""

    @property
    def fallback(self) -> str | None:
        """The warning for a model that must run on the CPU although this machine has a GPU."""
        return None

    def cutting(self, settings: ModelSettings) -> str:
        """Ends the warning "3 of 9 documents were cut"."""
        return "."

    def identity(self) -> dict[str, Any]:
        """By which a job knows the model that it was begun with."""
        found = start_identity(self.settings.model)
        return {"model": found["init"], "weights": found.get("init_weights")}

    def local_gpus(self) -> int:
        """How many of this machine's it may use."""
        import torch

        gpus, device = torch.cuda.device_count(), self.settings.device
        return 0 if device == "cpu" else gpus if device in (None, "cuda") else min(gpus, 1)

    def lasting_name(self) -> str:
        return lasting_name(self.settings.model)

    def weight_bytes(self) -> int | None:
        """Downloads the weights if need be."""
        folder = glob.escape(local_folder(self.settings.model, weights=True))
        return sum(map(os.path.getsize, glob.glob(f"{folder}/*.safetensors") or glob.glob(f"{folder}/*model*.bin")))


def require_only(settings: ModelSettings, usable: Collection[str], what: str) -> None:
    """Refuse a flag that would do nothing."""
    for spec in specs_of(ModelSettings):
        if spec.name not in (*usable, "model") and getattr(settings, spec.name) != spec.default:
            raise GapsumError(f"{spec.label} does not apply to {settings.model}, which is {what}.")


def refuse(settings: ModelSettings, name: str, what: str) -> None:
    if getattr(settings, name):
        raise GapsumError(f"{flag_of(name)} does not apply to {settings.model}, which is {what}.")
