"""Draws a seeded sample of a corpus, spread evenly over its files and held under a limit in bytes."""

import heapq
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gapsum.records import UTF_8, CorpusFile, Rejected, read_documents
from gapsum.runtime.batching import batches_of_at_least
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress, warn

# A corpus of up to this many stored bytes is read from end to end.
READ_WHOLE_BYTES = 4_000_000_000
# So is any file with more than this share of a larger corpus: were it sorted, its beginning would skew the sample.
_LARGE_FILE_SHARE = 1 / 20
# Of every other file, this many times its share of the sample is read.
_OVERSAMPLING = 2
_READER_THREADS = 8
# A sample of whole documents is small, and opens only about this many of the files that are read in part.
_FILES_FOR_DOCUMENTS = 32

# At 4 bytes a character, this is within SentencePiece's limit for a line.
_MAX_PASSAGE_CHARACTERS = 1000
# Shorter documents are joined, or keeping track of them would take more memory than their text does.
_MIN_PASSAGE_CHARACTERS = 200
_MAX_REJECTED_LISTED = 10_000


@dataclass(frozen=True)
class Sample:
    """A sample has its passages, which may be whole documents, and the bad records that were met while reading."""

    passages: list[bytes]  # In UTF-8 and in random order.
    is_whole_corpus: bool
    rejected_count: int
    rejected: list[Rejected]  # At most _MAX_REJECTED_LISTED of them.

    def texts(self) -> list[str]:
        """Return the passages as strings."""
        return [passage.decode() for passage in self.passages]


def sample_corpus(
    files: Sequence[CorpusFile], max_bytes: int, seed: int, text_field: str | None = None, encoding: str = UTF_8
) -> Sample:
    """Return up to `max_bytes` of passages. Of the small files of a very large corpus, only the beginnings are read."""
    return _sample(files, max_bytes, seed, _PassageReader(text_field, encoding, cut_into_passages))


def sample_documents(
    files: Sequence[CorpusFile], max_bytes: int, seed: int, text_field: str | None = None, encoding: str = UTF_8
) -> Sample:
    """Return up to `max_bytes` of whole documents that are not blank, drawn in the same way. Raise if there is none."""
    reader = _PassageReader(text_field, encoding, lambda texts: filter(str.strip, texts))
    sample = _sample(files, max_bytes, seed, reader, min_share=_OVERSAMPLING * max_bytes / _FILES_FOR_DOCUMENTS)
    if not sample.passages and sample.is_whole_corpus:
        raise GapsumError("The corpus has no text. If the text is in another column, name it with --text-field.")
    if not sample.passages:
        raise GapsumError(f"The first document that was drawn has over {max_bytes:,} bytes. Raise --sample-mb.")
    return sample


def _sample(
    files: Sequence[CorpusFile], max_bytes: int, seed: int, reader: "_PassageReader", min_share: float = 0
) -> Sample:
    """Draw the reader's passages, and warn of bad records. A file that is opened gives at least `min_share` bytes."""
    total_bytes = sum(file.size for file in files)
    read_whole: list[CorpusFile] = []
    read_partly: list[CorpusFile] = []
    for file in files:
        if file.is_unsorted and total_bytes > max_bytes:
            read_partly.append(file)
        # Standard input has no size.
        elif total_bytes <= READ_WHOLE_BYTES or file.size > total_bytes * _LARGE_FILE_SHARE or not file.size:
            read_whole.append(file)
        else:
            read_partly.append(file)
    bytes_from_beginnings = max_bytes * sum(file.size for file in read_partly) // max(total_bytes, 1)
    rng = random.Random(seed)
    from_whole_files = _Reservoir(max_bytes - bytes_from_beginnings, rng)
    from_beginnings = _Reservoir(bytes_from_beginnings, rng)

    with Progress("Sampling", len(files), "files") as progress:
        for file in read_whole:
            for passage in reader.passages(file):
                from_whole_files.offer(passage)
                if from_whole_files.offered % 1000 == 0:
                    progress.advance(0, f"{from_whole_files.offered_bytes / 1e6:,.0f} MB of text read")
            progress.advance()
        # A file whose share is less than a passage, or than `min_share`, gives that with the matching probability.
        least = max(min_share, _MAX_PASSAGE_CHARACTERS)
        shares = [(file, _OVERSAMPLING * max_bytes * file.size / total_bytes) for file in read_partly]
        drawn_shares = [(file, max(share, min_share)) for file, share in shares if share > rng.random() * least]
        progress.advance(len(shares) - len(drawn_shares))
        for passages in reader.beginnings(drawn_shares):
            for passage in passages:
                from_beginnings.offer(passage)
            progress.advance()

    passages = from_whole_files.kept() + from_beginnings.kept()
    is_whole_corpus = not read_partly and len(passages) == from_whole_files.offered
    rng.shuffle(passages)
    rejected = sorted(reader.rejected, key=lambda record: (record.file, record.line))
    if rejected:
        first = rejected[0]
        warn(f"Skipped {reader.rejected_count:,} bad record(s), such as {first.file} line {first.line}: {first.reason}")
    return Sample(passages, is_whole_corpus, reader.rejected_count, rejected)


