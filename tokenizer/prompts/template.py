"""Makes the text that asks a language model for a document's summary. Training and summarizing both use it."""

import datetime
import functools
import re
from collections.abc import Mapping
from typing import Any

import jinja2

from gapsum.model.search.decoding import DOCUMENT_PLACEHOLDER
from gapsum.runtime.errors import GapsumError
from tokenizer.prompts.reasoning import unclosed_reasoning_marks
from tokenizer.spelling import replace_surrogates

# Without a chat template, this follows the document, so that the model does not simply continue the text.
_SUMMARY_CUE = "\n\nSummary:"
# Each family's chat template has its own switch for reasoning, and ignores those of the others.
_NO_REASONING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
# gpt-oss, which is known by this token, can only reason less. Other templates refuse that value.
_GPT_OSS_TOKEN = "<|channel|>"
_LEAST_REASONING = {"reasoning_effort": "low"}
# Its template leaves the choice of a channel to the model. This one is for answers.
_GPT_OSS_ANSWER_START = "<|channel|>final<|message|>"
# Some templates tell the model today's date, which would change the prompt from day to day. This is Llama's default.
_FIXED_DATE = datetime.datetime(2024, 7, 26)
_CALL_FOR_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")
# A conversation with these texts shows what a template puts around a question and around an answer.
_SAMPLE_QUESTION, _SAMPLE_ANSWER = "Hello.", "Goodbye"


def user_message(prompt: str, document: str) -> str:
    """Return the prompt with the document in place of `{document}`, or else after it."""
    if DOCUMENT_PLACEHOLDER in prompt:
        return replace_surrogates(prompt.replace(DOCUMENT_PLACEHOLDER, document))
    return replace_surrogates(f"{prompt}\n\n{document}")


class PlainTemplate:
    """Asks a base model, which continues the text."""

    # Whether the text has the model's start token, which the tokenizer must otherwise add.
    has_special_tokens = False
    # These stand before and after an answer. Without a token after it, the model's end token follows.
    before_answer = " "
    after_answer = ""
    # The mark that opens the model's reasoning, if the model cannot be told not to reason.
    reasoning_start = ""
    # A question with its answer, which shows the tokens that the template uses.
    sample_conversation = ""

    def render(self, prompt: str, document: str) -> str:
        """Return all the text that the model reads before it writes."""
        _, placeholder, after_document = prompt.rpartition(DOCUMENT_PLACEHOLDER)
        has_own_cue = placeholder and after_document.strip()
        message = user_message(prompt, document).rstrip()
        return message if has_own_cue else message + _SUMMARY_CUE


class ChatTemplate:
    """Asks a model in its own chat template, with one message from the user. The attributes are `PlainTemplate`'s."""

    has_special_tokens = True

    def __init__(self, tokenizer: Any, model_name: str) -> None:
        """`tokenizer` is an `AutoTokenizer` that has a chat template."""
        self._tokenizer, self._model_name = tokenizer, model_name
        is_gpt_oss = _GPT_OSS_TOKEN in tokenizer.get_added_vocab()
        self._switches: Mapping[str, Any] = _LEAST_REASONING if is_gpt_oss else _NO_REASONING
        question = self._apply(_SAMPLE_QUESTION)
        if _SAMPLE_QUESTION not in question:
            raise GapsumError(
                f"The chat template of {model_name} leaves out the text of a message. "
                "Put a template for plain text into the model's chat_template.jinja."
            )
        self.sample_conversation = self._apply(_SAMPLE_QUESTION, _SAMPLE_ANSWER)
        up_to_answer, _, self.after_answer = self.sample_conversation.partition(_SAMPLE_ANSWER)

        # Some templates have no switch, and always open the reasoning. Each prompt then gets a suffix that closes it.
        self.reasoning_start, reasoning_end = unclosed_reasoning_marks(question) or ("", "")
        self._suffix = f"\n{reasoning_end}\n\n" if reasoning_end else ""
        if up_to_answer == question + _GPT_OSS_ANSWER_START:
            self._suffix = _GPT_OSS_ANSWER_START

        has_space_before_answer = up_to_answer.endswith(" ") and not (question + self._suffix)[-1:].isspace()
        self.before_answer = " " if has_space_before_answer else ""

    def render(self, prompt: str, document: str) -> str:
        """Return all the text that the model reads before it writes."""
        return self._apply(user_message(prompt, document)) + self._suffix

    @functools.cached_property
    def _source(self) -> str:
        """The template's Jinja source, with a fixed date wherever it asks for today's."""
        source = self._tokenizer.get_chat_template()
        return _CALL_FOR_DATE.sub(lambda call: repr(_FIXED_DATE.strftime(call["format"])), source)

    def _apply(self, question: str, answer: str | None = None) -> str:
        """Return a conversation as text. Without an answer, it ends where the model's answer begins."""
        messages = [{"role": "user", "content": question}]
        if answer is not None:
            messages.append({"role": "assistant", "content": answer})
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._source,
                add_generation_prompt=answer is None,
                tokenize=False,
                **self._switches,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise GapsumError(f"The chat template of {self._model_name} cannot be used: {error}") from error
        return str(text)
