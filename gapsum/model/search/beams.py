"""Runs beam search over any model that decodes one token at a time. With one beam it is greedy decoding.

Each step has three parts:

1. A `Proposer` runs the decoder, and returns the best few continuations of each document's beams.
2. A `_BeamGroup` sorts these into open and finished beams. This happens on the host, in plain Python.
3. The decoder's KV cache is reordered to follow the open beams.

The decoder has one row for each beam, so in the shapes below `rows` is `documents * rows_per_document`. `documents`
counts only those that are still being searched. `length` includes the start token.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gapsum.model.search.decoding import Decoding
from gapsum.model.search.next_token import NextTokenScorer
from gapsum.runtime.pulse import PULSE


class DecoderState(Protocol):
    """A decoder with its KV cache, while it generates for a batch of documents.

    Its rows are ordered by document, with equally many for each. At the first step each document has one row.
    """

    device: torch.device

    def logits(self, tokens: Tensor) -> Tensor:
        """Return the logits [rows, vocabulary] of the token after `tokens` [rows]. The caller may overwrite them."""

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Reorder the cache, so that new row i continues old row `rows[i]`.

        If some documents have finished, `documents` has the indices of those that remain.
        """


class SearchOutput(NamedTuple):
    """A finished sequence, without its start and end token. Forced tokens do not count in its log probability."""

    tokens: list[int]
    log_probability: float
    # The log probability divided by the length penalty, which transformers calls `sequences_scores`.
    likelihood: float


# One way to continue a beam: (score, parent, token, diversity penalty). `parent` is the beam's row within its
# document. The score includes the new token and the penalty. This is a plain tuple, since each step makes many.
Continuation = tuple[float, int, int, float]
# Returns the continuations for each active document and each of its groups, best first. Its arguments are `sequences`
# [rows, length], `beam_scores` [documents, rows_per_document], and the active documents' indices in the batch.
Proposer = Callable[[Tensor, Tensor, list[int]], Sequence[Sequence[Iterable[Continuation]]]]


def beam_search(decoder: DecoderState, document_count: int, decoding: Decoding) -> list[list[int]]:
    """Run beam search, and return the tokens of each document's best sequence, without the start and end token."""
    scorer = NextTokenScorer(decoder.logits, decoding, decoder.device)
    propose = functools.partial(_propose_top_k, scorer, decoding)
    outputs = group_beam_search(decoder, document_count, decoding, group_count=1, propose=propose)
    return [output.tokens for (output,) in outputs]


def group_beam_search(
    decoder: DecoderState, document_count: int, decoding: Decoding, group_count: int, propose: Proposer
) -> list[list[SearchOutput]]:
    """Run `group_count` beam searches for each document, side by side, and return the best sequence of each group.

    A document leaves the batch when all its groups are done.
    """
    device = decoder.device
    groups_by_document = [[_BeamGroup(decoding) for _ in range(group_count)] for _ in range(document_count)]
    active = list(range(document_count))
    # At the first step, all groups of a document share one row.
    beams_by_document = [[_Beam(score=0.0, tokens=())]] * document_count
    sequences = torch.full((document_count, 1), decoding.start_token, device=device)  # [rows, length]
    beam_scores = torch.zeros(document_count, 1, device=device)  # [documents, rows_per_document]

    for length in range(1, decoding.target_tokens + 1):
        PULSE.beat()
        proposals = propose(sequences, beam_scores, active)
        for document, beams, by_group in zip(active, beams_by_document, proposals, strict=True):
            for group, continuations in zip(groups_by_document[document], by_group, strict=True):
                group.advance(continuations, beams, length)

        # These index the present batch, while `active` indexes the original one.
        remaining = [
            index
            for index, document in enumerate(active)
            if any(group.open_beams for group in groups_by_document[document])
        ]
        if not remaining:
            break
        batch_has_shrunk = len(remaining) < len(active)
        active = [active[index] for index in remaining]
        beams_by_document = _padded_beams([groups_by_document[document] for document in active], decoding.start_token)

        # Each beam takes over the KV cache and the tokens of the row that it continues.
        rows_per_document = beam_scores.shape[1]
        parents = [
            index * rows_per_document + beam.parent
            for index, beams in zip(remaining, beams_by_document, strict=True)
            for beam in beams
        ]
        last_tokens = [beam.tokens[-1] for beams in beams_by_document for beam in beams]
        parent_rows, next_tokens = torch.tensor([parents, last_tokens], device=device)  # Each is [rows].
        if parents != list(range(len(sequences))):
            decoder.keep(parent_rows, torch.tensor(remaining, device=device) if batch_has_shrunk else None)
        sequences = torch.cat([sequences[parent_rows], next_tokens[:, None]], dim=1)
        beam_scores = torch.tensor([[beam.score for beam in beams] for beams in beams_by_document], device=device)

    return [[group.best_output() for group in groups] for groups in groups_by_document]


def continuations_needed(decoding: Decoding) -> int:
    """Return how many continuations a step needs, so that `beams` stay open even if every beam could also end."""
    if decoding.beams == 1:
        return 1
    return (1 + len(decoding.end_tokens)) * decoding.beams


