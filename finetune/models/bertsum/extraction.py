"""Summarizes with a BERTSUM extractor: scores a document's sentences, and takes the best ones."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from finetune.models.bertsum.networks import Extractor
from finetune.models.bertsum.tokenization import BertsumTokenizer
from finetune.models.generation import read_ahead
from finetune.models.long_documents import choose_sentences
from finetune.models.summary import Summary, share_of_document
from gapsum.model.batches.packing import PackedBatch, padded_groups
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.device import decoding_mode
from gapsum.model.search.decoding import Decoding
from gapsum.text.words import words
from tokenizer.model_tokenizer import EncodedText

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32_768}


class _ExtractorInput(NamedTuple):
    """The part of one document that an extractor reads."""

    # The indices in the document of the sentences that were encoded. Truncation may have dropped the last ones.
    sentence_indices: Sequence[int]
    windows: list[EncodedText]


def extract_summaries(
    model: Extractor, tokenizer: BertsumTokenizer, decoding: Decoding, documents: Iterable[str], *, cut: bool = False
) -> Iterator[Summary]:
    """Yield the extractive summary of each document, in order.

    Of a long document the model scores sentences chosen from all of it, or with `cut` only the beginning.
    """
    for group in read_ahead(documents, model.head.weight.device.type):
        sentences_by_document = [tokenizer.sentences(document) for document in group]
        inputs = [_encode_document(sentences, tokenizer, decoding, cut) for sentences in sentences_by_document]
        all_windows = [window.ids for model_input in inputs for window in model_input.windows]
        scores_by_window = iter(_score_sentences(model, all_windows))

        for document, sentences, (sentence_indices, windows) in zip(group, sentences_by_document, inputs, strict=True):
            scores = list(itertools.chain.from_iterable(itertools.islice(scores_by_window, len(windows))))
            sentences_read = [sentences[index] for index in sentence_indices]
            best = best_sentences(
                sentences_read, scores, decoding.sentences, decoding.block_trigrams, decoding.language
            )

            share_read = 1.0
            if any(window.cut for window in windows):
                text_read = "".join(tokenizer.decode(window.ids) for window in windows)
                share_read = share_of_document(text_read, document)
            elif len(sentences_read) < len(sentences):
                share_read = share_of_document("".join(sentences_read), document)
            extra_fields = {
                "selected": [sentence_indices[index] for index in best],
                "scores": [round(scores[index], 6) for index in best],
            }
            yield Summary("\n".join(sentences_read[index] for index in best), share_read, extra_fields=extra_fields)


def best_sentences(
    sentences: Sequence[str], scores: Sequence[float], max_sentences: int, block_trigrams: bool, language: str = "en"
) -> list[int]:
    """Return the indices of the sentences with the highest scores, in the document's order.

    With `block_trigrams`, a sentence is skipped if it shares three words in a row with one that was taken.
    """
    chosen: list[int] = []
    seen_trigrams: set[tuple[str, ...]] = set()
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        sentence_words = words(sentences[index], language)
        trigrams = set(zip(sentence_words, sentence_words[1:], sentence_words[2:], strict=False))
        if not block_trigrams or seen_trigrams.isdisjoint(trigrams):
            chosen.append(index)
            seen_trigrams |= trigrams
        if len(chosen) == max_sentences:
            break
    return sorted(chosen)


def _encode_document(
    sentences: Sequence[str], tokenizer: BertsumTokenizer, decoding: Decoding, cut: bool
) -> _ExtractorInput:
    """Encode what the model reads of a document: all its windows, its beginning, or sentences chosen to fit."""
    limit = decoding.input_tokens
    all_indices = range(len(sentences))
    if decoding.windows or not sentences:
        return _ExtractorInput(all_indices, list(tokenizer.encode_windows(sentences, limit)))
    beginning = tokenizer.encode_sentences(sentences, limit)
    if cut or not beginning.cut:
        return _ExtractorInput(all_indices, [beginning])

    def count_tokens(sentence: str) -> int:
        return len(tokenizer.encode_sentences([sentence], limit).ids)

    chosen_indices = sorted(choose_sentences(sentences, limit, count_tokens, decoding.language))
    chosen = tokenizer.encode_sentences([sentences[index] for index in chosen_indices], limit)
    if len(chosen.ids) < limit // 2:  # The other sentences are too long to be read whole.
        return _ExtractorInput(all_indices, [beginning])
    return _ExtractorInput(chosen_indices, [chosen])


def _score_sentences(model: Extractor, windows: Sequence[list[int]]) -> list[list[float]]:
    """Return for each window the probability of each of its sentences to be in the summary."""
    device = model.head.weight.device
    pairs = []
    for ids in windows:
        dummy_labels = np.zeros(ids.count(model.encoder.cls), np.int64)  # They only give the number of sentences.
        pairs.append(TokenizedPair(np.array(ids), dummy_labels))

    # `padded_groups` sorts the pairs by length, so each result is found again by the identity of its pair.
    scores_by_pair: dict[int, list[float]] = {}
    with decoding_mode(model):
        for group in padded_groups(pairs, _TOKENS_PER_BATCH[device.type]):
            batch = PackedBatch.of(group).to(device)
            probabilities = torch.sigmoid(model.logits(batch.source, batch.target)).cpu()  # [sentences]
            for pair, scores in zip(group, probabilities.split(batch.target.lengths), strict=True):
                scores_by_pair[id(pair)] = scores.tolist()
    return [scores_by_pair[id(pair)] for pair in pairs]
