"""How a model is run when nothing is learnt."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


@contextlib.contextmanager
def decoding_mode(model: nn.Module) -> Iterator[None]:
    was_training, weights = model.training, next(model.parameters())
    is_bf16 = weights.dtype == torch.bfloat16
    nothing = contextlib.nullcontext()
    precision = torch.autocast(weights.device.type, torch.bfloat16) if is_bf16 else nothing
    model.eval()
    try:
        with torch.inference_mode(), precision, _gpu_tuned_for_decoding() if weights.is_cuda else nothing:
            yield
    finally:
        model.train(was_training)


@contextlib.contextmanager
def _gpu_tuned_for_decoding() -> Iterator[None]:
    """fp32 weights use the tensor cores. cuDNN's attention is left out, since it plans anew for every shape."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            yield
    finally:
        products.fp32_precision = before