class _Reservoir:
    """Gives each passage a random key, and keeps those with the highest keys that fit into `max_bytes`."""

    def __init__(self, max_bytes: int, rng: random.Random) -> None:
        self._free_bytes = max_bytes
        self._rng = rng
        self._heap: list[tuple[float, bytes]] = []
        self._highest_dropped = -1.0
        self.offered = self.offered_bytes = 0

    def offer(self, passage: bytes) -> None:
        """Keep the passage if its key is high enough, and drop others until it fits."""
        self.offered += 1
        self.offered_bytes += len(passage)
        key = self._rng.random()
        if key > self._highest_dropped:
            heapq.heappush(self._heap, (key, passage))
            self._free_bytes -= len(passage)
            while self._free_bytes < 0:
                self._highest_dropped, dropped = heapq.heappop(self._heap)
                self._free_bytes += len(dropped)

    def kept(self) -> list[bytes]:
        """Return the passages that are in the reservoir."""
        return [passage for _, passage in self._heap]


class _PassageReader:
    """Reads files as the passages that `cut` makes of their documents, and notes their bad records."""

    def __init__(self, text_field: str | None, encoding: str, cut: Callable[[Iterable[str]], Iterable[str]]) -> None:
        self._cut = cut
        self._text_field = text_field
        self._encoding = encoding
        self._lock = threading.Lock()
        self.rejected: list[Rejected] = []
        self.rejected_count = 0

    def passages(self, file: CorpusFile) -> Iterator[bytes]:
        """Return all passages of a file, in UTF-8."""
        return (passage.encode() for passage in self._cut(self._texts(file)))

    def beginnings(self, shares: Sequence[tuple[CorpusFile, float]]) -> Iterator[list[bytes]]:
        """Yield, for each file and number of bytes in turn, the file's first passages up to that size."""
        with ThreadPoolExecutor(_READER_THREADS) as pool:  # Opening a remote file is mostly waiting.
            for start in range(0, len(shares), _READER_THREADS):
                files, sizes = zip(*shares[start : start + _READER_THREADS], strict=True)
                yield from pool.map(self._beginning, files, sizes)

    def _beginning(self, file: CorpusFile, size: float) -> list[bytes]:
        return next(batches_of_at_least(self.passages(file), len, size), [])

    def _texts(self, file: CorpusFile) -> Iterator[str]:
        for document in read_documents(file.path, self._text_field, encoding=self._encoding):
            if isinstance(document, Rejected):
                with self._lock:
                    self.rejected_count += 1
                    if len(self.rejected) < _MAX_REJECTED_LISTED:
                        self.rejected.append(document)
            else:
                yield document.text


def cut_into_passages(texts: Iterable[str]) -> Iterator[str]:
    """Yield all the text in passages without line breaks that are cut between words where there are any."""
    rest = ""
    for text in texts:
        text = f"{rest} {text}".replace("\n", " ").strip()
        start = 0
        while len(text) - start > _MAX_PASSAGE_CHARACTERS:
            end = text.rfind(" ", start + _MIN_PASSAGE_CHARACTERS, start + _MAX_PASSAGE_CHARACTERS + 1)
            if end < 0:
                end = start + _MAX_PASSAGE_CHARACTERS
            yield text[start:end]
            start = end
        rest = text[start:]
        if len(rest) >= _MIN_PASSAGE_CHARACTERS:
            yield rest
            rest = ""
    if rest:
        yield rest
