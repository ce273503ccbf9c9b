"""A chat model in transformers, decoded greedily."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from finetune.models.long_documents import selected_text
from finetune.models.summary import Summary, share_of
from finetune.summarizing.backends.base import Backend, require_only
from finetune.summarizing.backends.prompting import ANSWER_TOKENS, messages_for, open_reasoning, summary_of
from finetune.summarizing.settings import ModelSettings
from gapsum.model.device import resolve_device
from gapsum.model.resolve import Model
from gapsum.runtime.batching import batched
from gapsum.runtime.errors import GapsumError

_INPUT_TOKENS = 4096
_MOST_CHARACTERS_IN_A_TOKEN = 32
_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}
_USABLE = ("prompt", "input_tokens", "cut", "target_tokens", "language", "precision", "device")
# Each family's chat template has its own switch, and passes over those of the others.
_NO_THINKING = {"enable_thinking": False, "thinking": False, "thinking_budget": 0}
# gpt-oss, which has this token, can only think less. Other templates refuse that value.
_CHANNEL, _LEAST_THINKING = "<|channel|>", {"reasoning_effort": "low"}


class ChatBackend(Backend):
    """Asks a chat model for each summary."""

    at_once = {"cpu": 16, "cuda": 256}  # noqa: RUF012

    def __init__(self, model: Model, settings: ModelSettings) -> None:
        super().__init__(model, settings)
        self._positions = model.config.get("max_position_embeddings") or 1 << 30
        self._lock = threading.Lock()
        self._limits(settings)

    def _limits(self, settings: ModelSettings) -> tuple[int, int]:
        """Return the most tokens in the whole prompt and in the answer, or raise if the settings do not suit."""
        require_only(settings, _USABLE, "a chat model")
        answer = settings.target_tokens or min(ANSWER_TOKENS, self._positions // 2)
        inputs = settings.input_tokens or max(min(_INPUT_TOKENS, self._positions - answer), 1)
        if inputs + answer > self._positions:
            raise GapsumError(
                f"{settings.model} has {self._positions:,} positions for prompt and answer together. "
                "Lower --input-tokens or --target-tokens."
            )
        return inputs, answer

    def load(self) -> None:
        import torch
        import transformers

        from gapsum.model.weights import load_pretrained

        device, folder = resolve_device(self.settings.device), self.model.folder_with_weights
        dtype = torch.bfloat16 if self.settings.precision == "bf16" else torch.float32
        self._network = load_pretrained(folder, "AutoModelForCausalLM", dtype=dtype).to(device)
        self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        ends = self._network.generation_config.eos_token_id
        self._ends = sorted({*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None})
        self._controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # Some templates have no switch, and always open the reasoning. The prompt then closes it.
        self._opening, closing = open_reasoning(self._templated([{"role": "user", "content": "Hello."}]))
        self._closing = closing and f"\n{closing}\n\n"

    def _templated(self, messages: list[dict[str, str]]) -> str:
        switches: dict[str, Any] = {**(_LEAST_THINKING if _CHANNEL in self._controls else _NO_THINKING)}
        prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)
        return str(prompt)

    def summaries(self, documents: Iterable[str], settings: ModelSettings) -> Iterator[Summary]:
        inputs, answer = self._limits(settings)
        device = self._network.device.type
        for group in batched(documents, bool, self.at_once[device], self.at_once[device]):
            made = [Summary("")] * len(group)
            with self._lock:
                prompts = {n: self._prompt(it, inputs, settings) for n, it in enumerate(group) if it.strip()}
                tokens = {n: len(ids) + answer for n, (ids, _) in prompts.items()}
                by_length = sorted(tokens, key=tokens.__getitem__)
                for batch in batched(by_length, tokens.__getitem__, _TOKENS_AT_ONCE[device]):
                    answers = self._answers([prompts[n][0] for n in batch], answer)
                    for n, (text, ended) in zip(batch, answers, strict=True):
                        made[n] = self._summary(text, ended, prompts[n][1], settings)
            yield from made

    def _summary(self, answer: str, ended: bool, share_read: float, settings: ModelSettings) -> Summary:
        if not ended:  # A model that always reasons may have gone on with that, although the prompt closed it.
            answer = self._opening + answer
        return summary_of(answer, settings, share_read=share_read, hit_limit=not ended, special=self._controls)

    def _prompt(self, document: str, limit: int, settings: ModelSettings) -> tuple[list[int], float]:
        """Return the prompt's ids and the share of the document in it. The template's end is never cut."""
        tokenizer, document = self._tokenizer, document.encode(errors="replace").decode()
        for control in self._controls:  # In a document they are text, and must not end its turn.
            document = document.replace(control, f"{control[0]} {control[1:]}")

        def prompt_ids(text: str) -> list[int]:
            prompt = self._templated(messages_for(text, settings)) + self._closing
            return list(tokenizer(prompt, add_special_tokens=False)["input_ids"])

        def count_tokens(text: str) -> int:
            return len(tokenizer(text[: _MOST_CHARACTERS_IN_A_TOKEN * limit], add_special_tokens=False)["input_ids"])

        text = document[: _MOST_CHARACTERS_IN_A_TOKEN * limit]
        ids = prompt_ids(text)
        if not settings.cut and (len(ids) > limit or text != document):
            room = limit - len(prompt_ids(""))
            text = selected_text(document, room, count_tokens, settings.language or "en") or text
            ids = prompt_ids(text)
        while len(ids) > limit:
            spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
            if (kept := len(spans) - (len(ids) - limit)) <= 0:
                raise GapsumError(
                    f"The prompt leaves no room for a document in {limit:,} tokens. Raise --input-tokens."
                )
            text = text[: min(spans[kept][0], len(text) - 1)]
            ids = prompt_ids(text)
        return ids, 1.0 if text == document else share_of(text, document)

    def _answers(self, prompts: Sequence[list[int]], most: int) -> Iterator[tuple[str, bool]]:
        """Each text, with its special tokens, and whether it came to its end."""
        batch = self._tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(self._network.device)
        tokens = {"eos_token_id": self._ends, "pad_token_id": self._tokenizer.pad_token_id}
        written = self._network.generate(**batch, max_new_tokens=most, do_sample=False, num_beams=1, **tokens)
        for ids in written[:, batch["input_ids"].shape[1] :].tolist():
            end = next((at for at, token in enumerate(ids) if token in self._ends), len(ids))
            yield self._tokenizer.decode(ids[:end]), end < len(ids)

    def warning_of_long_documents(self, settings: ModelSettings) -> str:
        how = "cut" if settings.cut else "reduced to sentences chosen from all parts of them,"
        return f"were {how} to fit {self._limits(settings)[0]:,} tokens with the prompt. Raise --input-tokens."
