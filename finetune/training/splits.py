"""Chooses the examples that a run trains, validates and tests on, and their order. Needs no torch."""

import functools
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

from finetune.data.dataset import Dataset, LabelledExample, sample_indices
from finetune.training.plan import RunPlan, load_run_dataset
from finetune.training.settings import FinetuneSettings
from gapsum.io import storage
from gapsum.labelled.catalog import find_known_dataset
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say, warn
from gapsum.runtime.seeds import Permutation, derive_seed
from gapsum.text.lead import median_sentences
from gapsum.training.run import DatasetInfo, RunFolder

_MANY_EPOCHS = 200
_SAMPLED_EXAMPLES = 200


class Splits:
    """The examples of one run. An index counts within the run's part of a split, and a row within the whole split."""

    def __init__(self, plan: RunPlan) -> None:
        self._plan, self._settings = plan, plan.settings
        settings = plan.settings
        self.dataset = dataset = load_run_dataset(settings)
        sizes = {name: len(split) for name, split in dataset.splits.items()}
        if (settings.examples or 0) > sizes["train"] + dataset.drawn:
            raise GapsumError(
                f"--examples is {settings.examples:,}, but {dataset.name} has {sizes['train']:,} to train on."
            )
        if settings.steps and not sizes["train"]:
            raise GapsumError(
                f"{dataset.name} has no training examples. To score its test split alone, give --examples 0."
            )

        self._sampled_train_rows = sample_indices(sizes["train"], settings.examples, settings.seed)
        validation_examples = plan.validation_examples
        if settings.examples == 0:  # There is no checkpoint to choose.
            validation_examples = (settings.compare_examples or validation_examples) if settings.score_validation else 0
        if settings.cap_validation:
            validation_examples = min(validation_examples, len(self._sampled_train_rows))
        # Test documents are the same under every seed. So are validation's, unless they count among the few examples.
        validation_seed = settings.seed if settings.cap_validation else 0
        self._rows: dict[str, Sequence[int]] = {
            "train": self._sampled_train_rows,
            "validation": _sample_rows(sizes["validation"], validation_examples, validation_seed),
            "comparison": _sample_rows(sizes["validation"], settings.compare_examples or 0, 0),
            "test": _sample_rows(sizes["test"], settings.test_examples, 0),
        }

    def size(self, split: str) -> int:
        """Return how many examples the run takes from a split."""
        return len(self._rows[split])

    def examples(self, split: str, indexes: Iterable[int]) -> list[LabelledExample]:
        """Return the run's examples of a split that have these indexes."""
        whole_split = self.dataset.splits["validation" if split == "comparison" else split]
        return [whole_split[self._rows[split][index]] for index in indexes]

    def scored_beside_test(self) -> list[str]:
        """Return which of "validation" and "comparison", the sample of `--compare-examples`, the run is to score."""
        splits = ["validation"] if self._settings.score_validation else []
        if not splits or list(self._rows["comparison"]) != list(self._rows["validation"]):
            splits.append("comparison")
        return [split for split in splits if self.size(split)]

    def sample(self) -> list[LabelledExample]:
        """Return a sample of the whole training split, which is the same under any `--examples`."""
        return sample_examples(self.dataset)

    def summary_sentences(self, language: str) -> int:
        """Return how many sentences LEAD and an extractor take: as given, as published, or the references' median."""
        settings, known = self._settings, find_known_dataset(self._settings.dataset)
        if isinstance(settings, FinetuneSettings) and settings.sentences:
            return settings.sentences
        if known:
            return known.lead_sentences
        return median_sentences((example.references[0] for example in self.sample()), language)

    # The training examples

    @property
    def batch_size(self) -> int:
        """Return `--batch-size`, or the number of training examples, since repeating them gives the same gradient."""
        return min(self._settings.batch_size, self.size("train"))

    def batch(self, step: int, share: range) -> list[LabelledExample]:
        """Return one rank's `share` of the examples of a step's batch."""
        return self.examples("train", self.batch_indexes(step, share))

    def batch_indexes(self, step: int, share: range) -> list[int]:
        """Return the indexes of the examples that `batch` returns."""
        return self.indexes_in_training_order((step - 1) * self.batch_size + offset for offset in share)

    def indexes_in_training_order(self, positions: Iterable[int]) -> list[int]:
        """Return the indexes of the examples at these positions in the stream of all epochs, each of them shuffled."""
        size, seed = self.size("train"), self._settings.seed
        indexes: list[int] = []
        for epoch, of_epoch in itertools.groupby(positions, lambda position: position // size):
            order = _order_of_epoch(size, seed, epoch)
            indexes += order([position % size for position in of_epoch]).tolist()
        return indexes

    def keep_for_training(self, indexes: Iterable[int]) -> None:
        """Leave out all training examples but those with these indexes."""
        self._rows["train"] = [self._rows["train"][index] for index in indexes]

    def restore_training_examples(self) -> None:
        """Undo `keep_for_training`."""
        self._rows["train"] = self._sampled_train_rows

    def key_of_training(self, *deciding_values: Any) -> str:
        """Return a name for stored work on the training examples, which also depends on the given values.

        Before its first step a run may begin anew with other flags, and must not find the earlier work then.
        """
        parts = self.dataset.fingerprint, list(map(int, self._rows["train"])), deciding_values
        return f"{derive_seed(json.dumps(parts, sort_keys=True)):016x}"

    # For the user

    def announce_and_record(self, run: RunFolder, language: str) -> None:
        """Tell the user about the data, and record it with the run."""
        for note in self.dataset.notes:
            say(note)
        self.dataset.announce_columns()
        self._warn_of_few_examples()
        if run.dataset is None:
            known = find_known_dataset(self._settings.dataset)
            info = DatasetInfo(
                name=self.dataset.name,
                catalog_name=known.name if known else None,
                train_examples=self.size("train"),
                lead_sentences=self.summary_sentences(language),
            )
            run.record_dataset(info)
        if self._settings.examples is not None:
            ids = [example.id for example in self.examples("train", range(self.size("train")))]
            storage.write_json(storage.join(run.path, "train_ids.json"), ids, indent=0)

    def _warn_of_few_examples(self) -> None:
        settings, size = self._settings, self.size("train")
        if (settings.examples or 0) > size and not self._plan.folds:
            warn(
                f"--examples is {settings.examples:,}, but {size:,} rows are left to train on beside validation and "
                "test. --folds 5 scores every row, and then trains on all."
            )
        epochs = settings.steps * self.batch_size // max(size, 1)
        could_be_few_shot = settings.init and settings.examples is None and self._plan.model.system == "seq2seq"
        if epochs > _MANY_EPOCHS and could_be_few_shot:
            warn(f"{settings.steps:,} steps pass {epochs:,} times over the examples. --preset few-shot suits so few.")


def sample_examples(dataset: Dataset) -> list[LabelledExample]:
    """Return a fixed sample of the training split, or of the test split if there is no other."""
    split = dataset.splits["train"] or dataset.splits["test"]
    return [split[row] for row in _sample_rows(len(split), _SAMPLED_EXAMPLES, 0)]


@functools.lru_cache(maxsize=4)
def _order_of_epoch(size: int, seed: int, epoch: int) -> Permutation:
    return Permutation(size, derive_seed(seed, "order", epoch))


def _sample_rows(size: int, limit: int | None, seed: int) -> Sequence[int]:
    """Return at most `limit` of the rows of a split, in their order."""
    if limit is None or limit >= size:
        return range(size)
    return sorted(sample_indices(size, limit, seed))
