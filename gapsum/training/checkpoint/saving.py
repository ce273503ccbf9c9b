"""Saves an engine's weights and optimizer state as a checkpoint, and loads them back.

All ranks must call each public function and method here, since they share the work.
"""

import collections
import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from gapsum.io import formats, storage
from gapsum.io.models.checkpoint import (
    WEIGHTS,
    Checkpoint,
    checkpoint_folder,
    finished_steps,
    remove_checkpoint,
    started_steps,
    write_manifest,
)
from gapsum.io.models.checkpoint_readers import is_being_read
from gapsum.io.tensor_file import StoredTensor, encode_header, group_adjacent, join_adjacent, read_flat
from gapsum.model.weights import persistent_buffers
from gapsum.runtime.errors import DivergedError, GapsumError, JobFailedError
from gapsum.runtime.progress import warn
from gapsum.runtime.pulse import PULSE
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import Engine
from gapsum.training.optim.slices import Partition, TensorSlice

# At most this many ranks write a part of a checkpoint, or read one.
_MOST_PARTS = 16
# About how many numbers each writer gathers before it writes them.
_NUMBERS_PER_ROUND = 16_000_000

# Chooses, among the saved steps, the one to go back to if the run diverges. None means that none is good.
RollbackChoice = Callable[[list[int]], int | None]


# Saving


@dataclass(frozen=True)
class _PendingSave:
    """A save whose parts are being flushed, and whose manifest is not written yet."""

    manifest: dict[str, Any]
    flush: Future[None]
    protected_steps: Collection[int]
    choose_rollback: RollbackChoice


