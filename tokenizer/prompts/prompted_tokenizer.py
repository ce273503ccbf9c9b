"""The tokenizer of a decoder-only model. Its source is the whole prompt, and its target is the answer."""

import functools
import itertools
from collections.abc import Sequence

from gapsum.model.resolve import Model
from gapsum.model.search.decoding import DOCUMENT_PLACEHOLDER, Decoding
from gapsum.runtime.errors import GapsumError
from tokenizer.added_tokens import pattern_of
from tokenizer.model_tokenizer import EncodedText, TransformersTokenizer, encode_truncated
from tokenizer.prompts.reasoning import strip_reasoning
from tokenizer.prompts.template import ChatTemplate, PlainTemplate
from tokenizer.special_tokens import PretrainingTokens, SpecialTokens

# These models have no mask token, but know what an ellipsis means. The first that is a single token marks a gap.
_GAP_MARKS = ("…", "...", "_", "*")


class PromptedTokenizer(TransformersTokenizer):
    """Encodes a document inside its prompt, to the ids that `apply_chat_template` gives.

    The name of a special token in a document or a summary stays text, so that it cannot end a turn.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.folder)
        self._model_name = model.name
        auto = self._tokenizer
        self.template = ChatTemplate(auto, model.name) if auto.chat_template else PlainTemplate()
        # The tokens that stand before the template's text.
        self.start_ids = [] if self.template.has_special_tokens else self._stock.source.before
        special_ids = {token.content: id for id, token in auto.added_tokens_decoder.items() if token.special}
        self._any_special_token = pattern_of(special_ids)
        self.unknown = None  # A byte-level vocabulary has none, although it may give that name to a special token.

        # An answer ends as a turn does in the template, which need not be with the tokenizer's end token.
        end_of_turn = self._any_special_token.match(self.template.after_answer.lstrip())
        end_ids = [special_ids[end_of_turn[0]]] if end_of_turn else self._stock.target.after
        if not end_ids:
            raise GapsumError(f"{model.name} has no end token. Name one as eos_token in its tokenizer_config.json.")
        self._target = SpecialTokens([], end_ids[:1])

    # The prompt

    def encode_document(self, document: str, decoding: Decoding) -> EncodedText:
        """Encode the whole prompt within the window. Only the document is shortened, and never the template."""
        return encode_truncated(document, decoding.input_tokens, functools.partial(self._fitted_prompt_ids, decoding))

    def _fitted_prompt_ids(self, decoding: Decoding, document: str, limit: int) -> list[int]:
        """Return the ids of the prompt, with as much of the document's beginning as fits into `limit` tokens."""
        text = self._any_special_token.sub(lambda token: f"{token[0][0]} {token[0][1:]}", document)
        ids = self._prompt_ids(decoding, text)
        # A text may have other tokens within the template than alone, so one truncation may not be enough.
        while len(ids) > limit and text:
            with self._lock:
                encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            token_starts = [start for start, _ in encoded["offset_mapping"]]
            occurrences = max(str(decoding.prompt).count(DOCUMENT_PLACEHOLDER), 1)
            excess_tokens = max((len(ids) - limit) // occurrences, 1)
            end = token_starts[-excess_tokens] if excess_tokens < len(token_starts) else 0
            text = text[: min(end, len(text) - 1)]
            ids = self._prompt_ids(decoding, text)
        return ids

    def render(self, document: str, decoding: Decoding) -> str:
        """Return the text of the prompt, with any gap marks before the document."""
        assert decoding.prompt is not None, "The decoding of a decoder-only model has its prompt."
        marks = f"{self._gap_mark[0]} " * decoding.gap_marks if decoding.gap_marks else ""
        return self.template.render(decoding.prompt, marks + document)

    def _prompt_ids(self, decoding: Decoding, document: str) -> list[int]:
        with self._lock:
            encoded = self._tokenizer(self.render(document, decoding), add_special_tokens=False, verbose=False)
        return self.start_ids + encoded["input_ids"]

    def tokens_around_document(self, decoding: Decoding) -> SpecialTokens:
        """Return the tokens of the template, which are those that the prompts of two documents share."""
        one, other = self._prompt_ids(decoding, "a"), self._prompt_ids(decoding, "the")
        before = _common_beginning(one, other)
        after = _common_beginning(one[len(before) :][::-1], other[len(before) :][::-1])[::-1]
        return SpecialTokens(before, after)

    def require_room_for_document(self, decoding: Decoding) -> None:
        """Raise if the template fills the window."""
        template_tokens = len(self._prompt_ids(decoding, ""))
        if template_tokens + 1 >= decoding.input_tokens:
            raise GapsumError(
                f"The prompt takes {template_tokens:,} of the {decoding.input_tokens:,} input tokens of "
                f"{self._model_name}, and leaves no room for a document. Raise --input-tokens, or shorten --prompt."
            )

    def text_in_source(self, ids: Sequence[int], decoding: Decoding) -> str:
        """Return the part of a document that is in a truncated prompt."""
        template = self.tokens_around_document(decoding)
        return self.decode(ids[len(template.before) : len(ids) - len(template.after)])

    # The answer

    def _target_ids(self, text: str, limit: int) -> list[int]:
        """Return the ids of an answer and its end token, as they are in the middle of a text.

        Encoded alone, the answer would get the space that SentencePiece puts before a whole text.
        """
        line_break = self._plain_ids("\n")
        ids = self._plain_ids(f"\n{self.template.before_answer}{text.strip()}")
        return self._target.around(ids[len(_common_beginning(line_break, ids)) :], limit)

    def _plain_ids(self, text: str) -> list[int]:
        with self._lock:
            encoded = self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(encoded["input_ids"])

    def end_tokens(self, of_model: Sequence[int]) -> tuple[int, ...]:
        """Return the model's end tokens, with the one that ends a turn and the tokenizer's own."""
        return tuple(dict.fromkeys([*self._target.after, *of_model, *self._stock.target.after]))

    @property
    def tag_ids(self) -> list[int]:
        """Return no ids, since no special token counts as text."""
        return []

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the summary in an answer, without the model's reasoning and its special tokens."""
        return self._summary_in(self._answer_text(ids))

    def decode_cut_off_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the summary in an unfinished answer. A model that always reasons may have done only that."""
        return self._summary_in(self.template.reasoning_start + self._answer_text(ids))

    def _answer_text(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode([id for id in ids if id < self.size], clean_up_tokenization_spaces=False))

    def _summary_in(self, answer: str) -> str:
        """Remove the reasoning, and only then the special tokens, since some of those mark the reasoning."""
        return self._any_special_token.sub("", strip_reasoning(answer)).strip()

    # Pretraining and saving

    def pretraining_tokens(self, prompt: str) -> PretrainingTokens:
        """Return the tokens with which `gapsum pretrain` asks for a text's gaps, as if for its summary."""
        if prompt.count(DOCUMENT_PLACEHOLDER) > 1:
            raise GapsumError(f"To pretrain, --prompt may have {DOCUMENT_PLACEHOLDER} only once.")
        _, gap_id = self._gap_mark
        return PretrainingTokens(self.tokens_around_document(Decoding(prompt=prompt)), self._target, (gap_id,))

    @functools.cached_property
    def _gap_mark(self) -> tuple[str, int]:
        """The text that stands for a removed sentence, and its id."""
        for mark in _GAP_MARKS:
            ids = self._stock.encode(mark)
            if len(ids) == 1 and self._stock.decode(ids) == mark:
                return mark, ids[0]
        raise GapsumError(
            f"The tokenizer of {self._model_name} has no single token for any of {' '.join(_GAP_MARKS)}. "
            "Pretraining and --gap-marks need one to mark a gap."
        )

    def save(self, folder: str, max_length: int | None) -> None:
        """Write the tokenizer's files with the chat template. Its limit stays, since that is for prompt and answer."""
        self._stock.save(folder)


def _common_beginning(one: list[int], other: list[int]) -> list[int]:
    equal_pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return [token for token, _ in equal_pairs]
