"""What a checkpoint asks `generate` to penalize or ban, done by transformers' own logits processors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# From the tokens so far [rows, length] and the next token's scores [rows, vocabulary] to new scores.
Processor = Callable[[Tensor, Tensor], Tensor]


def logits_processors(
    *,
    repetition_penalty: float,
    banned: Sequence[Sequence[int]],
    suppressed: Sequence[int],
    suppressed_first: Sequence[int],
    end_tokens: Sequence[int],
    first_is_forced: bool,
    device: torch.device,
) -> tuple[Processor, ...]:
    """`suppressed_first` holds for the first token that is not forced."""
    banned_words = [list(word) for word in banned if len(word) > 1 or word[0] not in end_tokens]
    if repetition_penalty == 1 and not (banned_words or suppressed or suppressed_first):
        return ()
    from transformers.generation import logits_process as stock  # It takes seconds.

    processors: list[Callable[..., Tensor]] = []
    if repetition_penalty != 1:
        processors.append(stock.RepetitionPenaltyLogitsProcessor(float(repetition_penalty)))
    if banned_words:
        processors.append(stock.NoBadWordsLogitsProcessor(banned_words))
    if suppressed:
        processors.append(stock.SuppressTokensLogitsProcessor(suppressed, str(device)))
    if suppressed_first:
        processors.append(
            stock.SuppressTokensAtBeginLogitsProcessor(suppressed_first, 1 + first_is_forced, str(device))
        )
    return tuple(processors)