class CheckpointSaver:
    """Saves checkpoints in two phases, and removes old ones.

    `start_save` hands the tensors to the operating system a few at a time, so that no rank holds a copy of the model.
    A thread then flushes or uploads the files while training continues. `finish_save` writes the manifest.
    """

    def __init__(
        self,
        engine: Engine,
        folder: str,
        tokenizer_fingerprint: str,
        keep_newest: int,
        on_saved: Callable[[int], object] | None = None,
    ) -> None:
        """The first rank calls `on_saved` with the step of each checkpoint that it has completed."""
        self._engine = engine
        self._world = engine.world
        self._folder = folder
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._keep_newest = keep_newest
        self._on_saved = on_saved
        self._flusher = ThreadPoolExecutor(1)
        self._pending: _PendingSave | None = None

    @PULSE.steady(False)
    def start_save(
        self, step: int, loop_state: dict[str, Any], protected_steps: Collection[int], choose_rollback: RollbackChoice
    ) -> None:
        """Write the engine's tensors, and start flushing them.

        When this save is finished, older checkpoints are removed, but not those of the `protected_steps`, nor the one
        that `choose_rollback` would go back to, nor one that another process is reading.
        """
        self.finish_save()
        world = self._world
        world.run_on_first_rank(lambda: remove_checkpoint(self._folder, step))

        file_name = f"part-{world.rank}.safetensors"
        part = self._write_tensors(storage.join(checkpoint_folder(self._folder, step), file_name))
        try:
            world.raise_if_any_failed(part.failure if part else None)
        except (GapsumError, OSError):
            if part:
                part.abandon()
            raise

        own_entry = {file_name: {"crc32": part.checksum}} if part else {}
        parts: dict[str, dict[str, int]] = {}
        for entry in world.gather(own_entry):
            parts |= entry
        manifest = {
            **formats.CHECKPOINT.header,
            "step": step,
            "tokenizer_fingerprint": self._tokenizer_fingerprint,
            "state": loop_state,
            "parts": parts,
        }
        flush = self._flusher.submit(part.flush if part else lambda: None)
        self._pending = _PendingSave(manifest, flush, protected_steps, choose_rollback)

    def _write_tensors(self, path: str) -> "_PartWriter | None":
        """Help to gather every tensor, and write those that fall to this rank. Return its part, if it has one."""
        world = self._world
        tensors = _state_tensors(self._engine)
        sizes = [math.prod(tensor.shape) for tensor in tensors]
        writers = _assign_to_ranks(sizes, world.size)
        rounds = _split_into_rounds(sizes, writers)

        writing_order = [index for indices in rounds for index in indices]
        own_tensors = [tensors[index] for index in writing_order if writers[index] == world.rank]
        part = _PartWriter(path, {tensor.name: tensor.shape for tensor in own_tensors}) if own_tensors else None

        for indices in rounds:
            gathered: collections.deque[tuple[str, Tensor]] = collections.deque()
            for index in indices:
                whole = tensors[index].gather(world)
                if writers[index] == world.rank:
                    gathered.append((tensors[index].name, whole))
            while part and gathered:  # Each tensor is freed as soon as it is written.
                part.add(*gathered.popleft())
        return part

    @property
    def is_flushed(self) -> bool:
        """Whether a save is under way, and this rank's part of it is flushed. This needs no other rank."""
        return self._pending is not None and self._pending.flush.done()

    @PULSE.steady(False)
    def finish_save(self) -> None:
        """If a save is under way, wait for all its parts, write its manifest and remove old checkpoints."""
        pending, world = self._pending, self._world
        if pending is None:
            return
        self._pending = None
        try:
            world.run_on_all_ranks(pending.flush.result)
        except (GapsumError, OSError):
            if world.is_first_rank:  # The other parts are of no use, and may be what fills the disk.
                with contextlib.suppress(GapsumError, OSError):
                    remove_checkpoint(self._folder, pending.manifest["step"])
            raise
        world.run_on_first_rank(lambda: self._commit(pending))

    def _commit(self, pending: _PendingSave) -> None:
        """Write the manifest, and remove the earlier checkpoints that nothing needs. The first rank does this."""
        new_step = pending.manifest["step"]
        write_manifest(checkpoint_folder(self._folder, new_step), pending.manifest)

        saved_steps = [step for step in finished_steps(self._folder) if step <= new_step]
        kept_steps: set[int | None] = {*saved_steps[-self._keep_newest :], *pending.protected_steps}
        loss_has_risen = pending.choose_rollback([new_step]) is None
        if loss_has_risen:
            kept_steps.add(pending.choose_rollback(saved_steps))

        for step in started_steps(self._folder):
            if step < new_step and step not in kept_steps:
                try:
                    if not is_being_read(checkpoint_folder(self._folder, step)):
                        remove_checkpoint(self._folder, step)
                except (GapsumError, OSError) as error:
                    warn(f"The checkpoint of step {step:,} stays until the next save: {error}")
        if self._on_saved:
            self._on_saved(new_step)

    def roll_back(self, choose_rollback: RollbackChoice) -> int | None:
        """Remove the checkpoints after the chosen one, or all if none is chosen. Return the step to continue from."""
        world, folder = self._world, self._folder
        saved_steps = world.run_on_first_rank(lambda: finished_steps(folder))
        chosen_step = choose_rollback(saved_steps)
        if chosen_step is not None and not open_if_intact(folder, chosen_step, world):
            return saved_steps[-1]  # A doubtful checkpoint is better than none.
        for step in reversed(saved_steps):
            if chosen_step is None or step > chosen_step:
                world.run_on_first_rank(functools.partial(remove_checkpoint, folder, step))
        return chosen_step


