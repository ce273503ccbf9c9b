"""Scores the next token of each beam, under the penalties, bans and forced tokens of a `Decoding`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gapsum.model.search.decoding import Decoding


class NextTokenScorer:
    """Turns a decoder's logits into the scores from which a search chooses.

    `logits` maps each row's last token to the logits of its next one. In the methods, `written` is each row's tokens
    so far, [rows, length], with the start token.
    """

    def __init__(self, logits: Callable[[Tensor], Tensor], decoding: Decoding, device: torch.device) -> None:
        self._logits = logits
        self._decoding = decoding
        self._processors = _logits_processors(decoding, device)

    def scores(self, written: Tensor, *, normalize: bool = True) -> Tensor | int:
        """Return the next token's log probabilities, [rows, vocabulary], or else the one token that is forced.

        A token that may not come next has -inf. Without `normalize`, the scores are logits.
        """
        decoding, length = self._decoding, written.shape[1]
        if length == decoding.target_tokens and decoding.forced_last is not None:
            return decoding.forced_last
        scores = self._logits(written[:, -1]).float()  # Also before a forced token, to fill the decoder's cache.
        if length == 1 and decoding.forced_first is not None:
            return decoding.forced_first
        if normalize:
            scores = scores.log_softmax(-1)
        for process in self._processors:
            scores = process(written, scores)
        if length <= decoding.min_tokens:
            for token in decoding.end_tokens:
                scores[:, token] = -math.inf
        if 0 < decoding.blocked_ngram <= length:
            _block_repeated_ngrams(scores, written, decoding.blocked_ngram)
        return scores

    def best(self, written: Tensor, count: int, *, normalize: bool = True) -> tuple[Tensor, Tensor]:
        """Return each row's highest `scores` and their tokens, both [rows, at most `count`]. A forced token is free."""
        scores = self.scores(written, normalize=normalize)
        if isinstance(scores, int):
            return torch.zeros(len(written), 1, device=written.device), written.new_full((len(written), 1), scores)
        return _top_k(scores, count)


def _logits_processors(decoding: Decoding, device: torch.device) -> list[Callable[..., Tensor]]:
    """Return transformers' own processors for what a checkpoint asks `generate` to penalize or ban."""
    banned = [list(word) for word in decoding.banned if len(word) > 1 or word[0] not in decoding.end_tokens]
    if decoding.repetition_penalty == 1 and not (banned or decoding.suppressed or decoding.suppressed_first):
        return []
    from transformers.generation import logits_process as stock  # This import takes seconds.

    processors: list[Callable[..., Tensor]] = []
    if decoding.repetition_penalty != 1:
        processors.append(stock.RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty))
    if banned:
        processors.append(stock.NoBadWordsLogitsProcessor(banned))
    if decoding.suppressed:
        processors.append(stock.SuppressTokensLogitsProcessor(decoding.suppressed, str(device)))
    if decoding.suppressed_first:
        first_chosen = 1 if decoding.forced_first is None else 2
        processors.append(
            stock.SuppressTokensAtBeginLogitsProcessor(decoding.suppressed_first, first_chosen, str(device))
        )
    return processors


def _block_repeated_ngrams(scores: Tensor, written: Tensor, size: int) -> None:
    """Set to -inf, in place, the score of each token that would complete an n-gram which its row already has."""
    ngrams = written.unfold(1, size, 1)
    last_tokens = written[:, None, written.shape[1] + 1 - size :]
    would_repeat = (ngrams[..., :-1] == last_tokens).all(-1)
    scores.scatter_add_(1, ngrams[..., -1], torch.where(would_repeat, -math.inf, 0.0))


def _top_k(values: Tensor, count: int, block: int = 128) -> tuple[Tensor, Tensor]:
    """Return `topk` of each row, from only the blocks with the highest maxima, which are far quicker to find."""
    rows, size = values.shape
    blocks = size // block
    if blocks <= count:
        return values.topk(min(count, size))
    best_blocks = values[:, : blocks * block].view(rows, blocks, block).amax(-1).topk(count).indices
    in_blocks = best_blocks[..., None] * block + torch.arange(block, device=values.device)
    after_blocks = torch.arange(blocks * block, size, device=values.device).expand(rows, -1)
    columns = torch.cat([in_blocks.flatten(1), after_blocks], dim=1)
    best, places = values.gather(1, columns).topk(count)
    return best, columns.gather(1, places)
