"""An encoder-decoder that writes candidates, and learns from their order."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch

from finetune.calibration.quality import Rated
from finetune.calibration.settings import CalibrateSettings
from finetune.data.dataset import LabelledExample
from finetune.models.summary import CANDIDATES
from finetune.models.writer import write_summaries
from finetune.training.systems.seq2seq import Seq2SeqSystem
from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.losses.brio import BrioLoss, RankedExample
from gapsum.model.search.decoding import CandidateSearch
from gapsum.model.spec import Network
from gapsum.training.task import RankBatch

# At the usual length, a score is this times a token's mean log probability. BRIO's for CNN/DailyMail is about that.
_SCALE_BY_TOKEN = 0.015


class CalibratingSystem(Seq2SeqSystem):
    def candidate_writer(
        self, search: CandidateSearch | None, device: torch.device
    ) -> Callable[[Sequence[LabelledExample]], list[list[str]]]:
        """Gives each example's distinct candidates. It loads the starting model, if it is called at all."""

        @functools.cache
        def start() -> Network:
            network = self._new_spec().network().to(device)
            network.chunking = self._chunking
            return network

        def write(examples: Sequence[LabelledExample]) -> list[list[str]]:
            documents = (example.document for example in examples)
            summaries = write_summaries(  # From the same tokens that the training step reads.
                start(), self._codec, self._decoding, documents, long_documents="cut", candidates=search
            )
            return [[*dict.fromkeys(it["prediction"] for it in each.details.get(CANDIDATES, ()))] for each in summaries]

        return write

    def calibration(self, settings: CalibrateSettings, sample: Sequence[LabelledExample]) -> BrioLoss:
        """Return how candidates are scored. A stored run without a `rank_alpha` takes the search's own penalty."""
        decoding = self._decoding
        if settings.rank_alpha is not None:
            decoding = dataclasses.replace(decoding, length_penalty="transformers", alpha=settings.rank_alpha)
        lengths = [len(self._codec.target(it.references[0], self._decoding.target_tokens).ids) for it in sample]
        usual = round(statistics.fmean(lengths or [1]))
        scale = settings.rank_scale or _SCALE_BY_TOKEN * decoding.length_divisor(usual) / usual
        return BrioLoss(decoding.length_divisor, scale, settings.rank_margin)

    def ranking_work(
        self, examples: Sequence[tuple[LabelledExample, Rated]], calibration: BrioLoss, budget: MicroBatchBudget
    ) -> RankBatch:
        codec, limits = self._codec, self._decoding
        ranked, counts = [], dict.fromkeys(("tokens", "cut_inputs", "cut_targets"), 0)
        for example, candidates in examples:
            source = codec.source(example.document, limits.input_tokens, limits.prefix)
            reference = codec.target(example.references[0], limits.target_tokens)
            # The model has learnt the references' way to part sentences.
            joint = "\n" if "\n" in example.references[0].strip() else " "
            targets = [
                np.array(codec.target(it.replace("\n", joint), limits.target_tokens).ids) for it, _ in candidates
            ]
            ranked.append(
                RankedExample(np.array(source.ids), np.array(reference.ids), targets, [it for _, it in candidates])
            )
            counts["tokens"] += ranked[-1].size
            counts["cut_inputs"] += source.cut
            counts["cut_targets"] += reference.cut
        return RankBatch(
            micro_batches=list(calibration.micro_batches(self._spec, ranked, budget.tokens)),
            divisors=(len(ranked), sum(len(it.reference) for it in ranked)),
            counts=counts,
            flops=sum(self._flops(len(it.source), it.size - len(it.source)) for it in ranked),
        )
