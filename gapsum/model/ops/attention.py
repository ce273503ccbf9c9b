"""These functions compute attention within each example of a packed batch, and choose the kernel for it.

Queries, keys, values and the result are all [tokens, heads, head size]. The kernels apply no dropout. Instead, a block
drops values before it calls them, which removes a key from all queries of a head at once.
"""

import importlib.util
from collections.abc import Sequence

import torch
import torch.nn.attention
from torch import Tensor
from torch.nn import functional

from gapsum.model.batches.packing import PackedSequences

# With this window, a query sees any number of earlier keys, and no later ones.
_CAUSAL_WINDOW = (-1, 0)
_HOPPER_COMPUTE_CAPABILITY = 9


def attend(
    query: Tensor, key: Tensor, value: Tensor, queries: PackedSequences, keys: PackedSequences, causal: bool
) -> Tensor:
    """Compute softmax(Q Kᵀ / √d) V for each example alone. `queries` and `keys` give the examples' boundaries."""
    if not causal:
        queries = queries.as_cross_attention_queries()
    if queries.fused_attention:
        return attend_fused(query, key, value, queries, keys, causal)
    if queries.compiled:
        return _attend_plain_uncompiled(query, key, value, queries, keys, causal)
    return attend_plain(query, key, value, queries, keys, causal)


def attend_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: PackedSequences,
    keys: PackedSequences,
    causal: bool,
    window: int | None = None,
) -> Tensor:
    """Run all examples in one call of FlashAttention, which needs a GPU and bf16.

    With `causal`, an example's last query belongs to its last key, and with `window` a query sees only so many keys.
    """
    from torch.nn.attention.varlen import varlen_attn  # This imports the compiler, which takes seconds.

    # A window that reaches every key changes no result. Without one, torch 2.14 would take cuDNN's kernel, which plans
    # anew for every shape, and before cuDNN 9.25 does not support the empty examples that pad a static shape.
    reach = max(queries.longest, keys.longest)
    causal_window = (window - 1, 0) if window else _CAUSAL_WINDOW
    window_size = causal_window if causal else (reach, reach)
    output = varlen_attn(
        query, key, value, queries.boundaries, keys.boundaries, queries.longest, keys.longest, window_size=window_size
    )
    assert isinstance(output, Tensor)
    return output


def attend_plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    queries: PackedSequences,
    keys: PackedSequences,
    causal: bool,
    scale: float | None = None,
    biases: Sequence[Tensor | None] | None = None,
) -> Tensor:
    """Run the examples one after another, on any device. `biases` holds what is added to each example's scores."""
    if biases is None:
        biases = [None] * len(queries.lengths)
    examples = zip(_split(query, queries), _split(key, keys), _split(value, keys), biases, strict=True)
    shares_heads = query.shape[1] != key.shape[1]
    outputs = [
        functional.scaled_dot_product_attention(*example, is_causal=causal, scale=scale, enable_gqa=shares_heads)
        for example in examples
    ]
    return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs])


def _split(x: Tensor, packed: PackedSequences) -> tuple[Tensor, ...]:
    """Turn [tokens, heads, head size] into one [1, heads, length, head size] for each example."""
    # split() has one gradient for all parts, whereas each slice would get a gradient as large as the whole tensor.
    return x.transpose(0, 1)[None].split(packed.lengths, dim=2)


# The loop depends on the examples' lengths, so the compiler would start anew for every batch. This form of
# `torch.compiler.disable` imports the compiler only when it is called.
_attend_plain_uncompiled = torch._disable_dynamo(attend_plain)


def has_flash_attention_3(device: torch.device) -> bool:
    """Return whether FlashAttention-3 can run on this GPU. It is a separate package, and only for Hopper GPUs."""
    is_installed = importlib.util.find_spec("flash_attn_interface") is not None
    return is_installed and torch.cuda.get_device_capability(device)[0] == _HOPPER_COMPUTE_CAPABILITY


def activate_flash_attention_3() -> None:
    """Make the whole process use FlashAttention-3. That kernel refuses dropout, so only gapsum's own blocks suit it."""
    torch.nn.attention.activate_flash_attention_impl("FA3")


def deactivate_flash_attention_3() -> None:
    """Go back to torch's own FlashAttention, if FlashAttention-3 is active."""
    if torch.nn.attention.current_flash_attention_impl() == "FA3":
        torch.nn.attention.restore_flash_attention_impl()
