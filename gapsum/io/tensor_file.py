"""Writes and reads safetensors files of fp32 tensors piece by piece, on any store.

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
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.pulse import PULSE

_FP32_BYTES = 4
# A file begins with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
# One connection to a store is slow, so several pieces are under way at a time: 128 MB at most.
_PIECE_BYTES = 16 << 20
_PIECES_AHEAD = 8


@dataclass(frozen=True)
class StoredTensor:
    """The place of a tensor in a file."""

    path: str
    # The position of the tensor's first byte in the file.
    offset: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        """The position in the file after the tensor's last byte."""
        return self.offset + self.size * _FP32_BYTES


def group_adjacent(tensors: Mapping[str, StoredTensor]) -> list[dict[str, StoredTensor]]:
    """Return groups of tensors that are adjacent in a file. A group fits in one request, or is one large tensor."""
    groups: list[dict[str, StoredTensor]] = []
    path, start, end = "", 0, 0  # The file and the bytes that the last group covers.
    in_stored_order = sorted(tensors, key=lambda name: (tensors[name].path, tensors[name].offset, tensors[name].end))
    for name in in_stored_order:
        tensor = tensors[name]
        follows_group = tensor.path == path and tensor.offset == end
        if not follows_group or tensor.end - start > _PIECE_BYTES:
            groups.append({})
            path, start = tensor.path, tensor.offset
        groups[-1][name] = tensor
        end = tensor.end
    return groups


def join_adjacent(group: Mapping[str, StoredTensor]) -> StoredTensor:
    """Return a group of adjacent tensors as one flat tensor."""
    first = next(iter(group.values()))
    return StoredTensor(first.path, first.offset, (sum(tensor.size for tensor in group.values()),))


def read_flat(tensors: Sequence[StoredTensor]) -> Generator[NDArray[np.float32], None, None]:
    """Yield each tensor as a flat array, while the following ones are fetched in the background."""
    pieces = _read_pieces((tensor.path, tensor.offset, tensor.end) for tensor in tensors)
    for tensor in tensors:
        numbers = np.empty(tensor.size, np.float32)
        filled = 0
        while filled < tensor.size:
            piece = np.frombuffer(next(pieces), np.float32)
            numbers[filled : filled + len(piece)] = piece
            filled += len(piece)
        yield numbers


def encode_header(shapes: Mapping[str, Sequence[int]]) -> bytes:
    """Return the beginning of a file with these tensors, whose bytes must follow in the same order."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * _FP32_BYTES
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)  # The tensors begin at a multiple of 8 bytes.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def stored_tensors(path: str) -> dict[str, StoredTensor]:
    """Return where each tensor of a file lies, by its name. Only the header is read."""
    data_start = _read_data_start(path)
    tensors = {}
    for name, entry in _read_header_entries(path, data_start).items():
        begin, _ = entry["data_offsets"]
        tensors[name] = StoredTensor(path, data_start + begin, tuple(entry["shape"]))
    return tensors


def is_complete_file(path: str) -> bool:
    """Return whether the file exists, and is as long as its header says. Its tensors may be of any type."""
    if not storage.exists(path):
        return False
    file_size = storage.size(path)
    data_start = _read_data_start(path)
    if data_start > file_size:
        return False
    try:
        entries = _read_header_entries(path, data_start)
        data_bytes = max(entry["data_offsets"][1] for entry in entries.values())
    except (KeyError, ValueError):
        return False
    return file_size == data_start + data_bytes


def _read_data_start(path: str) -> int:
    """Return the position in a file at which its header ends and its tensors begin."""
    return _LENGTH_BYTES + int.from_bytes(storage.read_bytes(path, 0, _LENGTH_BYTES), "little")


def _read_header_entries(path: str, data_start: int) -> dict[str, Any]:
    """Return the header's entry for each tensor."""
    entries = json.loads(storage.read_bytes(path, _LENGTH_BYTES, data_start))
    entries.pop("__metadata__", None)
    return entries


def copy_tensors(tensors: Mapping[str, StoredTensor], path: str) -> None:
    """Write the tensors to a new file in the given order. They are read in their stored order, in fewer requests."""
    header_bytes = encode_header({name: tensor.shape for name, tensor in tensors.items()})
    offsets = {}
    offset = len(header_bytes)
    for name, tensor in tensors.items():
        offsets[name] = offset
        offset += tensor.size * _FP32_BYTES
    groups = group_adjacent(tensors)
    with storage.writing(path) as file:
        file.write(header_bytes)
        for group, numbers in zip(groups, read_flat([join_adjacent(group) for group in groups]), strict=True):
            for name, tensor in group.items():
                file.seek(offsets[name])
                file.write(numbers[: tensor.size].data)
                numbers = numbers[tensor.size :]


def checksum(path: str) -> int:
    """Return the CRC-32 of any file."""
    crc = 0
    for piece in _read_pieces([(path, 0, storage.size(path))]):
        crc = zlib.crc32(piece, crc)
    return crc


def _read_pieces(ranges: Iterable[tuple[str, int, int]]) -> Iterator[bytes]:
    """Yield the bytes of each range (path, start, end) in pieces and in order, and read several pieces ahead."""
    readers = ThreadPoolExecutor(_PIECES_AHEAD)
    # This is lazy: a request is sent only when it is taken from the generator.
    requests = (
        readers.submit(_read_piece, path, piece_start, min(piece_start + _PIECE_BYTES, end))
        for path, start, end in ranges
        for piece_start in range(start, end, _PIECE_BYTES)
    )
    try:
        pending: collections.deque[Future[bytes]] = collections.deque(itertools.islice(requests, _PIECES_AHEAD))
        while pending:
            yield pending.popleft().result()
            PULSE.beat()
            pending.extend(itertools.islice(requests, 1))
    finally:
        readers.shutdown(wait=False, cancel_futures=True)


def _read_piece(path: str, start: int, end: int) -> bytes:
    piece = storage.read_bytes(path, start, end)
    if len(piece) != end - start:
        raise JobFailedError(f"{path} was cut off while it was being read. Run the command again.")
    return piece
