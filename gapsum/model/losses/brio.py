"""BRIO (Liu and others, 2022) teaches a model to score better summaries higher, while the reference stays likely.

With a document's candidate summaries sorted from the best to the worst:

    score[i] = scale * log p(candidate i) / length_penalty(its length, which counts the end token)
    ranking loss = Σ over each distance d of the mean over i of max(0, score[i + d] - score[i] + margin * d)

Two candidates of equal quality are not compared. The second term of the loss is the reference's cross-entropy.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gapsum.model.batches.budget import UNLIMITED
from gapsum.model.batches.packing import CustomLoss, PackedBatch, PackedSequences
from gapsum.model.batches.pair import TokenizedPair, Tokens
from gapsum.model.losses.cross_entropy import token_losses
from gapsum.model.spec import ModelSpec
from gapsum.runtime.batching import batches_of_at_most


@dataclass(frozen=True)
class RankedExample:
    """This example holds a document, its reference summary, and candidate summaries from the best to the worst."""

    source: Tokens
    reference: Tokens
    candidates: Sequence[Tokens]
    qualities: Sequence[float]  # one for each candidate

    @property
    def targets(self) -> list[Tokens]:
        """Return all sequences that the decoder scores, with the reference first."""
        return [self.reference, *self.candidates]

    @property
    def size(self) -> int:
        """Return the number of tokens that the example takes in a micro-batch."""
        return len(self.source) + sum(len(target) for target in self.targets)


class _Comparison(NamedTuple):
    """The target with the index `better` in a micro-batch should outscore the one at `worse` by `margin`."""

    better: int
    worse: int
    margin: float
    weight: float


@dataclass(frozen=True)
class BrioLoss:
    """This holds the constants of BRIO's loss, and makes micro-batches for which a `Network` returns that loss."""

    length_penalty: Callable[[int], float]
    scale: float
    margin: float

    def micro_batches(
        self, spec: ModelSpec, examples: Sequence[RankedExample], max_tokens: int
    ) -> Iterator[PackedBatch]:
        """Split examples into micro-batches, in which each source is encoded once for all its targets.

        For such a batch, a network returns two sums: the ranking loss, and the references' cross-entropy.
        """
        longest_first = sorted(examples, key=lambda example: -len(example.source))
        groups = batches_of_at_most(longest_first, lambda example: example.size, max_tokens)
        return (self._micro_batch(spec, group) for group in groups)

    def _micro_batch(self, spec: ModelSpec, examples: Sequence[RankedExample]) -> PackedBatch:
        # Only the spec knows what its decoder reads, so it packs the targets. It may sort pairs by the length of their
        # source, so they all get the same dummy source, which keeps the targets in their order.
        dummy_source = np.zeros(1, np.int64)
        pairs = [TokenizedPair(dummy_source, target) for example in examples for target in example.targets]
        (batch,) = spec.micro_batches(pairs, UNLIMITED)

        grouped_by_source = PackedSequences.of([np.concatenate(example.targets) for example in examples])
        return dataclasses.replace(
            batch,
            source=PackedSequences.of([example.source for example in examples]),
            target=dataclasses.replace(batch.target, grouped_by_source=grouped_by_source),
            custom_loss=self._ranking_loss(examples, batch.target),
        )

    def _ranking_loss(self, examples: Sequence[RankedExample], targets: PackedSequences) -> "_RankingLoss":
        """Return the loss of a micro-batch, with all indices that it needs worked out on the host."""
        target_counts = [len(example.targets) for example in examples]
        reference_indices = list(itertools.accumulate(target_counts[:-1], initial=0))
        comparisons = []
        for example, reference_index in zip(examples, reference_indices, strict=True):
            comparisons += self._comparisons(example.qualities, first_candidate=reference_index + 1)

        is_reference_token = torch.isin(targets.example, torch.tensor(reference_indices))
        return _RankingLoss(
            reference_tokens=is_reference_token.nonzero()[:, 0],
            candidate_tokens=(~is_reference_token).nonzero()[:, 0],
            target_of_candidate_token=targets.example[~is_reference_token],
            scales=torch.tensor([self.scale / self.length_penalty(length) for length in targets.lengths]),
            better=torch.tensor([comparison.better for comparison in comparisons], dtype=torch.long),
            worse=torch.tensor([comparison.worse for comparison in comparisons], dtype=torch.long),
            margins=torch.tensor([comparison.margin for comparison in comparisons], dtype=torch.float32),
            weights=torch.tensor([comparison.weight for comparison in comparisons], dtype=torch.float32),
        )

    def _comparisons(self, qualities: Sequence[float], first_candidate: int) -> list[_Comparison]:
        """Return a comparison for every two candidates of one document that differ in quality."""
        comparisons = []
        for worse in range(len(qualities)):
            for better in range(worse):
                if qualities[better] > qualities[worse]:
                    distance = worse - better
                    pairs_at_distance = len(qualities) - distance
                    comparisons.append(
                        _Comparison(
                            better=first_candidate + better,
                            worse=first_candidate + worse,
                            margin=self.margin * distance,
                            weight=1 / pairs_at_distance,
                        )
                    )
        return comparisons


@dataclass(frozen=True)
class _RankingLoss(CustomLoss):
    """This computes BRIO's two terms for one micro-batch."""

    # These two are indices into the batch's labels.
    reference_tokens: Tensor
    candidate_tokens: Tensor
    target_of_candidate_token: Tensor  # [candidate tokens]
    scales: Tensor  # [targets], the factor from a target's log probability to its score
    # These four are the fields of `_Comparison`, each [comparisons].
    better: Tensor
    worse: Tensor
    margins: Tensor
    weights: Tensor

    def __call__(
        self, states: Tensor, embedding: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return [the ranking loss, the references' summed loss], and the loss of each reference token."""

        def losses_at(indices: Tensor, smoothing: float) -> Tensor:
            if not len(indices):
                return self.scales.new_zeros(0)
            return token_losses(states.index_select(0, indices), embedding, labels[indices], smoothing, bias)

        reference_losses = losses_at(self.reference_tokens, smoothing)
        candidate_losses = losses_at(self.candidate_tokens, smoothing=0.0)
        zeros = candidate_losses.new_zeros(len(self.scales))
        negative_log_probabilities = zeros.index_add(0, self.target_of_candidate_token, candidate_losses)
        scores = -self.scales * negative_log_probabilities
        hinges = (scores.index_select(0, self.worse) - scores.index_select(0, self.better) + self.margins).relu()
        ranking_loss = (hinges * self.weights).sum()
        return torch.stack([ranking_loss, reference_losses.sum()]), reference_losses.detach()
