"""Runs the CUDA kernels that the compiler generates in Triton's interpreter, and adds what that lacks."""

import copy
import dataclasses
import types

import numpy as np
import torch._inductor.config
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from triton.runtime import interpreter

from gapsum.training.tuning.hardware import keep_freed_memory

# The interpreter's time goes by the number of blocks, and hardly by their size.
_NUMBERS_IN_A_BLOCK = 1 << 18


def run(kernel, arguments):
    """Launch one of the compiler's kernels on tensors of the CPU, in the largest blocks that it was written for."""
    config = copy.deepcopy(kernel.configs[0])
    blocks, sizes = config.kwargs, kernel.size_hints
    if "R0_BLOCK" in blocks:  # A long row still takes several turns of its loop.
        blocks["R0_BLOCK"] = max(blocks["R0_BLOCK"], min(sizes["r0_"] // 4, TRITON_MAX_BLOCK["R0_"]))
    if "XBLOCK" in blocks and "YBLOCK" not in blocks:
        row = blocks.get("R0_BLOCK", sizes.get("r0_", 1))
        most = blocks.get("RSPLIT_SIZE", TRITON_MAX_BLOCK["X"])
        blocks["XBLOCK"] = min(sizes["x"], most, max(_NUMBERS_IN_A_BLOCK // row, 1))
    arguments, grid = kernel._interpret_args_grid(arguments, config)
    with np.errstate(all="ignore"):  # Lanes that are masked off may compute anything.
        kernel.fn[grid](*arguments, **blocks)


def _convert_float(data, source, target, rounding, convert=interpreter._convert_float):
    """A GPU rounds to the nearest bf16, and the interpreter would cut the digits off."""
    if (source, target) == (tl.float32, tl.bfloat16):
        bits = np.asarray(data).view(np.uint32)
        is_odd = bits >> 16 & 1
        return ((bits + 0x7FFF + is_odd) >> 16).astype(np.uint16)
    if (source, target) == (tl.bfloat16, tl.float32):
        return np.asarray(data).astype(np.uint32) << 16
    return convert(data, source, target, rounding)


def _reduce_by_halves(reduction, operands):
    """The interpreter would combine the numbers one at a time."""
    axis, dtypes = reduction.axis, [operand.dtype for operand in operands]
    arrays = [operand.handle.data for operand in operands]
    while arrays[0].shape[axis] > 1:
        halves = [np.split(array, 2, axis) for array in arrays]
        sides = [
            reduction.to_tensor(pair[side], dtype)
            for side in (0, 1)
            for pair, dtype in zip(halves, dtypes, strict=True)
        ]
        combined = reduction.combine_fn.fn(*sides)
        arrays = [tensor.handle.data for tensor in (combined if isinstance(combined, tuple) else [combined])]
    arrays = arrays if reduction.keep_dims else [array.squeeze(axis) for array in arrays]
    return [reduction.to_tensor(array, dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def install():
    keep_freed_memory()  # Every operation makes a new array.
    # The interpreter would swap the language's functions for its own anew at every call, which takes most of its time.
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda function: interpreter._LangPatchScope()
    # The Triton of torch 2.11 does this in a way that NumPy now refuses.
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # It is checked only in debugging.
    torch._inductor.config.triton.mix_order_reduction_split_size = 128  # Rows in a block, which `run` cannot change.
    interpreter._convert_float = _convert_float
    interpreter.ReduceOps.generic_reduce = _reduce_by_halves
    # The interpreter cannot call CUDA's library of mathematical functions.
    triton_helpers.libdevice = types.SimpleNamespace(
        exp=lambda x: tl.math.exp(x),
        log=lambda x: tl.math.log(x),
        rsqrt=lambda x: tl.math.rsqrt(x),
        tanh=lambda x: 1 - 2 / (tl.math.exp(2 * x) + 1),
    )
