"""The ranks of a job, and what they tell each other."""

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
from gapsum.training.distributed.launch import LOOPBACK_INTERFACE, Place, rendezvous

T = TypeVar("T")

# Long enough for one rank to download or export a model while the others wait.
PATIENCE = datetime.timedelta(minutes=45)
_LOST_PEER_SIGNS = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")


class World:
    def __init__(self, place: Place, device: torch.device, host_group: Any = None) -> None:
        self.rank, self.size, self.local_size = place.rank, place.size, place.local_size
        self.device = device
        self.is_first = place.rank == 0
        self._host_group = host_group
        # Whether all ranks know that the job ends in an error.
        self.is_failing = False

    def share(self, count: int) -> range:
        """This rank's part of `count` things."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, group=None if tensor.is_cuda else self._host_group)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, source, group=None if tensor.is_cuda else self._host_group)
        return tensor

    def exchange(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its stretch of `flat`, and return what each has sent here. The lengths are by rank."""
        arrived = flat.new_empty(sum(received))
        dist.all_to_all_single(arrived, flat, received, sent, group=None if flat.is_cuda else self._host_group)
        return arrived

    def gather_numbers(self, numbers: Sequence[float]) -> Tensor:
        """Every rank's numbers, [ranks, numbers]. They travel between hosts, which wait for them."""
        table = torch.zeros(self.size, len(numbers), dtype=torch.float64)
        table[self.rank] = torch.tensor(numbers, dtype=torch.float64)
        return self.sum_(table)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def together(self, action: Callable[[], T]) -> T:
        """Run `action`, which must not communicate. If it fails on any rank all stop, and one tells the cause."""
        failure = None
        try:
            result = action()
        except (GapsumError, OSError) as error:
            failure = error
        self.raise_first(failure)
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank, and give all its result."""
        return self.from_rank(0, self.together(lambda: action() if self.is_first else None))

    def from_rank(self, source: int, value: Any) -> Any:
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=source, group=self._host_group)
        return values[0]

    def raise_first(self, failure: BaseException | None) -> None:
        codes = self.gather_numbers([0 if failure is None else getattr(failure, "exit_code", 1)])[:, 0].int().tolist()
        PULSE.beat()
        failed = [rank for rank, code in enumerate(codes) if code]
        if not failed:
            return
        self.is_failing = True
        cause = self.gather(str(failure))[failed[0]]  # For the run's log, which the first rank keeps.
        if failure is not None and failed[0] == self.rank:
            raise failure
        raise AlreadyReportedError(f"Rank {failed[0]} failed: {cause}", codes[failed[0]])


def _device_for(place: Place) -> torch.device:
    visible = torch.cuda.device_count()
    if not visible:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise JobFailedError(
            f"{socket.gethostname()} has GPUs that torch {torch.__version__} cannot use; check the driver's version. "
            "To train on the CPU, set CUDA_VISIBLE_DEVICES to nothing."
        )
    if place.rank == 0 and place.local_size < visible:
        warn(f"Only {place.local_size} of this machine's {visible} GPUs are used. Each needs a process of its own.")
    # Slurm and Ray may show each rank its own GPU alone.
    if place.local_rank >= visible > 1:
        raise GapsumError(f"This machine has {visible} GPUs, which is too few for {place.local_size} processes.")
    device = torch.device("cuda", place.local_rank % visible)
    torch.cuda.set_device(device)
    # On Hopper torch would choose it for padded batches, and it plans anew for every shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


@contextlib.contextmanager
def joined(place: Place, needs_group: bool) -> Iterator[World]:
    """Meet the other ranks. A lone process makes a process group only if `needs_group`."""
    device = _device_for(place)
    if place.size == 1 and not needs_group:
        yield World(place, device)
        return
    ours = not dist.is_initialized()
    if ours:
        meeting: dict[str, Any] = {"init_method": rendezvous()} if place.size > 1 else {"store": dist.HashStore()}
        if place.size == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, rank=place.rank, world_size=place.size, timeout=PATIENCE, **meeting)
    try:
        world = World(place, device, dist.new_group(backend="gloo", timeout=PATIENCE))
        try:
            yield world
        except (GapsumError, OSError):
            # Launchers kill all ranks when one ends, and the first may still be uploading, or freeing the folder.
            if world.is_failing:
                with contextlib.suppress(RuntimeError):
                    world.gather_numbers([0])
            raise
    except RuntimeError as error:
        if "connectFullMesh" in str(error):
            raise JobFailedError(
                f"The ranks cannot reach each other ({error}). Set GLOO_SOCKET_IFNAME to the nodes' network interface."
            ) from error
        if any(sign in str(error) for sign in _LOST_PEER_SIGNS):
            raise JobFailedError(f"Rank {place.rank} stops, because another rank has gone.") from error
        raise
    if ours and place.size > 1:
        # A lone process keeps its group: DeepSpeed remembers it, and may be used again in this process.
        dist.destroy_process_group()
