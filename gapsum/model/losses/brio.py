"""BRIO's loss (Liu and others, 2022): a better candidate must score higher, and the reference must stay likely.

    score f = scale * log p / penalty(length), where the length counts the end token
    ranking = Σ over each distance d of the mean over i of max(0, f[i + d] - f[i] + margin * d), the best first

Two candidates of equal quality are not compared.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gapsum.model.batches.packing import Objective, Packed, PackedBatch
from gapsum.model.batches.pair import Pair, Tokens
from gapsum.model.batches.static_shape import UNLIMITED
from gapsum.model.losses.cross_entropy import token_losses
from gapsum.model.spec import ModelSpec
from gapsum.runtime.batching import fitting


@dataclass(frozen=True)
class Ranked:
    source: Tokens
    reference: Tokens
    # The best first.
    candidates: Sequence[Tokens]
    qualities: Sequence[float]

    @property
    def targets(self) -> list[Tokens]:
        return [self.reference, *self.candidates]

    @property
    def size(self) -> int:
        return len(self.source) + sum(map(len, self.targets))


@dataclass(frozen=True)
class Calibration:
    penalty: Callable[[int], float]
    scale: float
    margin: float

    def micro_batches(self, spec: ModelSpec, examples: Sequence[Ranked], tokens: int) -> Iterator[PackedBatch]:
        """A source stands once for all its targets. The terms are the ranking and the reference's summed loss."""
        by_length = sorted(examples, key=lambda it: -len(it.source))
        return (self._batch(spec, group) for group in fitting(by_length, lambda it: it.size, tokens))

    def _batch(self, spec: ModelSpec, examples: Sequence[Ranked]) -> PackedBatch:
        # The family knows what its decoder reads. Sources of one length keep the targets in their order.
        stand_in = np.zeros(1, np.int64)
        (batch,) = spec.micro_batches([Pair(stand_in, target) for it in examples for target in it.targets], UNLIMITED)
        target = dataclasses.replace(batch.target, by_source=Packed.of([np.concatenate(it.targets) for it in examples]))
        references = np.cumsum([0, *(len(it.targets) for it in examples[:-1])])
        pairs = [
            (first + better, first + worse, self.margin * (worse - better), 1 / (len(it.qualities) - worse + better))
            for first, it in zip(references + 1, examples, strict=True)
            for worse in range(len(it.qualities))
            for better in range(worse)
            if it.qualities[better] > it.qualities[worse]
        ]
        better, worse, margins, shares = torch.tensor(pairs, dtype=torch.float32).view(-1, 4).T.contiguous()
        is_reference = torch.isin(target.example, torch.from_numpy(references))
        objective = _Ranking(
            of_references=is_reference.nonzero()[:, 0],
            of_candidates=(~is_reference).nonzero()[:, 0],
            owners=target.example[~is_reference],
            scales=torch.tensor([self.scale / self.penalty(length) for length in target.lengths]),
            better=better.long(),
            worse=worse.long(),
            margins=margins,
            shares=shares,
        )
        source = Packed.of([it.source for it in examples])
        return dataclasses.replace(batch, source=source, target=target, objective=objective)


@dataclass(frozen=True)
class _Ranking(Objective):
    # Places among the labels.
    of_references: Tensor
    of_candidates: Tensor
    # For each of the latter, its target.
    owners: Tensor
    # For each target, what its log probability is multiplied by.
    scales: Tensor
    # For each pair of candidates that is compared.
    better: Tensor
    worse: Tensor
    margins: Tensor
    shares: Tensor

    def __call__(
        self, states: Tensor, table: Tensor | None, labels: Tensor, smoothing: float, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def losses(places: Tensor, smoothing: float) -> Tensor:
            if not len(places):
                return self.scales.new_zeros(0)
            return token_losses(states.index_select(0, places), table, labels[places], smoothing, bias)

        reference, candidates = losses(self.of_references, smoothing), losses(self.of_candidates, 0.0)
        scores = -self.scales * candidates.new_zeros(len(self.scales)).index_add(0, self.owners, candidates)
        hinges = (scores.index_select(0, self.worse) - scores.index_select(0, self.better) + self.margins).relu()
        return torch.stack([(hinges * self.shares).sum(), reference.sum()]), reference.detach()
