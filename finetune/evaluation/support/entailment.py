"""A model's probability that a passage entails a claim."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.evaluation.support.kinds import Kind, entailed_class
from gapsum.io.model_source import local_folder, read_config
from gapsum.model.decoding_mode import decoding_mode
from gapsum.model.weights import load_pretrained
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.pulse import PULSE

_MOST_TOKENS = 512
# Joined texts may have a few more tokens than their parts.
_SPARE_TOKENS = 8
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_QUESTION = '{passage}\n\nBased on the paragraph above, can we conclude that "{claim}"? Yes or no?'
# The ids by which MiniCheck's T5 says no and yes.
_MINICHECK_ANSWERS = [3], [209]


class Entailment:
    def __init__(self, name: str, kind: Kind, device: torch.device) -> None:
        from transformers import AutoTokenizer

        folder, self._kind, self.device = local_folder(name, weights=True), kind, device
        config, answers = read_config(folder, name), kind.endswith("t5")
        model = load_pretrained(folder, "AutoModelForSeq2SeqLM" if answers else "AutoModelForSequenceClassification")
        self._model, self._batch_tokens = model.to(device), _BATCH_TOKENS[device.type]
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers have their own classes.
            raise GapsumError(f"The tokenizer of {name} cannot be loaded: {str(error).splitlines()[0]}") from error
        self._special = re.compile("|".join(map(re.escape, self._tokenizer.all_special_tokens)))
        self._entailed = 1 if kind == "minicheck" else entailed_class(config)
        self._no_and_yes = _MINICHECK_ANSWERS if kind == "minicheck-t5" else [self._ids("No no"), self._ids("Yes yes")]
        limit = min(_MOST_TOKENS, self._tokenizer.model_max_length, config.get("max_position_embeddings", 514) - 2)
        # The most that `probabilities` takes.
        self.claim_tokens = limit // 4
        self.passage_tokens = limit - self.claim_tokens - len(self._encoded("", "")["input_ids"]) - _SPARE_TOKENS

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def tokens(self, text: str) -> int:
        return len(self._ids(self._plain(text)))

    def _plain(self, text: str) -> str:
        """A "</s>" in a document must not end it."""
        return self._special.sub(" ", text)

    def _encoded(self, passage: str, claim: str) -> Any:
        passage, claim = self._plain(passage), self._plain(claim)
        if self._kind == "nli":
            return {name: ids[0] for name, ids in self._tokenizer([passage], [claim], verbose=False).items()}
        if self._kind == "flan-t5":
            return self._tokenizer(_QUESTION.format(passage=passage, claim=claim), verbose=False)
        end = self._tokenizer.eos_token or self._tokenizer.sep_token
        return self._tokenizer("predict: " * (self._kind == "minicheck-t5") + passage + end + claim, verbose=False)

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """For each passage and claim. Those of like length share a batch."""
        inputs, found = [self._encoded(*pair) for pair in pairs], [0.0] * len(pairs)
        waiting = sorted(range(len(pairs)), key=lambda number: -len(inputs[number]["input_ids"]))
        while waiting:
            batch = waiting[: max(self._batch_tokens // len(inputs[waiting[0]]["input_ids"]), 1)]
            try:
                with decoding_mode(self._model):
                    probabilities = self._of_batch([inputs[number] for number in batch]).tolist()
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise JobFailedError(
                        "The GPU has too little memory for the checker. Name a smaller one."
                    ) from error
                self._batch_tokens //= 2
                continue
            for number, probability in zip(batch, probabilities, strict=True):
                found[number] = probability
            del waiting[: len(batch)]
            PULSE.beat()
        return found

    def _of_batch(self, inputs: list[Any]) -> Tensor:
        batch = self._tokenizer.pad(inputs, return_tensors="pt").to(self.device)
        if not self._kind.endswith("t5"):
            return self._model(**batch).logits.softmax(-1)[:, self._entailed]
        start = torch.zeros_like(batch["input_ids"][:, :1])
        logits = self._model(**batch, decoder_input_ids=start, use_cache=False).logits[:, 0]
        no, yes = (logits[:, ids].logsumexp(-1) for ids in self._no_and_yes)
        return (yes - no).sigmoid()
