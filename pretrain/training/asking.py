"""Decides how a pretrained model is asked for a summary. This module needs no torch.

Pretraining shows a gap mark wherever a sentence was removed, and a document to summarize has none. So marks may be put
before the document, as in FactPEGASUS (Wan and Bansal, 2022). A marked model writes a new sentence, where an unmarked
one copies. That pays only if the summaries are new sentences too, and if the model can write one; see
docs/reference/scores.md.

A T5 learns the gaps under the prefix with which it is asked for summaries, and a decoder-only model under its prompt.
"""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from gapsum.io import formats, storage
from gapsum.labelled.rows import LabelledExample
from gapsum.model.prompt import stored_prompt
from gapsum.model.resolve import ModelKind, resolve_model
from gapsum.model.search.decoding import DECODING_FILE, DEFAULT_PROMPT, PARTIAL_KEY, Decoding
from gapsum.text.language import ENGLISH, detect_language
from gapsum.text.sentences import split_sentences
from gapsum.text.words import words
from pretrain.gaps.phrases import KEY_PHRASE
from pretrain.training.settings import PretrainSettings
from tokenizer.prompts.prompted_tokenizer import PromptedTokenizer
from tokenizer.special_tokens import PretrainingTokens
from tokenizer.stock import AnyTokenizer, StockTokenizer

# The hidden size of t5-small, which is the smallest model that gained from a mark.
_MIN_HIDDEN_SIZE = 512
# This share of a summary's bigrams lies between XSum's, where a mark gains, and CNN/DailyMail's, where it loses.
_MIN_NOVEL_BIGRAMS = 0.7


def asking_of(settings: PretrainSettings, tokenizer: AnyTokenizer) -> Decoding:
    """Return the options that decide what stands around a document: the gap marks, and the prefix or the prompt."""
    asking = Decoding(input_tokens=settings.input_tokens, gap_marks=settings.gap_marks)
    if not isinstance(tokenizer, StockTokenizer):
        return asking
    init = resolve_model(str(settings.init))
    if init.kind is ModelKind.DECODER_ONLY:
        prompts = settings.prompt, stored_prompt(init), DEFAULT_PROMPT
        return dataclasses.replace(asking, prompt=next(prompt for prompt in prompts if prompt is not None))
    task = (init.config.get("task_specific_params") or {}).get("summarization", init.config)
    return dataclasses.replace(asking, prefix=task.get("prefix") or "")


def pretraining_tokens_of_init(settings: PretrainSettings, tokenizer: StockTokenizer) -> PretrainingTokens:
    """Return the tokens around the examples of an --init that transformers builds. `tokenizer` is the shards'."""
    init, asking = resolve_model(str(settings.init)), asking_of(settings, tokenizer)
    if asking.prompt is None:
        return tokenizer.marks(asking.prefix, init.embedding_rows or tokenizer.size)
    prompted = PromptedTokenizer(init)  # The shards may come from a relative with another chat template.
    prompted.require_room_for_document(asking)
    return prompted.pretraining_tokens(asking.prompt)


def default_gap_marks(settings: PretrainSettings, rows: Sequence[LabelledExample], hidden_size: int) -> int:
    """Return 1 if a large enough model learns from removed sentences, for summaries of one new sentence. Else return 0.

    `rows` are those of `--gaps-like`. The objective in `settings` is resolved.
    """
    removes_sentences = settings.strategy not in (KEY_PHRASE, "none") and settings.kept_share < 1
    is_large_enough = hidden_size >= _MIN_HIDDEN_SIZE
    return 1 if removes_sentences and is_large_enough and _are_single_new_sentences(rows, settings.language) else 0


def _are_single_new_sentences(rows: Sequence[LabelledExample], given_language: str | None) -> bool:
    """Return whether the median summary is one sentence, and has mostly bigrams that its document lacks."""
    language = given_language or detect_language(row.document for row in rows) or ENGLISH
    sentences = statistics.median(len(split_sentences(row.references[0], language)) for row in rows)
    novel_share = statistics.median(_novel_bigram_share(row.document, row.references[0]) for row in rows)
    return sentences == 1 and novel_share >= _MIN_NOVEL_BIGRAMS


def _novel_bigram_share(document: str, summary: str) -> float:
    """Return the share of the summary's distinct bigrams that the document lacks."""
    bigrams = set(itertools.pairwise(words(summary)))
    return len(bigrams.difference(itertools.pairwise(words(document)))) / max(len(bigrams), 1)


def save_asking(asking: Decoding, folder: str) -> None:
    """Write a decoding.json with the gap marks and any prompt. It leaves all other options to the model's files."""
    options: dict[str, object] = {PARTIAL_KEY: True, "gap_marks": asking.gap_marks}
    if asking.prompt is not None:
        options["prompt"] = asking.prompt
    storage.write_json(storage.join(folder, DECODING_FILE), formats.DECODING.header | options)


def describe_gap_marks(settings: PretrainSettings, tokens: PretrainingTokens) -> str:
    """Return the paragraph of the model's card on its gap marks, or "" if it is asked without any."""
    count = settings.gap_marks
    if not count:
        return ""
    marks = "a gap mark" if count == 1 else f"{count} gap marks"
    return (
        f"\n\ngapsum asks it for a summary with {marks} before the document. To do the same in transformers, "
        f"begin the input with the ids {tokens.source_with_gaps(count).before}."
    )