class _PartWriter:
    """Writes one rank's safetensors file.

    An error is kept in `failure` and not raised, because the other writers still need this rank's slices.
    """

    def __init__(self, path: str, shapes: dict[str, tuple[int, ...]]) -> None:
        """The tensors must be added in the order of `shapes`."""
        self.failure: Exception | None = None
        self.checksum = 0
        self._open_file = contextlib.ExitStack()
        with self._recording_failure():
            self._file: IO[bytes] = self._open_file.enter_context(storage.writing(path))
        self._write(encode_header(shapes))

    def add(self, name: str, tensor: Tensor) -> None:
        """Append a whole tensor in fp32. One that is not finite makes the part fail."""
        tensor = tensor.detach().float()
        with self._recording_failure():
            if not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
                raise DivergedError(
                    f"{name} is not finite, so this step is not saved. Earlier checkpoints are untouched; "
                    "continue with a lower --learning-rate."
                )
        as_bytes = tensor.cpu().contiguous().view(-1).view(torch.uint8)
        self._write(as_bytes.numpy().data)

    def flush(self) -> None:
        """Sync or upload the file, and give it its final name."""
        self._open_file.close()

    def abandon(self) -> None:
        """Discard the unfinished file."""
        with self._recording_failure():
            raise JobFailedError("Another rank's part has failed.")

    def _write(self, data: bytes | memoryview) -> None:
        if self.failure is None:
            with self._recording_failure():
                self._file.write(data)
                self.checksum = zlib.crc32(data, self.checksum)

    @contextlib.contextmanager
    def _recording_failure(self) -> Iterator[None]:
        """Keep the file open if the block succeeds. If it fails, discard the file and record the first error."""
        try:
            # An error passes through `storage.writing`, which then removes the file. `pop_all` prevents the closing.
            with self._open_file:
                yield
                still_open = self._open_file.pop_all()
            self._open_file = still_open
        except (GapsumError, OSError) as error:
            if self.failure is None:
                self.failure = error


