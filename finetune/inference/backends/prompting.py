"""What is said to a chat model, and what is kept of its answer."""

import re

from finetune.data.rows import PROBLEM
from finetune.decoding.summary import Summary, as_lines
from finetune.inference.settings import USUAL_PROMPT, ModelSettings

ANSWER_TOKENS = 256
CUT_OFF = "the answer was cut off"
_PLACE = "{document}"
# Some templates open the block themselves, and an answer that is cut off may not close it.
_REASONING = re.compile(r"\A(?:.*</think>|\s*<think>.*)", re.DOTALL)


def messages_for(document: str, settings: ModelSettings) -> list[dict[str, str]]:
    prompt = USUAL_PROMPT if settings.prompt is None else settings.prompt
    content = prompt.replace(_PLACE, document) if _PLACE in prompt else f"{prompt}\n\n{document}"
    return [{"role": "user", "content": content.encode(errors="replace").decode()}]


def summary_of(answer: str, settings: ModelSettings, *, cut: bool = False, problem: str | None = None) -> Summary:
    text = as_lines(_REASONING.sub("", answer.encode(errors="replace").decode()), settings.language or "en")
    problem = problem or (None if text else "the answer is empty")
    return Summary(text, cut, {PROBLEM: problem} if problem else {})
