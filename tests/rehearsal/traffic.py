"""Adds up the bytes of the tensors that element-wise kernels are handed: all kernels but products and attention."""

import collections
import contextlib
import re

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NOT_ELEMENT_WISE = re.compile(
    r"mm_?$|matmuls$|attention|varlen_attn|empty|^record_stream|^_unsafe_view|^set_|^_?all(reduce|gather)|^resize|^_reinterp"
)
_LOOK_UPS = ("embedding", "index", "index_select", "gather")
_FIRST_IS_NOT_READ = re.compile(r"copy_|zero_|fill_|new_|.*_like")


def _bytes(values):
    tensors = {(it.data_ptr(), it.numel()): it for it in tree_leaves(values) if torch.is_tensor(it) and it.is_cuda}
    return sum(min(it.nbytes, it.untyped_storage().nbytes()) for it in tensors.values())


class _Uncompiled(TorchDispatchMode):
    def __init__(self, totals):
        super().__init__()
        self._totals = totals

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result, name = operator(*arguments, **named or {}), operator.overloadpacket.__name__
        if not (operator.is_view or _NOT_ELEMENT_WISE.search(name)):
            if name == "index_add_":  # It touches only the rows that it adds to.
                self._totals[name] += 3 * _bytes(arguments[3])
                return result
            read = result if name in _LOOK_UPS else arguments[1:] if _FIRST_IS_NOT_READ.match(name) else arguments
            self._totals[name] += _bytes(read) + _bytes(result)
        return result


@contextlib.contextmanager
def counted():
    """Gives the bytes by operator or kernel. It cannot know what a cache serves."""
    totals, run = collections.Counter(), CachingAutotuner.run

    def counting(kernel, *arguments, **named):
        rewritten = [it for name, it in zip(kernel.fn.arg_names, arguments, strict=False) if name.startswith("in_out")]
        totals[kernel.inductor_meta["kernel_name"]] += _bytes(arguments) + _bytes(rewritten)
        return run(kernel, *arguments, **named)

    CachingAutotuner.run = counting
    try:
        with _Uncompiled(totals):
            yield totals
    finally:
        CachingAutotuner.run = run
