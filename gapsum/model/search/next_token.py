"""Scores the next token of each beam, under the penalties, bans and forced tokens of a `Decoding`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gapsum.model.search.decoding import Decoding


class NextTokenScorer:
    """Turns a decoder's logits into the scores from which a search chooses.

    `logits` maps each row's last token to the logits of its next one. In the methods, `sequences` [rows, length] has
    each row's tokens so far, with the start token.
    """

    def __init__(self, logits: Callable[[Tensor], Tensor], decoding: Decoding, device: torch.device) -> None:
        self._logits = logits
        self._decoding = decoding
        self._processors = _logits_processors(decoding, device)

    def scores(self, sequences: Tensor, *, normalize: bool = True) -> Tensor | int:
        """Return the next token's log probabilities, [rows, vocabulary], or else the one token that is forced.

        A token that may not come next has -inf. Without `normalize`, the scores are logits.
        """
        decoding = self._decoding
        length = sequences.shape[1]
        if length == decoding.target_tokens and decoding.forced_last is not None:
            return decoding.forced_last
        # The decoder also runs before a forced first token, to fill its KV cache.
        scores = self._logits(sequences[:, -1]).float()
        if length == 1 and decoding.forced_first is not None:
            return decoding.forced_first
        if normalize:
            scores = scores.log_softmax(-1)
        for process in self._processors:
            scores = process(sequences, scores)
        if length <= decoding.min_tokens:
            for token in decoding.end_tokens:
                scores[:, token] = -math.inf
        history = sequences[:, _unread_tokens(decoding) :]
        if 0 < decoding.blocked_ngram <= history.shape[1]:
            _block_repeated_ngrams(scores, history, decoding.blocked_ngram)
        return scores

    def top_k(self, sequences: Tensor, count: int, *, normalize: bool = True) -> tuple[Tensor, Tensor]:
        """Return each row's highest scores and their tokens, both [rows, at most `count`]. A forced token scores 0."""
        scores = self.scores(sequences, normalize=normalize)
        if isinstance(scores, int):
            forced_tokens = sequences.new_full((len(sequences), 1), scores)
            return torch.zeros(len(sequences), 1, device=sequences.device), forced_tokens
        return _blockwise_top_k(scores, count)


def _unread_tokens(decoding: Decoding) -> int:
    """Return 1 for a decoder-only model, which never reads the start token. So that token cannot be repeated."""
    return 0 if decoding.prompt is None else 1


def _logits_processors(decoding: Decoding, device: torch.device) -> list[Callable[..., Tensor]]:
    """Return transformers' logits processors for the repetition penalty and for banned and suppressed tokens."""
    # As in transformers, an end token cannot be banned.
    banned = [list(word) for word in decoding.banned if len(word) > 1 or word[0] not in decoding.end_tokens]
    if decoding.repetition_penalty == 1 and not (banned or decoding.suppressed or decoding.suppressed_first):
        return []
    from transformers.generation import logits_process as stock  # This import takes seconds.

    processors: list[Callable[..., Tensor]] = []
    if decoding.repetition_penalty != 1:
        processors.append(stock.RepetitionPenaltyLogitsProcessor(decoding.repetition_penalty, _unread_tokens(decoding)))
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


def _block_repeated_ngrams(scores: Tensor, sequences: Tensor, size: int) -> None:
    """Set to -inf, in place, the score of each token that would complete an n-gram which its row already has."""
    ngrams = sequences.unfold(1, size, 1)  # [rows, n-grams, size]
    last_tokens = sequences[:, None, sequences.shape[1] + 1 - size :]  # [rows, 1, size - 1]
    would_repeat = (ngrams[..., :-1] == last_tokens).all(-1)  # [rows, n-grams]
    scores.scatter_add_(1, ngrams[..., -1], torch.where(would_repeat, -math.inf, 0.0))


def _blockwise_top_k(values: Tensor, count: int, block: int = 128) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)` for [rows, vocabulary], but faster.

    The top `count` values lie in the `count` blocks with the highest maxima, and maxima are far quicker to find.
    """
    rows, vocabulary = values.shape
    blocks = vocabulary // block
    if blocks <= count:
        return values.topk(min(count, vocabulary))
    block_maxima = values[:, : blocks * block].view(rows, blocks, block).amax(-1)  # [rows, blocks]
    best_blocks = block_maxima.topk(count).indices  # [rows, count]
    block_columns = best_blocks[..., None] * block + torch.arange(block, device=values.device)  # [rows, count, block]
    leftover_columns = torch.arange(blocks * block, vocabulary, device=values.device).expand(rows, -1)
    columns = torch.cat([block_columns.flatten(1), leftover_columns], dim=1)
    top_values, top_indices = values.gather(1, columns).topk(count)
    return top_values, columns.gather(1, top_indices)