def _propose_top_k(
    scorer: NextTokenScorer, decoding: Decoding, sequences: Tensor, beam_scores: Tensor, _active: list[int]
) -> list[list[Iterable[Continuation]]]:
    """Return each document's continuations with the highest scores. This is the `Proposer` of plain beam search."""
    documents = len(beam_scores)
    needed = continuations_needed(decoding)
    # Greedy decoding compares no beams with each other, so it can skip the softmax.
    token_scores, tokens = scorer.top_k(sequences, needed, normalize=decoding.beams > 1)  # Each is [rows, k].

    scores = (token_scores + beam_scores.view(-1, 1)).view(documents, -1)  # [documents, rows_per_document * k]
    top_scores, top_indices = scores.topk(min(needed, scores.shape[1]))  # Each is [documents, needed].
    top_parents = top_indices // tokens.shape[1]
    top_tokens = tokens.view(documents, -1).gather(1, top_indices)
    parents_and_tokens = torch.stack([top_parents, top_tokens], dim=1)  # [documents, 2, needed]

    # The host waits for the device here, and nowhere else.
    by_document = zip(top_scores.tolist(), parents_and_tokens.tolist(), strict=True)
    no_penalty = itertools.repeat(0.0)
    return [
        [zip(document_scores, parents, next_tokens, no_penalty, strict=False)]
        for document_scores, (parents, next_tokens) in by_document
    ]


class _Beam(NamedTuple):
    """A sequence that is open or finished, with its score."""

    score: float
    tokens: tuple[int, ...]
    # The row of the previous step that this beam continues, counted within its document.
    parent: int = 0
    # How much the score has been lowered for repeating other groups.
    diversity_penalty: float = 0.0
    # The length penalty by which the score of a finished beam has been divided.
    length_divisor: float = 1.0


class _BeamGroup:
    """The open and the finished beams of one beam search, each best first. It is done when no beam is open."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self.open_beams = [_Beam(score=0.0, tokens=())]
        self._finished: list[_Beam] = []

    def advance(self, continuations: Iterable[Continuation], document_beams: Sequence[_Beam], length: int) -> None:
        """Replace the open beams by their best continuations, which have `length` generated tokens.

        `document_beams` has the beam in each of the document's rows, which is what a continuation's parent indexes.
        """
        decoding = self._decoding
        previous_beams = self.open_beams
        if not previous_beams:
            return
        self.open_beams = []
        for rank, (score, parent, token, diversity_penalty) in enumerate(continuations):
            if len(self.open_beams) == decoding.beams or not score > -math.inf:  # The second test also catches NaN.
                break
            parent_beam = document_beams[parent]
            is_end_token = token in decoding.end_tokens
            tokens = parent_beam.tokens if is_end_token else (*parent_beam.tokens, token)
            diversity_penalty += parent_beam.diversity_penalty
            if not is_end_token and length < decoding.target_tokens:
                self.open_beams.append(_Beam(score, tokens, parent, diversity_penalty))
            elif rank < decoding.beams:
                divisor = decoding.length_divisor(length)
                self._finished.append(_Beam(score / divisor, tokens, parent, diversity_penalty, divisor))

        if not self.open_beams and not self._finished:  # Every token is blocked, so the best beam ends as it is.
            self._finished = previous_beams[:1]
        self._finished.sort(key=lambda beam: -beam.score)
        del self._finished[decoding.beams :]
        if self._is_done(length):
            self.open_beams = []

    def _is_done(self, length: int) -> bool:
        """Return whether the search may stop, by `early_stopping` or because no open beam can still win."""
        decoding = self._decoding
        if not self._finished:
            return False
        if not self.open_beams or decoding.beams == 1:
            return True
        best_open_score = self.open_beams[0].score
        # Only the best sequence is wanted, so this bound often ends the search before transformers' rule does.
        largest_divisor = max(decoding.length_divisor(length), decoding.length_divisor(decoding.target_tokens))
        if best_open_score / largest_divisor <= self._finished[0].score:
            return True
        if len(self._finished) < decoding.beams or decoding.early_stopping == "never":
            return False
        if decoding.early_stopping is True:
            return True
        return best_open_score / decoding.length_divisor(length) <= self._finished[-1].score

    def best_output(self) -> SearchOutput:
        """Return the best finished sequence, with the diversity penalty taken out of its log probability."""
        beam = self._finished[0]
        log_probability = beam.score * beam.length_divisor + beam.diversity_penalty
        return SearchOutput(list(beam.tokens), log_probability, log_probability / beam.length_divisor)


def _padded_beams(groups_by_document: Sequence[Sequence[_BeamGroup]], start_token: int) -> list[list[_Beam]]:
    """Return the beams for each document's next rows. Beams with a score of -inf pad all groups to the same width."""
    width = max(len(group.open_beams) for groups in groups_by_document for group in groups)
    padding = [_Beam(-math.inf, (start_token,))] * width
    return [
        [beam for group in groups for beam in (group.open_beams + padding)[:width]] for groups in groups_by_document
    ]