def _split_into_rounds(sizes: Sequence[int], writers: Sequence[int]) -> list[list[int]]:
    """Group the tensors' indices into rounds, each of which has a little for every writer.

    All ranks must help to gather a tensor. If each tensor were written as soon as it is gathered, the other writers
    would wait meanwhile. So a round's tensors are all gathered first, and then written at the same time.
    """
    numbers_by_writer: collections.Counter[int] = collections.Counter()
    rounds = collections.defaultdict(list)
    for index, (size, writer) in enumerate(zip(sizes, writers, strict=True)):
        numbers_by_writer[writer] += size
        rounds[numbers_by_writer[writer] // _NUMBERS_PER_ROUND].append(index)
    return [rounds[number] for number in sorted(rounds)]


# Loading


def find_newest_intact(folder: str, world: World) -> Checkpoint | None:
    """Return the newest undamaged checkpoint, or None if the run has never saved. Raise if all are damaged."""
    steps = world.run_on_first_rank(lambda: finished_steps(folder))
    for step in reversed(steps):
        if checkpoint := open_if_intact(folder, step, world):
            return checkpoint
        if world.is_first_rank:
            warn(f"{checkpoint_folder(folder, step)} is damaged, so it is skipped.")
    if steps:
        message = f"Every checkpoint in {folder} is damaged. Restore one from a backup, or remove them to start again."
        world.raise_if_any_failed(GapsumError(message))
    return None


def open_if_intact(folder: str, step: int, world: World) -> Checkpoint | None:
    """Return a step's checkpoint if all its files match their checksums. Each rank checks some of them."""
    checkpoint = world.run_on_first_rank(lambda: Checkpoint.at(folder, step))
    if checkpoint is None:
        return None
    own_parts = checkpoint.parts[world.rank :: world.size]
    own_parts_are_intact = world.run_on_all_ranks(lambda: all(checkpoint.is_intact(part) for part in own_parts))
    return checkpoint if all(world.gather(own_parts_are_intact)) else None


def load_checkpoint(engine: Engine, checkpoint: Checkpoint) -> None:
    """Overwrite the engine's weights and optimizer state with those of the checkpoint.

    The files are read in chunks of neighbouring tensors. One rank reads each chunk, and broadcasts it. If each rank
    read its own slices, an object store would get a tiny request for every tensor from every rank.
    """
    world = engine.world
    all_stored = world.run_on_first_rank(checkpoint.tensors)
    tensors = {tensor.name: tensor for tensor in _state_tensors(engine)}
    stored = world.run_on_all_ranks(lambda: _select_stored(tensors, all_stored, checkpoint.folder))

    tensors_by_chunk = group_adjacent(stored)
    chunks = [join_adjacent(chunk_tensors) for chunk_tensors in tensors_by_chunk]
    readers = _assign_to_ranks([chunk.size for chunk in chunks], world.size)
    own_chunks = [chunk for chunk, reader in zip(chunks, readers, strict=True) if reader == world.rank]

    with contextlib.closing(read_flat(own_chunks)) as own_contents:
        for chunk, chunk_tensors, reader in zip(chunks, tensors_by_chunk, readers, strict=True):
            numbers = _read_and_broadcast(own_contents, chunk.size, reader, world)
            sizes = [tensor.size for tensor in chunk_tensors.values()]
            for name, flat_tensor in zip(chunk_tensors, numbers.split(sizes), strict=True):
                tensors[name].load(flat_tensor)
    engine.publish_weights()


def _select_stored(
    tensors: Mapping[str, "_StateTensor"], stored: Mapping[str, StoredTensor], folder: str
) -> dict[str, StoredTensor]:
    """Return the stored tensor for each of the engine's. Raise if one is missing or has another shape."""
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise GapsumError(f"{folder} belongs to another model: it has no {name} of {tensor.shape}.")
    return {name: stored[name] for name in tensors}


def _read_and_broadcast(own_contents: Iterator[np.ndarray], size: int, reader: int, world: World) -> Tensor:
    """Return the reader's next chunk, on every rank's device."""
    contents = world.run_on_all_ranks(lambda: next(own_contents) if reader == world.rank else None)
    numbers = torch.empty(size, device=world.device) if contents is None else torch.from_numpy(contents)
    return world.broadcast_(numbers.to(world.device), reader)


# What saving and loading share


@dataclass(frozen=True)
class _StateTensor:
    """One tensor of a checkpoint, and where this rank keeps its slice of that tensor."""

    name: str  # KIND/NAME
    own_slice: TensorSlice
    buffer: Tensor
    partition: Partition | None  # None if the tensor is in no partition, so that every rank has all of it.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.own_slice.shape

    def gather(self, world: World) -> Tensor:
        """Return all the tensor's numbers. All ranks must call this."""
        if self.partition is None:
            return self.buffer
        return self.partition.gather_tensor(self.own_slice, self.buffer, world)

    def load(self, flat_tensor: Tensor) -> None:
        """Overwrite this rank's slice with its part of the whole, flattened tensor."""
        self.own_slice.of(self.buffer).copy_(flat_tensor[self.own_slice.span])


def _state_tensors(engine: Engine) -> list[_StateTensor]:
    """List the weights, the model's buffers and the optimizer state, in the same order on every rank."""
    tensors = []
    replicated = {f"{WEIGHTS}/{name}": buffer for name, buffer in persistent_buffers(engine.model).items()}
    for partition, optimizer in zip(engine.partitions, engine.optimizers, strict=True):
        replicated |= optimizer.replicated_state()
        buffers_by_kind = {WEIGHTS: partition.weights, **optimizer.sharded_state()}
        for kind, buffer in buffers_by_kind.items():
            tensors += [_StateTensor(f"{kind}/{piece.name}", piece, buffer, partition) for piece in partition.slices]
    for name, tensor in replicated.items():
        whole = TensorSlice(name, tuple(tensor.shape), start=0, length=tensor.numel(), offset=0)
        tensors.append(_StateTensor(name, whole, tensor.view(-1), partition=None))
    return tensors


def weight_names(engine: Engine) -> list[str]:
    """Return the names that `Checkpoint.weights` has in the engine's checkpoints. This needs no other rank."""
    prefix = f"{WEIGHTS}/"
    return [tensor.name.removeprefix(prefix) for tensor in _state_tensors(engine) if tensor.name.startswith(prefix)]


def _assign_to_ranks(sizes: Sequence[int], world_size: int) -> list[int]:
    """Return the rank that writes or reads each item. A few ranks, spread over the nodes, get about equal loads."""
    rank_stride = math.ceil(world_size / _MOST_PARTS)
    load_by_rank = dict.fromkeys(range(0, world_size, rank_stride), 0)
    assigned_ranks = [0] * len(sizes)
    largest_first = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    for index in largest_first:
        least_loaded = min(load_by_rank, key=lambda rank: load_by_rank[rank])
        assigned_ranks[index] = least_loaded
        load_by_rank[least_loaded] += sizes[index]
    return assigned_ranks
