"""Beam search over any model that decodes one token at a time. One beam is greedy decoding."""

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
    """A decoder with its cache, in the middle of a batch of outputs.

    Its rows are ordered by document, with equally many for each. At first each document has one.
    """

    device: torch.device

    def logits(self, tokens: Tensor) -> Tensor:
        """Return [rows, vocabulary] for the token after `tokens` [rows]. The caller may overwrite the result."""

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from these rows, and if `documents` is given, with those documents alone."""


class SearchOutput(NamedTuple):
    """A finished output. Its tokens are without the start and the end token, and a forced token costs nothing."""

    tokens: list[int]
    log_probability: float
    # The log probability, divided by the length penalty.
    likelihood: float


# One way to continue a beam: (score, parent, token, diversity penalty). `parent` is the beam's row within its
# document, and the score is that after the token and the penalty. It is a plain tuple, since each step makes many.
Continuation = tuple[float, int, int, float]
# Proposes the continuations for each open document and each of its groups, best first. It is given the tokens so far
# [rows, length], their scores [documents, rows of each], and the documents' numbers.
Proposer = Callable[[Tensor, Tensor, list[int]], Sequence[Sequence[Iterable[Continuation]]]]


def best_outputs(steps: DecoderState, documents: int, decoding: Decoding) -> list[list[int]]:
    """Return the tokens of each document's best output, without the start and the end token."""
    scorer = NextTokenScorer(steps.logits, decoding, steps.device)
    propose = functools.partial(_best_continuations, scorer, decoding)
    return [output.tokens for (output,) in outputs_by_group(steps, documents, decoding, 1, propose)]


def outputs_by_group(
    steps: DecoderState, documents: int, decoding: Decoding, groups: int, propose: Proposer
) -> list[list[SearchOutput]]:
    """Run `groups` beam searches for each document, side by side in its rows, and return the best output of each.

    A document whose searches have all ended leaves the batch.
    """
    groups_of = [[_BeamGroup(decoding) for _ in range(groups)] for _ in range(documents)]
    active = list(range(documents))
    beams = [[_Beam(0.0, ())]] * documents  # At first all groups of a document share one row.
    written = torch.full((documents, 1), decoding.start_token, device=steps.device)
    scores = torch.zeros(documents, 1, device=steps.device)
    for length in range(1, decoding.target_tokens + 1):
        PULSE.beat()
        for document, rows, proposed in zip(active, beams, propose(written, scores, active), strict=True):
            for group, continuations in zip(groups_of[document], proposed, strict=True):
                group.advance(continuations, rows, length)

        kept = [place for place, document in enumerate(active) if any(group.open for group in groups_of[document])]
        if not kept:
            break
        some_have_ended = len(kept) < len(active)
        active = [active[place] for place in kept]
        beams = _open_beams([groups_of[document] for document in active], decoding.start_token)

        # Each beam takes over the cache and the tokens of the row that it continues.
        rows_per_document = scores.shape[1]
        parents = [
            place * rows_per_document + beam.parent for place, rows in zip(kept, beams, strict=True) for beam in rows
        ]
        last_tokens = [beam.tokens[-1] for rows in beams for beam in rows]
        parent_rows, tokens = torch.tensor([parents, last_tokens], device=steps.device)
        if parents != list(range(len(written))):
            steps.keep(parent_rows, torch.tensor(kept, device=steps.device) if some_have_ended else None)
        written = torch.cat([written[parent_rows], tokens[:, None]], dim=1)
        scores = torch.tensor([[beam.score for beam in rows] for rows in beams], device=steps.device)
    return [[group.best() for group in document_groups] for document_groups in groups_of]


def continuations_needed(decoding: Decoding) -> int:
    """Return how many of a step's best continuations are sure to hold `beams` that do not end."""
    return 1 if decoding.beams == 1 else (1 + len(decoding.end_tokens)) * decoding.beams


class _Beam(NamedTuple):
    """An output in the making, or one that has ended."""

    score: float
    tokens: tuple[int, ...]
    # The row within its document that it continues.
    parent: int = 0
    # What the score has lost for repeating other groups.
    diversity_penalty: float = 0.0
    # What the score of an ended beam was divided by.
    length_divisor: float = 1.0


