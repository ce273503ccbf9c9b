"""The task of `gapsum calibrate`, which teaches a fine-tuned model to prefer the better of its own summaries (BRIO).

Before training, the starting model writes candidates for each document, and they are ranked by their quality. The
loss then asks for the same order in the model's probabilities. Validation and the test are those of fine-tuning.
"""

import dataclasses
import functools
import gc
import statistics
import zlib
from collections.abc import Callable, Sequence

import numpy as np
import orjson
import torch

from finetune.data.dataset import LabelledExample
from finetune.evaluation.support.checker import Checker
from finetune.models.generation import generate_summaries
from finetune.models.summary import CANDIDATES
from finetune.training.parts import DistributedParts
from finetune.training.plan import RunPlan
from finetune.training.settings import CalibrateSettings
from finetune.training.splits import Splits
from finetune.training.start import ModelStart
from finetune.training.tasks.seq2seq import Seq2SeqTask
from gapsum.io import storage
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.losses.brio import BrioLoss, RankedExample
from gapsum.model.spec import Network
from gapsum.runtime.progress import say
from gapsum.text.rouge import rouge_f1
from gapsum.training.distributed.world import World
from gapsum.training.resume import require_same_start_model, start_fingerprint
from gapsum.training.run import RunFolder
from gapsum.training.task import LossTerm, RankBatch

# One document's candidates, each as its text and its quality, from the best down.
RankedCandidates = list[tuple[str, float]]

# At the usual length, a score is this times a token's mean log probability. BRIO's for CNN/DailyMail is about that.
_SCALE_PER_TOKEN = 0.015


