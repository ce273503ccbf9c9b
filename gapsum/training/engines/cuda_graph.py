"""A whole forward and backward pass as one CUDA graph, so that the host makes one launch in place of thousands."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from gapsum.model.packing import PackedBatch


class PassGraph:
    def __init__(self, run: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> None:
        """Records `run`, which has run before, on `batch`. That is on the GPU, and later batches are copied into it."""
        self._inputs, self._graph = batch.tensors(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph keeps memory of its own.
        # `torch.cuda.graph` would leave its stream in use if the capture failed.
        with torch.cuda.stream(torch.cuda.Stream()):
            self._graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog goes on asking the GPU.
            try:
                self._loss = run(batch)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It would only say that there was an earlier error.
                    self._graph.capture_end()
                raise
            self._graph.capture_end()
        torch.cuda.synchronize()

    def replay(self, batch: PackedBatch) -> Tensor:
        """Returns the loss, which the next replay overwrites."""
        for recorded, given in zip(self._inputs, batch.tensors(), strict=True):
            recorded.copy_(given, non_blocking=True)
        self._graph.replay()
        return self._loss
