"""Declares the flags that say which model summarizes, and how."""

import re
from dataclasses import dataclass
from typing import Literal

from finetune.evaluation.support.settings import CheckerSettings, fetch_checker
from finetune.models.long_documents import LongDocuments
from finetune.models.settings import CandidateSettings, DecodingSettings
from gapsum.commands.settings import setting
from gapsum.io.models.model_source import fetch_model
from gapsum.model.device import DeviceSettings
from gapsum.model.resolve import ENDPOINT_PREFIX, Model, resolve_model
from gapsum.runtime.errors import GapsumError

DEFAULT_CHOICE = "consensus"


@dataclass(frozen=True, kw_only=True)
class ModelSettings(CheckerSettings, CandidateSettings, DeviceSettings, DecodingSettings):
    """The flags that `Summarizer`, `summarize` and `serve` share."""

    model: str = setting(
        f"a run, a model's folder, an export, a hub name or {ENDPOINT_PREFIX}NAME; its own settings are the default",
        positional=True,
        may_change=True,
    )
    endpoint: str | None = setting(
        "an OpenAI-compatible server that runs MODEL; its key is read from OPENAI_API_KEY (default: OPENAI_BASE_URL)",
        None,
        metavar="URL",
        may_change=True,
    )
    cut: bool | None = setting(
        "truncate a long document, instead of reading sentences chosen from all of it "
        "(default: only for known data sets)",
        None,
        topic="Decoding",
    )
    two_stage: bool = setting("summarize a long document window by window, and then summarize those summaries", False)
    precision: Literal["fp32", "bf16"] = setting(
        "the type of the weights; bf16 halves the memory, and changes some summaries", "fp32"
    )
    choose: Literal["likelihood", "consensus", "support"] | None = setting(
        "which candidate to take: the likeliest, the one most like the others, or the one that the document "
        f"supports best (default: {DEFAULT_CHOICE})",
        None,
        topic="Candidates",
    )
    seed: int = setting("the random seed for sampling with --temperature", 0, minimum=0)

    def _check_together(self) -> None:
        super()._check_together()
        if self.choose and self.candidates is None:
            raise GapsumError("--choose picks one of several summaries. Give --candidates N.")
        if self.cut and (self.two_stage or self.windows):
            raise GapsumError("--cut leaves nothing for --two-stage or --windows to read. Give one of them.")
        if self.candidates and self.beams:
            raise GapsumError(
                "--beams does not apply to --candidates. Give --group-beams to set each candidate's beams."
            )
        if self.seed and self.temperature is None:
            raise GapsumError("--seed applies only to sampling. Give --temperature, or leave out --seed.")
        self._refuse_unused_checker(self.choose == "support", "--choose support")
        if self.endpoint is not None and not re.match(r"https?://\S", self.endpoint):
            raise GapsumError("--endpoint must be an address such as http://localhost:8000/v1.")

    @property
    def _long_documents(self) -> LongDocuments:
        """Return what the model reads of a document that overflows its window."""
        if self.two_stage:
            return "two-stage"
        return "cut" if self.cut else "select"

    def _resolve_model(self) -> Model:
        """Return MODEL, which with `--endpoint` is on that server, whatever its name."""
        return resolve_model(self.model, on_server=self.endpoint is not None)

    def _fetch_models(self) -> None:
        """Download the model and the checker, if they are on the hub."""
        if not self._resolve_model().is_endpoint:
            fetch_model(self.model, weights=True)
        if self.choose == "support":
            fetch_checker(self.checker)
