"""A whole forward and backward pass as one CUDA graph, so that the host makes one launch in place of thousands."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch


class PassGraph:
    def __init__(self, run: Callable[[PackedBatch], Tensor], batch: PackedBatch) -> None:
        """Records `run`, which has run before, on `batch`. That is on the GPU, and later batches are copied into it."""
        self._inputs, self._graph = batch.tensors(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph keeps memory of its own.
        with _capturing(self._graph):
            self._loss = run(batch)
        torch.cuda.synchronize()

    def replay(self, batch: PackedBatch) -> Tensor:
        """Returns the loss, which the next replay overwrites."""
        for recorded, given in zip(self._inputs, batch.tensors(), strict=True):
            recorded.copy_(given, non_blocking=True)
        self._graph.replay()
        return self._loss


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this leaves the process fit to train on if the capture fails."""
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on asking the GPU.
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # It would only say that there was an earlier error.
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        if torch.__version__ < "2.14":
            _clean_up_after(pool)
        raise


def _clean_up_after(pool: tuple[int, int]) -> None:
    """Finish what torch before 2.14 leaves undone when CUDA refuses a capture."""
    # It keeps the capture's memory, which is as much as a pass needs.
    device = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # Release 2.13 has done this part.
        torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)
    # In 2.11 the random generator refuses to draw again until some capture has ended well.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)
