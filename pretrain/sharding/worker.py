"""What the workers do: turn a batch of text into a tar."""

import contextlib
import gc
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from cluster.ray_data.job import require_visible
from gapsum.io import storage
from gapsum.runtime.batching import batched
from pretrain.gaps.scorer import Scorer
from pretrain.sharding.journal import Journal
from pretrain.sharding.sources import Batch
from pretrain.shards.balance import mean_lengths
from pretrain.shards.manifest import TOKENIZER_FOLDER, Tar
from pretrain.shards.member import encode_examples
from pretrain.shards.tar import write_tar
from tokenizer.stock import load_tokenizer

# Text is scored in portions, so that a worker's memory does not grow with the size of a tar.
_PORTION_BYTES = 2 << 20
_GOLDEN = 0x9E3779B97F4A7C15
# In bytes. With it, length alone does not decide which examples are neighbours.
_LENGTH_BLUR = 32


class TarMaker:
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
            rules=settings["text_rules"],
        )
        self._maker.make(["The kernels load now. So the first batch is not late."])

    def __call__(self, batch: Batch) -> Tar:
        with _collector_paused():
            return self._tar_of(batch)

    def _tar_of(self, batch: Batch) -> Tar:
        members, lengths = [], []
        documents = sentences = 0
        for texts in batched(batch.texts, len, _PORTION_BYTES):
            for windows in self._maker.windows([text.decode() for text in texts]):
                members += encode_examples(windows.joined, windows.sentence_bounds, windows.token_bounds)
                lengths += np.diff(windows.token_bounds).tolist()
                documents += len(set(windows.document_bounds)) - 1
                sentences += len(windows.joined.sentence_lengths)
        stored = write_tar(self._folder, batch.tar, _shuffled(members, f"{self._seed} {batch.tar}"))
        counts = documents, len(members), sentences, sum(lengths), sum(map(len, batch.texts))
        tar = Tar(batch.tar, *counts, *stored, mean_lengths(lengths))
        Journal(self._folder).add_tar(tar)
        return tar


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Each new word makes a short-lived list. None is in a cycle, and looking for cycles takes a tenth of the time."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _shuffled(members: Sequence[bytes], seed: str) -> list[bytes]:
    """A random order in which any run of neighbours has about the mean length, so that all ranks get equal work.

    Multiples of the golden ratio, modulo 1, spread evenly in every run. They give each place its rank by length.
    The chance comes from a hash stream, which unlike a library's generator is the same in every version.
    """
    stream = hashlib.shake_128(seed.encode()).digest(8 * len(members) + 8)
    numbers, lengths = np.frombuffer(stream, ">u8").astype(np.uint64), np.array([*map(len, members)], np.uint64)
    start, draws = numbers[0], numbers[1:]
    by_length = np.lexsort((draws, lengths + draws % np.uint64(_LENGTH_BLUR)))
    places = np.argsort(start + np.arange(len(members), dtype=np.uint64) * np.uint64(_GOLDEN))  # Modulo 2^64.
    return [members[index] for index in by_length[np.argsort(places)].tolist()]
