"""Finds several outputs for each source: by diverse beam search (Vijayakumar and others, 2016), or by sampling."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gapsum.model.search.beams import Continuation, DecoderState, SearchOutput, continuations_needed, outputs_by_group
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.search.next_token import NextTokenScorer

# The continuations of each document and each of its groups.
_Proposed = list[list[list[Continuation]]]


def candidate_outputs(
    steps: DecoderState, sources: Sequence[Sequence[int]], decoding: Decoding, search: CandidateSearch
) -> list[list[SearchOutput]]:
    """Return each source's candidates, in the order of their groups.

    A source's samples depend on that source and the seed, and not on the rest of the batch.
    """
    decoding = dataclasses.replace(decoding, beams=search.group_beams)
    scorer = NextTokenScorer(steps.logits, decoding, steps.device)
    if search.temperature is None:
        propose = functools.partial(_diverse_continuations, scorer, decoding, search)
    else:
        generators = (np.random.default_rng([search.seed, *source]) for source in sources)
        draws = np.stack([rng.random((decoding.target_tokens, search.count), np.float32) for rng in generators])
        propose = functools.partial(_sampled_continuations, scorer, search.temperature, torch.from_numpy(draws))
    return outputs_by_group(steps, len(sources), decoding, search.count, propose)


def _diverse_continuations(
    scorer: NextTokenScorer, decoding: Decoding, search: CandidateSearch, written: Tensor, scores: Tensor, _: list[int]
) -> _Proposed:
    """Let the groups choose in turn, each with a penalty on the tokens that the groups before it have just chosen."""
    documents, needed = len(scores), continuations_needed(decoding)
    # The earlier groups can push down no more tokens than they have beams.
    token_scores, tokens = scorer.best(written, needed + search.rows - decoding.beams)
    rows = torch.arange(scores.shape[1], device=written.device)[:, None].expand(documents, -1, tokens.shape[1])
    groups_with_rows = search.count if written.shape[1] > 1 else 1  # At first all groups share one row.

    def by_group(values: Tensor) -> tuple[Tensor, ...]:
        return values.reshape(documents, groups_with_rows, -1).expand(-1, search.count, -1).unbind(1)

    groups = zip(by_group(token_scores + scores.view(-1, 1)), by_group(rows), by_group(tokens), strict=True)
    taken_tokens, proposed = tokens.new_empty(documents, 0), []
    for totals, parents, choices in groups:
        penalties = search.diversity * (choices[:, :, None] == taken_tokens[:, None]).sum(-1)
        best_totals, places = (totals - penalties).topk(min(needed, totals.shape[1]))
        chosen = choices.gather(1, places)
        goes_on = best_totals > -math.inf
        for token in decoding.end_tokens:
            goes_on &= chosen != token
        becomes_beam = goes_on & (goes_on.cumsum(1) <= decoding.beams)
        taken_tokens = torch.cat([taken_tokens, chosen.where(becomes_beam, -1)], dim=1)
        proposed.append((best_totals, parents.gather(1, places), chosen, penalties.gather(1, places)))
    return _to_host(*(torch.stack(parts, dim=1) for parts in zip(*proposed, strict=True)))


def _sampled_continuations(
    scorer: NextTokenScorer, temperature: float, draws: Tensor, written: Tensor, scores: Tensor, active: list[int]
) -> _Proposed:
    """Sample one token for each group, which is one candidate. `draws` are uniform, [sources, tokens, samples]."""
    quantiles = draws[active, written.shape[1] - 1].to(written.device, non_blocking=True)
    token_scores = scorer.scores(written)
    if isinstance(token_scores, int):  # It is the token that is forced.
        tokens = torch.full_like(quantiles, token_scores, dtype=torch.long)
        totals = scores.expand_as(quantiles)
    else:
        cumulative = (token_scores / temperature).softmax(-1).cumsum(-1)
        tokens = torch.searchsorted(cumulative, quantiles.view(len(cumulative), -1) * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=cumulative.shape[1] - 1)  # The search runs off the end if every token is blocked.
        totals = scores + token_scores.gather(1, tokens).view_as(quantiles)
        tokens = tokens.view_as(quantiles)
    parents = torch.arange(scores.shape[1], device=written.device).expand_as(quantiles)
    return _to_host(*(part[..., None] for part in (totals, parents, tokens, torch.zeros_like(totals))))


def _to_host(*parts: Tensor) -> _Proposed:
    """Join the four parts of a `Continuation`, each [documents, groups, continuations]. This waits for the device."""
    documents = torch.stack([part.double() for part in parts], dim=-1).tolist()
    return [
        [[(score, int(parent), int(token), penalty) for score, parent, token, penalty in group] for group in groups]
        for groups in documents
    ]
