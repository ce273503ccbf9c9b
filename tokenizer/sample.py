"""A seeded sample of a corpus, spread evenly over its files and held under a byte cap."""

import heapq
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gapsum.records import CorpusFile, Rejected, read_documents
from gapsum.runtime.batching import batched
from gapsum.runtime.progress import Progress

# A corpus of up to this many stored bytes is read from end to end.
READ_WHOLE_BYTES = 4_000_000_000
# So is any file with more than this share of a larger corpus: were it sorted, its beginning would skew the sample.
_LARGE_FILE_SHARE = 1 / 20
# Of every other file, this many times its share of the sample is read.
_OVERSAMPLING = 2
_READERS = 8

_LONGEST_PASSAGE = 1000  # Characters. At 4 bytes each, that is within SentencePiece's limit for a line.
_SHORTEST_PASSAGE = 200  # Shorter documents are joined, or keeping track of them would take more memory than they do.
_MOST_LISTED = 10_000


@dataclass(frozen=True)
class Sample:
    passages: list[bytes]  # UTF-8, in random order.
    is_whole_corpus: bool
    rejected_count: int
    rejected: list[Rejected]  # At most _MOST_LISTED.


def sample_corpus(files: Sequence[CorpusFile], cap: int, seed: int, text_field: str | None = None) -> Sample:
    total = sum(file.size for file in files)
    whole: list[CorpusFile] = []
    partly: list[CorpusFile] = []
    for file in files:
        # Standard input has no size.
        read_whole = total <= READ_WHOLE_BYTES or file.size > total * _LARGE_FILE_SHARE or not file.size
        (whole if read_whole else partly).append(file)
    partly_cap = cap * sum(file.size for file in partly) // max(total, 1)
    rng = random.Random(seed)
    from_whole, from_partly = _Reservoir(cap - partly_cap, rng), _Reservoir(partly_cap, rng)
    reader = _Reader(text_field)

    with Progress("Sampling", len(files), "files") as progress:
        for file in whole:
            for passage in reader.passages(file):
                from_whole.offer(passage)
                if from_whole.offered % 1000 == 0:
                    progress.advance(0, f"{from_whole.offered_bytes / 1e6:,.0f} MB of text read")
            progress.advance()
        # A file whose share is less than a passage gives one with the matching probability.
        shares = [(file, _OVERSAMPLING * cap * file.size / total) for file in partly]
        wanted = [(file, share) for file, share in shares if share > rng.random() * _LONGEST_PASSAGE]
        progress.advance(len(shares) - len(wanted))
        with ThreadPoolExecutor(_READERS) as pool:  # Opening a remote file is mostly waiting.
            for start in range(0, len(wanted), _READERS):
                for passages in pool.map(lambda job: reader.beginning(*job), wanted[start : start + _READERS]):
                    for passage in passages:
                        from_partly.offer(passage)
                    progress.advance()

    passages = from_whole.kept() + from_partly.kept()
    is_whole_corpus = not partly and len(passages) == from_whole.offered
    rng.shuffle(passages)
    rejected = sorted(reader.rejected, key=lambda record: (record.file, record.line))
    return Sample(passages, is_whole_corpus, reader.rejected_count, rejected)


class _Reservoir:
    """Gives each passage a random key, and keeps those with the highest keys that fit under the cap."""

    def __init__(self, cap: int, rng: random.Random) -> None:
        self._room, self._rng = cap, rng
        self._heap: list[tuple[float, bytes]] = []
        self._highest_dropped = -1.0
        self.offered = self.offered_bytes = 0

    def offer(self, passage: bytes) -> None:
        self.offered += 1
        self.offered_bytes += len(passage)
        key = self._rng.random()
        if key > self._highest_dropped:
            heapq.heappush(self._heap, (key, passage))
            self._room -= len(passage)
            while self._room < 0:
                self._highest_dropped, dropped = heapq.heappop(self._heap)
                self._room += len(dropped)

    def kept(self) -> list[bytes]:
        return [passage for _, passage in self._heap]


class _Reader:
    """Reads files as passages, and notes their bad records."""

    def __init__(self, text_field: str | None) -> None:
        self._text_field = text_field
        self._lock = threading.Lock()
        self.rejected: list[Rejected] = []
        self.rejected_count = 0

    def passages(self, file: CorpusFile) -> Iterator[bytes]:
        return (passage.encode() for passage in divided(self._texts(file)))

    def beginning(self, file: CorpusFile, size: float) -> list[bytes]:
        return next(batched(self.passages(file), len, size), [])

    def _texts(self, file: CorpusFile) -> Iterator[str]:
        for document in read_documents(file.path, self._text_field):
            if isinstance(document, Rejected):
                with self._lock:
                    self.rejected_count += 1
                    if len(self.rejected) < _MOST_LISTED:
                        self.rejected.append(document)
            else:
                yield document.text


def divided(texts: Iterable[str]) -> Iterator[str]:
    """All the text, in passages without line breaks that are cut between words where there are any."""
    rest = ""
    for text in texts:
        text = f"{rest} {text}".replace("\n", " ").strip()
        start = 0
        while len(text) - start > _LONGEST_PASSAGE:
            end = text.rfind(" ", start + _SHORTEST_PASSAGE, start + _LONGEST_PASSAGE + 1)
            end = start + _LONGEST_PASSAGE if end < 0 else end
            yield text[start:end]
            start = end
        rest = text[start:]
        if len(rest) >= _SHORTEST_PASSAGE:
            yield rest
            rest = ""
    if rest:
        yield rest
