"""Gives the null GPU real values: whatever it is asked to compute is done on the host, in the same memory.

Every operator first runs on the null runtime, which checks the call and allocates the results as a GPU would. Its CPU
form then fills them in. While a CUDA graph is captured, that second part is only recorded, with its addresses, and each
replay repeats the record. So a replay sees what a real one would: the same buffers, and the numbers that were frozen.
"""

import collections
import functools

import flash_reference
import interpreter
import torch
from torch._decomp import decomposition_table
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

counts = collections.Counter()
_CPU = torch.device("cpu")
_COMPUTE_NOTHING = ("_unsafe_view", "_reinterpret_tensor", "set_", "resize_", "record_stream", "is_pinned")
_recording = None


def on_host(value):
    """Return the value as the CPU sees it. A tensor keeps its address, and does not keep its memory alive."""
    if isinstance(value, torch.device):
        return _CPU
    if not value.is_cuda:
        return value.clone() if _recording is not None and not value.is_pinned() else value
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())


def _all_on_host(values):
    return tree_map_only((torch.Tensor, torch.device), on_host, values)


def _launch(work):
    work() if _recording is None else _recording.append(work)


def _matmul(operator, *arguments, out=None, **named):
    """Multiply as cuBLAS does: sum in fp32, and round once."""
    dtype = arguments[-1] if isinstance(arguments[-1], torch.dtype) else arguments[-1].dtype
    return operator(*(matrix.float() for matrix in arguments if torch.is_tensor(matrix)), **named).to(dtype)


_STAND_INS = {
    "mm": functools.partial(_matmul, torch.mm),
    "addmm": functools.partial(_matmul, torch.addmm),
    "baddbmm": functools.partial(_matmul, torch.baddbmm),
    "bmm": functools.partial(_matmul, torch.bmm),
    "_varlen_attn": flash_reference.forward,
    "_varlen_attn_backward": flash_reference.backward,
    "_fused_rms_norm": decomposition_table[torch.ops.aten._fused_rms_norm.default],
    "_fused_rms_norm_backward": decomposition_table[torch.ops.aten._fused_rms_norm_backward.default],
}


def _compute(operator, arguments, named, results):
    computed = _STAND_INS.get(operator.overloadpacket.__name__, operator)(*arguments, **named)
    for result, value in zip(tree_leaves(results), tree_leaves(computed), strict=True):
        if torch.is_tensor(result) and value is not None and result.data_ptr() != value.data_ptr():
            result.copy_(value.reshape(result.shape))


class HostDevice(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        named, name = named or {}, operator.overloadpacket.__name__
        if operator.namespace == "c10d":  # The ranks talk over gloo.
            return operator(*_all_on_host(arguments))
        # In inference mode `to` and `reshape` arrive whole. They count as views, although they may copy.
        if operator.is_view and operator._can_decompose():
            with self:
                return operator.decompose(*arguments, **named)
        results = operator(*arguments, **named)
        tensors = [value for value in tree_leaves((arguments, named, results)) if torch.is_tensor(value)]
        are_real = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in tensors)
        computes = not (operator.is_view or "empty" in name or name in (*_COMPUTE_NOTHING, "_local_scalar_dense"))
        if computes and are_real and any(tensor.is_cuda for tensor in tensors):
            _launch(functools.partial(_compute, operator, *_all_on_host((arguments, named, results))))
        return results


class _RecordedGraph(torch.cuda.CUDAGraph):
    def capture_begin(self, *arguments, **named):
        global _recording
        super().capture_begin(*arguments, **named)
        self._record = _recording = []

    def capture_end(self):
        global _recording
        _recording = None
        super().capture_end()

    def replay(self):
        super().replay()
        counts["graph_replays"] += 1
        with _disable_current_modes(), torch.no_grad():
            for work in self._record:
                work()


def _run_triton_kernel(kernel, *arguments, stream):
    def work():
        counts["triton_launches"] += 1
        interpreter.run(kernel, on_the_host)

    with _disable_current_modes():
        on_the_host = _all_on_host(arguments)
        _launch(work)


def install():
    """Call this once, and then compute inside `HostDevice()`."""
    interpreter.install()
    CachingAutotuner.run = _run_triton_kernel
    torch.cuda.CUDAGraph = _RecordedGraph
    for backend in ("flash", "mem_efficient", "cudnn"):  # Padded attention then runs as matmuls and a softmax.
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
