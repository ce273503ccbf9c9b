"""Between an engine and its checkpoints."""

import collections
import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from gapsum.io import formats, storage
from gapsum.io.tensor_file import StoredTensor, header, joined, neighbours, read_flat
from gapsum.model.weights import stored_buffers
from gapsum.runtime.errors import DivergedError, GapsumError, JobFailedError
from gapsum.runtime.progress import warn
from gapsum.runtime.pulse import PULSE
from gapsum.training.checkpoint import folder as checkpoint_folder
from gapsum.training.checkpoint.folder import WEIGHTS, Checkpoint
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import Engine
from gapsum.training.optim.slices import Partition, Slice

_MOST_PARTS = 16
_NUMBERS_IN_A_TURN = 16_000_000

# Of the saved steps, the one to go back to should the run diverge.
SoundStep = Callable[[list[int]], int | None]


def _state(engine: Engine) -> Iterator[tuple[str, Partition | None, Slice, Tensor]]:
    """Every tensor of the training state: its name, its partition if it is cut, and this rank's slice of a buffer."""
    whole = {f"{WEIGHTS}/{name}": buffer for name, buffer in stored_buffers(engine.model).items()}
    for partition, rule in zip(engine.partitions, engine.rules, strict=True):
        whole |= rule.whole_state()
        for kind, buffer in ({WEIGHTS: partition.weights} | rule.sliced_state()).items():
            for piece in partition.slices:
                yield f"{kind}/{piece.name}", partition, piece, buffer
    for name, tensor in whole.items():
        yield name, None, Slice(name, tuple(tensor.shape), 0, tensor.numel(), 0), tensor.view(-1)


def newest_intact(folder: str, world: World) -> Checkpoint | None:
    """The ranks share the work of checking. None if the run has never saved."""
    steps = world.on_first(lambda: checkpoint_folder.finished_steps(folder))
    for step in reversed(steps):
        if checkpoint := intact(folder, step, world):
            return checkpoint
        if world.is_first:
            warn(f"{checkpoint_folder.checkpoint_folder(folder, step)} is damaged, and is passed over.")
    if steps:
        message = f"Every checkpoint in {folder} is damaged. Restore one from a backup, or remove them to start again."
        world.raise_first(GapsumError(message))
    return None


