"""Defines `Backend`, through which `Summarizer`, `summarize` and `serve` run any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from finetune.models.summary import Summary
from finetune.summarizing.settings import ModelSettings
from gapsum.commands.settings import flag_of, setting_specs
from gapsum.io.folder import require_same_settings
from gapsum.io.migrations import migrate_summary_row
from gapsum.model.resolve import Model
from gapsum.runtime.errors import GapsumError

# An extra field of a summary: a temporary fault left the document without an answer, so a job will retry it.
ASK_AGAIN = "ask_again"
# The keys under which a job stores the two parts of its model's fingerprint.
_FINGERPRINT_KEYS = ("weights", "model_settings")


class Backend(ABC):
    """Runs one kind of model. Its constructor checks the settings against the model, without its weights or torch."""

    # How many documents a job summarizes before it stores them, by device. A killed worker loses no more than that.
    documents_per_batch = {"cpu": 64, "cuda": 1024}  # noqa: RUF012

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self.model = model
        self.settings = settings
        # Where the settings' language comes from, if not from a flag. It is worded to follow "from".
        self.language_origin: str | None = None

    @abstractmethod
    def load(self) -> None:
        """Get ready to summarize, by loading the weights or by making a client."""

    @abstractmethod
    def summarize(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """Yield each document's summary, in order. Several threads may call this at once.

        `settings` may differ from the backend's own, but not in how the model is loaded.
        """

    def print_settings(self) -> None:  # noqa: B027
        """Tell the user which settings are in force."""

    @property
    def cpu_fallback_warning(self) -> str | None:
        """Return the warning for a model that must run on the CPU although this machine has a GPU, or else None."""
        return None

    @abstractmethod
    def long_document_warning(self, settings: ModelSettings) -> str:
        """Return the end of the warning "3 of 9 documents ...", for those that were read in part."""

    def local_gpus(self) -> int:
        """Return how many of this machine's GPUs the model may use."""
        import torch

        if self.settings.device == "cpu":
            return 0
        gpus = torch.cuda.device_count()
        names_one_gpu = self.settings.device not in (None, "cuda")
        return min(gpus, 1) if names_one_gpu else gpus

    def weight_bytes(self) -> int | None:
        """Return the size of the weights, which are downloaded if need be, or None if they are on a server."""
        return self.model.weight_bytes()

    # For a job that can be continued

    def identity(self) -> dict[str, Any]:
        """Return the name and the fingerprint that a job stores, to recognize its model when it is continued."""
        fingerprint = dict(zip(_FINGERPRINT_KEYS, self.model.fingerprint(), strict=True))
        return {"model": self.model.canonical_name, **fingerprint}

    def require_same_model(self, out: str, stored: Mapping[str, Any]) -> None:
        """Raise if the job that writes `out` would continue with another model than its `stored` settings describe."""
        name = self.model.canonical_name
        if name.removesuffix("/model") != stored["model"].removesuffix("/model"):  # RUN and RUN/model are the same.
            require_same_settings(out, stored, {"model": name})
        if stored.get("weights"):
            remedy = f"{self.model.name} has changed since that job began. Restore it, or choose another --out."
            self.model.require_unchanged(out, stored, _FINGERPRINT_KEYS, remedy)

    def require_intended_server(self, out: str, stored: Mapping[str, Any]) -> None:  # noqa: B027
        """Raise if a job's documents would go to a server that neither its `stored` settings nor the user has named."""

    def needs_retry(self, row: Mapping[str, Any], stored: Mapping[str, Any]) -> bool:
        """Return whether a row of a job with these `stored` settings still lacks its answer."""
        return migrate_summary_row(row, stored).get(ASK_AGAIN) is True


def refuse_other_flags(settings: ModelSettings, usable: Collection[str], model_description: str) -> None:
    """Raise for any flag but the `usable` ones, since it would do nothing for this kind of model."""
    for spec in setting_specs(ModelSettings):
        if spec.name not in (*usable, "model") and getattr(settings, spec.name) != spec.default:
            raise GapsumError(f"{spec.label} does not apply to {settings.model}, which is {model_description}.")


def refuse_flag(settings: ModelSettings, name: str, model_description: str) -> None:
    """Raise if this flag is given, since it would do nothing for this kind of model."""
    if getattr(settings, name):
        raise GapsumError(f"{flag_of(name)} does not apply to {settings.model}, which is {model_description}.")
