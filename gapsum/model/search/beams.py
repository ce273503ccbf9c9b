"""Beam search over any model that decodes one token at a time. One beam is greedy decoding."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from gapsum.model.search.processors import Processor
from gapsum.runtime.pulse import PULSE


class Steps(Protocol):
    """A decoder in mid-sentence. Rows are ordered by document, equally many for each; at first one for each."""

    device: torch.device

    def logits(self, tokens: Tensor) -> Tensor:
        """[rows, vocabulary] for the token after `tokens` [rows]. The caller may overwrite it."""

    def keep(self, rows: Tensor, documents: Tensor | None = None) -> None:
        """Continue from these rows, and if `documents` is given, with those documents alone."""


@dataclass(frozen=True, kw_only=True)
class Search:
    """Lengths count generated tokens: the end token, but not the start token."""

    start_token: int
    end_tokens: tuple[int, ...]
    most_tokens: int
    # How many tokens come before an end token, at least.
    least_tokens: int = 0
    beams: int = 1
    alpha: float = 0.0
    length_penalty: Literal["paper", "transformers"] = "paper"
    # As in transformers. True: stop once `beams` outputs have ended. False: once no open one is better than those,
    # at its present length. "never": once no open one can become better.
    early_stopping: bool | Literal["never"] = "never"
    # No n-gram of this size occurs twice; 0 allows all.
    blocked_ngram: int = 0
    forced_first: int | None = None
    # Takes the last place of an output that reaches `most_tokens`, at no cost.
    forced_last: int | None = None
    processors: tuple[Processor, ...] = ()

    @property
    def continuations(self) -> int:
        """Among so many of a step's best, `beams` do not end."""
        return 1 if self.beams == 1 else (1 + len(self.end_tokens)) * self.beams

    def penalty(self, length: int) -> float:
        """What a log probability is divided by: ((5 + length) / 6)^alpha, or transformers' length^alpha."""
        return math.pow((5 + length) / 6 if self.length_penalty == "paper" else length, self.alpha)


class Output(NamedTuple):
    """Its tokens are without the start and the end token. A forced token costs nothing."""

    tokens: list[int]
    log_probability: float
    # That, divided by the length penalty.
    likelihood: float


# The score after it, which of the document's rows it continues, its token, and what it lost for repeating a group.
Continuation = tuple[float, int, int, float]
# For each open document and each of its groups, the continuations, best first. It is given the tokens so far
# [rows, length], their scores [documents, rows of each], and the documents' numbers.
Proposer = Callable[[Tensor, Tensor, list[int]], Sequence[Sequence[Iterable[Continuation]]]]


class _Beam(NamedTuple):
    score: float
    tokens: tuple[int, ...]
    parent: int = 0
    # What the score has lost for repeating other groups.
    fine: float = 0.0
    # What an ended one's score was divided by.
    penalty: float = 1.0


class _Group:
    """The open and the ended outputs of one beam search, each best first."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.open = [_Beam(0.0, ())]
        self._ended: list[_Beam] = []

    def advance(self, continuations: Iterable[Continuation], rows: Sequence[_Beam], length: int) -> None:
        search, before = self._search, self.open
        if not before:
            return
        self.open = []
        for rank, (score, parent, token, fine) in enumerate(continuations):
            if len(self.open) == search.beams or not score > -math.inf:
                break
            is_end, fine = token in search.end_tokens, fine + rows[parent].fine
            tokens = rows[parent].tokens if is_end else (*rows[parent].tokens, token)
            if not is_end and length < search.most_tokens:
                self.open.append(_Beam(score, tokens, parent, fine))
            elif rank < search.beams:
                self._ended.append(_Beam(score / (penalty := search.penalty(length)), tokens, parent, fine, penalty))
        # Where every token is blocked, what has been written is the output.
        self._ended = self._ended or ([] if self.open else before[:1])
        self._ended.sort(key=lambda beam: -beam.score)
        del self._ended[search.beams :]
        if self._is_done(length):
            self.open = []

    def _is_done(self, length: int) -> bool:
        search = self._search
        if not self.open or not self._ended or search.beams == 1:
            return bool(self._ended)
        score = self.open[0].score
        # Only the best output is wanted, so this bound often ends the search before transformers' rule does.
        if score / max(search.penalty(length), search.penalty(search.most_tokens)) <= self._ended[0].score:
            return True
        if len(self._ended) < search.beams or search.early_stopping == "never":
            return False
        return search.early_stopping is True or score / search.penalty(length) <= self._ended[-1].score

    def best(self) -> Output:
        beam = self._ended[0]
        log_probability = beam.score * beam.penalty + beam.fine
        return Output(list(beam.tokens), log_probability, log_probability / beam.penalty)


def best_outputs(steps: Steps, documents: int, search: Search) -> list[list[int]]:
    """Each document's output, without its start and end tokens."""
    propose = functools.partial(_best_continuations, steps, search)
    return [found[0].tokens for found in outputs_by_group(steps, documents, search, 1, propose)]