class CalibrationTask(Seq2SeqTask):
    """Trains an encoder-decoder on the order of its own candidates, and a little on the references."""

    settings: CalibrateSettings

    def __init__(self, plan: RunPlan, start: ModelStart, splits: Splits, run: RunFolder) -> None:
        super().__init__(plan, start, splits, run)
        settings = self.settings
        self.terms = LossTerm("ranking", settings.rank_weight), LossTerm("reference", settings.reference_weight)
        self._loss = self._build_loss()
        self._search = settings._candidate_search(settings.seed)
        # The starting model, which is loaded only while candidates are written.
        self._writing_model: Network | None = None
        # The candidates by the index of their training example. Every rank holds all of them, so they are compressed,
        # which works well since a document's candidates are much alike.
        self._compressed_candidates: dict[int, bytes] = {}

    def _build_loss(self) -> BrioLoss:
        """Return the ranking loss. If `rank_alpha` is None, its length penalty is that of the model's search."""
        settings, decoding = self.settings, self.decoding
        if settings.rank_alpha is not None:
            decoding = dataclasses.replace(decoding, length_penalty="transformers", alpha=settings.rank_alpha)
        scale = settings.rank_scale
        if scale is None:
            references = (example.references[0] for example in self.splits.sample())
            lengths = [
                len(self.tokenizer.encode_target(reference, decoding.target_tokens).ids) for reference in references
            ]
            mean_length = round(statistics.fmean(lengths or [1]))
            scale = _SCALE_PER_TOKEN * decoding.length_divisor(mean_length) / mean_length
        return BrioLoss(decoding.length_divisor, scale, settings.rank_margin)

    # Writing the candidates

    def prepare(self, world: World, stop_requested: Callable[[], bool]) -> None:
        """Also read or write the candidates, and then free the model that wrote them."""
        super().prepare(world, stop_requested)
        self._gather_candidates(DistributedParts(world, self.run.path, stop_requested))
        self._writing_model = None
        gc.collect()
        torch.cuda.empty_cache()

    def _gather_candidates(self, parts: DistributedParts) -> None:
        """Read or write the candidates, in the order of training and only for as many examples as it will reach."""
        settings, splits, world = self.settings, self.splits, parts.world
        key = world.run_on_first_rank(lambda: self.run.derived("candidates", self._candidates_key))
        folder = storage.join(settings.candidates_dir or storage.join(self.run.path, "candidates"), key)
        count = min(splits.size("train"), settings.steps * splits.batch_size)
        make_part = functools.partial(self._make_candidates, self.make_checker(world), world.device)

        documents_with_an_order = 0
        for position, candidates in enumerate(parts.items(folder, count, make_part, "Writing candidates", "documents")):
            (index,) = splits.indexes_in_training_order([position])
            self._compressed_candidates[index] = zlib.compress(orjson.dumps(candidates), 1)
            if len({quality for _, quality in candidates}) > 1:
                documents_with_an_order += 1
        if count and world.is_first_rank:
            total = len(self._compressed_candidates)
            say(f"{documents_with_an_order:,} of {total:,} documents have candidates that differ in quality.")

    def _candidates_key(self) -> str:
        """Return the name of the candidates' folder, which is a hash of everything that decides them."""
        settings = self.settings
        assert self._search is not None
        decoding = self.start.dump()["decoding"]
        for name in ("gap_marks", "prompt"):  # Stored candidates are found by this hash, which names these only in use.
            if not decoding[name]:
                del decoding[name]
        model = start_fingerprint(settings.init), decoding
        checker = None if settings.rank_by == "rouge" else self.plan.checker
        search = dataclasses.astuple(self._search)
        return self.splits.key_of_training(model, search, settings.rank_by, settings.rouge_mix, checker)

    def _make_candidates(
        self, checker: Checker, device: torch.device, positions: Sequence[int]
    ) -> list[RankedCandidates]:
        """Write and rank the candidates of the examples at these positions in the order of training."""
        require_same_start_model(self.run, weights_only=True)
        examples = self.splits.examples("train", self.splits.indexes_in_training_order(positions))
        return self._rank(examples, self._write_candidates(examples, device), checker)

    def _write_candidates(self, examples: Sequence[LabelledExample], device: torch.device) -> list[list[str]]:
        """Return each example's distinct candidates, written from the same tokens that a training step reads."""
        if self._writing_model is None:
            self._writing_model = self.family.spec(self.start.architecture, self.settings.init).network().to(device)
            self._writing_model.chunking = self.chunking
        documents = (example.document for example in examples)
        summaries = generate_summaries(
            self._writing_model, self.tokenizer, self.decoding, documents, long_documents="cut", candidates=self._search
        )
        texts_by_example = []
        for summary in summaries:
            texts = (candidate["prediction"] for candidate in summary.extra_fields.get(CANDIDATES, ()))
            texts_by_example.append(list(dict.fromkeys(texts)))
        return texts_by_example

    def _rank(
        self, examples: Sequence[LabelledExample], texts_by_example: Sequence[Sequence[str]], checker: Checker
    ) -> list[RankedCandidates]:
        """Return each example's candidates with their qualities, by the measure that `--rank-by` names."""
        rank_by = self.settings.rank_by
        pairs = list(zip(examples, texts_by_example, strict=True))
        # This is lazy, so the checker runs only if support is asked for.
        checks = checker.check((example.document, text) for example, texts in pairs for text in texts)
        ranked = []
        for example, texts in pairs:
            rouge, support = [], []
            if rank_by != "support":
                rouge = [self._rouge(text, example) for text in texts]
            if rank_by != "rouge":  # A candidate that the checker cannot read ranks like one without support.
                support = [next(checks)["support"] or 0.0 for _ in texts]

            if rank_by == "both":  # The two measures have no common scale, so their ranks are added.
                qualities = [sum(ranks) for ranks in zip(_ranks(rouge), _ranks(support), strict=True)]
            else:
                qualities = rouge if rank_by == "rouge" else support
            ranked.append(sorted(zip(texts, qualities, strict=True), key=lambda candidate: -candidate[1]))
        return ranked

    def _rouge(self, text: str, example: LabelledExample) -> float:
        """Return a candidate's ROUGE as one number, as `--rouge-mix` says."""
        scores = rouge_f1(text, example.references, self.decoding.language)
        rouge1, rouge2 = scores["rouge1"], scores["rouge2"]
        if self.settings.rouge_mix == "mean":
            return round((rouge1 + rouge2 + scores["rougeLsum"]) / 3, 4)
        return round(2 * rouge1 * rouge2 / (rouge1 + rouge2), 4) if rouge1 else 0.0

    # Train

    def load_batch(self, step: int, world: World, budget: MicroBatchBudget) -> RankBatch:
        """Load this rank's examples with their ranked candidates.

        The ranking loss is divided by the number of examples, and the reference's loss by its number of tokens.
        """
        tokenizer, decoding = self.tokenizer, self.decoding
        indexes = self.splits.batch_indexes(step, world.share(self.splits.batch_size))
        ranked_examples = []
        counts = {"tokens": 0, "cut_inputs": 0, "cut_targets": 0}
        for index, example in zip(indexes, self.splits.examples("train", indexes), strict=True):
            candidates: RankedCandidates = orjson.loads(zlib.decompress(self._compressed_candidates[index]))
            source = tokenizer.encode_document(example.document, decoding)
            reference = tokenizer.encode_target(example.references[0], decoding.target_tokens)
            # The model has learnt to separate sentences as the references do.
            separator = "\n" if "\n" in example.references[0].strip() else " "
            texts = [text.replace("\n", separator) for text, _ in candidates]
            targets = [np.array(tokenizer.encode_target(text, decoding.target_tokens).ids) for text in texts]
            qualities = [quality for _, quality in candidates]

            ranked = RankedExample(np.array(source.ids), np.array(reference.ids), targets, qualities)
            ranked_examples.append(ranked)
            counts["tokens"] += ranked.size
            counts["cut_inputs"] += source.cut
            counts["cut_targets"] += reference.cut
        return RankBatch(
            micro_batches=list(self._loss.micro_batches(self.spec, ranked_examples, budget.tokens)),
            divisors=(len(ranked_examples), sum(len(ranked.reference) for ranked in ranked_examples)),
            counts=counts,
            flops=sum(
                self.training_flops(len(ranked.source), ranked.size - len(ranked.source)) for ranked in ranked_examples
            ),
        )


def _ranks(values: Sequence[float]) -> list[float]:
    """Return each value's rank, from the lowest up. Equal values share their rank."""
    ranks = []
    for value in values:
        lower = sum(other < value for other in values)
        equal = sum(other == value for other in values)
        ranks.append(lower + equal / 2)
    return ranks
