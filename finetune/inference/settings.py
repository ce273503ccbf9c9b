"""Which model summarizes, and how."""

import re
from dataclasses import dataclass
from typing import Literal

from finetune.decoding.settings import DecodingSettings
from gapsum.commands.settings import setting
from gapsum.runtime.errors import GapsumError

ENDPOINT_PREFIX = "openai:"
USUAL_PROMPT = "Summarize this text in a few sentences. Write only the summary."


@dataclass(frozen=True, kw_only=True)
class ModelSettings(DecodingSettings):
    model: str = setting(
        f"a run, a model's folder, an export, a hub name or {ENDPOINT_PREFIX}NAME; its own settings are the default",
        positional=True,
        may_change=True,
    )
    prompt: str | None = setting(
        "for a chat model; the document takes the place of {document}, or else follows (default: asks for a summary)",
        None,
    )
    endpoint: str | None = setting(
        "an OpenAI-compatible server that has MODEL, with the key in OPENAI_API_KEY (default: OPENAI_BASE_URL)",
        None,
        metavar="URL",
        may_change=True,
    )
    two_stage: bool = setting(
        "summarize a long document in windows and then their summaries, instead of cutting", False, topic="Decoding"
    )
    precision: Literal["fp32", "bf16"] = setting("bf16 halves the memory, and changes some summaries", "fp32")
    device: str | None = setting(
        "cpu, cuda or cuda:N (default: a GPU if there is one)",
        None,
        topic="Memory and speed",
        convert=str,
        may_change=True,
    )

    def _check_together(self) -> None:
        super()._check_together()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device or "cpu"):
            raise GapsumError(f"--device must be cpu, cuda or cuda:N, not '{self.device}'.")
        if self.endpoint is not None and not re.match(r"https?://\S", self.endpoint):
            raise GapsumError("--endpoint must be an address such as http://localhost:8000/v1.")

    @property
    def _is_remote(self) -> bool:
        return self.endpoint is not None or self.model.startswith(ENDPOINT_PREFIX)
