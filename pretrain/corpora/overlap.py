"""Finds the documents that contain much of a validation or test text of an excluded data set."""

import array
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import orjson

from cluster.jobs.submission import Submission
from gapsum.io.formats import SPLIT_RULES
from gapsum.runtime.errors import AlreadyReportedError
from gapsum.text.sketches import Hashes, ngram_hashes, word_hashes
from gapsum.text.words import words

_NGRAM_WORDS = 8
# A text is known by its lowest n-gram hashes, which are an even sample of it.
_SAMPLED_NGRAMS = 32
# Shorter texts, such as subject lines, occur inside others by chance, so only a document that is the same overlaps.
_MIN_WORDS = 16
_MIN_SHARED_FRACTION = 0.5


def held_out_texts(datasets: Sequence[str], out: str, encoding: str = "utf-8") -> Iterator[str]:
    """Yield the validation and test texts, as the recipe around the corpus `out` divides its data sets.

    They come from a command line, since `pretrain` does not import `finetune`.
    """
    for dataset in datasets:
        rules = Submission.split_rules_around(out) or SPLIT_RULES
        arguments = ["examples", "--splits=validation,test", f"--split-rules={rules}", f"--encoding={encoding}"]
        command = [sys.executable, "-P", "-m", "gapsum", *arguments, "--", dataset]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            for row in map(orjson.loads, process.stdout):
                yield row["document"]
                if isinstance(row["summary"], str):
                    yield row["summary"]
                else:
                    yield from row["summary"]
        if process.returncode:
            raise AlreadyReportedError(f"--exclude {dataset} could not be read.", process.returncode)


def build_overlap_index(texts: Iterable[str]) -> bytes:
    """Return the index of the held-out texts, which is two arrays of uint64.

    The first has the sampled hashes in order. The second has for each its text's number * 256 + its sample's size.
    """
    hashes, owners = bytearray(), array.array("Q")
    for number, text in enumerate(texts):
        text_hashes = word_hashes(words(text))
        if len(text_hashes):
            ngram_words = _NGRAM_WORDS if len(text_hashes) >= _MIN_WORDS else len(text_hashes)
            sample = np.unique(ngram_hashes(text_hashes, ngram_words))[:_SAMPLED_NGRAMS]
            hashes += sample.tobytes()
            owners.extend([number * 256 + len(sample)] * len(sample))
    table = np.stack([np.frombuffer(hashes, np.uint64), np.frombuffer(owners, np.uint64)])
    return table[:, table[0].argsort(kind="stable")].astype("<u8").tobytes()


class OverlapIndex:
    """Looks documents up in the result of `build_overlap_index`."""

    def __init__(self, index: bytes) -> None:
        self._hashes, self._owners = np.frombuffer(index, "<u8").reshape(2, len(index) // 16)

    def __call__(self, hashes: Hashes) -> bool:
        """Return whether the document with these word hashes has half of any one text's sample."""
        if not len(self._hashes):
            return False
        ngrams = np.unique(ngram_hashes(hashes, _NGRAM_WORDS))
        if len(hashes) < _MIN_WORDS:
            ngrams = np.union1d(ngrams, ngram_hashes(hashes, len(hashes)))
        starts, ends = self._hashes.searchsorted(ngrams), self._hashes.searchsorted(ngrams, "right")
        hits = [self._owners[starts[index] : ends[index]] for index in np.flatnonzero(ends > starts)]
        if not hits:
            return False
        owners, counts = np.unique(np.concatenate(hits), return_counts=True)
        sample_sizes = owners % 256
        return bool((counts >= _MIN_SHARED_FRACTION * sample_sizes).any())
