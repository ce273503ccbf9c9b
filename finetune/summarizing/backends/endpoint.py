"""A model behind an OpenAI-compatible server. The official client waits and retries."""

import dataclasses
import hashlib
import os
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from finetune.data.rows import PROBLEM_FIELD
from finetune.models.summary import Summary
from finetune.summarizing.backends.base import ASK_AGAIN, Backend, require_only
from finetune.summarizing.backends.completions import Completion, correct_status, fault_in
from finetune.summarizing.backends.prompting import CUT_OFF, messages_for, summary_of
from finetune.summarizing.settings import ModelSettings
from gapsum.io import storage
from gapsum.io.folder import FILE_JOB_RECORD, folder_of_file_job, require_same
from gapsum.model.resolve import ENDPOINT_PREFIX, Model
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError, JobFailedError, require_extra

REQUESTS_AT_ONCE = 8
_RETRIES, _KEY = 8, "OPENAI_API_KEY"
# A request that gets one of these would get it again.
_REFUSALS = (400, 403, 413, 422, 451)
_REFUSED = "the server refused it"

OPENAI_ADDRESS = "https://api.openai.com/v1"
_USUAL_PATHS = ("", "/v1", "/api/v1", "/openai/v1")
_USUAL_PORTS = {"http": 80, "https": 443}
# A shorter value, such as the 1 of `version=1`, is no key, and masking it would garble messages.
_SHORTEST_KEY = 8


