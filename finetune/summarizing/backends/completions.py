"""Reads the replies of OpenAI-compatible servers, which have many words for the same things."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from finetune.models.summary import share_of

_WHOLE = ("stop", "eos", "eos_token", "end", "end_turn", "end_of_turn", "stop_sequence", "complete", "completed")
_AT_THE_LIMIT = ("length", "model_length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
_BROKEN_OFF = re.compile(r"error|abort|cancel|fail|time_?out|insufficient_system_resource")
_TOO_LARGE = re.compile(
    r"(request|input|prompt|payload) (is )?too (large|long)|maximum context length|context_length_exceeded"
    r"|exceeds the (available )?context",
    re.IGNORECASE,
)
_TOO_LARGE_STATUS, _BAD_GATEWAY = 413, 502
# Thai, Lao, Myanmar, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_MOST_LETTERS_IN_A_TOKEN = 4
# A server may leave the tokens of a prefix that it has cached out of its count.
_UNCOUNTED_TOKENS = 32
_CHARACTERS_IN_A_TOKEN = 4  # About, in English.
_SMALLEST_WINDOW = 2048


def correct_status(response: Any) -> None:
    """A hook of the HTTP client that gives a response the status that its body means.

    The `openai` client goes by the status alone. With this it asks again after a fault that came as a 200, and does
    not wait out a 429 for a request that is too large ever to pass.
    """
    response.read()
    if response.status_code == 200 and response.text.lstrip()[:1] in ("{", ""):  # Any other is no API's.
        response.status_code = _meant_status(response)
    is_retried = response.status_code == 429 or response.status_code >= 500
    if is_retried and _TOO_LARGE.search(response.text):
        response.status_code = _TOO_LARGE_STATUS


def _meant_status(response: Any) -> int:
    try:
        body = response.json()
        choice = (body.get("choices") or [{}])[0]
        error = body.get("error") or choice.get("error")
    except (ValueError, AttributeError, LookupError, TypeError):  # It was cut off on its way, or is no completion.
        return _BAD_GATEWAY
    if error:
        code = str(error.get("code")) if isinstance(error, dict) else ""
        return int(code) if re.fullmatch(r"[45]\d\d", code) else _BAD_GATEWAY
    return _BAD_GATEWAY if not choice or _BROKEN_OFF.search(_finish_reason(choice)) else 200


def _finish_reason(choice: Mapping[str, Any]) -> str:
    """Some servers give none."""
    return str(choice.get("finish_reason") or "stop").lower()


def fault_in(body: Any) -> str | None:
    """The cause that the body of a failed request gives."""
    if isinstance(body, dict) and body.get("message"):
        return str(body["message"])
    try:
        choice = body["choices"][0]
        return fault_in(choice.get("error")) or f"the answer ended with '{_finish_reason(choice)}'"
    except (AttributeError, LookupError, TypeError):
        return str(body) if body else None


@dataclass(frozen=True)
class Completion:
    """A reply that `correct_status` has let pass."""

    text: str
    refusal: str
    finish_reason: str
    # 0 where the server does not say.
    prompt_tokens: int

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> "Completion":
        choice = body["choices"][0]
        message = choice.get("message") or {}
        content = message.get("content")
        listed = content if isinstance(content, list) else [content]
        parts: list[dict[str, Any]] = [part if isinstance(part, dict) else {"text": part} for part in listed]
        # Parts of other types hold reasoning or media.
        texts = [part.get("text") for part in parts if part.get("type", "text") in ("text", "output_text")]
        refusals = [holder.get("refusal") for holder in (message, *parts)]
        counted = (body.get("usage") or {}).get("prompt_tokens")
        return cls(
            text="".join(text for text in texts if isinstance(text, str)),
            refusal=" ".join(refusal for refusal in refusals if refusal and isinstance(refusal, str)),
            finish_reason=_finish_reason(choice),
            prompt_tokens=counted if isinstance(counted, int) else 0,
        )

    @property
    def is_whole(self) -> bool:
        return self.finish_reason in _WHOLE

    @property
    def hit_its_limit(self) -> bool:
        return self.finish_reason in _AT_THE_LIMIT

    def share_read(self, prompt: str) -> float:
        """Return 1, or an estimate where the server has cut the prompt."""
        if not self._shows_a_cut(prompt):
            return 1.0
        return share_of(prompt[: _CHARACTERS_IN_A_TOKEN * self.prompt_tokens], prompt)

    def _shows_a_cut(self, prompt: str) -> bool:
        """Whether the server read less than `prompt`, as Ollama does without a word.

        Its tokenizer is unknown. But none makes fewer tokens than there are words, and a prompt that was cut to a
        context window counts a power of two, or one less.
        """
        spaced, unspaced_letters = _UNSPACED_LETTER.subn(" ", prompt)
        fewest_tokens = len(spaced.split()) + unspaced_letters // _MOST_LETTERS_IN_A_TOKEN
        windows = (self.prompt_tokens, self.prompt_tokens + 1)
        fills_a_window = any(size >= _SMALLEST_WINDOW and size.bit_count() == 1 for size in windows)
        return fills_a_window or 0 < self.prompt_tokens < fewest_tokens - _UNCOUNTED_TOKENS
