"""An engine turns micro-batches into optimizer steps. This one is plain PyTorch; `zero` has DeepSpeed's."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import HardwareLayout
from gapsum.training.distributed.world import World
from gapsum.training.engines.buckets import Bucket, buckets_of, slices_of
from gapsum.training.engines.cuda_graph import PassGraph
from gapsum.training.engines.exchange import Exchange
from gapsum.training.engines.gradient_sums import GradientSums
from gapsum.training.optim.guard import Guard
from gapsum.training.optim.muon import BESIDE_MUON, hidden_matrices
from gapsum.training.optim.rules import OPTIMIZERS, UpdateRule
from gapsum.training.optim.slices import Partition
from gapsum.training.optim.step import Step
from gapsum.training.task import Group

# One number for all terms of the loss, or one for each.
Scale = float | Sequence[float]
_MOST_TERMS = 16


def _by_optimizer(model: nn.Module, groups: Sequence[Group], usual: str) -> Iterator[Group]:
    """Muon takes only matrices, so the rest of its group becomes another."""
    for group in groups:
        if (group.optimizer or usual) != "muon":
            yield group
            continue
        matrices = hidden_matrices(model)
        for taken, optimizer, suffix in ((True, "muon", ""), (False, BESIDE_MUON, "_adamw")):
            if part := {name: it for name, it in group.parameters.items() if (it in matrices) == taken}:
                yield Group(part, group.schedule, (group.name + suffix).lstrip("_"), optimizer)


def _sorted_by_shape(group: Group) -> Group:
    """The optimizer treats tensors of one shape together. Small vectors go last, where they misalign no matrix."""
    named = sorted(group.parameters.items(), key=lambda pair: (pair[1].dim(), pair[1].shape), reverse=True)
    return dataclasses.replace(group, parameters=dict(named))


class Engine(ABC):
    partitions: list[Partition]  # one for each group
    rules: list[UpdateRule]
    guard: Guard | None = None

    def __init__(self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout) -> None:
        self.model, self.world, self.layout = model, world, layout
        self.groups = [_sorted_by_shape(group) for group in _by_optimizer(model, groups, layout.optimizer)]
        # Stages 2 and 3 communicate in every pass, so all ranks must make equally many.
        self.in_lockstep = layout.zero_stage >= 2
        # On the device, where a CUDA graph reads them anew in every replay.
        self._scales = torch.zeros(_MOST_TERMS, device=world.device)

    def _make_rules(self, weight_decay: float) -> None:
        self.rules = [
            OPTIMIZERS[group.optimizer or self.layout.optimizer](partition, self.world, weight_decay)
            for group, partition in zip(self.groups, self.partitions, strict=True)
        ]

    @torch.no_grad()
    def _update(self, gradients: Sequence[Tensor], number: int, sums: Tensor | None) -> Tensor:
        """With each partition's gradients. Returns this rank's part of their squared norm, before any clipping."""
        copies = 1 if self.partitions[0].sharded else self.world.size
        squares = torch.stack([torch.linalg.vector_norm(it) for it in gradients]).square().sum() / copies
        squares, step = squares.to(self.world.device), Step(1.0, number)
        if guard := self.guard:
            assert sums is not None
            loss, total = self.world.sum_(torch.stack([self._scaled_sum(sums).float(), squares]))
            norm, home = total.sqrt(), gradients[0].device
            if guard.clip_norm:
                torch._foreach_mul_(list(gradients), guard.clipping(norm).to(home))
            if guard.skips_spikes:
                count = (number - guard.skipped).to(home)
                taken = guard.taken(torch.stack([loss, norm])).to(home)
                step = Step(taken, count, taken)
        for group, rule, own in zip(self.groups, self.rules, gradients, strict=True):
            rule.update(own, dataclasses.replace(step, rate=step.rate * group.schedule.rate(number)))
        return squares

    def _set_scales(self, scale: Scale) -> None:
        scales = scale if isinstance(scale, Sequence) else [scale]
        if len(set(scales)) == 1:
            self._scales.fill_(scales[0])
            return
        self._scales.zero_()
        for index, value in enumerate(scales):
            if value:
                self._scales[index].fill_(value)  # Assigning a number would wait for the GPU.

    def _scaled_sum(self, terms: Tensor) -> Tensor:
        return (terms * self._scales[: terms.numel()]).sum()

    def computing(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.layout.bf16)

    @abstractmethod
    def accumulate(self, batch: Any, scale: Scale, last: bool) -> Tensor:
        """Add the gradient of Σ scale * term of a batch on the host to the ranks' sum, and return the terms."""

    @abstractmethod
    def step(self, step: int, sums: Tensor | None = None) -> Tensor:
        """Apply the gradients. Returns this rank's part of their squared norm over all groups, on the device.

        A guard needs `sums`: this rank's terms, added up over the step's passes.
        """

    @abstractmethod
    def publish_weights(self) -> None:
        """Make the model use the partitions' weights, after those were overwritten."""

    def close(self) -> None:  # noqa: B027
        """Let its memory be freed, for the next run in this process."""

    def _whole_model(self) -> nn.Module:
        return self.model

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """A model that each rank can run alone, as often as it likes. All ranks must enter."""
        model = self._whole_model().eval()
        with torch.no_grad(), self.computing():
            yield model
        self.model.train()


