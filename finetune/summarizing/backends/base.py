"""What `Summarizer` needs of a model."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.settings import ModelSettings
from gapsum.commands.settings import flag_of, specs_of
from gapsum.io.fingerprint import weight_files
from gapsum.io.folder import require_same
from gapsum.io.model_source import lasting_name, local_folder, model_fingerprint
from gapsum.runtime.errors import GapsumError

# Among a summary's details: a passing fault left the document without an answer, so a job asks for it again.
ASK_AGAIN = "ask_again"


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

    @abstractmethod
    def warning_of_long_documents(self, settings: ModelSettings) -> str:
        """Return the end of the warning "3 of 9 documents ...", for those that were read in part."""

    def identity(self) -> dict[str, Any]:
        """What a job stores, to know the model that it was begun with."""
        fingerprint = model_fingerprint(self.settings.model)
        return {"model": self.lasting_name(), "weights": fingerprint.weights, "model_settings": fingerprint.settings}

    def require_same_model(self, out: str, stored: Mapping[str, Any]) -> None:
        """Refuse to continue the job that writes `out` with another model than its `stored` settings describe."""
        name = self.lasting_name()
        if name.removesuffix("/model") != stored["model"].removesuffix("/model"):  # Or it is the same run's.
            require_same(out, stored, {"model": name})
        if weights := stored.get("weights"):
            fingerprint = model_fingerprint(self.settings.model, like=weights)
            present = {"weights": fingerprint.weights, "model_settings": fingerprint.settings}
            remedy = f"{self.settings.model} has changed since that job began. Restore it, or choose another --out."
            require_same(out, stored, present, remedy)

    def require_meant_server(self, out: str, stored: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuse to send a job's documents to a server that neither its `stored` settings nor the user has named."""

    def must_ask_again(self, row: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """Whether a row of a job with these `stored` settings still lacks its answer."""
        return row.get(ASK_AGAIN) is True

    def local_gpus(self) -> int:
        """How many of this machine's it may use."""
        import torch

        gpus, device = torch.cuda.device_count(), self.settings.device
        return 0 if device == "cpu" else gpus if device in (None, "cuda") else min(gpus, 1)

    def lasting_name(self) -> str:
        return lasting_name(self.settings.model)

    def weight_bytes(self) -> int | None:
        """Downloads the weights if need be."""
        folder = local_folder(self.settings.model, weights=True)
        return sum(os.path.getsize(os.path.join(folder, name)) for name in weight_files(os.listdir(folder)))


def require_only(settings: ModelSettings, usable: Collection[str], what: str) -> None:
    """Refuse a flag that would do nothing."""
    for spec in specs_of(ModelSettings):
        if spec.name not in (*usable, "model") and getattr(settings, spec.name) != spec.default:
            raise GapsumError(f"{spec.label} does not apply to {settings.model}, which is {what}.")


def refuse(settings: ModelSettings, name: str, what: str) -> None:
    if getattr(settings, name):
        raise GapsumError(f"{flag_of(name)} does not apply to {settings.model}, which is {what}.")
