"""Calibration as a task of the training loop. Validation and the test are those of fine-tuning."""

import dataclasses
import gc
import zlib
from collections.abc import Callable, Sequence

import orjson
import torch

from finetune.calibration.quality import Rated, rated
from finetune.calibration.settings import CalibrateSettings
from finetune.calibration.system import CalibratingSystem
from finetune.training.parts import DistributedParts
from finetune.training.splits import Splits
from finetune.training.task import FinetuneTask
from gapsum.io import storage
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.runtime.progress import say
from gapsum.training.distributed.world import World
from gapsum.training.resume import require_same_start_model, start_fingerprint
from gapsum.training.run import RunFolder
from gapsum.training.task import LossTerm, RankBatch


class CalibrationTask(FinetuneTask):
    _settings: CalibrateSettings
    _system: CalibratingSystem

    def __init__(self, settings: CalibrateSettings, splits: Splits, run: RunFolder) -> None:
        super().__init__(settings, splits, run, CalibratingSystem)
        self.terms = LossTerm("ranking", settings.rank_weight), LossTerm("reference", settings.reference_weight)
        self._calibration = self._system.calibration(settings, splits.sample())
        # By place in the training split. Every rank holds all, and a document's candidates are much alike.
        self._compressed: dict[int, bytes] = {}

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:
        super().prepare(world, stop_requested)
        self._gather_candidates(DistributedParts(world, self._run.path, stop_requested))
        gc.collect()  # The model that wrote them.
        torch.cuda.empty_cache()

    def _gather_candidates(self, parts: DistributedParts) -> None:
        """In the order of training, and only as far as it will get."""
        settings, splits = self._settings, self._splits
        write = self._system.candidate_writer(settings._candidate_search(settings.seed), parts.world.device)
        checker = self._checker(parts.world)

        def make(turns: Sequence[int]) -> list[Rated]:
            require_same_start_model(self._run, weights_only=True)
            examples = splits.examples("train", splits.places_in_turn(turns))
            return rated(examples, write(examples), settings, checker, self._language)

        key = parts.world.run_on_first_rank(lambda: self._run.derived("candidates", self._candidates_key))
        folder = storage.join(settings.candidates_dir or storage.join(self._run.path, "candidates"), key)
        count, ordered = min(splits.size("train"), settings.steps * splits.batch_size), 0
        stored = parts.items(folder, count, make, "Writing candidates", "documents")
        for turn, candidates in enumerate(stored):
            self._compressed[splits.places_in_turn([turn])[0]] = zlib.compress(orjson.dumps(candidates), 1)
            ordered += len({quality for _, quality in candidates}) > 1
        if count and parts.world.is_first_rank:
            say(f"{ordered:,} of {len(self._compressed):,} documents have candidates that differ in quality.")

    def _candidates_key(self) -> str:
        settings = self._settings
        start = start_fingerprint(settings.init), self._run.config["derived"]["start"]["decoding"]
        search = dataclasses.astuple(settings._candidate_search(settings.seed))  # type: ignore[arg-type]
        checker = None if settings.rank_by == "rouge" else self._checker_name()
        return self._splits.key_of_training(start, search, settings.rank_by, settings.rouge_mix, checker)

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        size = self._splits.batch_size
        places = self._splits.places_in_turn((step - 1) * size + place for place in world.share(size))
        candidates = [orjson.loads(zlib.decompress(self._compressed[place])) for place in places]
        examples = list(zip(self._splits.examples("train", places), candidates, strict=True))
        return self._system.ranking_work(examples, self._calibration, budget)