class LocalEngine(Engine):
    """Each rank sums its own whole gradient, which is exchanged once in a step. So a pass can be a CUDA graph."""

    # One for each group: its buckets, and its flat fp32 gradients.
    layouts: list[list[Bucket]]
    gradients: list[Tensor]
    graph: PassGraph | None = None

    def _prepare(self, weight_decay: float, own_sums: list[Tensor] | None = None) -> None:
        """`own_sums` take the summed gradients of partitions that are sharded."""
        self._own_sums = own_sums
        exchanges = own_sums or self.world.size > 1
        self._exchange = Exchange(self.model, self.layouts, self.gradients, own_sums) if exchanges else None
        on_complete = self._exchange.gradient_is_complete if self._exchange else lambda name: None
        self._sums = GradientSums(self.layouts, self.gradients, on_complete)
        self._make_rules(weight_decay)

    def _pass(self, batch: Any) -> Tensor:
        with self.computing():
            loss = self.model(batch)
        self._scaled_sum(loss).backward()
        self._sums.end_pass()
        return loss.detach()

    def capture(self, batch: PackedBatch) -> None:
        """From now on, a pass on a batch of this static shape is one launch."""

        def run(on_device: PackedBatch) -> Tensor:
            with self._exchange.capturing() if self._exchange else contextlib.nullcontext():
                return self._pass(on_device)

        self.graph = PassGraph(run, batch.to(self.world.device))

    def accumulate(self, batch: Any, scale: Scale, last: bool) -> Tensor:
        self._set_scales(scale)
        exchange = self._exchange if last else None
        if self.graph and batch.static:
            loss = self.graph.replay(batch)
            if exchange:
                exchange.follow_graph()
            return loss
        if exchange:
            exchange.arm()
        return self._pass(batch.to(self.world.device))

    @contextlib.contextmanager
    def summed_gradients(self) -> Iterator[list[Tensor]]:
        """Give the partitions' gradients, summed over all ranks, which must all enter. The next pass starts at zero."""
        if self._exchange:
            self._exchange.finish()
        yield self._own_sums or self.gradients
        self.forget_gradients()

    def forget_gradients(self) -> None:
        self._sums.forget_pass()
        for gradients in self.gradients:
            gradients.zero_()

    def spoil_weights(self) -> None:
        """For a check: if weights are gathered, make the next pass go wrong unless it waits for them."""

    def step(self, step: int, sums: Tensor | None = None) -> Tensor:
        with self.summed_gradients() as gradients:
            return self._update(gradients, step, sums)


class PlainEngine(LocalEngine):
    """Every rank has everything."""

    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        self.layouts = [buckets_of(model, group, shards=1) for group in self.groups]
        self.partitions = [self._flattened(*pair) for pair in zip(self.groups, self.layouts, strict=True)]
        self.gradients = [torch.zeros_like(partition.weights) for partition in self.partitions]
        model.to(world.device)
        self._prepare(weight_decay)

    def _flattened(self, group: Group, buckets: Sequence[Bucket]) -> Partition:
        weights = torch.zeros(sum(bucket.size for bucket in buckets), device=self.world.device)
        for bucket in buckets:
            for _, parameter, place in bucket.places():
                parameter.data = weights[place].view(parameter.shape).copy_(parameter.detach())
        return Partition(weights, slices_of(group, buckets, shards=1, rank=0))

    def publish_weights(self) -> None:
        """The model's parameters are views of them."""
