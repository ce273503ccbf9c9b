"""torch's variable-length attention, written out. Like the kernel, it knows the examples only by their boundaries."""

import itertools

import torch


def _examples(query, key, query_boundaries, key_boundaries, longest_query, longest_key, causal, window):
    """Give each example's query rows, key rows and attention weights, which are [heads, queries, keys]."""
    rows = zip(itertools.pairwise(query_boundaries.tolist()), itertools.pairwise(key_boundaries.tolist()), strict=True)
    for (query_start, query_end), (key_start, key_end) in rows:
        assert query_end - query_start <= longest_query and key_end - key_start <= longest_key
        queries, keys = slice(query_start, query_end), slice(key_start, key_end)
        scores = torch.einsum("qhd,khd->hqk", query[queries].float(), key[keys].float()) * query.shape[-1] ** -0.5
        # The kernel aligns the last query with the last key.
        ahead = torch.arange(key_start - key_end, 0) - torch.arange(query_start - query_end, 0)[:, None]
        most_behind, most_ahead = (torch.inf if reach < 0 else reach for reach in window)
        visible = (-ahead <= most_behind) & (ahead <= (0 if causal else most_ahead))
        yield queries, keys, scores.masked_fill(~visible, -torch.inf).softmax(-1)


def forward(query, key, value, query_boundaries, key_boundaries, longest_query, longest_key, causal, scale, window):
    """A row outside all examples is never written, so here it is not a number."""
    assert scale is None
    output = torch.full(query.shape, torch.nan)
    layout = query_boundaries, key_boundaries, longest_query, longest_key, causal, window
    for queries, keys, weights in _examples(query, key, *layout):
        output[queries] = torch.einsum("hqk,khd->qhd", weights.to(value.dtype).float(), value[keys].float())
    return output, None, None


def backward(gradient, query, key, value, output, normalizers, *rest):
    *sizes, causal, _random_state, _scale, window = rest
    of_query, of_key, of_value = (torch.full(tensor.shape, torch.nan) for tensor in (query, key, value))
    for queries, keys, weights in _examples(query, key, *sizes, causal, window):
        of_output = gradient[queries].float()
        of_value[keys] = torch.einsum("hqk,qhd->khd", weights, of_output)
        of_weights = torch.einsum("qhd,khd->hqk", of_output, value[keys].float())
        mean = torch.einsum("qhd,qhd->hq", of_output, output[queries].float())[..., None]
        of_scores = weights * (of_weights - mean) * query.shape[-1] ** -0.5
        of_query[queries] = torch.einsum("hqk,khd->qhd", of_scores, key[keys].float())
        of_key[keys] = torch.einsum("hqk,qhd->khd", of_scores, query[queries].float())
    return of_query, of_key, of_value
