"""Reads examples from a finished shard folder by their number, fetching only their bytes."""

import functools
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gapsum.io import storage
from gapsum.records.compression import open_stored
from gapsum.runtime.errors import GapsumError
from pretrain.gaps.example import CUSTOM, Example
from pretrain.shards.balance import LENGTH_LIMITS, expected_lengths
from pretrain.shards.manifest import SPLITS, TOKENIZER_FOLDER, Split, read_manifest
from pretrain.shards.member import MEMBER_EXTENSION, Member, decode_example
from pretrain.shards.tar import INDEX_ENTRY, index_file, tar_file

if TYPE_CHECKING:
    from webdataset import WebDataset

# Indexes are fetched in pages of 2 kB, 16 MB in all. In a large corpus hardly a page is met twice, so one must be
# small beside the few examples that it is read for.
_PAGE_ENTRIES = 128
_CACHED_PAGES = 8192


class _Tars:
    """What reading needs to know of a split's tars."""

    def __init__(self, columns: Mapping[str, list[Any]]) -> None:
        # A copy in one block, so that the memory of the parsed manifest can be given back.
        self.names = np.array(columns["name"], np.bytes_)
        self.sizes = np.array(columns["tar_bytes"], np.int64)
        self.starts = np.cumsum([0, *columns["examples"]], dtype=np.int64)
        self.mean_lengths = np.array(columns["mean_lengths"], np.int32).reshape(-1, len(LENGTH_LIMITS))


class ShardFolder:
    """The output of `gapsum shard`, on a local disk or an fsspec store. Threads may share one."""

    def __init__(self, path: str) -> None:
        self.path = storage.absolute(str(path))
        manifest = read_manifest(self.path)
        self.tokenizer_folder = storage.join(self.path, TOKENIZER_FOLDER)
        self.tokenizer_fingerprint: str = manifest["tokenizer"]["fingerprint"]
        self.fingerprint: str = manifest["fingerprint"]
        self.strategies: tuple[str, ...] = tuple(manifest["settings"]["strategies"])
        if manifest["settings"]["scorer"]:
            self.strategies += (CUSTOM,)
        self.window: int = manifest["settings"]["window"]
        self.language: str = manifest["settings"]["language"]
        # By split: tars, documents, examples, sentences, tokens, text_bytes and tar_bytes.
        self.counts: dict[Split, dict[str, int]] = manifest["counts"]
        self._tars = {split: _Tars(manifest["tars"][split]) for split in SPLITS}
        self._index_page = functools.lru_cache(_CACHED_PAGES)(self._read_index_page)

    def count(self, split: Split) -> int:
        """The number of examples."""
        return int(self._tars[split].starts[-1])

    def read(self, split: Split, start: int, count: int) -> list[Example]:
        """The examples numbered `start` to `start + count - 1` in the split."""
        return [member.decoded() for member in self._members(split, start, count)]

    def _members(self, split: Split, start: int, count: int) -> list[Member]:
        """Gives the examples of `read`, checked but not yet decoded."""
        tars, end = self._tars[split], start + count
        if not 0 <= start <= end <= self.count(split):
            raise IndexError(f"{self.path} has {self.count(split)} {split} examples; {start} to {end} were asked for")
        members: list[Member] = []
        while start < end:
            tar = int(tars.starts.searchsorted(start, side="right")) - 1
            first, stop = int(tars.starts[tar]), min(int(tars.starts[tar + 1]), end)
            members += self._read_from_tar(split, tar, start - first, stop - first)
            start = stop
        return members

    def webdataset(self, split: Split = "train", **options: Any) -> "WebDataset":
        """The split as a `webdataset.WebDataset`, whose samples have their `Example` under "example".

        `options` go to its constructor, such as `shardshuffle` and `nodesplitter`. Without any, the order is `read`'s.
        """
        import webdataset  # It imports torch.
        from webdataset.cache import FileCache, StreamingOpen

        tars = self._tars[split]
        sizes = {self._tar_path(name.decode()): int(size) for name, size in zip(tars.names, tars.sizes, strict=True)}
        dataset = webdataset.WebDataset(list(sizes), **{"shardshuffle": False, "empty_check": False} | options)
        opener = functools.partial(_opened, sizes)
        dataset.pipeline = [opener if isinstance(it, StreamingOpen | FileCache) else it for it in dataset.pipeline]
        return dataset.map_dict(**{MEMBER_EXTENSION: decode_example})

    def _expected_lengths(self, numbers: ArrayLike, limit: int) -> NDArray[np.int64]:
        """For each of these training examples the mean length in its tar, of examples cut to `limit` tokens."""
        tars = self._tars["train"]
        return expected_lengths(tars.mean_lengths[tars.starts.searchsorted(numbers, side="right") - 1], limit)

    def _tar_path(self, name: str) -> str:
        return storage.join(self.path, tar_file(name))

    def _read_from_tar(self, split: Split, tar: int, start: int, stop: int) -> list[Member]:
        entries: list[tuple[int, int, int]] = []
        for page in range(start // _PAGE_ENTRIES, (stop - 1) // _PAGE_ENTRIES + 1):
            before = page * _PAGE_ENTRIES
            entries += self._index_page(split, tar, page)[max(start - before, 0) : stop - before].tolist()
        name = self._tars[split].names[tar].decode()
        low, high = entries[0][0], entries[-1][0] + entries[-1][1]
        if not 0 < low < high <= self._tars[split].sizes[tar]:
            raise _damaged(self._tar_path(name), "its index points outside it")
        data = memoryview(self._fetch(name, tar_file(name), low, high))
        members = []
        for number, (offset, length, crc) in enumerate(entries, start):
            member = data[offset - low : offset - low + length]
            if not 0 < len(member) == length or zlib.crc32(member) != crc:
                raise _damaged(self._tar_path(name), f"example {number} does not have the checksum in the index")
            members.append(Member(member))
        return members

    def _read_index_page(self, split: Split, tar: int, page: int) -> NDArray[np.void]:
        tars = self._tars[split]
        name, start = tars.names[tar].decode(), page * _PAGE_ENTRIES
        stop = min(start + _PAGE_ENTRIES, int(tars.starts[tar + 1] - tars.starts[tar]))
        data = self._fetch(name, index_file(name), start * INDEX_ENTRY.itemsize, stop * INDEX_ENTRY.itemsize)
        return np.frombuffer(data, INDEX_ENTRY)

    def _fetch(self, name: str, file: str, start: int, end: int) -> bytes:
        try:
            data = storage.read_bytes(storage.join(self.path, file), start, end)
        except GapsumError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise _damaged(self._tar_path(name), f"{file} is missing") from error
            raise
        if len(data) != end - start:
            raise _damaged(self._tar_path(name), f"{file} is cut off")
        return data


def _opened(sizes: Mapping[str, int], shards: Iterable[Mapping[str, str]]) -> Iterator[dict[str, Any]]:
    """In place of webdataset's opener, which knows no fsspec stores, and takes a tar cut at a header for whole."""
    for path in (shard["url"] for shard in shards):
        if (size := storage.size(path)) != sizes[path]:
            raise _damaged(path, f"it has {size:,} bytes, not {sizes[path]:,}")
        with open_stored(path) as stream:
            yield {"url": path, "stream": stream}


def _damaged(tar: str, reason: str) -> GapsumError:
    return GapsumError(
        f"{tar} is damaged: {reason}. Run `gapsum verify {tar.rpartition('/')[0]}`, "
        "then the `gapsum shard` command again to rebuild what is damaged."
    )
