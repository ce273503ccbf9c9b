"""Summarizes with a model behind an OpenAI-compatible server. The official client does the waiting and retrying."""

import dataclasses
import hashlib
import os
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from finetune.models.summary import Summary, one_sentence_per_line
from finetune.summarizing.backends.answers import CUT_OFF_PROBLEM, with_any_problem
from finetune.summarizing.backends.base import ASK_AGAIN, Backend, refuse_other_flags
from finetune.summarizing.backends.completions import Completion, correct_status, error_message
from finetune.summarizing.settings import ModelSettings
from gapsum.io import storage
from gapsum.io.folder import FILE_JOB_RECORD, file_job_folder, require_same_settings
from gapsum.labelled.rows import PROBLEM_FIELD
from gapsum.model.resolve import ENDPOINT_PREFIX, Model
from gapsum.model.search.decoding import DEFAULT_PROMPT
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError, JobFailedError, require_extra
from tokenizer.prompts.reasoning import strip_reasoning
from tokenizer.prompts.template import user_message
from tokenizer.spelling import replace_surrogates

CONCURRENT_REQUESTS = 8
_RETRIES = 8
_KEY_VARIABLE = "OPENAI_API_KEY"
_USABLE_FLAGS = ("prompt", "endpoint", "target_tokens", "language", "device")
# A request that gets one of these would get it again.
_REFUSAL_STATUSES = (400, 403, 413, 422, 451)

OPENAI_ADDRESS = "https://api.openai.com/v1"
_USUAL_PATHS = ("", "/v1", "/api/v1", "/openai/v1")
_USUAL_PORTS = {"http": 80, "https": 443}
# A shorter value, such as the 1 of `version=1`, is no key, and masking it would garble messages.
_SHORTEST_KEY = 8


