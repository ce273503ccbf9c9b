"""Builds the prompt for a chat model, and takes the summary out of its answer."""

import re
from collections.abc import Iterable

from finetune.models.summary import Summary, one_sentence_per_line
from finetune.summarizing.settings import DEFAULT_PROMPT, ModelSettings
from gapsum.labelled.rows import PROBLEM_FIELD
from tokenizer.spelling import replace_surrogates

# These two are values of a row's `problem`.
CUT_OFF_PROBLEM = "the answer was cut off"
_EMPTY_PROBLEM = "the answer is empty"
_DOCUMENT_PLACEHOLDER = "{document}"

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


def chat_messages(document: str, settings: ModelSettings) -> list[dict[str, str]]:
    """Return the conversation that asks for a document's summary, which is one message from the user."""
    prompt = DEFAULT_PROMPT if settings.prompt is None else settings.prompt
    if _DOCUMENT_PLACEHOLDER in prompt:
        content = prompt.replace(_DOCUMENT_PLACEHOLDER, document)
    else:
        content = f"{prompt}\n\n{document}"
    return [{"role": "user", "content": replace_surrogates(content)}]


def summary_from_answer(
    answer: str,
    settings: ModelSettings,
    *,
    share_read: float,
    hit_length_limit: bool = False,
    special_tokens: Iterable[str] = (),
) -> Summary:
    """Return the summary in a chat model's answer, without its reasoning and special tokens."""
    text = _strip_reasoning(replace_surrogates(answer))
    for token in special_tokens:  # These are dropped last, since some of them mark the reasoning.
        text = text.replace(token, "")
    text = one_sentence_per_line(text, settings.language or "en")
    extra_fields = {}
    if hit_length_limit:
        extra_fields[PROBLEM_FIELD] = CUT_OFF_PROBLEM
    elif not text:
        extra_fields[PROBLEM_FIELD] = _EMPTY_PROBLEM
    return Summary(text, share_read, hit_length_limit, extra_fields)


def unclosed_reasoning_marks(prompt: str) -> tuple[str, str] | None:
    """Return the opening and the closing mark if a prompt ends by opening the model's reasoning, or else None."""
    prompt = prompt.rstrip().lower()
    for opening, closing in _REASONING_MARKS.items():
        if prompt.endswith(opening.lower()):
            return opening, closing
    return None


def _strip_reasoning(answer: str) -> str:
    """Return an answer without the model's reasoning, and without the marks around the final answer."""
    for marks in _REASONING_MARKS.items():
        opening, closing = map(re.escape, marks)
        whole_block = f"{opening}.*?{closing}"
        opened_by_template = rf"\A.*{closing}"
        never_closed = rf"^[ \t]*{opening}.*"
        for pattern in (whole_block, opened_by_template, never_closed):
            answer = re.sub(pattern, "", answer, flags=re.DOTALL | re.IGNORECASE | re.MULTILINE)
    return _ANSWER_MARKS.sub("", _BARE_CHANNELS.sub("", answer))