class EndpointBackend(Backend):
    """Asks a server for each summary."""

    at_once = {"cpu": 1, "cuda": 1}  # noqa: RUF012

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        require_extra("openai", "openai", "An endpoint")
        self._check(settings)
        self._name = model.canonical_name.removeprefix(ENDPOINT_PREFIX)
        self._address = ServerAddress(settings.endpoint)
        self._key = os.environ.get(_KEY, "").strip()
        if not (self._key or self._address.is_named):
            raise GapsumError(f"Set {_KEY}, or name a server with --endpoint.")
        # OpenAI's reasoning models take neither `temperature` nor `max_tokens`.
        self._refused_options: frozenset[str] = frozenset()

    def _check(self, settings: ModelSettings) -> None:
        require_only(settings, ("prompt", "endpoint", "target_tokens", "language", "device"), "on a server")

    def identity(self) -> dict[str, Any]:
        return {"model": self.model.canonical_name, "endpoint": self._address.public}

    def require_same_model(self, out: str, stored: Mapping[str, Any]) -> None:
        require_same(out, stored, {"model": self.model.canonical_name})
        record = storage.join(folder_of_file_job(out), FILE_JOB_RECORD)
        remedy = f"Give that server as --endpoint. If the same model has moved, put its new address into {record}."
        require_same(out, stored, self.identity(), remedy)

    def require_intended_server(self, out: str, stored: Mapping[str, Any]) -> None:
        identity = self.identity()
        is_by_default = self._address.is_openai and not self.settings.endpoint
        if (
            is_by_default
            and stored.get("model") == identity["model"]
            and stored.get("endpoint") != identity["endpoint"]
        ):
            raise GapsumError(
                f"{out} was begun with {stored.get('endpoint') or 'a server that it does not name'}, and its documents "
                f"would now go to OpenAI. Give that server as --endpoint, or for OpenAI {self._address.public}."
            )

    def warning_of_long_documents(self, settings: ModelSettings) -> str:
        return "were cut by the server. Raise its context length; for Ollama, OLLAMA_CONTEXT_LENGTH."

    def local_gpus(self) -> int:
        return 0

    def weight_bytes(self) -> None:
        return None

    def load(self) -> None:
        import openai

        try:
            self._client = openai.OpenAI(
                base_url=self._address.base_url,
                default_query=self._address.query,
                api_key=self._key or "none",
                max_retries=_RETRIES,
                http_client=openai.DefaultHttpxClient(event_hooks={"response": [correct_status]}),
            )
        except Exception as error:  # Of the HTTP library.
            raise GapsumError(f"The server's address cannot be used: {self._reason(error)}.") from None

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        self._check(settings)
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            for group in batched(documents, bool, 8 * REQUESTS_AT_ONCE, 8 * REQUESTS_AT_ONCE):
                yield from pool.map(lambda document: self._summary(document, settings), group)

    def _summary(self, document: str, settings: ModelSettings) -> Summary:
        """A fault of this document alone becomes its `problem`. Only one that any request would meet raises."""
        import openai

        if not document.strip():
            return Summary("")
        options = self._options(settings)
        try:
            return self._ask(document, settings, options, _RETRIES)
        except openai.APIError as error:
            fault = error
        is_refusal = _status(fault) in _REFUSALS
        # After a refusal the server is up, and may be waited for. Otherwise it has been waited for already.
        accepted = self._accepted_options(settings, _RETRIES if is_refusal else 1)
        if accepted != options or not is_refusal:  # The server may just have come back.
            try:
                return self._ask(document, settings, accepted, _RETRIES if is_refusal else 0)
            except openai.APIError as error:
                fault = error
        if _status(fault) in _REFUSALS:
            return Summary("", share_read=0.0, details={PROBLEM_FIELD: f"{_REFUSED}: {self._reason(fault)}"})
        problem = f"the server gave no answer: {self._reason(fault)}"
        return Summary("", share_read=0.0, details={PROBLEM_FIELD: problem, ASK_AGAIN: True})

    def _options(self, settings: ModelSettings) -> dict[str, Any]:
        """`max_tokens` is tried first, since Ollama and llama-cpp-python ignore its newer name and do not say so."""
        options: dict[str, Any] = {} if "temperature" in self._refused_options else {"temperature": 0}
        if settings.target_tokens:
            name = "max_completion_tokens" if "max_tokens" in self._refused_options else "max_tokens"
            options[name] = settings.target_tokens
        return options

    def _accepted_options(self, settings: ModelSettings, retries: int) -> dict[str, Any]:
        """The options with which the server answers a harmless request. Raises if it does not."""
        import openai

        while True:
            options = self._options(settings)
            try:
                self._ask("Hello.", settings, options, retries)
                return options
            except openai.APIError as error:
                named = {name for name in options.keys() & {"temperature", "max_tokens"} if name in str(error)}
                if not named or _status(error) not in _REFUSALS:
                    raise self._ending(error) from None
                self._refused_options |= named

    def _ask(self, document: str, settings: ModelSettings, options: Mapping[str, Any], retries: int) -> Summary:
        messages: Any = messages_for(document, settings)
        completions = self._client.with_options(max_retries=retries).chat.completions
        response = completions.with_raw_response.create(model=self._name, messages=messages, **options)
        try:
            completion = Completion.of(response.http_response.json())
        except (ValueError, AttributeError, LookupError, TypeError):
            raise GapsumError("The server's answer is no chat completion. Its address usually ends in /v1.") from None
        return self._summary_in(completion, completion.share_read(messages[0]["content"]), settings)

    def _summary_in(self, completion: Completion, share_read: float, settings: ModelSettings) -> Summary:
        if completion.refusal:
            problem = f"the model refused it: {self._printable(completion.refusal)}"
        elif completion.is_whole:
            summary = summary_of(completion.text, settings, share_read=share_read)
            cut = {PROBLEM_FIELD: "the server cut the prompt"} if share_read < 1 else {}
            return dataclasses.replace(summary, details=cut | summary.details)
        elif completion.hit_its_limit:
            problem = CUT_OFF
        else:
            problem = f"the answer ended with '{self._printable(completion.finish_reason)}'"
        details = {PROBLEM_FIELD: problem, "answer": completion.text.encode(errors="replace").decode()}
        return Summary("", share_read, completion.hit_its_limit, details)

    def _reason(self, error: Exception) -> str:
        return self._printable(fault_in(getattr(error, "body", None)) or str(error))

    def _printable(self, text: str) -> str:
        """A server's words as one short line. Servers quote a wrong key, and the address that was asked for."""
        for secret in sorted((self._address.secrets | {self._key}) - {"", self._name}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return " ".join(text.encode(errors="replace").decode().split())[:300]

    def _ending(self, error: Exception) -> GapsumError:
        status, reason = _status(error), self._reason(error).rstrip(".")
        if status == 401:
            return GapsumError(f"The server does not accept the key (401). Check {_KEY}.")
        is_lasting = status in (*_REFUSALS, 402, 404, 405) or getattr(error, "code", None) == "insufficient_quota"
        if is_lasting:
            return GapsumError(f"The server refuses to run {self._name} ({status}): {reason}.")
        return JobFailedError(
            f"{self._address.public} gives no answer ({status or 'no status'}): {reason}. Run the command again later."
        )


def _status(error: Exception) -> int | None:
    """None where no response came."""
    return getattr(error, "status_code", None)


class ServerAddress:
    """The address in `--endpoint`, or else in OPENAI_BASE_URL, or else OpenAI's.

    Any part of it but the host may hold a key.
    """

    def __init__(self, endpoint: str | None) -> None:
        named = endpoint or os.environ.get("OPENAI_BASE_URL", "").strip()
        self.is_named = bool(named)
        try:
            self._parts = parts = urllib.parse.urlsplit(named or OPENAI_ADDRESS)
            self._port = parts.port
            if parts.scheme not in _USUAL_PORTS or not parts.hostname:
                raise ValueError
        except ValueError:  # Its text may quote a password.
            source = "--endpoint" if endpoint else "OPENAI_BASE_URL"
            raise GapsumError(f"{source} must be an address such as http://localhost:8000/v1.") from None
        # The client takes the query apart from the rest, to which it appends its own path.
        self.base_url = parts._replace(query="", fragment="").geturl()
        self.query = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))

    @property
    def is_openai(self) -> bool:
        return self._parts.netloc.lower() == urllib.parse.urlsplit(OPENAI_ADDRESS).netloc

    @property
    def public(self) -> str:
        """A name for the server that may be stored: without password and query, and with an unusual path hashed."""
        parts, host = self._parts, str(self._parts.hostname)
        host = f"[{host}]" if ":" in host else host
        port = "" if self._port in (None, _USUAL_PORTS[parts.scheme]) else f":{self._port}"
        if (path := parts.path.rstrip("/")) not in _USUAL_PATHS:
            path = f"/<path {hashlib.sha256(path.encode(errors='replace')).hexdigest()[:8]}>"
        return f"{parts.scheme}://{host}{port}{path}"

    @property
    def secrets(self) -> set[str]:
        """The parts that may be keys, in the spellings in which a server may quote them."""
        parts = self._parts
        values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
        pieces = [parts.username or "", *parts.path.split("/"), *values]
        written = {parts.password or "", *(piece for piece in pieces if len(piece) >= _SHORTEST_KEY)}
        plain = {decode(piece) for piece in written for decode in (urllib.parse.unquote, urllib.parse.unquote_plus)}
        return (written | plain | set(map(urllib.parse.quote_plus, plain))) - {""}
