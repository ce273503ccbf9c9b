"""Which examples a run trains, validates and tests on. Needs no torch."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from finetune.data.catalog import find_known_dataset
from finetune.data.dataset import Dataset, LabelledExample, fold_dataset, load_dataset, sample_indices
from finetune.training.settings import FinetuneSettings
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.runtime.seeds import Permutation, derived_seed
from gapsum.text.sentences import split_sentences
from gapsum.training.run import RunFolder

_VALIDATION_EXAMPLES = 1000
_MANY_EPOCHS = 200


def dataset_of(settings: FinetuneSettings) -> Dataset:
    dataset = load_dataset(settings.dataset, settings)
    return fold_dataset(dataset, settings.folds, settings.fold) if settings.folds else dataset


class Splits:
    def __init__(self, dataset: Dataset, settings: FinetuneSettings) -> None:
        self.dataset, self._settings = dataset, settings
        sizes = {name: len(split) for name, split in dataset.splits.items()}
        if (settings.examples or 0) > sizes["train"] + dataset.drawn:
            raise GapsumError(
                f"--examples is {settings.examples:,}, but {dataset.name} has {sizes['train']:,} to train on."
            )
        if settings.steps and not sizes["train"]:
            raise GapsumError(
                f"{dataset.name} has no training examples. To score its test split alone, give --examples 0."
            )
        train = sample_indices(sizes["train"], settings.examples, settings.seed)
        most = _VALIDATION_EXAMPLES if settings.validation_examples is None else settings.validation_examples
        if settings.cap_validation or settings.examples == 0:
            most = min(most, len(train))
        # Test documents are the same under every seed. So are validation's, unless they count among the few examples.
        self.numbers = {
            "train": train,
            "validation": _sample(sizes["validation"], most, settings.seed if settings.cap_validation else 0),
            "test": _sample(sizes["test"], settings.test_examples, 0),
        }
        self.drawn = train  # Before any is left out.

    def size(self, split: str) -> int:
        return len(self.numbers[split])

    def examples(self, split: str, places: Sequence[int]) -> list[LabelledExample]:
        return [self.dataset.splits[split][self.numbers[split][place]] for place in places]

    @property
    def batch_size(self) -> int:
        """A batch larger than the training set would repeat examples for the same gradient, so it has each once."""
        return min(self._settings.batch_size, self.size("train"))

    def batch(self, step: int, share: range) -> list[LabelledExample]:
        return self.examples("train", self.places_in_turn((step - 1) * self.batch_size + place for place in share))

    def places_in_turn(self, turns: Iterable[int]) -> list[int]:
        """Of the training examples that come at these turns, counted from the first of the first step."""
        size, seed = self.size("train"), self._settings.seed
        places: list[int] = []
        for epoch, own in itertools.groupby(turns, lambda turn: turn // size):
            places += _order_of_epoch(size, seed, epoch)([turn % size for turn in own]).tolist()
        return places

    def key_of_training(self, *deciding: Any) -> str:
        """Names stored work on the training examples. Before its first step, a run may begin anew with other flags."""
        parts = self.dataset.fingerprint, list(map(int, self.numbers["train"])), deciding
        return f"{derived_seed(json.dumps(parts, sort_keys=True)):016x}"

    def describe(self, run: RunFolder) -> None:
        """Tell the user about the data, and record it with the run."""
        settings, known = self._settings, find_known_dataset(self._settings.dataset)
        for note in self.dataset.notes:
            say(note)
        self.dataset.announce_columns()
        self._warn_of_a_small_set()
        description = {
            "name": self.dataset.name,
            "known": known and known.name,
            "lead_sentences": self.summary_sentences(),
            "train_examples": self.size("train"),
        }
        run.derived("dataset", lambda: description)
        if settings.examples is not None:
            ids = [example.id for example in self.examples("train", range(self.size("train")))]
            storage.write_json(storage.join(run.path, "train_ids.json"), ids, indent=0)

    def _warn_of_a_small_set(self) -> None:
        settings, size = self._settings, self.size("train")
        if (settings.examples or 0) > size and not settings.folds:
            warn(
                f"--examples is {settings.examples:,}, but {size:,} rows are left to train on beside validation and "
                "test. --folds 5 scores every row, and then trains on all."
            )
        epochs = settings.steps * self.batch_size // max(size, 1)
        if epochs > _MANY_EPOCHS and settings.init and settings.examples is None and settings.system == "seq2seq":
            warn(f"{settings.steps:,} steps pass {epochs:,} times over the examples. --preset few-shot suits so few.")

    def sample(self) -> list[LabelledExample]:
        """Of the whole training set, so that it is the same under any --examples."""
        split = self.dataset.splits["train"] or self.dataset.splits["test"]
        return [split[number] for number in _sample(len(split), 200, 0)]

    def summary_sentences(self) -> int:
        """How many LEAD and an extractor take: unless given or known, as many as the references mostly have."""
        known = find_known_dataset(self._settings.dataset)
        if given := self._settings.sentences or (known and known.lead_sentences):
            return given
        language = self._settings.language or "en"
        counts = sorted(len(split_sentences(example.references[0], language)) for example in self.sample())
        return max(counts[len(counts) // 2], 1) if counts else 1


@functools.lru_cache(maxsize=4)
def _order_of_epoch(size: int, seed: int, epoch: int) -> Permutation:
    return Permutation(size, derived_seed(seed, "order", epoch))


def _sample(size: int, most: int | None, seed: int) -> Sequence[int]:
    return range(size) if most is None or most >= size else sorted(sample_indices(size, most, seed))
