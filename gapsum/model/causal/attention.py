"""This causal attention runs on packed batches in which an example may have fewer queries than keys.

An example's queries are then its last tokens. That serves a shared opening, which only the first example has queries
for, and the last block, whose output is needed only where a label follows.
"""

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedSequences
from gapsum.model.ops.attention import attend_fused, attend_plain
from gapsum.model.packed.fast_paths import require_close


class CausalAttention:
    """This is the attention of some queries in one batch. Its masks are made once, and serve all blocks."""

    def __init__(self, queries: PackedSequences, keys: PackedSequences, *, fused: bool) -> None:
        self._queries = queries
        self._keys = keys
        self._fused = fused
        self._masks_by_window: dict[int | None, list[Tensor]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        """Attend to the last `window` keys of each query, or to all. The tensors are [tokens, heads, head size].

        Several query heads may share a head of the keys and values.
        """
        queries, keys = self._queries, self._keys
        if window and window >= keys.longest:
            window = None
        if query.is_cuda and (group_size := query.shape[1] // key.shape[1]) > 1:  # Not all its kernels share heads.
            key, value = key.repeat_interleave(group_size, dim=1), value.repeat_interleave(group_size, dim=1)
        if self._fused:
            return attend_fused(query, key, value, queries, keys, causal=True, window=window)
        if queries.lengths == keys.lengths and not window:
            return attend_plain(query, key, value, queries, keys, causal=True)
        if window not in self._masks_by_window:
            lengths = zip(queries.lengths, keys.lengths, strict=True)
            self._masks_by_window[window] = [_additive_mask(*shape, window, like=query) for shape in lengths]
        return attend_plain(query, key, value, queries, keys, causal=False, biases=self._masks_by_window[window])


def compare_fused_with_plain(
    queries: PackedSequences, keys: PackedSequences, window: int | None, heads: int, key_heads: int, head_size: int
) -> None:
    """Raise if FlashAttention gives another result or other gradients than plain attention, for random inputs."""
    torch.manual_seed(0)

    def random_heads(packed: PackedSequences, count: int) -> Tensor:
        shape = len(packed.tokens), count, head_size
        return torch.randn(shape, dtype=torch.bfloat16, device=keys.tokens.device, requires_grad=True)

    query, key, value = (
        random_heads(queries, heads),
        random_heads(keys, key_heads),
        random_heads(keys, key_heads),
    )

    def loss_and_gradients(fused: bool) -> list[Tensor]:
        loss = CausalAttention(queries, keys, fused=fused)(query, key, value, window).float().square().sum()
        return [loss.detach(), *torch.autograd.grad(loss, (query, key, value))]

    require_close(loss_and_gradients(fused=True), loss_and_gradients(fused=False))


def _additive_mask(queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
    """Return [queries, keys], with 0 where a query may see a key and -inf elsewhere."""
    earlier_keys = keys - queries
    blocked = like.new_full((queries, keys), -torch.inf)
    mask = blocked.triu(earlier_keys + 1)
    return mask + blocked.tril(earlier_keys - window) if window else mask
