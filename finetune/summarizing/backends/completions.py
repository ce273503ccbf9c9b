"""Parses the chat completions of OpenAI-compatible servers, which differ in how they report the same things."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.models.summary import share_of_document

# The values of `finish_reason` for an answer that is complete, that hit a length limit, and that broke off.
_FINISHED_REASONS = (
    "stop",
    "eos",
    "eos_token",
    "end",
    "end_turn",
    "end_of_turn",
    "stop_sequence",
    "complete",
    "completed",
)
_LENGTH_LIMIT_REASONS = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_FAILURE_REASON = re.compile(r"error|abort|cancel|fail|time_?out|insufficient_system_resource")
_TOO_LARGE_MESSAGE = re.compile(
    r"(request|input|prompt|payload) (is )?too (large|long)|maximum context length|context_length_exceeded"
    r"|exceeds the (available )?context",
    re.IGNORECASE,
)
_TOO_LARGE_STATUS = 413
_BAD_GATEWAY = 502
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_MAX_LETTERS_PER_TOKEN = 4
# A server may leave the tokens of a prefix that it has cached out of its count.
_UNCOUNTED_TOKENS = 32
_CHARACTERS_PER_TOKEN = 4  # This is typical of English.
_SMALLEST_WINDOW = 2048


def correct_status(response: Any) -> None:
    """Set a response's status code to the one that its body implies. This is a hook of the HTTP client.

    The `openai` client goes by the status alone. With this hook it retries after an error that came as a 200,
    and does not retry after a 429 for a request that is too large ever to pass.
    """
    response.read()
    # Any other body, such as a web page, comes from a wrong address, and a retry would not help.
    is_json_or_empty = response.text.lstrip()[:1] in ("{", "")
    if response.status_code == 200 and is_json_or_empty:
        response.status_code = _status_from_body(response)
    is_retried = response.status_code == 429 or response.status_code >= 500
    if is_retried and _TOO_LARGE_MESSAGE.search(response.text):
        response.status_code = _TOO_LARGE_STATUS


def _status_from_body(response: Any) -> int:
    """Return the status code for a response that came as a 200, but may hold an error."""
    try:
        body = response.json()
        choice = (body.get("choices") or [{}])[0]
        error = body.get("error") or choice.get("error")
    except (ValueError, AttributeError, LookupError, TypeError):  # The body is cut off, or is not a completion.
        return _BAD_GATEWAY
    if error:
        code = str(error.get("code")) if isinstance(error, dict) else ""
        return int(code) if re.fullmatch(r"[45]\d\d", code) else _BAD_GATEWAY
    if not choice or _FAILURE_REASON.search(_finish_reason(choice)):
        return _BAD_GATEWAY
    return 200


def _finish_reason(choice: Mapping[str, Any]) -> str:
    """Return why an answer ended. Some servers give no reason, which counts as "stop"."""
    return str(choice.get("finish_reason") or "stop").lower()


def error_message(body: Any) -> str | None:
    """Return the cause that the body of a failed request gives, if any."""
    if isinstance(body, dict) and body.get("message"):
        return str(body["message"])
    try:
        choice = body["choices"][0]
        return error_message(choice.get("error")) or f"the answer ended with '{_finish_reason(choice)}'"
    except (AttributeError, LookupError, TypeError):
        return str(body) if body else None


@dataclass(frozen=True)
class Completion:
    """Holds what gapsum uses of a successful chat completion."""

    text: str
    refusal: str
    finish_reason: str
    # The server's count of the prompt's tokens, or 0 if it gives none.
    prompt_tokens: int

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> "Completion":
        """Parse a response's body, whose content may be one text or a list of typed parts."""
        choice = body["choices"][0]
        message = choice.get("message") or {}
        content = message.get("content")
        raw_parts = content if isinstance(content, list) else [content]
        parts: list[dict[str, Any]] = [part if isinstance(part, dict) else {"text": part} for part in raw_parts]
        # Parts of other types hold reasoning or media.
        texts = [part.get("text") for part in parts if part.get("type", "text") in ("text", "output_text")]
        refusals = [holder.get("refusal") for holder in (message, *parts)]
        prompt_tokens = (body.get("usage") or {}).get("prompt_tokens")
        return cls(
            text="".join(text for text in texts if isinstance(text, str)),
            refusal=" ".join(refusal for refusal in refusals if refusal and isinstance(refusal, str)),
            finish_reason=_finish_reason(choice),
            prompt_tokens=prompt_tokens if isinstance(prompt_tokens, int) else 0,
        )

    @property
    def is_finished(self) -> bool:
        """Return whether the model itself ended the answer."""
        return self.finish_reason in _FINISHED_REASONS

    @property
    def hit_length_limit(self) -> bool:
        """Return whether a limit on tokens ended the answer."""
        return self.finish_reason in _LENGTH_LIMIT_REASONS

    def share_read(self, prompt: str) -> float:
        """Return the share of the prompt that the server read: 1, or an estimate if it truncated the prompt."""
        if not self._was_truncated(prompt):
            return 1.0
        return share_of_document(prompt[: _CHARACTERS_PER_TOKEN * self.prompt_tokens], prompt)

    def _was_truncated(self, prompt: str) -> bool:
        """Return whether the server truncated the prompt, as Ollama does silently.

        The server's tokenizer is unknown. But no tokenizer makes fewer tokens than there are words, and a prompt that
        was cut to a context window has a power of two of them, or one less.
        """
        spaced, unspaced_letters = _UNSPACED_LETTER.subn(" ", prompt)
        fewest_tokens = len(spaced.split()) + unspaced_letters // _MAX_LETTERS_PER_TOKEN
        windows = (self.prompt_tokens, self.prompt_tokens + 1)
        fills_a_window = any(size >= _SMALLEST_WINDOW and size.bit_count() == 1 for size in windows)
        has_too_few_tokens = 0 < self.prompt_tokens < fewest_tokens - _UNCOUNTED_TOKENS
        return fills_a_window or has_too_few_tokens
