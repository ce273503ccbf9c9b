"""Records a forward and backward pass as one CUDA graph, so that the host makes one launch in place of thousands."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from gapsum.model.batches.packing import PackedBatch


class ForwardBackwardGraph:
    """A recorded forward and backward pass, which can be replayed on any micro-batch of the same static shape."""

    def __init__(self, run_model: Callable[[PackedBatch], Tensor], micro_batch: PackedBatch) -> None:
        """Record `run_model`, which must have run before, on a micro-batch that is on the GPU.

        The micro-batch's tensors become the graph's inputs, into which later micro-batches are copied.
        """
        self._inputs = micro_batch.tensors()
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # The graph keeps memory of its own.
        with _capturing(self._graph):
            self._loss_sums = run_model(micro_batch)
        torch.cuda.synchronize()

    def replay(self, micro_batch: PackedBatch) -> Tensor:
        """Run the graph on a micro-batch, and return the sums of its loss. The next replay overwrites that tensor."""
        for graph_input, tensor in zip(self._inputs, micro_batch.tensors(), strict=True):
            graph_input.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return self._loss_sums


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Record the block into the graph. Unlike `torch.cuda.graph`, leave the process fit to train if that fails."""
    pool = torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Only this thread is restricted during the capture, because NCCL's watchdog thread keeps querying the GPU.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # That error would only say that there was an earlier one.
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        if torch.__version__ < "2.14":
            _clean_up_refused_capture(pool)
        raise


def _clean_up_refused_capture(pool: tuple[int, int]) -> None:
    """Finish what torch before 2.14 leaves undone when CUDA refuses a capture."""
    # Free the capture's memory pool, which is as large as a forward and backward pass needs.
    device = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # torch 2.13 has done this part already.
        torch._C._cuda_endAllocateToPool(device, pool)
    torch._C._cuda_releasePool(device, pool)
    # In torch 2.11 the random generator refuses to draw again until some capture has succeeded.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)