def intact(folder: str, step: int, world: World) -> Checkpoint | None:
    checkpoint = world.on_first(lambda: Checkpoint.at(folder, step))
    if checkpoint is None:
        return None
    mine = checkpoint.parts[world.rank :: world.size]
    return checkpoint if all(world.gather(world.together(lambda: all(map(checkpoint.is_intact, mine))))) else None


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    """Each stretch of the files is read by one rank, which hands it to the others.

    Were each rank to read its own slices, a store would get a tiny request for every tensor from every rank.
    """
    world = engine.world
    stored = world.on_first(checkpoint.tensors)
    slices = {name: (piece, buffer) for name, _, piece, buffer in _state(engine)}

    def stored_as(name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in stored or stored[name].shape != shape:
            raise GapsumError(f"{checkpoint.folder} belongs to another model: it has no {name} of {shape}.")
        return stored[name]

    groups = neighbours(world.together(lambda: {name: stored_as(name, p.shape) for name, (p, _) in slices.items()}))
    stretches = [joined(group) for group in groups]
    readers = _shared_out([stretch.size for stretch in stretches], world.size)
    mine = [stretch for stretch, reader in zip(stretches, readers, strict=True) if reader == world.rank]
    with contextlib.closing(read_flat(mine)) as arriving:
        for group, stretch, reader in zip(groups, stretches, readers, strict=True):
            read = world.together(lambda: next(arriving) if reader == world.rank else None)  # noqa: B023
            numbers = torch.empty(stretch.size, device=world.device) if read is None else torch.from_numpy(read)
            numbers = world.broadcast_(numbers.to(world.device), reader)
            for name, tensor in zip(group, numbers.split([t.size for t in group.values()]), strict=True):
                piece, buffer = slices[name]
                piece.of(buffer).copy_(tensor[piece.start : piece.start + piece.length])
    engine.publish_weights()


class _Part:
    """One rank's file. It notes a failure and goes on, because the other ranks still need this one's slices."""

    def __init__(self, path: str, shapes: dict[str, tuple[int, ...]]) -> None:
        self.failure: Exception | None = None
        self.crc = 0
        self._stack = contextlib.ExitStack()
        with self._noting_failure():
            self._file: IO[bytes] = self._stack.enter_context(storage.writing(path))
        self._write(header(shapes))

    def add(self, name: str, tensor: Tensor) -> None:
        tensor = tensor.detach().float()
        with self._noting_failure():
            if not all(math.isfinite(bound) for bound in tensor.aminmax()):
                raise DivergedError(
                    f"{name} is not finite, so this step is not saved. Earlier checkpoints are untouched; "
                    "continue with a lower --learning-rate."
                )
        self._write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def finish(self) -> None:
        self._stack.close()

    def abandon(self) -> None:
        with self._noting_failure():
            raise JobFailedError("Another rank's part has failed.")

    def _write(self, data: bytes | memoryview) -> None:
        if self.failure is None:
            with self._noting_failure():
                self._file.write(data)
                self.crc = zlib.crc32(data, self.crc)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            with self._stack:
                yield
                still_open = self._stack.pop_all()
            self._stack = still_open
        except (GapsumError, OSError) as error:
            self.failure = self.failure or error


@dataclass(frozen=True)
class _Pending:
    manifest: dict[str, Any]
    flushed: Future[None]
    protected: Collection[int]
    sound_step: SoundStep


class Saver:
    """Hands tensors to the operating system a few at a time, so no rank holds a copy of the model.

    Flushing or uploading them goes on beside training, and the manifest follows when all ranks are done.
    """

    def __init__(self, engine: Engine, folder: str, tokenizer_fingerprint: str, keep: int) -> None:
        self._engine, self._world, self._folder = engine, engine.world, folder
        self._fingerprint, self._keep = tokenizer_fingerprint, keep
        self._background = ThreadPoolExecutor(1)
        self._pending: _Pending | None = None

    @PULSE.steady(False)
    def save(self, step: int, state: dict[str, Any], protected: Collection[int], sound_step: SoundStep) -> None:
        """Start saving. The checkpoints of the `protected` steps and the sound one stay, however old."""
        self.settle()
        world = self._world
        world.on_first(lambda: checkpoint_folder.remove_checkpoint(self._folder, step))
        entries = list(_state(self._engine))
        writers = _shared_out([math.prod(piece.shape) for _, _, piece, _ in entries], world.size)
        turns = _turns([math.prod(piece.shape) for _, _, piece, _ in entries], writers)
        shapes = {entries[i][0]: entries[i][2].shape for turn in turns for i in turn if writers[i] == world.rank}
        file = f"part-{world.rank}.safetensors"
        part = (
            _Part(storage.join(checkpoint_folder.checkpoint_folder(self._folder, step), file), shapes)
            if shapes
            else None
        )
        for turn in turns:
            held = {}
            for name, partition, piece, buffer in map(entries.__getitem__, turn):
                tensor = partition.whole(piece, buffer, world) if partition else buffer
                if name in shapes:
                    held[name] = tensor
            while part and held:
                part.add(name := next(iter(held)), held.pop(name))
        try:
            world.raise_first(part.failure if part else None)
        except (GapsumError, OSError):
            if part:
                part.abandon()
            raise
        manifest = {
            **formats.CHECKPOINT.header,
            "step": step,
            "tokenizer_fingerprint": self._fingerprint,
            "state": state,
            "parts": dict(item for item in world.gather(part and (file, {"crc32": part.crc})) if item),
        }
        flushed = self._background.submit(part.finish if part else lambda: None)
        self._pending = _Pending(manifest, flushed, protected, sound_step)

    def go_back(self, sound_step: SoundStep) -> int | None:
        """Remove the checkpoints after the sound one. Returns the step to go on from. All ranks must call."""
        world, folder = self._world, self._folder
        saved = world.on_first(lambda: checkpoint_folder.finished_steps(folder))
        sound = sound_step(saved)
        if sound is not None and not intact(folder, sound, world):
            return saved[-1]  # A doubtful checkpoint is better than none.
        for step in reversed(saved):
            if sound is None or step > sound:
                world.on_first(functools.partial(checkpoint_folder.remove_checkpoint, folder, step))
        return sound

    @property
    def is_flushed(self) -> bool:
        """Whether a save is under way that waits for this rank no more."""
        return self._pending is not None and self._pending.flushed.done()

    @PULSE.steady(False)
    def settle(self) -> None:
        """Complete the save that is under way, if there is one. All ranks must call."""
        pending, world = self._pending, self._world
        if pending is None:
            return
        self._pending = None
        try:
            world.together(pending.flushed.result)
        except (GapsumError, OSError):
            if world.is_first:  # The other parts are of no use, and may be what fills the disk.
                with contextlib.suppress(GapsumError, OSError):
                    checkpoint_folder.remove_checkpoint(self._folder, pending.manifest["step"])
            raise
        world.on_first(lambda: self._commit(pending))

    def _commit(self, pending: _Pending) -> None:
        step = pending.manifest["step"]
        folder = checkpoint_folder.checkpoint_folder(self._folder, step)
        checkpoint_folder.write_manifest(folder, pending.manifest)
        saved = [finished for finished in checkpoint_folder.finished_steps(self._folder) if finished <= step]
        kept: list[int | None] = [*saved[-self._keep :]]
        if pending.sound_step([step]) is None:  # The loss has risen.
            kept.append(pending.sound_step(saved))
        for old in checkpoint_folder.begun_steps(self._folder):
            if old < step and old not in kept and old not in pending.protected:
                try:
                    checkpoint_folder.remove_checkpoint(self._folder, old)
                except (GapsumError, OSError) as error:
                    warn(f"The checkpoint of step {old:,} stays until the next save: {error}")


def _shared_out(sizes: list[int], ranks: int) -> list[int]:
    """For each size, the rank that writes or reads it: a few ranks, spread over the nodes, with about equal loads."""
    loads = dict.fromkeys(range(0, ranks, -(-ranks // _MOST_PARTS)), 0)
    chosen = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        chosen[index] = min(loads, key=loads.__getitem__)
        loads[chosen[index]] += sizes[index]
    return chosen


def _turns(sizes: list[int], writers: list[int]) -> list[list[int]]:
    """Groups of tensors, by their number, with a little for every writer. All ranks must help to put a tensor
    together, so were each written at once, the other writers would wait meanwhile."""
    written: collections.Counter[int] = collections.Counter()
    turns = collections.defaultdict(list)
    for index, (size, writer) in enumerate(zip(sizes, writers, strict=True)):
        written[writer] += size
        turns[written[writer] // _NUMBERS_IN_A_TURN].append(index)
    return [turns[turn] for turn in sorted(turns)]