class _BeamGroup:
    """The open and the ended outputs of one beam search, each best first."""

    def __init__(self, decoding: Decoding) -> None:
        self._decoding = decoding
        self.open = [_Beam(0.0, ())]
        self._ended: list[_Beam] = []

    def advance(self, continuations: Iterable[Continuation], rows: Sequence[_Beam], length: int) -> None:
        """Replace the open beams by their best continuations, which have this `length`. `rows` are the document's."""
        decoding, open_before = self._decoding, self.open
        if not open_before:
            return
        self.open = []
        for rank, (score, parent, token, diversity_penalty) in enumerate(continuations):
            if len(self.open) == decoding.beams or not score > -math.inf:
                break
            is_end = token in decoding.end_tokens
            tokens = rows[parent].tokens if is_end else (*rows[parent].tokens, token)
            diversity_penalty += rows[parent].diversity_penalty
            if not is_end and length < decoding.target_tokens:
                self.open.append(_Beam(score, tokens, parent, diversity_penalty))
            elif rank < decoding.beams:
                divisor = decoding.length_divisor(length)
                self._ended.append(_Beam(score / divisor, tokens, parent, diversity_penalty, divisor))
        if not self.open and not self._ended:  # Every token is blocked, so what has been written is the output.
            self._ended = open_before[:1]
        self._ended.sort(key=lambda beam: -beam.score)
        del self._ended[decoding.beams :]
        if self._is_done(length):
            self.open = []

    def _is_done(self, length: int) -> bool:
        """Return whether the search may stop, by `early_stopping` or because no open beam can still win."""
        decoding = self._decoding
        if not self.open or not self._ended or decoding.beams == 1:
            return bool(self._ended)
        best_open_score = self.open[0].score
        # Only the best output is wanted, so this bound often ends the search before transformers' rule does.
        largest_divisor = max(decoding.length_divisor(length), decoding.length_divisor(decoding.target_tokens))
        if best_open_score / largest_divisor <= self._ended[0].score:
            return True
        if len(self._ended) < decoding.beams or decoding.early_stopping == "never":
            return False
        if decoding.early_stopping is True:
            return True
        return best_open_score / decoding.length_divisor(length) <= self._ended[-1].score

    def best(self) -> SearchOutput:
        """Return the best ended output, with its log probability free of the diversity penalty."""
        beam = self._ended[0]
        log_probability = beam.score * beam.length_divisor + beam.diversity_penalty
        return SearchOutput(list(beam.tokens), log_probability, log_probability / beam.length_divisor)


def _open_beams(groups_of: Sequence[Sequence[_BeamGroup]], start_token: int) -> list[list[_Beam]]:
    """Return the next rows of each document. Beams without a chance fill all groups up to the same width."""
    width = max(len(group.open) for groups in groups_of for group in groups)
    filler = [_Beam(-math.inf, (start_token,))] * width
    return [[beam for group in groups for beam in (group.open + filler)[:width]] for groups in groups_of]


def _best_continuations(
    scorer: NextTokenScorer, decoding: Decoding, written: Tensor, scores: Tensor, _: list[int]
) -> list[list[Iterable[Continuation]]]:
    """Propose the continuations with the highest scores, for a plain beam search with one group."""
    documents, count = len(scores), continuations_needed(decoding)
    # One beam is compared with nothing, so its logits serve as they are.
    token_scores, tokens = scorer.best(written, count, normalize=decoding.beams > 1)
    totals = (token_scores + scores.view(-1, 1)).view(documents, -1)
    totals, places = totals.topk(min(count, totals.shape[1]))
    parents_and_tokens = torch.stack([places // tokens.shape[1], tokens.view(documents, -1).gather(1, places)], dim=1)
    # The host waits for the device here, and nowhere else.
    by_document = zip(totals.tolist(), parents_and_tokens.tolist(), strict=True)
    return [
        [zip(best_totals, parents, next_tokens, itertools.repeat(0.0))]
        for best_totals, (parents, next_tokens) in by_document
    ]
