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

# Indexes are fetched in pages of 2 kB, 16 MB in all. In a large corpus hardly a page is met twice, so a page must be
# small beside the few examples that it is read for.
_PAGE_ENTRIES = 128
_CACHED_PAGES = 8192


class _SplitTars:
    """Holds what reading needs to know of one split's tars."""

    def __init__(self, columns: Mapping[str, list[Any]]) -> None:
        # The arrays are compact copies, so that the memory of the parsed manifest can be freed.
        self.names = np.array(columns["name"], np.bytes_)
        self.sizes = np.array(columns["tar_bytes"], np.int64)
        self.starts = np.cumsum([0, *columns["examples"]], dtype=np.int64)
        self.mean_lengths = np.array(columns["mean_lengths"], np.int32).reshape(-1, len(LENGTH_LIMITS))


class ShardFolder:
    """Reads the output of `gapsum shard`, on a local disk or an fsspec store. Threads may share one."""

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
        # Each split has its counts of tars, documents, examples, sentences, tokens, text_bytes and tar_bytes.
        self.counts: dict[Split, dict[str, int]] = manifest["counts"]
        self._tars = {split: _SplitTars(manifest["tars"][split]) for split in SPLITS}
        self._index_page = functools.lru_cache(_CACHED_PAGES)(self._read_index_page)

    def count(self, split: Split) -> int:
        """Return the number of examples in the split."""
        return int(self._tars[split].starts[-1])

    def read(self, split: Split, start: int, count: int) -> list[Example]:
        """Return the examples numbered `start` to `start + count - 1` in the split."""
        return [member.decode() for member in self._members(split, start, count)]

    def _members(self, split: Split, start: int, count: int) -> list[Member]:
        """Return the same examples as `read`, with their checksums verified but not yet decoded."""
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
        """Return the split as a `webdataset.WebDataset`, whose samples have their `Example` under "example".

        `options` go to its constructor, such as `shardshuffle` and `nodesplitter`. Without any, the order is `read`'s.
        """
        import webdataset  # It imports torch.
        from webdataset.cache import FileCache, StreamingOpen

        tars = self._tars[split]
        sizes = {self._tar_path(name.decode()): int(size) for name, size in zip(tars.names, tars.sizes, strict=True)}
        dataset = webdataset.WebDataset(list(sizes), **{"shardshuffle": False, "empty_check": False} | options)
        opener = functools.partial(_open_tars, sizes)
        dataset.pipeline = [
            opener if isinstance(stage, StreamingOpen | FileCache) else stage for stage in dataset.pipeline
        ]
        return dataset.map_dict(**{MEMBER_EXTENSION: decode_example})

    def _expected_lengths(self, numbers: ArrayLike, limit: int) -> NDArray[np.int64]:
        """Return for each of these training examples the mean length in its tar, with lengths cut to `limit`."""
        tars = self._tars["train"]
        tar_of_example = tars.starts.searchsorted(numbers, side="right") - 1
        return expected_lengths(tars.mean_lengths[tar_of_example], limit)

    def _tar_path(self, name: str) -> str:
        return storage.join(self.path, tar_file(name))

    def _read_from_tar(self, split: Split, tar: int, start: int, stop: int) -> list[Member]:
        """Return a tar's members from `start` up to `stop`, which one read fetches, and verify their checksums."""
        entries: list[tuple[int, int, int]] = []
        for page in range(start // _PAGE_ENTRIES, (stop - 1) // _PAGE_ENTRIES + 1):
            page_start = page * _PAGE_ENTRIES
            entries += self._index_page(split, tar, page)[max(start - page_start, 0) : stop - page_start].tolist()
        name = self._tars[split].names[tar].decode()
        start_byte, _, _ = entries[0]
        last_offset, last_length, _ = entries[-1]
        end_byte = last_offset + last_length
        if not 0 < start_byte < end_byte <= self._tars[split].sizes[tar]:
            raise _damaged_error(self._tar_path(name), "its index points outside it")
        data = memoryview(self._read_range(name, tar_file(name), start_byte, end_byte))
        members = []
        for number, (offset, length, crc) in enumerate(entries, start):
            member = data[offset - start_byte : offset - start_byte + length]
            if not 0 < len(member) == length or zlib.crc32(member) != crc:
                raise _damaged_error(self._tar_path(name), f"example {number} does not have the checksum in the index")
            members.append(Member(member))
        return members

    def _read_index_page(self, split: Split, tar: int, page: int) -> NDArray[np.void]:
        """Return one page of a tar's index."""
        tars = self._tars[split]
        name, start = tars.names[tar].decode(), page * _PAGE_ENTRIES
        stop = min(start + _PAGE_ENTRIES, int(tars.starts[tar + 1] - tars.starts[tar]))
        data = self._read_range(name, index_file(name), start * INDEX_ENTRY.itemsize, stop * INDEX_ENTRY.itemsize)
        return np.frombuffer(data, INDEX_ENTRY)

    def _read_range(self, name: str, file: str, start: int, end: int) -> bytes:
        """Return a range of bytes of the tar `name` or of its index, and raise if the file is missing or cut off."""
        try:
            data = storage.read_bytes(storage.join(self.path, file), start, end)
        except GapsumError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise _damaged_error(self._tar_path(name), f"{file} is missing") from error
            raise
        if len(data) != end - start:
            raise _damaged_error(self._tar_path(name), f"{file} is cut off")
        return data


def _open_tars(sizes: Mapping[str, int], shards: Iterable[Mapping[str, str]]) -> Iterator[dict[str, Any]]:
    """Open each tar for webdataset, after checking its size.

    The opener of webdataset knows no fsspec stores, and takes a tar that is cut off at a header for a whole one.
    """
    for path in (shard["url"] for shard in shards):
        size = storage.size(path)
        if size != sizes[path]:
            raise _damaged_error(path, f"it has {size:,} bytes, not {sizes[path]:,}")
        with open_stored(path) as stream:
            yield {"url": path, "stream": stream}


def _damaged_error(tar: str, reason: str) -> GapsumError:
    return GapsumError(
        f"{tar} is damaged: {reason}. Run `gapsum verify {tar.rpartition('/')[0]}`, "
        "then the `gapsum shard` command again to rebuild what is damaged."
    )
