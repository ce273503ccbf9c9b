"""Generates several candidates for each source: by diverse beam search (Vijayakumar and others, 2016), or sampling.

Both run in the loop of `beams.py`, with one group for each candidate. That module explains the names in the shapes.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gapsum.model.search.beams import Continuation, DecoderState, SearchOutput, continuations_needed, group_beam_search
from gapsum.model.search.decoding import CandidateSearch, Decoding
from gapsum.model.search.next_token import NextTokenScorer

# The continuations for each document and each of its groups.
_Proposals = list[list[list[Continuation]]]


def generate_candidates(
    decoder: DecoderState, sources: Sequence[Sequence[int]], decoding: Decoding, search: CandidateSearch
) -> list[list[SearchOutput]]:
    """Return each source's candidates, in the order of their groups.

    A source's samples depend on that source and the seed, and not on the rest of the batch.
    """
    decoding = dataclasses.replace(decoding, beams=search.group_beams)
    scorer = NextTokenScorer(decoder.logits, decoding, decoder.device)
    if search.temperature is None:
        propose = functools.partial(_propose_diverse, scorer, decoding, search)
    else:
        generators = [np.random.default_rng([search.seed, *source]) for source in sources]
        draws = np.stack([rng.random((decoding.target_tokens, search.count), np.float32) for rng in generators])
        propose = functools.partial(_propose_samples, scorer, search.temperature, torch.from_numpy(draws))
    return group_beam_search(decoder, len(sources), decoding, search.count, propose)


def _propose_diverse(
    scorer: NextTokenScorer,
    decoding: Decoding,
    search: CandidateSearch,
    sequences: Tensor,
    beam_scores: Tensor,
    _active: list[int],
) -> _Proposals:
    """Let the groups choose in turn, each with a penalty on the tokens that the groups before it have just chosen."""
    documents, rows_per_document = beam_scores.shape
    needed = continuations_needed(decoding)
    # The earlier groups can penalize no more tokens than they have beams.
    token_scores, tokens = scorer.top_k(sequences, needed + search.rows - decoding.beams)  # Each is [rows, k].
    scores = token_scores + beam_scores.view(-1, 1)  # [rows, k]
    parents = torch.arange(rows_per_document, device=sequences.device)[:, None].expand(documents, -1, tokens.shape[1])
    groups_with_rows = search.count if sequences.shape[1] > 1 else 1  # At the first step all groups share one row.

    def split_by_group(values: Tensor) -> tuple[Tensor, ...]:
        """Return one tensor [documents, rows_per_group * k] for each group."""
        return values.reshape(documents, groups_with_rows, -1).expand(-1, search.count, -1).unbind(1)

    groups = zip(split_by_group(scores), split_by_group(parents), split_by_group(tokens), strict=True)
    taken_tokens = tokens.new_empty(documents, 0)  # [documents, needed * earlier groups], with -1 for no token
    top_by_group = []
    for group_scores, group_parents, group_tokens in groups:
        times_taken = (group_tokens[:, :, None] == taken_tokens[:, None]).sum(-1)
        penalties = search.diversity * times_taken
        top_scores, top_indices = (group_scores - penalties).topk(min(needed, group_scores.shape[1]))
        top_tokens = group_tokens.gather(1, top_indices)  # [documents, needed]
        top_by_group.append(
            (top_scores, group_parents.gather(1, top_indices), top_tokens, penalties.gather(1, top_indices))
        )

        # Only the tokens of the beams that this group keeps open count against later groups.
        can_continue = top_scores > -math.inf
        for end_token in decoding.end_tokens:
            can_continue &= top_tokens != end_token
        stays_open = can_continue & (can_continue.cumsum(1) <= decoding.beams)
        taken_tokens = torch.cat([taken_tokens, top_tokens.where(stays_open, -1)], dim=1)

    scores, parents, tokens, penalties = (torch.stack(field, dim=1) for field in zip(*top_by_group, strict=True))
    return _to_host(scores, parents, tokens, penalties)


def _propose_samples(
    scorer: NextTokenScorer,
    temperature: float,
    draws: Tensor,
    sequences: Tensor,
    beam_scores: Tensor,
    active: list[int],
) -> _Proposals:
    """Sample one token for each group, by inverting the cumulative distribution. Each group has one beam.

    `draws` [all documents, target_tokens, groups] has the uniform random numbers for the whole search.
    """
    step = sequences.shape[1] - 1
    quantiles = draws[active, step].to(sequences.device, non_blocking=True)  # [documents, groups]
    token_scores = scorer.scores(sequences)  # [rows, vocabulary]
    if isinstance(token_scores, int):
        forced_token = token_scores
        tokens = torch.full_like(quantiles, forced_token, dtype=torch.long)
        scores = beam_scores.expand_as(quantiles)
    else:
        cumulative = (token_scores / temperature).softmax(-1).cumsum(-1)
        # At the first step, one row gives the samples of all groups.
        thresholds = quantiles.view(len(cumulative), -1) * cumulative[:, -1:]  # [rows, samples of each row]
        tokens = torch.searchsorted(cumulative, thresholds, right=True)
        tokens = tokens.clamp(max=cumulative.shape[1] - 1)  # `searchsorted` runs off the end if every token is blocked.
        scores = beam_scores + token_scores.gather(1, tokens).view_as(quantiles)
        tokens = tokens.view_as(quantiles)
    parents = torch.arange(beam_scores.shape[1], device=sequences.device).expand_as(quantiles)
    penalties = torch.zeros_like(scores)
    return _to_host(scores[..., None], parents[..., None], tokens[..., None], penalties[..., None])


def _to_host(scores: Tensor, parents: Tensor, tokens: Tensor, penalties: Tensor) -> _Proposals:
    """Join four tensors [documents, groups, continuations] into `Continuation`s. This waits for the device."""
    fields = [field.double() for field in (scores, parents, tokens, penalties)]
    by_document = torch.stack(fields, dim=-1).tolist()
    return [
        [[(score, int(parent), int(token), penalty) for score, parent, token, penalty in group] for group in groups]
        for groups in by_document
    ]
