"""Beam search over any model that decodes one token at a time. One beam is greedy decoding."""

import math
from collections.abc import Iterable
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

    def penalty(self, length: int) -> float:
        """What a log probability is divided by: ((5 + length) / 6)^alpha, or transformers' length^alpha."""
        return math.pow((5 + length) / 6 if self.length_penalty == "paper" else length, self.alpha)


class _Beam(NamedTuple):
    score: float
    tokens: tuple[int, ...]
    # Which of the document's rows it continues.
    parent: int = 0


class _Document:
    """The open and the ended outputs of one document, each best first."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self.open = [_Beam(0.0, ())]
        self._ended: list[_Beam] = []

    def advance(self, candidates: Iterable[tuple[float, int, int]], length: int) -> None:
        """`candidates` are (log probability, parent, token), best first."""
        search, parents = self._search, self.open
        self.open = []
        for rank, (score, parent, token) in enumerate(candidates):
            if len(self.open) == search.beams or not score > -math.inf:
                break
            is_end = token in search.end_tokens
            tokens = parents[parent].tokens if is_end else (*parents[parent].tokens, token)
            if not is_end and length < search.most_tokens:
                self.open.append(_Beam(score, tokens, parent))
            elif rank < search.beams:
                self._ended.append(_Beam(score / search.penalty(length), tokens))
        # Where every token is blocked, what has been written is the output.
        self._ended = self._ended or ([] if self.open else parents[:1])
        self._ended.sort(key=lambda beam: -beam.score)
        del self._ended[search.beams :]

    def is_done(self, length: int) -> bool:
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

    def best(self) -> list[int]:
        return list(self._ended[0].tokens)


def best_outputs(steps: Steps, documents: int, search: Search) -> list[list[int]]:
    """Each document's output, without its start and end tokens. A document that is done leaves the batch."""
    everyone = active = [_Document(search) for _ in range(documents)]
    written = torch.full((documents, 1), search.start_token, device=steps.device)
    scores = torch.zeros(documents, 1, device=steps.device)
    for length in range(1, search.most_tokens + 1):
        PULSE.beat()
        width = scores.shape[1]
        for document, candidates in zip(active, _candidates(steps, written, scores, search), strict=True):
            document.advance(candidates, length)
        kept = [index for index, document in enumerate(active) if not document.is_done(length)]
        if not kept:
            break
        some_left = len(kept) < len(active)
        active = [active[index] for index in kept]
        new_width = max(len(document.open) for document in active)
        filler = [_Beam(-math.inf, (search.start_token,))] * new_width
        beams = [(index, beam) for index, d in zip(kept, active, strict=True) for beam in (d.open + filler)[:new_width]]
        parents = [index * width + beam.parent for index, beam in beams]
        rows, tokens = torch.tensor([parents, [beam.tokens[-1] for _, beam in beams]], device=steps.device)
        if parents != list(range(len(written))):
            steps.keep(rows, torch.tensor(kept, device=steps.device) if some_left else None)
        written = torch.cat([written[rows], tokens[:, None]], dim=1)
        scores = torch.tensor([beam.score for _, beam in beams], device=steps.device).view(len(active), new_width)
    return [document.best() for document in everyone]


def _candidates(
    steps: Steps, written: Tensor, scores: Tensor, search: Search
) -> list[Iterable[tuple[float, int, int]]]:
    """For each document, enough of its best continuations that `beams` of them do not end."""
    wanted = 1 if search.beams == 1 else (1 + len(search.end_tokens)) * search.beams
    gains, tokens = _best_tokens(steps, written, search, wanted)
    totals = (gains + scores.view(-1, 1)).view(len(scores), -1)
    totals, places = totals.topk(min(wanted, totals.shape[1]))
    chosen = torch.stack([places // tokens.shape[1], tokens.view(len(scores), -1).gather(1, places)], dim=1)
    # The host waits for the device here, and nowhere else.
    return [zip(row, *pair, strict=True) for row, pair in zip(totals.tolist(), chosen.tolist(), strict=True)]


def _best_tokens(steps: Steps, written: Tensor, search: Search, count: int) -> tuple[Tensor, Tensor]:
    """Each row's best allowed tokens: their log probabilities and ids, both [rows, at most `count`]."""
    rows, length = written.shape

    def forced(token: int) -> tuple[Tensor, Tensor]:
        return torch.zeros(rows, 1, device=steps.device), written.new_full((rows, 1), token)

    if length == search.most_tokens and search.forced_last is not None:
        return forced(search.forced_last)
    gains = steps.logits(written[:, -1]).float()
    if length == 1 and search.forced_first is not None:
        return forced(search.forced_first)
    if search.beams > 1:  # One beam is compared with nothing, so its logits serve as they are.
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
