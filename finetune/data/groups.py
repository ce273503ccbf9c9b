"""Finds the rows that must stay on one side of a split: copies, near copies and the messages of a thread."""

import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from finetune.data.rows import Labelled
from gapsum.records import topic_of
from gapsum.runtime.progress import Progress
from gapsum.text.sketches import BANDS, duplicate_keys, word_hashes
from gapsum.text.words import words

# What `topic_of` leaves, since it may be the sender's: any short word before a colon, and tags such as "[list]".
_SUBJECT_MARKS = re.compile(r"^(?:\s*(?:\[[^\]]*\]|[^\W\d]{1,6}(?:\[\d+\]|\(\d+\))? ?[:：]))+(?=\W*\w)|\(fwd\)\s*$")
# Near copies have this Jaccard similarity of the word pairs in their first characters.
_NEAR_SIMILARITY, _COMPARED_CHARACTERS = 0.7, 10_000
# A shorter document, such as "Thanks!", recurs by chance.
_LEAST_DISTINCTIVE_WORDS = 5
# A group of up to this many rows is always taken for a real thread, unless it is nearly the whole set.
_LONG_THREAD, _NEARLY_ALL = 100, 0.8


class Link(NamedTuple):
    """Rows that have something in common. A firm link joins exact copies, and is never broken."""

    rows: list[int]
    is_firm: bool


class Groups:
    """The group of each row, as the lowest row number in it. Rows that a chain of links joins are one group."""

    def __init__(self, count: int, links: Sequence[Link] = ()) -> None:
        self._count, self._links = count, links

    @classmethod
    def of(cls, rows: Sequence[Labelled]) -> "Groups":
        """Link rows by their documents, their summaries and their subjects."""
        copy_keys = np.empty(len(rows), np.uint64)
        bands = np.empty((len(rows), 1 + BANDS), np.uint64)
        summaries, topics, subjects = np.empty((3, len(rows)), np.uint64)
        has_replies = False
        with Progress("Finding copies and threads", len(rows), "rows") as progress:
            for number, row in enumerate(rows):
                document = _words(row.document)
                is_distinctive = len(document) >= _LEAST_DISTINCTIVE_WORDS
                copy_keys[number] = _key(document if is_distinctive else [*document, "\0", *_words(row.references[0])])
                opening = document if len(row.document) <= _COMPARED_CHARACTERS else _opening(row)
                bands[number] = duplicate_keys(word_hashes(opening), gram_words=2)
                bands[number, 0] = _key(document)  # Short documents that differ only in their spaces are candidates.
                summaries[number] = _key(_words(row.references[0]))
                topics[number] = _topic_key(row.references[0])
                subjects[number] = _topic_key(row.subject or row.references[0])
                has_replies = has_replies or topic_of(row.subject) != row.subject
                progress.advance()
        loose = _near_copies(rows, bands) + _sharing(summaries) + _sharing(topics)
        if has_replies:  # Otherwise a column of that name may hold categories, such as "Physics".
            loose += _sharing(subjects)
        firm = [Link(members, True) for members in _sharing(copy_keys)]
        return cls(len(rows), firm + [Link(members, False) for members in sorted(loose, key=len)])

    def whole(self) -> np.ndarray:
        """Follow every link."""
        return self._joined(self._count)

    def limited(self, share: int) -> np.ndarray:
        """Leave out the links that make a group giant: a stock subject such as "Hello", or a form letter's text."""
        return self._joined(min(max(share // 2, _LONG_THREAD), self._count // 2))

    def is_giant(self, sizes: np.ndarray, share: int) -> np.ndarray:
        """Tell which of these group sizes would swamp a split or fold of `share` rows."""
        return sizes > max(share, min(_LONG_THREAD, _NEARLY_ALL * self._count))

    def _joined(self, most_rows: int) -> np.ndarray:
        """Links that join few rows are the better evidence, so they come first."""
        groups = np.arange(self._count)
        members: dict[int, list[int]] = {}
        for link in self._links:
            parts = {group: members.get(group, [group]) for group in groups[link.rows].tolist()}
            if link.is_firm or sum(map(len, parts.values())) <= most_rows:
                largest = max(parts, key=lambda group: len(parts[group]))
                members[largest] = parts.pop(largest)
                for group, rows in parts.items():
                    groups[rows] = largest
                    members[largest] += members.pop(group, rows)
        for rows in members.values():
            groups[rows] = min(rows)
        return groups


def _words(text: str) -> list[str]:
    """A text of symbols alone counts as one word."""
    return words(unicodedata.normalize("NFKC", text)) or ["".join(text.split())]


def _opening(row: Labelled) -> list[str]:
    return _words(row.document[:_COMPARED_CHARACTERS])


def _key(parts: Iterable[str]) -> int:
    return int.from_bytes(hashlib.blake2b("".join(parts).encode(), digest_size=8).digest())


def _topic_key(subject: str) -> int:
    return _key(_words(_SUBJECT_MARKS.sub("", topic_of(subject))))


def _sharing(keys: np.ndarray) -> list[list[int]]:
    """For each key that occurs more than once, the rows that have it."""
    _, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated = np.flatnonzero(counts[inverse] > 1)
    by_key = repeated[np.argsort(inverse[repeated], kind="stable")]
    return [rows.tolist() for rows in np.split(by_key, np.cumsum(counts[counts > 1]))[:-1]]


def _near_copies(rows: Sequence[Labelled], bands: np.ndarray) -> list[list[int]]:
    """Clusters of similar documents. Those that share a MinHash band are candidates, and are then compared."""
    from scipy.cluster.hierarchy import DisjointSet

    @functools.lru_cache(maxsize=1024)
    def word_pairs(number: int) -> set[tuple[str, str]]:
        opening = _opening(rows[number])
        return set(itertools.pairwise(opening)) or {(opening[0], "")}

    def are_near(first: int, second: int) -> bool:
        ours, theirs = word_pairs(first), word_pairs(second)
        return bands[first, 0] == bands[second, 0] or len(ours & theirs) >= _NEAR_SIMILARITY * len(ours | theirs)

    buckets = [bucket for band in bands.T for bucket in _sharing(band)]
    clusters = DisjointSet(number for bucket in buckets for number in bucket)
    for bucket in buckets:
        for previous, number in itertools.pairwise(bucket):
            for other in (bucket[0], previous):  # Comparing all pairs would be quadratic in a large bucket.
                if not clusters.connected(other, number) and are_near(other, number):
                    clusters.merge(other, number)
    return [sorted(cluster) for cluster in clusters.subsets() if len(cluster) > 1]
