"""Finds the marks around a language model's reasoning, and removes the reasoning from its answer."""

import re

_REASONING_TAGS = (
    "think",
    "thinking",
    "thought",
    "thoughts",
    "reason",
    "reasoning",
    "analysis",
    "reflection",
    "scratchpad",
)
# The marks that open and close a model's reasoning. Case does not matter.
_REASONING_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in (*_REASONING_TAGS, "seed:think", "mm:think", "longcat_think")},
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
# The marks that some models put around their final answer.
_ANSWER_MARKS = re.compile(
    r"\A\s*<(?:answer|response)>|</(?:answer|response)>\s*\Z|\[END FINAL RESPONSE\]"
    r"|<\|(?:(?:begin|end)_of_solution|(?:START|END)_RESPONSE|return|end)\|>"
)
# What is left of gpt-oss's marks where a server drops special tokens.
_BARE_CHANNELS = re.compile(r"\A\s*analysis.*assistantfinal", re.DOTALL)


def unclosed_reasoning_marks(prompt: str) -> tuple[str, str] | None:
    """Return the opening and the closing mark if a prompt ends by opening the model's reasoning, or else None."""
    prompt = prompt.rstrip().lower()
    for opening, closing in _REASONING_MARKS.items():
        if prompt.endswith(opening.lower()):
            return opening, closing
    return None


def strip_reasoning(answer: str) -> str:
    """Return an answer without the model's reasoning, and without the marks around the final answer."""
    for marks in _REASONING_MARKS.items():
        opening, closing = map(re.escape, marks)
        whole_block = f"{opening}.*?{closing}"
        opened_by_template = rf"\A.*{closing}"
        never_closed = rf"^[ \t]*{opening}.*"
        for pattern in (whole_block, opened_by_template, never_closed):
            answer = re.sub(pattern, "", answer, flags=re.DOTALL | re.IGNORECASE | re.MULTILINE)
    return _ANSWER_MARKS.sub("", _BARE_CHANNELS.sub("", answer))
