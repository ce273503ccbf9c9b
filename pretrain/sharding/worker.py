"""Turns a batch of text into a tar. This code runs in the workers."""

import contextlib
import gc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cluster.ray_data.job import require_visible
from gapsum.io import storage
from gapsum.runtime.batching import batches_of_at_least
from pretrain.gaps.scorer import Scorer
from pretrain.sharding.journal import Journal
from pretrain.sharding.sources import TextBatch
from pretrain.shards.balance import mean_lengths
from pretrain.shards.manifest import TOKENIZER_FOLDER, Tar
from pretrain.shards.member import encode_examples
from pretrain.shards.tar import write_tar
from tokenizer.stock import load_tokenizer

# Text is scored in portions, so that a worker's memory does not grow with the size of a tar.
_PORTION_BYTES = 2 << 20
_GOLDEN_RATIO_64 = 0x9E3779B97F4A7C15
# Up to this many bytes are added to each length, so that length alone does not decide which examples are neighbours.
_LENGTH_BLUR = 32


class TarMaker:
    """Tokenizes and scores each batch that it is called with, writes its tar, and notes that in the journal."""

    def __init__(self, folder: str, settings: Mapping[str, Any], scorer: str | None = None) -> None:
        from pretrain.sharding.examples.maker import ExampleMaker  # It imports numba.

        require_visible(folder, TOKENIZER_FOLDER)
        self._folder, self._seed = folder, settings["seed"]
        self._maker = ExampleMaker(
            load_tokenizer(storage.join(folder, TOKENIZER_FOLDER)),
            window=settings["window"],
            language=settings["language"],
            strategies=settings["strategies"],
            drop_stop_words=settings["drop_stop_words"],
            scorer=Scorer(scorer) if scorer else None,
        )
        # This compiles or loads numba's kernels while the first batch is still being read.
        self._maker.make(["The kernels load now. So the first batch is not late."])

    def __call__(self, batch: TextBatch) -> Tar:
        with _garbage_collector_paused():
            return self._make_tar(batch)

    def _make_tar(self, batch: TextBatch) -> Tar:
        """Write the batch's tar and index, note them in the journal, and return their description."""
        members, lengths = [], []
        documents = sentences = 0
        for texts in batches_of_at_least(batch.texts, len, _PORTION_BYTES):
            for windows in self._maker.windows([text.decode() for text in texts]):
                members += encode_examples(windows.joined, windows.sentence_bounds, windows.token_bounds)
                lengths += np.diff(windows.token_bounds).tolist()
                documents += len(set(windows.document_bounds)) - 1
                sentences += len(windows.joined.sentence_lengths)
        members = _shuffle_evenly(members, f"{self._seed} {batch.tar}")
        tar_bytes, tar_sha256, index_sha256 = write_tar(self._folder, batch.tar, members)
        tar = Tar(
            name=batch.tar,
            documents=documents,
            examples=len(members),
            sentences=sentences,
            tokens=sum(lengths),
            text_bytes=sum(map(len, batch.texts)),
            tar_bytes=tar_bytes,
            tar_sha256=tar_sha256,
            index_sha256=index_sha256,
            mean_lengths=mean_lengths(lengths),
        )
        Journal(self._folder).add_tar(tar)
        return tar


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would take a tenth of the time.

    Each new word makes a short-lived list, and none of them is in a cycle.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shuffle_evenly(members: Sequence[bytes], seed: str) -> list[bytes]:
    """Shuffle so that any run of neighbours has about the mean length, which gives all ranks equal work.

    Multiples of the golden ratio, modulo 1, spread evenly in every run. Position i gets the i-th multiple, and then the
    member whose rank by length is that multiple's rank. The random numbers come from a hash stream, which unlike a
    library's generator is the same in every version.
    """
    random_bytes = hashlib.shake_128(seed.encode()).digest(8 * len(members) + 8)
    random_numbers = np.frombuffer(random_bytes, ">u8").astype(np.uint64)
    offset, draws = random_numbers[0], random_numbers[1:]

    lengths = np.array([len(member) for member in members], np.uint64)
    blurred_lengths = lengths + draws % np.uint64(_LENGTH_BLUR)
    shortest_first = np.lexsort((draws, blurred_lengths))

    multiples = offset + np.arange(len(members), dtype=np.uint64) * np.uint64(_GOLDEN_RATIO_64)  # Modulo 2^64.
    rank_at_position = np.argsort(np.argsort(multiples))
    return [members[index] for index in shortest_first[rank_at_position].tolist()]
