"""safetensors files of fp32 tensors, written and read piece by piece, on any store.

The safetensors library needs all tensors in memory to write, and a local file to read.
"""

import collections
import itertools
import json
import math
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.pulse import PULSE

_BYTES_EACH = 4
# One connection to a store is slow, so several pieces are under way at a time: 128 MB at most.
_PIECE_BYTES = 16 << 20
_PIECES_AHEAD = 8


@dataclass(frozen=True)
class StoredTensor:
    path: str
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.size * _BYTES_EACH


def neighbours(tensors: Mapping[str, StoredTensor]) -> list[dict[str, StoredTensor]]:
    """Groups of tensors that follow each other in a file. Each is one large tensor, or fits in one request."""
    groups: list[dict[str, StoredTensor]] = []
    path, start, end = "", 0, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].path, item[1].offset, item[1].end)):
        if (tensor.path, tensor.offset) != (path, end) or tensor.end - start > _PIECE_BYTES:
            groups.append({})
            path, start = tensor.path, tensor.offset
        groups[-1][name], end = tensor, tensor.end
    return groups


def joined(group: Mapping[str, StoredTensor]) -> StoredTensor:
    """Neighbours as one flat tensor."""
    first = next(iter(group.values()))
    return StoredTensor(first.path, first.offset, (sum(tensor.size for tensor in group.values()),))


def read_flat(tensors: Sequence[StoredTensor]) -> Generator[NDArray[np.float32], None, None]:
    """Each tensor's numbers in turn, while those of the next are fetched."""
    pieces = _pieces((tensor.path, tensor.offset, tensor.end) for tensor in tensors)
    for tensor in tensors:
        numbers, filled = np.empty(tensor.size, np.float32), 0
        while filled < tensor.size:
            piece = np.frombuffer(next(pieces), np.float32)
            numbers[filled : filled + len(piece)] = piece
            filled += len(piece)
        yield numbers


def header(shapes: Mapping[str, Sequence[int]]) -> bytes:
    """What comes before the tensors' bytes, which must follow in this order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * _BYTES_EACH
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def stored_tensors(path: str) -> dict[str, StoredTensor]:
    start = 8 + int.from_bytes(storage.read_bytes(path, 0, 8), "little")
    entries = json.loads(storage.read_bytes(path, 8, start))
    entries.pop("__metadata__", None)
    return {name: StoredTensor(path, start + e["data_offsets"][0], tuple(e["shape"])) for name, e in entries.items()}


def is_whole(path: str) -> bool:
    """Whether the file is there, and as long as its header says. Its tensors may be of any type."""
    if not storage.exists(path):
        return False
    size, start = storage.size(path), 8 + int.from_bytes(storage.read_bytes(path, 0, 8), "little")
    try:
        entries = json.loads(storage.read_bytes(path, 8, start) if start <= size else b"")
        entries.pop("__metadata__", None)
        return bool(size == start + max(entry["data_offsets"][1] for entry in entries.values()))
    except (KeyError, ValueError):
        return False


def copy_tensors(tensors: Mapping[str, StoredTensor], path: str) -> None:
    """Written in the given order, and read in the stored one, which takes fewer requests."""
    start = header({name: tensor.shape for name, tensor in tensors.items()})
    sizes = (tensor.size * _BYTES_EACH for tensor in tensors.values())
    offsets = dict(zip(tensors, itertools.accumulate(sizes, initial=len(start)), strict=False))
    groups = neighbours(tensors)
    with storage.writing(path) as file:
        file.write(start)
        for group, numbers in zip(groups, read_flat([joined(group) for group in groups]), strict=True):
            for name, tensor in group.items():
                file.seek(offsets[name])
                file.write(numbers[: tensor.size].data)
                numbers = numbers[tensor.size :]


def checksum(path: str) -> int:
    crc = 0
    for piece in _pieces([(path, 0, storage.size(path))]):
        crc = zlib.crc32(piece, crc)
    return crc


def _pieces(ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
    """The bytes of each (path, start, end), in order."""
    readers = ThreadPoolExecutor(_PIECES_AHEAD)
    begun = (
        readers.submit(_read_piece, path, at, min(at + _PIECE_BYTES, end))
        for path, start, end in ranges
        for at in range(start, end, _PIECE_BYTES)
    )
    try:
        queue: collections.deque[Future[bytes]] = collections.deque(itertools.islice(begun, _PIECES_AHEAD))
        while queue:
            yield queue.popleft().result()
            PULSE.beat()
            queue.extend(itertools.islice(begun, 1))
    finally:
        readers.shutdown(wait=False, cancel_futures=True)


def _read_piece(path: str, start: int, end: int) -> bytes:
    piece = storage.read_bytes(path, start, end)
    if len(piece) != end - start:
        raise JobFailedError(f"{path} was cut off while it was being read. Run the command again.")
    return piece
