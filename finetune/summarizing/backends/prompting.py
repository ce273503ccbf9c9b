"""What is said to a chat model, and what is kept of its answer."""

import re
from collections.abc import Iterable

from finetune.data.rows import PROBLEM_FIELD
from finetune.models.summary import Summary, one_sentence_per_line
from finetune.summarizing.settings import DEFAULT_PROMPT, ModelSettings

ANSWER_TOKENS = 256
CUT_OFF, EMPTY = "the answer was cut off", "the answer is empty"
_PLACE = "{document}"

_TAGS = ("think", "thinking", "thought", "thoughts", "reason", "reasoning", "analysis", "reflection", "scratchpad")
# The marks that open and close a model's reasoning. Case does not matter.
_REASONING_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in (*_TAGS, "seed:think", "mm:think", "longcat_think")},
    "[THINK]": "[/THINK]",  # Magistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|think|>": "<|/think|>",
    "<|begin_of_thought|>": "<|end_of_thought|>",  # OpenThinker
    "<|START_THINKING|>": "<|END_THINKING|>",  # Command
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",  # gpt-oss
    "<|channel>thought": "<channel|>",  # Gemma
    "<unused94>": "<unused95>",  # MedGemma
    "Here is my thought process:": "Here is my response:",  # Granite
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",  # Apriel
}
_ANSWER_MARKS = re.compile(
    r"\A\s*<(?:answer|response)>|</(?:answer|response)>\s*\Z|\[END FINAL RESPONSE\]"
    r"|<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE|return|end)\|>"
)
# What is left of gpt-oss's marks where a server drops special tokens.
_BARE_CHANNELS = re.compile(r"\A\s*analysis.*assistantfinal", re.DOTALL)


def messages_for(document: str, settings: ModelSettings) -> list[dict[str, str]]:
    prompt = DEFAULT_PROMPT if settings.prompt is None else settings.prompt
    content = prompt.replace(_PLACE, document) if _PLACE in prompt else f"{prompt}\n\n{document}"
    return [{"role": "user", "content": content.encode(errors="replace").decode()}]


def summary_of(
    answer: str, settings: ModelSettings, *, share_read: float, hit_limit: bool = False, special: Iterable[str] = ()
) -> Summary:
    """The summary in an answer. The `special` tokens are dropped last, since some of them mark the reasoning."""
    text = _without_reasoning(answer.encode(errors="replace").decode())
    for token in special:
        text = text.replace(token, "")
    text = one_sentence_per_line(text, settings.language or "en")
    problem = CUT_OFF if hit_limit else None if text else EMPTY
    return Summary(text, share_read, hit_limit, {PROBLEM_FIELD: problem} if problem else {})


def open_reasoning(prompt: str) -> tuple[str, str]:
    """The opening and the closing mark of the reasoning that a prompt ends by opening; empty if it opens none."""
    ending = prompt.rstrip().lower()
    return next((marks for marks in _REASONING_MARKS.items() if ending.endswith(marks[0].lower())), ("", ""))


def _without_reasoning(answer: str) -> str:
    for marks in _REASONING_MARKS.items():
        opening, closing = map(re.escape, marks)
        whole_block = f"{opening}.*?{closing}"
        opened_by_template = rf"\A.*{closing}"
        never_closed = rf"^[ \t]*{opening}.*"
        for pattern in (whole_block, opened_by_template, never_closed):
            answer = re.sub(pattern, "", answer, flags=re.DOTALL | re.IGNORECASE | re.MULTILINE)
    return _ANSWER_MARKS.sub("", _BARE_CHANNELS.sub("", answer))
