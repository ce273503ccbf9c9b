"""Summarizes with a chat model in transformers, by greedy decoding."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from finetune.models.long_documents import select_text
from finetune.models.summary import Summary, share_of_document
from finetune.summarizing.backends.base import Backend, refuse_other_flags
from finetune.summarizing.backends.prompting import chat_messages, summary_from_answer, unclosed_reasoning_marks
from finetune.summarizing.settings import ModelSettings
from gapsum.model.device import resolve_device
from gapsum.model.resolve import Model
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from tokenizer.spelling import replace_surrogates

_DEFAULT_PROMPT_TOKENS = 4096
_DEFAULT_ANSWER_TOKENS = 256
_UNLIMITED_POSITIONS = 1 << 30
# For speed, a text is cut to this many characters for each token of the limit before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32
_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}
_USABLE_FLAGS = ("prompt", "input_tokens", "cut", "target_tokens", "language", "precision", "device")
# Each family's chat template has its own switch for reasoning, and ignores those of the others.
_NO_REASONING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
# gpt-oss, which is known by this token, can only reason less. Other templates refuse that value.
_GPT_OSS_TOKEN = "<|channel|>"
_LEAST_REASONING = {"reasoning_effort": "low"}


class _TokenLimits(NamedTuple):
    """The most tokens in the whole prompt, and in the answer."""

    prompt: int
    answer: int


class _Prompt(NamedTuple):
    """A tokenized prompt, and the share of the document that is in it."""

    ids: list[int]
    share_read: float


class ChatBackend(Backend):
    """Asks a local chat model for each summary."""

    documents_per_batch = {"cpu": 16, "cuda": 256}  # noqa: RUF012

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        self._positions = model.config.get("max_position_embeddings") or _UNLIMITED_POSITIONS
        self._lock = threading.Lock()
        self._resolve_limits(settings)

    def _resolve_limits(self, settings: ModelSettings) -> _TokenLimits:
        """Return the limits for these settings, or raise if the settings do not suit the model."""
        refuse_other_flags(settings, _USABLE_FLAGS, "a chat model")
        answer_tokens = settings.target_tokens
        if answer_tokens is None:
            answer_tokens = min(_DEFAULT_ANSWER_TOKENS, self._positions // 2)
        prompt_tokens = settings.input_tokens
        if prompt_tokens is None:
            free_positions = max(self._positions - answer_tokens, 1)
            prompt_tokens = min(_DEFAULT_PROMPT_TOKENS, free_positions)
        if prompt_tokens + answer_tokens > self._positions:
            raise GapsumError(
                f"{settings.model} has {self._positions:,} positions for prompt and answer together. "
                "Lower --input-tokens or --target-tokens."
            )
        return _TokenLimits(prompt_tokens, answer_tokens)

    def load(self) -> None:
        """Load the weights and the tokenizer, and find out how the chat template treats reasoning."""
        import torch
        import transformers

        from gapsum.model.weights import load_pretrained

        device = resolve_device(self.settings.device)
        folder = self.model.folder_with_weights
        dtype = torch.bfloat16 if self.settings.precision == "bf16" else torch.float32
        self._network = load_pretrained(folder, "AutoModelForCausalLM", dtype=dtype).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        if not tokenizer.pad_token:
            tokenizer.pad_token = tokenizer.eos_token
        self._tokenizer = tokenizer
        self._special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]

        end_ids = self._network.generation_config.eos_token_id
        if not isinstance(end_ids, list):
            end_ids = [end_ids]
        self._end_ids = sorted({*end_ids, tokenizer.eos_token_id} - {None})

        # Some templates have no switch, and always open the reasoning. Each prompt then gets a suffix that closes it.
        self._reasoning_start = ""
        self._prompt_suffix = ""
        marks = unclosed_reasoning_marks(self._apply_template([{"role": "user", "content": "Hello."}]))
        if marks is not None:
            self._reasoning_start, reasoning_end = marks
            self._prompt_suffix = f"\n{reasoning_end}\n\n"

    def summarize(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        """Yield each document's summary, in order. Several threads take turns on the one network."""
        limits = self._resolve_limits(settings)
        group_size = self.documents_per_batch[self._network.device.type]
        for group in batches_of_at_least(documents, lambda _: 1, group_size):
            with self._lock:
                summaries = self._summarize_group(group, limits, settings)
            yield from summaries

    def long_document_warning(self, settings: ModelSettings) -> str:
        """Return what was done with documents that overflowed the prompt, and the remedy."""
        how = "cut" if settings.cut else "reduced to sentences chosen from all parts of them,"
        limit = self._resolve_limits(settings).prompt
        return f"were {how} to fit {limit:,} tokens with the prompt. Raise --input-tokens."

    def _summarize_group(self, documents: list[str], limits: _TokenLimits, settings: ModelSettings) -> list[Summary]:
        """Summarize documents in batches of similar length. A blank document gets an empty summary."""
        prompts = {
            index: self._build_prompt(document, limits.prompt, settings)
            for index, document in enumerate(documents)
            if document.strip()
        }

        def total_tokens(index: int) -> int:
            return len(prompts[index].ids) + limits.answer

        summaries = [Summary("")] * len(documents)
        shortest_first = sorted(prompts, key=total_tokens)
        for batch in batches_of_at_least(shortest_first, total_tokens, _TOKENS_PER_BATCH[self._network.device.type]):
            answers = self._generate([prompts[index].ids for index in batch], limits.answer)
            for index, (answer, has_ended) in zip(batch, answers, strict=True):
                if not has_ended:  # A model that always reasons may have kept on, although the prompt closed that.
                    answer = self._reasoning_start + answer
                summaries[index] = summary_from_answer(
                    answer,
                    settings,
                    share_read=prompts[index].share_read,
                    hit_length_limit=not has_ended,
                    special_tokens=self._special_tokens,
                )
        return summaries

    def _build_prompt(self, document: str, limit: int, settings: ModelSettings) -> _Prompt:
        """Return a prompt of at most `limit` tokens. Only the document is shortened, and never the template."""
        tokenizer = self._tokenizer
        max_characters = _MAX_CHARACTERS_PER_TOKEN * limit
        document = replace_surrogates(document)
        for token in self._special_tokens:  # A space makes each one plain text, so that it cannot end the user's turn.
            document = document.replace(token, f"{token[0]} {token[1:]}")

        def prompt_ids(text: str) -> list[int]:
            prompt = self._apply_template(chat_messages(text, settings)) + self._prompt_suffix
            return list(tokenizer(prompt, add_special_tokens=False)["input_ids"])

        def count_tokens(text: str) -> int:
            return len(tokenizer(text[:max_characters], add_special_tokens=False)["input_ids"])

        text = document[:max_characters]
        ids = prompt_ids(text)
        is_too_long = len(ids) > limit or text != document
        if is_too_long and not settings.cut:
            room = limit - len(prompt_ids(""))
            selection = select_text(document, room, count_tokens, settings.language or "en")
            if selection:
                text = selection
                ids = prompt_ids(text)

        # A text may have other tokens within the template than alone, so one truncation may not be enough.
        while len(ids) > limit:
            offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
            excess_tokens = len(ids) - limit
            if excess_tokens >= len(offsets):
                raise GapsumError(
                    f"The prompt leaves no room for a document in {limit:,} tokens. Raise --input-tokens."
                )
            start_of_excess, _ = offsets[-excess_tokens]
            text = text[: min(start_of_excess, len(text) - 1)]
            ids = prompt_ids(text)
        share_read = 1.0 if text == document else share_of_document(text, document)
        return _Prompt(ids, share_read)

    def _apply_template(self, messages: list[dict[str, str]]) -> str:
        """Return the messages in the model's chat template, with as little reasoning as the template allows."""
        switches: Mapping[str, Any] = _LEAST_REASONING if _GPT_OSS_TOKEN in self._special_tokens else _NO_REASONING
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)
        return str(prompt)

    def _generate(self, prompts: Sequence[list[int]], max_new_tokens: int) -> Iterator[tuple[str, bool]]:
        """Yield each prompt's answer, with its special tokens, and whether it reached an end token."""
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._network.device)
        sequences = self._network.generate(
            **batch,
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            eos_token_id=self._end_ids,
            pad_token_id=self._tokenizer.pad_token_id,
        )
        prompt_length = batch["input_ids"].shape[1]
        for ids in sequences[:, prompt_length:].tolist():
            end = next((index for index, token in enumerate(ids) if token in self._end_ids), len(ids))
            yield self._tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False), end < len(ids)
