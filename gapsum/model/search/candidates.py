"""Several outputs for each source: by diverse beam search (Vijayakumar and others, 2016), or by sampling."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gapsum.model.search.beams import Continuation, Output, Search, Steps, best_tokens, next_gains, outputs_by_group
from gapsum.model.search.variety import Variety

_Proposed = list[list[list[Continuation]]]


def candidate_outputs(
    steps: Steps, sources: Sequence[Sequence[int]], search: Search, variety: Variety
) -> list[list[Output]]:
    """In the order of the groups. A source's samples depend on it and the seed, and not on the rest of the batch."""
    search = dataclasses.replace(search, beams=variety.group_beams)
    if variety.temperature is None:
        propose = functools.partial(_diverse, steps, search, variety)
    else:
        shape = search.most_tokens, variety.count
        draws = np.stack([np.random.default_rng([variety.seed, *it]).random(shape, np.float32) for it in sources])
        propose = functools.partial(_sampled, steps, search, variety.temperature, torch.from_numpy(draws))
    return outputs_by_group(steps, len(sources), search, variety.count, propose)


def _diverse(
    steps: Steps, search: Search, variety: Variety, written: Tensor, scores: Tensor, _: list[int]
) -> _Proposed:
    """The groups choose in turn. The earlier ones can push down no more tokens than they have beams."""
    documents, count = len(scores), search.continuations + variety.rows - search.beams
    gains, tokens = best_tokens(next_gains(steps, written, search), written, count)
    rows = torch.arange(scores.shape[1], device=steps.device)[:, None].expand(documents, -1, tokens.shape[1])
    own_groups = variety.count if written.shape[1] > 1 else 1
    by_group = [
        it.reshape(documents, own_groups, -1).expand(-1, variety.count, -1).unbind(1)
        for it in (gains + scores.view(-1, 1), rows, tokens)
    ]
    taken, proposed = tokens.new_empty(documents, 0), []
    for totals, parents, choices in zip(*by_group, strict=True):
        fines = variety.diversity * (choices[:, :, None] == taken[:, None]).sum(-1)
        best, places = (totals - fines).topk(min(search.continuations, totals.shape[1]))
        chosen, goes_on = choices.gather(1, places), best > -math.inf
        for token in search.end_tokens:
            goes_on &= chosen != token
        taken = torch.cat([taken, chosen.where(goes_on & (goes_on.cumsum(1) <= search.beams), -1)], dim=1)
        proposed.append((best, parents.gather(1, places), chosen, fines.gather(1, places)))
    return _on_host(*(torch.stack(parts, dim=1) for parts in zip(*proposed, strict=True)))


def _sampled(
    steps: Steps, search: Search, temperature: float, draws: Tensor, written: Tensor, scores: Tensor, active: list[int]
) -> _Proposed:
    """Each group is one sample. `draws` are uniform, [sources, tokens, samples]."""
    shares = draws[active, written.shape[1] - 1].to(steps.device, non_blocking=True)
    if isinstance(gains := next_gains(steps, written, search), int):
        tokens, totals = torch.full_like(shares, gains, dtype=torch.long), scores.expand_as(shares)
    else:
        sums = (gains / temperature).softmax(-1).cumsum(-1)
        tokens = torch.searchsorted(sums, shares.view(len(sums), -1) * sums[:, -1:], right=True)
        tokens = tokens.clamp(max=sums.shape[1] - 1)  # Where every token is blocked.
        tokens, totals = tokens.view_as(shares), scores + gains.gather(1, tokens).view_as(shares)
    parents = torch.arange(scores.shape[1], device=steps.device).expand_as(shares)
    return _on_host(*(it[..., None] for it in (totals, parents, tokens, torch.zeros_like(totals))))


def _on_host(*parts: Tensor) -> _Proposed:
    """From the four parts of a `Continuation`, each [documents, groups, continuations]. It waits for the device."""
    documents = torch.stack([part.double() for part in parts], dim=-1).tolist()
    return [[[(a, int(b), int(c), d) for a, b, c, d in group] for group in groups] for groups in documents]
