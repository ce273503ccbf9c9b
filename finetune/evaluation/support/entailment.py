"""A model's probability that a passage entails a claim."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import regex
import torch
from torch import Tensor

from finetune.evaluation.support.kinds import Kind, entailed_class
from gapsum.model.device import decoding_mode
from gapsum.model.resolve import resolve_model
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

_BRIDGE, _CAR = "The city opened a new bridge on Monday.", "Anna bought a red car last week."
# Whether each passage entails its claim. A classifier of sentiment or of topic cannot get them all right.
KNOWN_PAIRS = {
    (_BRIDGE, "The city opened a bridge."): True,
    (_CAR, "Anna bought a car."): True,
    (_CAR, "The city opened a bridge."): False,
    (_BRIDGE, "Anna bought a car."): False,
    (_CAR, "Anna did not buy a car."): False,
}

_OTHER_SCRIPT = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]", regex.VERSION1)
# Letters of other scripts than Latin are in about 5% of the English DeBERTa-v3's tokens.
_MULTILINGUAL_SHARE = 0.1
_TOKENS_SAMPLED = 4000


class Entailment:
    """A checker's model and tokenizer. A passage may have `passage_tokens` tokens, and a claim `claim_tokens`."""

    def __init__(self, name: str, kind: Kind, device: torch.device) -> None:
        from transformers import AutoTokenizer

        checker = resolve_model(name)
        folder, self._kind, self.device = checker.folder_with_weights, kind, device
        config, answers = checker.config, kind.endswith("t5")
        model = load_pretrained(folder, "AutoModelForSeq2SeqLM" if answers else "AutoModelForSequenceClassification")
        self._model, self._batch_tokens = model.to(device), _BATCH_TOKENS[device.type]
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers have their own classes.
            raise GapsumError(f"The tokenizer of {name} cannot be loaded: {str(error).splitlines()[0]}") from error
        self._special = re.compile("|".join(map(re.escape, self._tokenizer.all_special_tokens)))
        self._no_and_yes = _MINICHECK_ANSWERS if kind == "minicheck-t5" else [self._ids("No no"), self._ids("Yes yes")]
        self._entailed, self._takes_pair = entailed_class(config), kind == "nli"
        if kind == "unnamed":
            self._takes_pair, self._entailed = self._try_known_pairs(name)
        limit = min(_MOST_TOKENS, self._tokenizer.model_max_length, config.get("max_position_embeddings", 514) - 2)
        self.claim_tokens = limit // 4
        self.passage_tokens = limit - self.claim_tokens - len(self._encoded("", "")["input_ids"]) - _SPARE_TOKENS

    def _try_known_pairs(self, name: str) -> tuple[bool, int]:
        """Find whether a classifier with unnamed classes takes a pair of texts, and which class is entailment.

        MiniCheck takes one joined text and has entailment second. An RTE model takes a pair and has it first.
        """
        is_entailed = torch.tensor(list(KNOWN_PAIRS.values()), device=self.device)[:, None]
        passing = []
        for takes_pair in (True, False):
            self._takes_pair = takes_pair
            with decoding_mode(self._model):
                by_class = self._class_probabilities([self._encoded(*pair) for pair in KNOWN_PAIRS])
            is_always_right = ((by_class > 0.5) == is_entailed).all(0).tolist()
            passing += [(takes_pair, entailed) for entailed, is_right in enumerate(is_always_right) if is_right]
        if not passing:
            raise GapsumError(
                f"{name} is no checker: its classes have no names, and none of them tells true claims from false ones "
                "in a few plain English pairs. If it is an NLI model, name them in its config.json, under id2label."
            )
        # A model often passes in both forms. With two classes and entailment second, it is taken for a MiniCheck.
        minicheck = False, 1
        return minicheck if minicheck in passing and by_class.shape[1] == 2 else passing[0]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def tokens(self, text: str) -> int:
        return len(self._ids(self._plain(text)))

    def can_read(self, word: str) -> bool:
        """Whether the word is in a script that the model has learnt, and none of its letters is an unknown token."""
        if _OTHER_SCRIPT.search(word) and not self._is_multilingual:
            return False
        return word.isascii() or self._tokenizer.unk_token_id not in self._ids(word)

    @functools.cached_property
    def _is_multilingual(self) -> bool:
        """An English vocabulary may spell any text in bytes or stray letters, which the model does not understand."""
        size = len(self._tokenizer)
        tokens = self._tokenizer.batch_decode([[token] for token in range(0, size, size // _TOKENS_SAMPLED + 1)])
        return sum(bool(_OTHER_SCRIPT.search(token)) for token in tokens) > _MULTILINGUAL_SHARE * len(tokens)

    def _plain(self, text: str) -> str:
        """A "</s>" in a document must not end it."""
        return self._special.sub(" ", text)

    def _encoded(self, passage: str, claim: str) -> Any:
        passage, claim = self._plain(passage), self._plain(claim)
        if self._takes_pair:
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
        if not self._kind.endswith("t5"):
            return self._class_probabilities(inputs)[:, self._entailed]
        batch = self._padded(inputs)
        start = torch.zeros_like(batch["input_ids"][:, :1])
        logits = self._model(**batch, decoder_input_ids=start, use_cache=False).logits[:, 0]
        no, yes = (logits[:, ids].logsumexp(-1) for ids in self._no_and_yes)
        return (yes - no).sigmoid()

    def _class_probabilities(self, inputs: list[Any]) -> Tensor:
        return self._model(**self._padded(inputs)).logits.softmax(-1)

    def _padded(self, inputs: list[Any]) -> Any:
        return self._tokenizer.pad(inputs, return_tensors="pt").to(self.device)