def outputs_by_group(
    steps: Steps, documents: int, search: Search, groups: int, propose: Proposer
) -> list[list[Output]]:
    """Each document has `groups` searches, side by side in its rows. A document that is done leaves the batch."""
    everyone = [[_Group(search) for _ in range(groups)] for _ in range(documents)]
    active, beams = list(range(documents)), [[_Beam(0.0, ())]] * documents  # At first all groups share one row.
    written = torch.full((documents, 1), search.start_token, device=steps.device)
    scores = torch.zeros(documents, 1, device=steps.device)
    for length in range(1, search.most_tokens + 1):
        PULSE.beat()
        for number, rows, proposed in zip(active, beams, propose(written, scores, active), strict=True):
            for group, continuations in zip(everyone[number], proposed, strict=True):
                group.advance(continuations, rows, length)
        kept = [index for index, number in enumerate(active) if any(group.open for group in everyone[number])]
        if not kept:
            break
        some_left, active = len(kept) < len(active), [active[index] for index in kept]
        width = max(len(group.open) for number in active for group in everyone[number])
        filler = [_Beam(-math.inf, (search.start_token,))] * width
        beams = [[beam for group in everyone[number] for beam in (group.open + filler)[:width]] for number in active]
        parents = [index * scores.shape[1] + it.parent for index, rows in zip(kept, beams, strict=True) for it in rows]
        places, tokens = torch.tensor([parents, [it.tokens[-1] for rows in beams for it in rows]], device=steps.device)
        if parents != list(range(len(written))):
            steps.keep(places, torch.tensor(kept, device=steps.device) if some_left else None)
        written = torch.cat([written[places], tokens[:, None]], dim=1)
        scores = torch.tensor([[beam.score for beam in rows] for rows in beams], device=steps.device)
    return [[group.best() for group in document] for document in everyone]


def _best_continuations(
    steps: Steps, search: Search, written: Tensor, scores: Tensor, _: list[int]
) -> list[list[Iterable[Continuation]]]:
    # One beam is compared with nothing, so its logits serve as they are.
    gains, tokens = best_tokens(next_gains(steps, written, search, search.beams > 1), written, search.continuations)
    totals = (gains + scores.view(-1, 1)).view(len(scores), -1)
    totals, places = totals.topk(min(search.continuations, totals.shape[1]))
    chosen = torch.stack([places // tokens.shape[1], tokens.view(len(scores), -1).gather(1, places)], dim=1)
    # The host waits for the device here, and nowhere else.
    rows = zip(totals.tolist(), chosen.tolist(), strict=True)
    return [[zip(row, parents, next_tokens, itertools.repeat(0.0))] for row, (parents, next_tokens) in rows]


def next_gains(steps: Steps, written: Tensor, search: Search, normalized: bool = True) -> Tensor | int:
    """[rows, vocabulary]: the log probabilities of the next token, or -inf. Or else the token that is forced."""
    length = written.shape[1]
    if length == search.most_tokens and search.forced_last is not None:
        return search.forced_last
    gains = steps.logits(written[:, -1]).float()
    if length == 1 and search.forced_first is not None:
        return search.forced_first
    if normalized:
        gains = gains.log_softmax(-1)
    for process in search.processors:
        gains = process(written, gains)
    if length <= search.least_tokens:
        for token in search.end_tokens:
            gains[:, token] = -math.inf
    if 0 < (size := search.blocked_ngram) <= length:
        ngrams = written.unfold(1, size, 1)
        repeats = (ngrams[..., :-1] == written[:, None, length + 1 - size :]).all(-1)
        gains.scatter_add_(1, ngrams[..., -1], torch.where(repeats, -math.inf, 0.0))
    return gains


def best_tokens(gains: Tensor | int, written: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's best `next_gains` and their ids, both [rows, at most `count`]."""
    if isinstance(gains, int):
        return torch.zeros(len(written), 1, device=written.device), written.new_full((len(written), 1), gains)
    return _top(gains, count)


def _top(values: Tensor, count: int, block: int = 128) -> tuple[Tensor, Tensor]:
    """`topk` of each row. It looks only at the blocks with the highest maxima, which are far quicker to find."""
    rows, size = values.shape
    blocks = size // block
    if blocks <= count:
        return values.topk(min(count, size))
    best_blocks = values[:, : blocks * block].view(rows, blocks, block).amax(-1).topk(count).indices
    in_blocks = best_blocks[..., None] * block + torch.arange(block, device=values.device)
    rest = torch.arange(blocks * block, size, device=values.device).expand(rows, -1)
    columns = torch.cat([in_blocks.flatten(1), rest], dim=1)
    best, places = values.gather(1, columns).topk(count)
    return best, columns.gather(1, places)