class EndpointBackend(Backend):
    """Asks a server for each summary."""

    documents_per_batch = {"cpu": 1, "cuda": 1}  # noqa: RUF012

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        require_extra("openai", "openai", "An endpoint")
        self._refuse_unused_flags(settings)
        self._name = model.canonical_name.removeprefix(ENDPOINT_PREFIX)
        self._address = ServerAddress(settings.endpoint)
        self._key = os.environ.get(_KEY_VARIABLE, "").strip()
        if not (self._key or self._address.is_named):
            raise GapsumError(f"Set {_KEY_VARIABLE}, or name a server with --endpoint.")
        # The options that the server has refused.
        # OpenAI's reasoning models take neither `temperature` nor `max_tokens`.
        self._refused_options: frozenset[str] = frozenset()

    def _refuse_unused_flags(self, settings: ModelSettings) -> None:
        refuse_other_flags(settings, _USABLE_FLAGS, "on a server")

    def identity(self) -> dict[str, Any]:
        """Return the model's name and the server's address, which stand in for a fingerprint."""
        return {"model": self.model.canonical_name, "endpoint": self._address.public}

    def require_same_model(self, out: str, stored: Mapping[str, Any]) -> None:
        """Raise if the job that writes `out` was begun with another model, or on another server."""
        require_same_settings(out, stored, {"model": self.model.canonical_name})
        record = storage.join(file_job_folder(out), FILE_JOB_RECORD)
        remedy = f"Give that server as --endpoint. If the same model has moved, put its new address into {record}."
        require_same_settings(out, stored, self.identity(), remedy)

    def require_intended_server(self, out: str, stored: Mapping[str, Any]) -> None:
        """Raise if a job that was begun on another server would send its documents to OpenAI, only by default."""
        identity = self.identity()
        defaults_to_openai = self._address.is_openai and not self.settings.endpoint
        is_same_model = stored.get("model") == identity["model"]
        is_same_server = stored.get("endpoint") == identity["endpoint"]
        if defaults_to_openai and is_same_model and not is_same_server:
            raise GapsumError(
                f"{out} was begun with {stored.get('endpoint') or 'a server that it does not name'}, and its documents "
                f"would now go to OpenAI. Give that server as --endpoint, or for OpenAI {self._address.public}."
            )

    def long_document_warning(self, settings: ModelSettings) -> str:
        """Return the warning for prompts that the server truncated."""
        return "were cut by the server. Raise its context length; for Ollama, OLLAMA_CONTEXT_LENGTH."

    def local_gpus(self) -> int:
        """Return 0, since the model runs on the server."""
        return 0

    def weight_bytes(self) -> None:
        """Return None, since the weights are on the server."""

    def load(self) -> None:
        """Create the client. This sends no request."""
        import openai

        try:
            self._client = openai.OpenAI(
                base_url=self._address.base_url,
                default_query=self._address.query,
                api_key=self._key or "none",
                max_retries=_RETRIES,
                http_client=openai.DefaultHttpxClient(event_hooks={"response": [correct_status]}),
            )
        except Exception as error:  # The HTTP library raises its own types for a bad address.
            raise GapsumError(f"The server's address cannot be used: {self._describe_error(error)}.") from None

    def summarize(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """Yield each document's summary, in order, with several requests under way at a time."""
        self._refuse_unused_flags(settings)
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            for group in batches_of_at_least(documents, lambda _: 1, 8 * CONCURRENT_REQUESTS):
                yield from pool.map(lambda document: self._summarize_document(document, settings), group)

    def _summarize_document(self, document: str, settings: ModelSettings) -> Summary:
        """Return a document's summary. An error that concerns only this document becomes the summary's `problem`.

        An error that any request would meet is raised. A probe with a harmless request tells the two apart.
        """
        import openai

        if not document.strip():
            return Summary("")
        options = self._request_options(settings)
        try:
            return self._request_summary(document, settings, options, _RETRIES)
        except openai.APIError as error:
            fault = error

        is_refusal = _status_code(fault) in _REFUSAL_STATUSES
        # After a refusal the server is up, and may be waited for. Otherwise the retries have been spent already.
        probe_retries = _RETRIES if is_refusal else 1
        document_retries = _RETRIES if is_refusal else 0
        accepted_options = self._probe_server(settings, probe_retries)
        # A second try makes sense if the server refused only an option, or if it has just come back.
        if accepted_options != options or not is_refusal:
            try:
                return self._request_summary(document, settings, accepted_options, document_retries)
            except openai.APIError as error:
                fault = error
        if _status_code(fault) in _REFUSAL_STATUSES:
            return Summary(
                "",
                share_read=0.0,
                extra_fields={PROBLEM_FIELD: f"the server refused it: {self._describe_error(fault)}"},
            )
        problem = f"the server gave no answer: {self._describe_error(fault)}"
        return Summary("", share_read=0.0, extra_fields={PROBLEM_FIELD: problem, ASK_AGAIN: True})

    def _request_options(self, settings: ModelSettings) -> dict[str, Any]:
        """Return the sampling options of a request, without those that the server has refused.

        `max_tokens` is tried first, since Ollama and llama-cpp-python silently ignore its newer name.
        """
        options: dict[str, Any] = {} if "temperature" in self._refused_options else {"temperature": 0}
        if settings.target_tokens:
            name = "max_completion_tokens" if "max_tokens" in self._refused_options else "max_tokens"
            options[name] = settings.target_tokens
        return options

    def _probe_server(self, settings: ModelSettings, retries: int) -> dict[str, Any]:
        """Send a harmless request, and return the options with which the server answers. Raise if it does not."""
        import openai

        while True:
            options = self._request_options(settings)
            try:
                self._request_summary("Hello.", settings, options, retries)
                return options
            except openai.APIError as error:
                blamed_options = {name for name in options.keys() & {"temperature", "max_tokens"} if name in str(error)}
                if not blamed_options or _status_code(error) not in _REFUSAL_STATUSES:
                    raise self._fatal_error(error) from None
                self._refused_options |= blamed_options

    def _request_summary(
        self, document: str, settings: ModelSettings, options: Mapping[str, Any], retries: int
    ) -> Summary:
        """Send one chat completion request, and return the summary in its answer."""
        prompt = DEFAULT_PROMPT if settings.prompt is None else settings.prompt
        messages: Any = [{"role": "user", "content": user_message(prompt, document)}]
        completions = self._client.with_options(max_retries=retries).chat.completions
        response = completions.with_raw_response.create(model=self._name, messages=messages, **options)
        try:
            completion = Completion.from_json(response.http_response.json())
        except (ValueError, AttributeError, LookupError, TypeError):
            raise GapsumError(
                "The server's answer is not a chat completion. Its address usually ends in /v1."
            ) from None
        share_read = completion.share_read(messages[0]["content"])
        return self._summary_from_completion(completion, share_read, settings)

    def _summary_from_completion(self, completion: Completion, share_read: float, settings: ModelSettings) -> Summary:
        """Return the summary in a completion. A refused or unfinished answer gives an empty one, with a `problem`."""
        if completion.refusal:
            problem = f"the model refused it: {self._sanitize(completion.refusal)}"
        elif completion.is_finished:
            answer = strip_reasoning(replace_surrogates(completion.text))
            summary = with_any_problem(Summary(one_sentence_per_line(answer, settings.language or "en"), share_read))
            truncation = {PROBLEM_FIELD: "the server cut the prompt"} if share_read < 1 else {}
            return dataclasses.replace(summary, extra_fields=truncation | summary.extra_fields)
        elif completion.hit_length_limit:
            problem = CUT_OFF_PROBLEM
        else:
            problem = f"the answer ended with '{self._sanitize(completion.finish_reason)}'"
        extra_fields = {PROBLEM_FIELD: problem, "answer": replace_surrogates(completion.text)}
        return Summary("", share_read, completion.hit_length_limit, extra_fields)

    def _describe_error(self, error: Exception) -> str:
        """Return the cause of a failed request, in a form that is safe to print and store."""
        return self._sanitize(error_message(getattr(error, "body", None)) or str(error))

    def _sanitize(self, text: str) -> str:
        """Return a server's message as one short line with secrets masked. Servers quote the key and the address."""
        secrets = (self._address.secrets | {self._key}) - {"", self._name}
        for secret in sorted(secrets, key=len, reverse=True):  # One secret may be part of a longer one.
            text = text.replace(secret, "***")
        return " ".join(replace_surrogates(text).split())[:300]

    def _fatal_error(self, error: Exception) -> GapsumError:
        """Return the error that ends the command, given the one that even a harmless request met."""
        status = _status_code(error)
        reason = self._describe_error(error).rstrip(".")
        if status == 401:
            return GapsumError(f"The server does not accept the key (401). Check {_KEY_VARIABLE}.")
        is_permanent = (
            status in (*_REFUSAL_STATUSES, 402, 404, 405) or getattr(error, "code", None) == "insufficient_quota"
        )
        if is_permanent:
            return GapsumError(f"The server refuses to run {self._name} ({status}): {reason}.")
        return JobFailedError(
            f"{self._address.public} gives no answer ({status or 'no status'}): {reason}. Run the command again later."
        )


def _status_code(error: Exception) -> int | None:
    """Return the HTTP status of a failed request, or None if no response came."""
    return getattr(error, "status_code", None)


class ServerAddress:
    """Parses the server's address: that in `--endpoint`, or else in OPENAI_BASE_URL, or else OpenAI's.

    Any part of the address but the host may hold a key.
    """

    def __init__(self, endpoint: str | None) -> None:
        given_address = endpoint or os.environ.get("OPENAI_BASE_URL", "").strip()
        self.is_named = bool(given_address)
        try:
            parts = urllib.parse.urlsplit(given_address or OPENAI_ADDRESS)
            self._parts = parts
            self._port = parts.port
            if parts.scheme not in _USUAL_PORTS or not parts.hostname:
                raise ValueError
        except ValueError:  # The error is not shown, since its text may quote a password.
            source = "--endpoint" if endpoint else "OPENAI_BASE_URL"
            raise GapsumError(f"{source} must be an address such as http://localhost:8000/v1.") from None
        # The client appends its own path to `base_url`, and so needs the query apart.
        self.base_url = parts._replace(query="", fragment="").geturl()
        self.query = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))

    @property
    def is_openai(self) -> bool:
        """Return whether the host is OpenAI's own."""
        return self._parts.netloc.lower() == urllib.parse.urlsplit(OPENAI_ADDRESS).netloc

    @property
    def public(self) -> str:
        """Return an address that is safe to store: without password and query, and with an unusual path hashed."""
        parts = self._parts
        host = str(parts.hostname)
        if ":" in host:  # IPv6
            host = f"[{host}]"
        port = "" if self._port in (None, _USUAL_PORTS[parts.scheme]) else f":{self._port}"
        path = parts.path.rstrip("/")
        if path not in _USUAL_PATHS:
            path = f"/<path {hashlib.sha256(path.encode(errors='replace')).hexdigest()[:8]}>"
        return f"{parts.scheme}://{host}{port}{path}"

    @property
    def secrets(self) -> set[str]:
        """Return the parts that may be keys, in the spellings in which a server may quote them."""
        parts = self._parts
        query_values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
        pieces = [parts.username or "", *parts.path.split("/"), *query_values]
        as_written = {piece for piece in pieces if len(piece) >= _SHORTEST_KEY}
        if parts.password:
            as_written.add(parts.password)
        decoded = {urllib.parse.unquote(piece) for piece in as_written}
        decoded |= {urllib.parse.unquote_plus(piece) for piece in as_written}
        encoded_again = {urllib.parse.quote_plus(piece) for piece in decoded}
        return as_written | decoded | encoded_again
