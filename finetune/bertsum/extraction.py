"""From an extractor's scores to summaries that are the document's own sentences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from finetune.bertsum.codec import SentenceCodec
from finetune.bertsum.models import Extractor
from finetune.decoding.codec import Encoded
from finetune.decoding.settings import Decoding
from finetune.decoding.summary import Summary
from finetune.decoding.writer import read_ahead
from gapsum.model.decoding_mode import decoding_mode
from gapsum.model.packing import PackedBatch, padded_groups
from gapsum.model.pair import Pair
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


def extract_summaries(
    model: Extractor, codec: SentenceCodec, decoding: Decoding, documents: Iterable[str]
) -> Iterator[Summary]:
    for group in read_ahead(documents, model.head.weight.device.type):
        split = [codec.sentences(document) for document in group]
        inputs = [_inputs(sentences, codec, decoding) for sentences in split]
        scored = iter(_scores(model, [window.ids for windows in inputs for window in windows]))
        for sentences, windows in zip(split, inputs, strict=True):
            scores = [score for part in itertools.islice(scored, len(windows)) for score in part]
            chosen = best_sentences(sentences, scores, decoding.sentences, decoding.block_trigrams)
            details = {"selected": chosen, "scores": [round(scores[number], 6) for number in chosen]}
            cut = any(window.cut for window in windows)
            yield Summary("\n".join(sentences[number] for number in chosen), cut, details)


def _inputs(sentences: Sequence[str], codec: SentenceCodec, decoding: Decoding) -> list[Encoded]:
    if decoding.windows or not sentences:
        return list(codec.windows(sentences, decoding.input_tokens))
    return [codec.beginning(sentences, decoding.input_tokens)]


def _scores(model: Extractor, windows: Sequence[list[int]]) -> list[list[float]]:
    device = model.head.weight.device
    pairs = [Pair(np.array(ids), np.zeros(ids.count(model.encoder.cls), np.int64)) for ids in windows]
    scores: dict[int, list[float]] = {}
    with decoding_mode(model):
        for group in padded_groups(pairs, _TOKENS_AT_ONCE[device.type]):
            batch = PackedBatch.of(group).to(device)
            parts = torch.sigmoid(model.logits(batch.source, batch.target)).cpu().split(batch.target.lengths)
            scores |= {id(pair): part.tolist() for pair, part in zip(group, parts, strict=True)}
    return [scores[id(pair)] for pair in pairs]
