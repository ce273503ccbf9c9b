"""A model behind an OpenAI-compatible server. The official client waits and retries."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from finetune.data.rows import PROBLEM
from finetune.decoding.summary import Summary
from finetune.inference.backends.base import Backend, require_only
from finetune.inference.backends.prompting import CUT_OFF, messages_for, summary_of
from finetune.inference.settings import ENDPOINT_PREFIX, ModelSettings
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, JobFailedError, require_extra

REQUESTS_AT_ONCE = 8
_RETRIES, _KEY = 8, "OPENAI_API_KEY"
# Either may be the fault of one document.
_REFUSALS, _FAILURE = (400, 403, 413, 422), 500
# Servers other than OpenAI's have many words for an answer that is whole.
_UNFINISHED = ("length", "content_filter", "error", "abort", "tool_calls", "function_call")


class EndpointBackend(Backend):
    at_once = {"cpu": 1, "cuda": 1}  # noqa: RUF012

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        require_extra("openai", "openai", "An endpoint")
        self._check(settings)
        self._name = settings.model.removeprefix(ENDPOINT_PREFIX)
        self._address = settings.endpoint or os.environ.get("OPENAI_BASE_URL")
        self._key = os.environ.get(_KEY, "").strip()
        if not (self._key or self._address):
            raise GapsumError(f"Set {_KEY}, or name a server with --endpoint.")
        # Older servers know only `max_tokens`, and reasoning models take no temperature.
        self._refused: set[str] = set()

    def _check(self, settings: ModelSettings) -> None:
        require_only(settings, ("prompt", "endpoint", "target_tokens", "language", "device"), "on a server")

    def identity(self) -> dict[str, Any]:
        return {"model": ENDPOINT_PREFIX + self._name, "weights": None}

    def local_gpus(self) -> int:
        return 0

    def lasting_name(self) -> str:
        return self.settings.model

    def weight_bytes(self) -> None:
        return None

    def load(self) -> None:
        import openai

        try:
            self._client = openai.OpenAI(base_url=self._address, api_key=self._key or "none", max_retries=_RETRIES)
        except Exception as error:  # Of the HTTP library.
            raise GapsumError(f"The server's address cannot be used: {self._reason(error)}.") from None

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        self._check(settings)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for group in batched(documents, bool, 8 * REQUESTS_AT_ONCE, 8 * REQUESTS_AT_ONCE):
                yield from pool.map(lambda document: self._summary(document, settings), group)

    def _summary(self, document: str, settings: ModelSettings) -> Summary:
        import openai

        if not document.strip():
            return Summary("", False)
        try:
            try:
                return self._summary_in(self._ask(document, settings), settings)
            except openai.APIStatusError as error:
                if error.status_code not in (*_REFUSALS, _FAILURE):
                    raise
                self._ask("Hello.", settings)  # If this fails too, the fault is not the document's.
                if error.status_code == _FAILURE:  # The server may just have come back.
                    with contextlib.suppress(openai.InternalServerError):
                        return self._summary_in(self._ask(document, settings), settings)
                return Summary("", False, {PROBLEM: f"the server refused it: {self._reason(error)}"})
        except (openai.APIError, ValueError) as error:
            raise self._ending(error) from None

    def _ask(self, document: str, settings: ModelSettings) -> Any:
        import openai

        while True:
            options: dict[str, Any] = {} if "temperature" in self._refused else {"temperature": 0}
            if settings.target_tokens:
                is_older = "max_completion_tokens" in self._refused
                options["max_tokens" if is_older else "max_completion_tokens"] = settings.target_tokens
            messages: Any = messages_for(document, settings)
            try:
                return self._client.chat.completions.create(model=self._name, messages=messages, **options)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                names = {name for name in options.keys() - {"max_tokens"} if name in str(error)}
                if not names or "context" in str(error):
                    raise
                self._refused |= names

    def _summary_in(self, response: Any, settings: ModelSettings) -> Summary:
        if not hasattr(response, "choices"):
            raise GapsumError("The server's answer is no chat completion. Its address usually ends in /v1.")
        choice = next(iter(response.choices or ()), None)
        answer = getattr(getattr(choice, "message", None), "content", None)
        answer, reason = answer if isinstance(answer, str) else "", getattr(choice, "finish_reason", "stop")
        if reason not in _UNFINISHED:
            return summary_of(answer, settings)
        problem = CUT_OFF if reason == "length" else f"the answer ended with '{reason}'"
        return Summary("", False, {PROBLEM: problem, "answer": answer.encode(errors="replace").decode()})

    def _reason(self, error: Exception) -> str:
        """Servers quote a wrong key."""
        body = getattr(error, "body", None)
        text = str(body.get("message", body) if isinstance(body, dict) else error)
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]

    def _ending(self, error: Exception) -> GapsumError:
        status, reason = getattr(error, "status_code", None), self._reason(error).rstrip(".")
        if status == 401:
            return GapsumError(f"The server does not accept the key (401). Check {_KEY}.")
        is_lasting = status in (*_REFUSALS, 404) or getattr(error, "code", None) == "insufficient_quota"
        if is_lasting:
            return GapsumError(f"The server refuses to run {self._name} ({status}): {reason}.")
        return JobFailedError(f"The server gave no answer in {_RETRIES + 1} tries ({status or 'no status'}): {reason}.")
