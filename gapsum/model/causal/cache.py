"""An `UnpaddedCausalNetwork` decodes with this cache, in which a document's beams share the keys of its prompt.

In the shapes here, `beams` counts the beams of all documents. They are ordered by document, equally many for each.
`heads` counts the heads of the keys, each of which serves a `group` of the queries' heads.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedSequences


class PromptCache:
    """This holds one block's keys and values: those of each prompt, and those of each beam's own tokens."""

    def __init__(self, prompts: PackedSequences) -> None:
        self._documents, self._longest = len(prompts.lengths), prompts.longest
        self._stored_documents = 0
        # The keys and the values are stacked: [2, documents, heads, longest prompt, head size], padded on the left,
        self._of_prompts = torch.empty(0)
        # and [2, beams, heads, tokens so far, head size].
        self._of_beams = torch.empty(0)

    def store(self, prompts: PackedSequences, key: Tensor, value: Tensor) -> None:
        """Keep the keys and values, [tokens, heads, head size], of the next few prompts."""
        _, heads, head_size = key.shape
        if not self._stored_documents:
            self._of_prompts = key.new_zeros(2, self._documents, heads, self._longest, head_size)
            self._of_beams = key.new_zeros(2, self._documents, heads, 0, head_size)
        documents = self._stored_documents + prompts.example
        columns = prompts.positions + self._longest - prompts.boundaries.diff()[prompts.example]
        self._of_prompts[0][documents, :, columns] = key
        self._of_prompts[1][documents, :, columns] = value
        self._stored_documents += len(prompts.lengths)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, padding_mask: Tensor) -> Tensor:
        """Append each beam's newest key and value, and attend to its prompt and its own tokens.

        The first three and the result are [beams, their heads, head size]. `padding_mask` is added to the scores of
        the prompts, and is [documents, 1, 1, longest prompt].
        """
        self._of_beams = torch.cat([self._of_beams, torch.stack([key, value])[:, :, :, None]], dim=3)
        (prompt_keys, prompt_values), (beam_keys, beam_values) = self._of_prompts, self._of_beams
        documents, heads, longest, head_size = prompt_keys.shape

        def by_document(x: Tensor) -> Tensor:
            """Turn [beams, heads, group, n] into [documents, heads, their beams * group, n]."""
            return x.unflatten(0, (documents, -1)).transpose(1, 2).flatten(2, 3)

        def by_beam(x: Tensor) -> Tensor:
            """Undo `by_document`."""
            return x.unflatten(2, (len(query) // documents, -1)).transpose(1, 2).flatten(0, 1)

        grouped = query.unflatten(1, (heads, -1)) * head_size**-0.5  # [beams, heads, group, head size]
        prompt_scores = by_beam(by_document(grouped) @ prompt_keys.mT + padding_mask)
        scores = torch.cat([prompt_scores, grouped @ beam_keys.mT], dim=-1)
        if window:
            scores[..., :-window] = -torch.inf
        weights = scores.softmax(-1).to(value.dtype)
        attended = by_beam(by_document(weights[..., :longest]) @ prompt_values) + weights[..., longest:] @ beam_values
        return attended.flatten(1, 2)

    def keep(self, beams: Tensor, documents: Tensor | None) -> None:
        """Continue from these beams, and if `documents` is given, with those documents alone."""
        self._of_beams = self._of_beams.index_select(1, beams)
        if documents is not None:
            self._of_prompts = self._of_prompts.index_select(1, documents)


class UnpaddedSteps:
    """This is the decoder that a search drives, once the prompts are in the caches.

    `next_logits` runs the network on each beam's newest token, given its position, the caches and their padding mask.
    """

    def __init__(
        self,
        prompts: PackedSequences,
        caches: Sequence[PromptCache],
        first_logits: Tensor,
        next_logits: Callable[[Tensor, Tensor, Sequence[PromptCache], Tensor], Tensor],
    ) -> None:
        self.device = first_logits.device
        self._caches = caches
        self._first_logits: Tensor | None = first_logits
        self._next_logits = next_logits
        self._positions = prompts.boundaries.diff().long()  # [beams]
        self._padding_mask = torch.where(prompts.attention_mask().flip(1), 0.0, -torch.inf)[:, None, None]

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits, [beams, vocabulary], that follow `tokens`, or at the first step those after the prompt."""
        if self._first_logits is not None:
            logits, self._first_logits = self._first_logits, None
            return logits
        logits = self._next_logits(tokens, self._positions, self._caches, self._padding_mask)
        self._positions = self._positions + 1
        return logits

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from the beams in `rows`, and if `documents` is given, with those documents alone."""
        for cache in self._caches:
            cache.keep(rows, documents)
        self._positions = self._positions[rows]
        if documents is not None:
            self._padding_mask = self._padding_mask[documents]
