"""Draws the splits that a data set lacks, and the folds of a cross-validation.

Rows are drawn in groups, so that copies, near copies and the messages of a thread stay on one side.
"""

import functools
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gapsum.labelled.rows import LabelledExample
from gapsum.records import topic_of
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import Progress
from gapsum.runtime.seeds import derive_seed, permutation
from gapsum.text.sketches import BANDS, duplicate_keys, word_hashes
from gapsum.text.words import DOTLESS_I, words

GROUPS_NOTE = "Copies and threads stay on one side"
_GIANT_GROUP_NOTE = (
    "Warning: too many rows share one summary or one text to keep them all on one side, so they are divided. "
    "Exact copies and the smaller threads stay together."
)

# `topic_of` leaves these in a subject, since the sender may have written them: any short word before a colon, and
# tags such as "[list]".
_SUBJECT_TAGS = re.compile(r"^(?:\s*(?:\[[^\]]*\]|[^\W\d]{1,6}(?:\[\d+\]|\(\d+\))? ?[:：]))+(?=\W*\w)|\(fwd\)\s*$")
# Near copies have this Jaccard similarity of the word pairs in their first _COMPARED_CHARACTERS.
_NEAR_COPY_SIMILARITY = 0.7
_COMPARED_CHARACTERS = 10_000
# A shorter document, such as "Thanks!", recurs by chance.
_MIN_DISTINCTIVE_WORDS = 5
# A group of up to _LONG_THREAD_ROWS is always taken for a real thread, unless it is nearly the whole set.
_LONG_THREAD_ROWS = 100
_NEARLY_ALL = 0.8
# A group of more rows than this, and than a tenth of a split, is drawn only when the smaller groups run out.
_SMALL_GROUP_ROWS = 10


# Groups of related rows


class _Link(NamedTuple):
    """These rows have something in common. A link between exact copies is never broken."""

    rows: list[int]
    joins_exact_copies: bool


