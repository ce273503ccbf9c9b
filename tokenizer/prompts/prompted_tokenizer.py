"""The tokenizer of a decoder-only model. Its source is the whole prompt, and its target is the answer."""

import dataclasses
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

    The name of a control token in a document or a summary stays text, so that it cannot end a turn.

    With `may_reason`, an answer that was cut off counts as reasoning if the template always opens the model's
    reasoning. That does not suit a model which has been trained to answer at once.
    """

    def __init__(self, model: Model, *, may_reason: bool = False) -> None:
        super().__init__(model.folder, embedding_rows=model.embedding_rows)
        self._model_name = model.name
        auto = self._tokenizer
        self.template = ChatTemplate(auto, model.name) if auto.chat_template else PlainTemplate()
        self._reasoning_start = self.template.reasoning_start if may_reason else ""
        # The tokens that stand before the template's text.
        self.start_ids = [] if self.template.has_special_tokens else self._stock.source.before
        control_ids = self._find_control_tokens()
        self._any_control_token = pattern_of(control_ids)
        self.unknown = None  # A byte-level vocabulary has none, although it may give that name to a special token.

        # An answer ends as a turn does in the template, which need not be with the tokenizer's end token.
        end_of_turn = self._any_control_token.match(self.template.after_answer.lstrip())
        end_ids = [control_ids[end_of_turn[0]]] if end_of_turn else self._stock.target.after
        if not end_ids:
            raise GapsumError(f"{model.name} has no end token. Name one as eos_token in its tokenizer_config.json.")
        self._target = SpecialTokens([], end_ids[:1])

    def _find_control_tokens(self) -> dict[str, int]:
        """Return the ids, by name, of the added tokens that no text may have.

        These are the special tokens, those that the model has no embedding for, and the tags of the template, which
        some tokenizers do not mark as special.
        """
        control_ids = {}
        for id, token in self._tokenizer.added_tokens_decoder.items():
            is_tag = token.content.startswith(("<", "["))  # Gemma's added tokens include the line break.
            is_tag_of_template = is_tag and token.content in self.template.sample_conversation
            if token.special or is_tag_of_template or id >= self._embedding_rows:
                control_ids[token.content] = id
        return control_ids

    def _without_control_tokens(self, text: str) -> str:
        """Put a space into the name of each control token, which makes it plain text."""
        return self._any_control_token.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text)

    def _ids(self, text: str) -> list[int]:
        with self._lock:
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    # The prompt

    def encode_document(self, document: str, decoding: Decoding) -> EncodedText:
        """Encode the whole prompt within the window. Only the document is shortened, and never the template."""
        return encode_truncated(document, decoding.input_tokens, functools.partial(self._fitted_prompt_ids, decoding))

    def _fitted_prompt_ids(self, decoding: Decoding, document: str, limit: int) -> list[int]:
        """Return the ids of the prompt, with as much of the document's beginning as fits into `limit` tokens."""
        text = self._without_control_tokens(document)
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
        return self.start_ids + self._ids(self.render(document, decoding))

    def tokens_around_document(self, decoding: Decoding) -> SpecialTokens:
        """Return the tokens of the template, which are those that the prompts of two documents share."""
        one, other = self._prompt_ids(decoding, "a"), self._prompt_ids(decoding, "the")
        before = _common_beginning(one, other)
        after = _common_beginning(one[len(before) :][::-1], other[len(before) :][::-1])[::-1]
        return SpecialTokens(before, after)

    def require_room_for_document(self, decoding: Decoding) -> None:
        """Raise if the template fills the window, or has a token that the model cannot read."""
        template_ids = self._prompt_ids(decoding, "")
        if (highest_id := max(template_ids + self._target.after)) >= self._embedding_rows:
            raise GapsumError(
                f"{self._model_name} has no embedding for {self._tokenizer.convert_ids_to_tokens(highest_id)}, which "
                "its prompt or its answer needs. Add one with transformers' `resize_token_embeddings`."
            )
        template_tokens = len(template_ids)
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
        ids = self._ids(f"\n{self.template.before_answer}{self._without_control_tokens(text.strip())}")
        return self._target.around(ids[len(_common_beginning(self._ids("\n"), ids)) :], limit)

    def end_tokens(self, of_model: Sequence[int]) -> tuple[int, ...]:
        """Return the model's end tokens, with the one that ends a turn and the tokenizer's own."""
        return tuple(dict.fromkeys([*self._target.after, *of_model, *self._stock.target.after]))

    @property
    def tag_ids(self) -> list[int]:
        """Return no ids, since no special token counts as text."""
        return []

    def decode_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the summary in an answer, without the model's reasoning and its control tokens."""
        return self._summary_in(self._answer_text(ids))

    def decode_cut_off_summary(self, ids: Sequence[int], document: str) -> str:
        """Return the summary in an unfinished answer. A model that always reasons may have done only that."""
        return self._summary_in(self._reasoning_start + self._answer_text(ids))

    def _answer_text(self, ids: Sequence[int]) -> str:
        with self._lock:
            return str(self._tokenizer.decode([id for id in ids if id < self.size], clean_up_tokenization_spaces=False))

    def _summary_in(self, answer: str) -> str:
        """Remove the reasoning, and only then the control tokens, since some of those mark the reasoning."""
        return self._any_control_token.sub("", strip_reasoning(answer)).strip()

    # Pretraining and saving

    def pretraining_tokens(self, prompt: str) -> PretrainingTokens:
        """Return the tokens with which `gapsum pretrain` asks for a text's gaps, as if for its summary."""
        if prompt.count(DOCUMENT_PLACEHOLDER) > 1:
            raise GapsumError(f"To pretrain, --prompt may have {DOCUMENT_PLACEHOLDER} only once.")
        _, gap_id = self._gap_mark
        asking = Decoding(prompt=prompt)
        source, target = self.tokens_around_document(asking), self._target

        # In shards each word has a space before it, which a word at the start of a line does not have.
        with self._lock:
            unspaced_ids, has_space = self._stock.unspaced_ids(), self._stock.word_starts()
        first_document_id = self._prompt_ids(asking, "the")[len(source.before)]
        if not has_space[first_document_id]:
            source = dataclasses.replace(source, first_ids=unspaced_ids)
        if not self.template.before_answer:
            target = dataclasses.replace(target, first_ids=unspaced_ids)
        return PretrainingTokens(source, target, (gap_id,))

    @functools.cached_property
    def _gap_mark(self) -> tuple[str, int]:
        """The text that stands for a removed sentence, and its id."""
        with self._lock:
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
