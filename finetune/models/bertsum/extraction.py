"""From an extractor's scores to summaries that are the document's own sentences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from finetune.models.bertsum.codec import SentenceCodec
from finetune.models.bertsum.models import Extractor
from finetune.models.codec import EncodedText
from finetune.models.long_documents import choose_sentences
from finetune.models.summary import Summary, share_of
from finetune.models.writer import read_ahead
from gapsum.model.batches.packing import PackedBatch, padded_groups
from gapsum.model.batches.pair import TokenizedPair
from gapsum.model.device import decoding_mode
from gapsum.model.search.decoding import Decoding
from gapsum.text.words import words

_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 32_768}


def best_sentences(sentences: Sequence[str], scores: Sequence[float], most: int, block_trigrams: bool) -> list[int]:
    """Ascending. Sentences are taken by score, but not one that shares three words in a row with those taken."""
    chosen: list[int] = []
    seen: set[tuple[str, ...]] = set()
    for number in sorted(range(len(scores)), key=lambda number: -scores[number]):
        found = words(sentences[number])
        trigrams = set(zip(found, found[1:], found[2:], strict=False))
        if not block_trigrams or seen.isdisjoint(trigrams):
            chosen.append(number)
            seen |= trigrams
        if len(chosen) == most:
            break
    return sorted(chosen)


class _Reading(NamedTuple):
    """What an extractor reads of one document: the numbers of its sentences, and their tokens by window."""

    numbers: Sequence[int]
    windows: list[EncodedText]


def extract_summaries(
    model: Extractor, codec: SentenceCodec, decoding: Decoding, documents: Iterable[str], *, cut: bool = False
) -> Iterator[Summary]:
    """With `cut`, only the beginning of a long document is scored, and not sentences chosen from all of it."""
    for group in read_ahead(documents, model.head.weight.device.type):
        split = [codec.sentences(document) for document in group]
        readings = [_reading(sentences, codec, decoding, cut) for sentences in split]
        scored = iter(_scores(model, [window.ids for reading in readings for window in reading.windows]))
        for document, sentences, (numbers, windows) in zip(group, split, readings, strict=True):
            scores = [score for part in itertools.islice(scored, len(windows)) for score in part]
            read = [sentences[number] for number in numbers]
            places = best_sentences(read, scores, decoding.sentences, decoding.block_trigrams)
            details = {
                "selected": [numbers[place] for place in places],
                "scores": [round(scores[place], 6) for place in places],
            }
            share_read = 1.0
            if any(window.cut for window in windows):
                share_read = share_of("".join(codec.decode(window.ids) for window in windows), document)
            elif len(read) < len(sentences):
                share_read = share_of("".join(read), document)
            yield Summary("\n".join(read[place] for place in places), share_read, details=details)


def _reading(sentences: Sequence[str], codec: SentenceCodec, decoding: Decoding, cut: bool) -> _Reading:
    window, every_number = decoding.input_tokens, range(len(sentences))
    if decoding.windows or not sentences:
        return _Reading(every_number, list(codec.windows(sentences, window)))
    beginning = codec.beginning(sentences, window)
    if cut or not beginning.cut:
        return _Reading(every_number, [beginning])

    def count_tokens(sentence: str) -> int:
        return len(codec.beginning([sentence], window).ids)

    numbers = sorted(choose_sentences(sentences, window, count_tokens))
    chosen = codec.beginning([sentences[number] for number in numbers], window)
    if len(chosen.ids) < window // 2:  # The other sentences are too long to be read whole.
        return _Reading(every_number, [beginning])
    return _Reading(numbers, [chosen])


def _scores(model: Extractor, windows: Sequence[list[int]]) -> list[list[float]]:
    device = model.head.weight.device
    pairs = [TokenizedPair(np.array(ids), np.zeros(ids.count(model.encoder.cls), np.int64)) for ids in windows]
    scores: dict[int, list[float]] = {}
    with decoding_mode(model):
        for group in padded_groups(pairs, _TOKENS_AT_ONCE[device.type]):
            batch = PackedBatch.of(group).to(device)
            parts = torch.sigmoid(model.logits(batch.source, batch.target)).cpu().split(batch.target.lengths)
            scores |= {id(pair): part.tolist() for pair, part in zip(group, parts, strict=True)}
    return [scores[id(pair)] for pair in pairs]