class Groups:
    """Rows that a chain of links joins are one group. A group is named by the lowest row number in it."""

    def __init__(self, row_count: int, links: Sequence[_Link] = ()) -> None:
        self._row_count = row_count
        self._links = links

    def by_all_links(self) -> np.ndarray:
        """Return the group of each row."""
        return self._follow_links(max_rows=self._row_count)

    def without_giants(self, split_size: int) -> np.ndarray:
        """Return the group of each row, without the links that would make a group giant.

        Such links come from a stock subject such as "Hello", or from the text of a form letter.
        """
        return self._follow_links(max_rows=min(max(split_size // 2, _LONG_THREAD_ROWS), self._row_count // 2))

    def is_giant(self, group_sizes: np.ndarray, split_size: int) -> np.ndarray:
        """Tell for each group size whether it would swamp a split or fold of `split_size` rows."""
        return group_sizes > max(split_size, min(_LONG_THREAD_ROWS, _NEARLY_ALL * self._row_count))

    def _follow_links(self, max_rows: int) -> np.ndarray:
        """Merge the groups of each link in turn, unless that gives a group of over `max_rows`."""
        group_of = np.arange(self._row_count)
        members: dict[int, list[int]] = {}  # This has only the groups of several rows.
        for link in self._links:
            linked = {group: members.get(group, [group]) for group in group_of[link.rows].tolist()}
            if link.joins_exact_copies or sum(map(len, linked.values())) <= max_rows:
                largest = max(linked, key=lambda group: len(linked[group]))
                members[largest] = linked.pop(largest)
                for group, rows in linked.items():
                    group_of[rows] = largest
                    members[largest] += members.pop(group, rows)
        for rows in members.values():
            group_of[rows] = min(rows)
        return group_of


def find_groups(rows: Sequence[LabelledExample]) -> Groups:
    """Link rows by their documents, their summaries and their subjects."""
    copy_keys, summary_keys, topic_keys, subject_keys = np.empty((4, len(rows)), np.uint64)
    bands = np.empty((len(rows), 1 + BANDS), np.uint64)  # A key of the whole document, then its MinHash bands.
    has_replies = False
    with Progress("Finding copies and threads", len(rows), "rows") as progress:
        for number, row in enumerate(rows):
            document, summary = _words(row.document), _words(row.references[0])
            is_distinctive = len(document) >= _MIN_DISTINCTIVE_WORDS
            copy_keys[number] = _hash(document if is_distinctive else [*document, "\0", *summary])
            opening = document if len(row.document) <= _COMPARED_CHARACTERS else _opening_words(row)
            bands[number] = duplicate_keys(word_hashes(opening), gram_words=2)
            bands[number, 0] = _hash(document)  # Short documents that differ only in their spaces are candidates.
            summary_keys[number] = _hash(summary)
            topic_keys[number] = _hash_topic(row.references[0])
            subject_keys[number] = _hash_topic(row.subject or row.references[0])
            if not has_replies:
                has_replies = topic_of(row.subject) != row.subject
            progress.advance()
    related = _near_copies(rows, bands) + _rows_sharing_keys(summary_keys) + _rows_sharing_keys(topic_keys)
    if has_replies:  # Otherwise a column named `subject` may hold categories, such as "Physics".
        related += _rows_sharing_keys(subject_keys)
    links = [_Link(copies, joins_exact_copies=True) for copies in _rows_sharing_keys(copy_keys)]
    # Links that join few rows are the better evidence, so they are followed first.
    links += [_Link(members, joins_exact_copies=False) for members in sorted(related, key=len)]
    return Groups(len(rows), links)


def _words(text: str) -> list[str]:
    """Return the normalized words of a text. A text of symbols alone counts as one word."""
    text = unicodedata.normalize("NFKC", text).replace(DOTLESS_I, "i")  # In capitals, a Turkish copy has "I" for it.
    return words(text) or ["".join(text.split())]


def _opening_words(row: LabelledExample) -> list[str]:
    return _words(row.document[:_COMPARED_CHARACTERS])


def _hash(parts: Iterable[str]) -> int:
    return int.from_bytes(hashlib.blake2b("".join(parts).encode(), digest_size=8).digest())


def _hash_topic(subject: str) -> int:
    return _hash(_words(_SUBJECT_TAGS.sub("", topic_of(subject))))


def _rows_sharing_keys(keys: np.ndarray) -> list[list[int]]:
    """Return, for each key that occurs more than once, the rows that have it."""
    _, key_numbers, counts = np.unique(keys, return_inverse=True, return_counts=True)
    repeated_rows = np.flatnonzero(counts[key_numbers] > 1)
    sorted_by_key = repeated_rows[np.argsort(key_numbers[repeated_rows], kind="stable")]
    ends = np.cumsum(counts[counts > 1])
    return [rows.tolist() for rows in np.split(sorted_by_key, ends)[:-1]]


def _near_copies(rows: Sequence[LabelledExample], bands: np.ndarray) -> list[list[int]]:
    """Return clusters of similar documents. Those that share a MinHash band are candidates, and are then compared."""
    from scipy.cluster.hierarchy import DisjointSet

    @functools.lru_cache(maxsize=1024)
    def word_pairs(number: int) -> set[tuple[str, str]]:
        opening = _opening_words(rows[number])
        return set(itertools.pairwise(opening)) or {(opening[0], "")}

    def are_near_copies(first: int, second: int) -> bool:
        if bands[first, 0] == bands[second, 0]:
            return True
        first_pairs, second_pairs = word_pairs(first), word_pairs(second)
        return len(first_pairs & second_pairs) >= _NEAR_COPY_SIMILARITY * len(first_pairs | second_pairs)

    buckets = [bucket for band in bands.T for bucket in _rows_sharing_keys(band)]
    clusters = DisjointSet(number for bucket in buckets for number in bucket)
    for bucket in buckets:
        for previous, number in itertools.pairwise(bucket):
            for other in (bucket[0], previous):  # Comparing all pairs would be quadratic in a large bucket.
                if not clusters.connected(other, number) and are_near_copies(other, number):
                    clusters.merge(other, number)
    return [sorted(cluster) for cluster in clusters.subsets() if len(cluster) > 1]


# Splits


@dataclass(frozen=True)
class SplitAssignment:
    """An assignment says which rows each split has."""

    rows: dict[str, np.ndarray]
    drawn: list[str]  # The splits that were taken from the training rows.
    notes: list[str]


def draw_missing_splits(
    given: Mapping[str, np.ndarray], sizes: Mapping[str, float], get_groups: Callable[[], Groups]
) -> SplitAssignment:
    """Fill the empty splits of `given` with whole groups of training rows.

    `sizes` are the user's `--validation-size` and `--test-size`. `get_groups` is slow, and is called only if needed.
    """
    quotas = _quotas(given, sizes)
    if not quotas:
        return SplitAssignment(dict(given), [], [])
    train, groups = given["train"], get_groups()
    largest_quota, total_quota = max(quotas.values()), sum(quotas.values())
    notes = []

    def available_rows(group_of: np.ndarray) -> int:
        """Count the rows that may be drawn. Giant groups stay in training, and so does half of the rest."""
        group_sizes = np.bincount(group_of[train])
        is_giant = groups.is_giant(group_sizes, largest_quota)
        return int(group_sizes[~is_giant].sum()) // 2 if is_giant.any() else len(train)

    group_of = groups.by_all_links()
    if available_rows(group_of) < total_quota:
        smaller_groups = groups.without_giants(largest_quota)
        if not np.array_equal(smaller_groups, group_of):
            notes.append(_GIANT_GROUP_NOTE)
        group_of = smaller_groups
    available_share = min(available_rows(group_of) / total_quota, 1)

    splits = dict(given)
    drawn: list[str] = []
    remaining = train[permutation(len(train), derive_seed("split"))]
    groups_in_given_splits = group_of[np.concatenate([given["validation"], given["test"]])]
    for split, quota in quotas.items():
        # If validation or test was given, rows that are related to it are drawn only where the others are too few.
        unrelated = remaining[~np.isin(group_of[remaining], groups_in_given_splits)]
        candidates = unrelated if len(unrelated) > quota else remaining
        chosen_groups = _choose_groups(candidates, group_of, max(int(quota * available_share), 1))
        is_chosen = np.isin(group_of[remaining], chosen_groups)
        splits[split], remaining = np.sort(remaining[is_chosen]), remaining[~is_chosen]
        if chosen_groups:
            drawn.insert(0, split)
        size = len(splits[split])
        if size != quota:
            notes.append(f"Warning: to keep copies and threads whole, {split} has {size:,} rows and not {quota:,}.")
    splits["train"] = np.sort(remaining)
    return SplitAssignment(splits, drawn, _describe_groups(group_of[train]) + notes)


def _quotas(given: Mapping[str, np.ndarray], sizes: Mapping[str, float]) -> dict[str, int]:
    """Return the number of rows to draw for each missing split, test first.

    That is its number or share in `sizes`. Otherwise it is a tenth, and at least one row while another remains for
    training.
    """
    for split in sizes:
        if len(given[split]):
            raise GapsumError(
                f"--{split}-size is for a set without a {split} split, and this has one. --{split}-examples samples it."
            )
    quotas: dict[str, int] = {}
    total = remaining = len(given["train"])
    for split in ("test", "validation"):
        if len(given[split]):
            continue
        size = sizes.get(split, max(1, (total + 5) // 10))
        count = max(1, round(size * total)) if 0 < size < 1 else int(size)
        if split in sizes and count >= remaining > 0:
            raise GapsumError(f"--{split}-size {size:g} leaves none of the {total:,} rows to train on.")
        if remaining > count > 0:
            quotas[split] = count
            remaining -= count
    return quotas


def _choose_groups(shuffled: np.ndarray, group_of: np.ndarray, quota: int) -> list[int]:
    """Choose groups of the `shuffled` rows that have about `quota` rows in all, and leave at least one group."""
    # A group takes the position that its lowest row has in the shuffle. Its earliest would favour the large groups.
    positions = np.argsort(shuffled)
    groups, lowest_rows, sizes = np.unique(group_of[shuffled[positions]], return_index=True, return_counts=True)
    is_large = sizes > max(_SMALL_GROUP_ROWS, quota // 10)
    order = np.lexsort((positions[lowest_rows], is_large))
    unchosen_sizes = dict(zip(groups[order].tolist(), sizes[order].tolist(), strict=True))
    chosen: list[int] = []
    count = 0
    for group, size in list(unchosen_sizes.items()):
        if count + size <= quota and len(unchosen_sizes) > 1:
            chosen.append(group)
            count += unchosen_sizes.pop(group)
    # No other group fits. The smallest is taken if the quota is then exceeded by a lower factor than it is missed.
    smallest = min(unchosen_sizes, key=unchosen_sizes.__getitem__)
    if len(unchosen_sizes) > 1 and count * (count + unchosen_sizes[smallest]) < quota**2:
        chosen.append(smallest)
    return chosen


def _describe_groups(group_of: np.ndarray) -> list[str]:
    """Return a note on the groups of several rows, if there are any."""
    sizes = np.bincount(group_of)
    sizes = sizes[sizes > 1]
    if not len(sizes):
        return []
    return [
        f"{GROUPS_NOTE}: {sizes.sum():,} rows in {len(sizes):,} group(s), of which the largest has {sizes.max():,}."
    ]


# Folds


class FoldAssignment(NamedTuple):
    """An assignment gives the fold of each row, counted from 1, and any warnings for the user."""

    numbers: list[int]
    warnings: list[str]


def assign_folds(rows: Sequence[LabelledExample], folds: int) -> FoldAssignment:
    """Divide the rows into folds of about equal size, in whole groups."""
    groups = find_groups(rows)
    fold_size = math.ceil(len(rows) / folds)
    warnings = []
    group_of = groups.by_all_links()
    if groups.is_giant(np.bincount(group_of), fold_size).any():
        smaller_groups = groups.without_giants(fold_size)
        if not np.array_equal(smaller_groups, group_of):
            warnings.append(_GIANT_GROUP_NOTE)
        group_of = smaller_groups
    _, group_numbers, group_sizes = np.unique(group_of, return_inverse=True, return_counts=True)
    require_enough_groups(len(group_sizes), folds)

    # The largest groups come first, and each joins the fold that has the fewest rows.
    fold_of_group, fold_sizes = np.zeros(len(group_sizes), int), np.zeros(folds, int)
    shuffled_groups = permutation(len(group_sizes), derive_seed("folds"))
    for group in sorted(shuffled_groups, key=lambda group: -group_sizes[group]):
        emptiest = fold_sizes.argmin()
        fold_of_group[group] = emptiest
        fold_sizes[emptiest] += group_sizes[group]
    return FoldAssignment((fold_of_group[group_numbers] + 1).tolist(), warnings)


def require_enough_groups(groups: int, folds: int) -> None:
    """Raise if a fold would be empty."""
    if groups < folds:
        raise GapsumError(
            f"--folds is {folds:,}, but there are only {groups:,} different documents or threads. Give fewer folds."
        )
