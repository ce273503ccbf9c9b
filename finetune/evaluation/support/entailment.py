"""Compute a model's probability that a passage entails a claim."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex
import torch
from torch import Tensor

from finetune.evaluation.support.kinds import CheckerKind, entailment_class
from gapsum.model.device import decoding_mode
from gapsum.model.resolve import resolve_model
from gapsum.model.weights import load_pretrained
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.pulse import PULSE

_MAX_INPUT_TOKENS = 512
# Joined texts may have a few more tokens than their parts.
_SPARE_TOKENS = 8
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
_FLAN_PROMPT = '{passage}\n\nBased on the paragraph above, can we conclude that "{claim}"? Yes or no?'
# MiniCheck's T5 answers with these token ids.
_MINICHECK_NO_ID = 3
_MINICHECK_YES_ID = 209

_BRIDGE = "The city opened a new bridge on Monday."
_CAR = "Anna bought a red car last week."
# This says whether each passage entails its claim. A classifier of sentiment or of topic cannot get them all right.
KNOWN_PAIRS = {
    (_BRIDGE, "The city opened a bridge."): True,
    (_CAR, "Anna bought a car."): True,
    (_CAR, "The city opened a bridge."): False,
    (_BRIDGE, "Anna bought a car."): False,
    (_CAR, "Anna did not buy a car."): False,
}

_NON_LATIN_LETTER = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]", regex.VERSION1)
# A vocabulary is multilingual if more than this share of its tokens has such letters. The English DeBERTa-v3 has 5%.
_MULTILINGUAL_SHARE = 0.1
_VOCABULARY_SAMPLE_SIZE = 4000


class _ClassifierFormat(NamedTuple):
    """Says how a classifier is asked, and where its answer is."""

    # If this is false, the classifier takes the passage and the claim as one joined text.
    takes_pair: bool
    entailment_class: int | None


class EntailmentModel:
    """Wraps a checker's model and tokenizer. Inputs must keep to `max_passage_tokens` and `max_claim_tokens`."""

    def __init__(self, name: str, kind: CheckerKind, device: torch.device) -> None:
        from transformers import AutoTokenizer

        self.device = device
        self._kind = kind
        self._is_t5 = kind in ("minicheck-t5", "flan-t5")
        self._batch_tokens = _BATCH_TOKENS[device.type]

        checker = resolve_model(name)
        folder = checker.folder_with_weights
        config = checker.config
        model_class = "AutoModelForSeq2SeqLM" if self._is_t5 else "AutoModelForSequenceClassification"
        self._model = load_pretrained(folder, model_class).to(device)
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers and tokenizers each raise exception classes of their own.
            raise GapsumError(f"The tokenizer of {name} cannot be loaded: {str(error).splitlines()[0]}") from error
        self._special_tokens = re.compile("|".join(map(re.escape, self._tokenizer.all_special_tokens)))

        # A T5 answers with a token, and a classifier with a class.
        if kind == "minicheck-t5":
            self._no_ids, self._yes_ids = [_MINICHECK_NO_ID], [_MINICHECK_YES_ID]
        else:
            self._no_ids, self._yes_ids = self._token_ids("No no"), self._token_ids("Yes yes")
        if kind == "unnamed":
            self._format = self._detect_format(name)
        else:
            self._format = _ClassifierFormat(takes_pair=kind == "nli", entailment_class=entailment_class(config))

        # RoBERTa and its like reserve two of their positions.
        positions = config.get("max_position_embeddings", _MAX_INPUT_TOKENS + 2) - 2
        max_tokens = min(_MAX_INPUT_TOKENS, self._tokenizer.model_max_length, positions)
        template_tokens = len(self._encode("", "", self._format.takes_pair)["input_ids"])
        self.max_claim_tokens = max_tokens // 4
        self.max_passage_tokens = max_tokens - self.max_claim_tokens - template_tokens - _SPARE_TOKENS

    def _detect_format(self, name: str) -> _ClassifierFormat:
        """Find the format in which a classifier with unnamed classes gets all of `KNOWN_PAIRS` right.

        MiniCheck takes one joined text and has entailment second. An RTE model takes a pair and has it first.
        """
        is_entailed = torch.tensor(list(KNOWN_PAIRS.values()), device=self.device)[:, None]
        working_formats = []
        for takes_pair in (True, False):
            inputs = [self._encode(passage, claim, takes_pair) for passage, claim in KNOWN_PAIRS]
            with decoding_mode(self._model):
                probabilities = self._class_probabilities(inputs)
            is_right = (probabilities > 0.5) == is_entailed
            for class_index, is_always_right in enumerate(is_right.all(0).tolist()):
                if is_always_right:
                    working_formats.append(_ClassifierFormat(takes_pair, class_index))
        if not working_formats:
            raise GapsumError(
                f"{name} is no checker: its classes have no names, and none of them tells true claims from false ones "
                "in a few plain English pairs. If it is an NLI model, name them in its config.json, under id2label."
            )
        # A model often works in both formats. With two classes and entailment second, it is taken for a MiniCheck.
        minicheck_format = _ClassifierFormat(takes_pair=False, entailment_class=1)
        class_count = probabilities.shape[1]
        if class_count == 2 and minicheck_format in working_formats:
            return minicheck_format
        return working_formats[0]

    def count_tokens(self, text: str) -> int:
        """Return the number of tokens that the text takes up in the model's input."""
        return len(self._token_ids(self._remove_special_tokens(text)))

    def can_read(self, word: str) -> bool:
        """Return whether the model has learnt the word's script, and none of its letters is an unknown token."""
        if _NON_LATIN_LETTER.search(word) and not self._is_multilingual:
            return False
        return word.isascii() or self._tokenizer.unk_token_id not in self._token_ids(word)

    @functools.cached_property
    def _is_multilingual(self) -> bool:
        """Return whether a fair share of the vocabulary is in other scripts than Latin.

        Looking for unknown tokens is not enough: an English vocabulary may spell any text in bytes or stray letters,
        which the model does not understand.
        """
        vocabulary_size = len(self._tokenizer)
        stride = vocabulary_size // _VOCABULARY_SAMPLE_SIZE + 1
        tokens = self._tokenizer.batch_decode([[token_id] for token_id in range(0, vocabulary_size, stride)])
        non_latin_count = sum(1 for token in tokens if _NON_LATIN_LETTER.search(token))
        return non_latin_count > _MULTILINGUAL_SHARE * len(tokens)

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[float]:
        """Return the probability of entailment for each pair of a passage and a claim.

        Pairs of similar length share a batch. If the GPU runs out of memory, the batch size is halved for good.
        """
        inputs = [self._encode(passage, claim, self._format.takes_pair) for passage, claim in pairs]
        lengths = [len(encoded["input_ids"]) for encoded in inputs]
        pending = sorted(range(len(pairs)), key=lengths.__getitem__, reverse=True)
        results = [0.0] * len(pairs)
        while pending:
            padded_length = lengths[pending[0]]
            batch = pending[: max(self._batch_tokens // padded_length, 1)]
            try:
                with decoding_mode(self._model):
                    probabilities = self._batch_probabilities([inputs[index] for index in batch]).tolist()
            except torch.OutOfMemoryError as error:
                if len(batch) == 1:
                    raise JobFailedError(
                        "The GPU has too little memory for the checker. Name a smaller one."
                    ) from error
                self._batch_tokens //= 2
                continue
            for index, probability in zip(batch, probabilities, strict=True):
                results[index] = probability
            del pending[: len(batch)]
            PULSE.beat()
        return results

    def _batch_probabilities(self, inputs: list[Any]) -> Tensor:
        """Return the probability of entailment for one batch. For a T5, that is "yes" against "no" as first token."""
        if not self._is_t5:
            return self._class_probabilities(inputs)[:, self._format.entailment_class]
        batch = self._pad(inputs)
        start_tokens = torch.zeros_like(batch["input_ids"][:, :1])
        logits = self._model(**batch, decoder_input_ids=start_tokens, use_cache=False).logits[:, 0]
        no_logit = logits[:, self._no_ids].logsumexp(-1)
        yes_logit = logits[:, self._yes_ids].logsumexp(-1)
        return (yes_logit - no_logit).sigmoid()

    def _class_probabilities(self, inputs: list[Any]) -> Tensor:
        return self._model(**self._pad(inputs)).logits.softmax(-1)

    def _encode(self, passage: str, claim: str, as_pair: bool) -> Any:
        """Tokenize a passage and a claim in the form that this kind of checker was trained on."""
        passage = self._remove_special_tokens(passage)
        claim = self._remove_special_tokens(claim)
        if as_pair:
            batch_of_one = self._tokenizer([passage], [claim], verbose=False)
            return {name: values[0] for name, values in batch_of_one.items()}
        if self._kind == "flan-t5":
            return self._tokenizer(_FLAN_PROMPT.format(passage=passage, claim=claim), verbose=False)
        prefix = "predict: " if self._kind == "minicheck-t5" else ""
        separator = self._tokenizer.eos_token or self._tokenizer.sep_token
        return self._tokenizer(prefix + passage + separator + claim, verbose=False)

    def _remove_special_tokens(self, text: str) -> str:
        """Replace the names of special tokens with spaces, so that a "</s>" in a document does not end the input."""
        return self._special_tokens.sub(" ", text)

    def _token_ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _pad(self, inputs: list[Any]) -> Any:
        return self._tokenizer.pad(inputs, return_tensors="pt").to(self.device)
