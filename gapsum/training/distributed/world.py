"""Connects the ranks of a job, and gives them collectives and a way to fail together."""

import contextlib
import datetime
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from gapsum.runtime.errors import AlreadyReportedError, GapsumError, JobFailedError
from gapsum.runtime.progress import warn
from gapsum.runtime.pulse import PULSE
from gapsum.training.distributed.launch import LOOPBACK_INTERFACE, RankInfo, rendezvous

T = TypeVar("T")

# This is long enough for one rank to download or export a model while the others wait.
COLLECTIVE_TIMEOUT = datetime.timedelta(minutes=45)
_LOST_PEER_MESSAGES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class World:
    """All ranks of a job, as one of them sees them.

    Every method but `share` is a collective, which all ranks must call in the same order. Tensors on a GPU travel over
    NCCL. Everything else travels between the hosts over gloo, and makes them wait.
    """

    def __init__(self, rank_info: RankInfo, device: torch.device, host_group: Any = None) -> None:
        self.rank = rank_info.rank
        self.size = rank_info.size
        self.local_size = rank_info.local_size
        self.is_first_rank = rank_info.rank == 0
        self.device = device
        # This becomes true when all ranks know that the job ends in an error.
        self.is_failing = False
        self._host_group = host_group

    def share(self, count: int) -> range:
        """Return the indices that fall to this rank when `count` items are split evenly."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def close(self) -> None:
        """Destroy the hosts' process group, which waits for its threads to end.

        A gloo thread takes the GIL to free the tensors of its last collective. If the interpreter is exiting by then,
        the process aborts, and a clean stop looks like a crash.
        """
        dist.destroy_process_group(self._host_group)
        self._host_group = None

    # Tensors

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over all ranks, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group_for(tensor))
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        """Replace the tensor by that of the rank `source`, and return it."""
        if self.size > 1:
            dist.broadcast(tensor, source, group=self._group_for(tensor))
        return tensor

    def all_to_all(self, flat: Tensor, send_sizes: Sequence[int], receive_sizes: Sequence[int]) -> Tensor:
        """Send each rank its chunk of `flat`, and return the chunks that were sent here. The sizes are by rank."""
        received = flat.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, flat, receive_sizes, send_sizes, group=self._group_for(flat))
        return received

    def _group_for(self, tensor: Tensor) -> Any:
        """Return the process group that can send the tensor. None is torch's default group."""
        return None if tensor.is_cuda else self._host_group

    # Python values

    def gather_numbers(self, numbers: Sequence[float]) -> Tensor:
        """Return every rank's numbers, as a CPU tensor of [ranks, numbers]."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.all_reduce_(table)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def broadcast_object(self, value: Any, source: int) -> Any:
        """Return the value that the rank `source` has given."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=source, group=self._host_group)
        return values[0]

    # Work that may fail. A rank that raised alone would leave the others waiting in their next collective.

    def run_on_all_ranks(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank, and return this rank's result. If it fails on any rank, raise on all.

        The action must not communicate.
        """
        failure = None
        try:
            result = action()
        except (GapsumError, OSError) as error:
            failure = error
        self.raise_if_any_failed(failure)
        return result

    def run_on_first_rank(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank, and return its result on all. If it fails, raise on all."""
        result = self.run_on_all_ranks(lambda: action() if self.is_first_rank else None)
        return self.broadcast_object(result, source=0)

    def raise_if_any_failed(self, failure: BaseException | None) -> None:
        """Raise on all ranks if any rank gives a failure.

        The lowest rank that failed raises its own error. The others raise `AlreadyReportedError` with the same exit
        code, so that the cause is printed once.
        """
        own_exit_code = 0 if failure is None else getattr(failure, "exit_code", 1)
        exit_codes = self.gather_numbers([own_exit_code])[:, 0].int().tolist()
        PULSE.beat()
        if not any(exit_codes):
            return
        self.is_failing = True
        failed_rank = next(rank for rank, code in enumerate(exit_codes) if code)
        cause = self.gather(str(failure))[failed_rank]  # The first rank needs it for the run's log.
        if failure is not None and failed_rank == self.rank:
            raise failure
        raise AlreadyReportedError(f"Rank {failed_rank} failed: {cause}", exit_codes[failed_rank])


@contextlib.contextmanager
def connect_ranks(rank_info: RankInfo, needs_group: bool) -> Iterator[World]:
    """Choose this rank's device and connect to the other ranks.

    A single process makes a process group only if `needs_group`, as it must for DeepSpeed.
    """
    device = _select_device(rank_info)
    if rank_info.size == 1 and not needs_group:
        yield World(rank_info, device)
        return

    creates_group = not dist.is_initialized()
    if creates_group:
        _init_process_group(rank_info, device)
    with _explaining_network_errors(rank_info.rank):
        world = World(rank_info, device, dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))
        try:
            yield world
        except (GapsumError, OSError):
            # Launchers kill all ranks when one ends. So all wait here for the first, which may still be uploading
            # files or releasing the folder.
            if world.is_failing:
                with contextlib.suppress(RuntimeError):
                    world.gather_numbers([0])
                if creates_group:
                    world.close()
            raise
    # A single process keeps its group, because DeepSpeed remembers it and may be used again in this process.
    if creates_group and rank_info.size > 1:
        world.close()
        dist.destroy_process_group()


def _select_device(rank_info: RankInfo) -> torch.device:
    """Return this rank's GPU, after making it the current one, or the CPU if no GPU is visible."""
    gpus = torch.cuda.device_count()
    if not gpus:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise JobFailedError(
            f"{socket.gethostname()} has GPUs that torch {torch.__version__} cannot use; check the driver's version. "
            "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if rank_info.rank == 0 and rank_info.local_size < gpus:
        warn(f"Only {rank_info.local_size} of this machine's {gpus} GPUs are used. Each needs a process of its own.")
    # One visible GPU is no error, since Slurm and Ray may show each rank only its own.
    if gpus > 1 and rank_info.local_rank >= gpus:
        raise GapsumError(f"This machine has {gpus} GPUs, which is too few for {rank_info.local_size} processes.")
    device = torch.device("cuda", rank_info.local_rank % gpus)
    torch.cuda.set_device(device)
    # On Hopper, torch would choose cuDNN's attention for padded batches, and that plans anew for every shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def _init_process_group(rank_info: RankInfo, device: torch.device) -> None:
    """Create torch's default process group: over NCCL on GPUs, and over gloo on CPUs."""
    meeting_point: dict[str, Any]
    if rank_info.size > 1:
        meeting_point = {"init_method": rendezvous()}
    else:
        meeting_point = {"store": dist.HashStore()}
        os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, rank=rank_info.rank, world_size=rank_info.size, timeout=COLLECTIVE_TIMEOUT, **meeting_point
    )


@contextlib.contextmanager
def _explaining_network_errors(rank: int) -> Iterator[None]:
    """Turn gloo's errors about connections into messages that name the cause."""
    try:
        yield
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise JobFailedError(
                f"The ranks cannot reach each other ({error}). Set GLOO_SOCKET_IFNAME to the nodes' network interface."
            ) from error
        if any(message in str(error) for message in _LOST_PEER_MESSAGES):
            raise JobFailedError(f"Rank {rank} stops, because another rank has gone.") from error
        raise
