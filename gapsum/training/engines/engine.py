"""An engine turns micro-batches into optimizer steps. This one is plain PyTorch; `_zero` has DeepSpeed's."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gapsum.model.memory import HardwareLayout
from gapsum.model.packing import PackedBatch
from gapsum.training.distributed.world import World
from gapsum.training.engines.cuda_graph import PassGraph
from gapsum.training.engines.exchange import Exchange
from gapsum.training.optim.adafactor import Adafactor
from gapsum.training.optim.adamw import AdamW
from gapsum.training.optim.slices import Partition, Slice
from gapsum.training.task import Group


class UpdateRule(Protocol):
    def update(self, gradients: Tensor, rate: float, step: int) -> Tensor:
        """Returns a number that is finite if the gradients were, without waiting for the device."""

    def whole_state(self) -> dict[str, Tensor]:
        """State that every rank has whole, by name."""

    def sliced_state(self) -> dict[str, Tensor]:
        """State that is laid out like the partition's weights, by kind."""


class Engine(ABC):
    partitions: list[Partition]  # one for each group
    rules: list[UpdateRule]

    def __init__(self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout) -> None:
        self.model, self.world, self.layout = model, world, layout
        # Tensors of one shape lie side by side, so that the optimizer treats them together.
        self.groups = [
            Group(dict(sorted(group.parameters.items(), key=lambda item: tuple(item[1].shape))), group.schedule)
            for group in groups
        ]
        # Stages 2 and 3 communicate in every pass, so all ranks must make equally many.
        self.in_lockstep = layout.zero_stage >= 2

    def _make_rules(self, weight_decay: float) -> None:
        rule = AdamW if self.layout.optimizer == "adamw" else Adafactor
        self.rules = [rule(partition, self.world, weight_decay) for partition in self.partitions]

    def _update_group(self, index: int, gradients: Tensor, step: int) -> Tensor:
        with torch.no_grad():
            return self.rules[index].update(gradients, self.groups[index].schedule.rate(step), step)

    def computing(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.layout.bf16)

    @abstractmethod
    def accumulate(self, batch: Any, scale: float, last: bool) -> Tensor:
        """Add the gradient of `scale` * loss to the sum over all ranks, and return the loss. `batch` is on the host."""

    @abstractmethod
    def step(self, step: int) -> Tensor:
        """Apply the gradients. Returns a number that is finite, on every rank, only if they were."""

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

    gradients: list[Tensor]  # flat and fp32, one for each group
    graph: PassGraph | None = None

    def _prepare(self, weight_decay: float) -> None:
        self._scale = torch.zeros((), device=self.world.device)
        self._exchange = Exchange(self.model, self.groups, self.gradients) if self.world.size > 1 else None
        self._make_rules(weight_decay)

    def _pass(self, batch: Any) -> Tensor:
        with self.computing():
            loss = self.model(batch)
        (loss * self._scale).backward()
        return loss.detach()

    def capture(self, batch: PackedBatch) -> None:
        """From now on, a pass on a batch of this static shape is one launch."""

        def run(on_device: PackedBatch) -> Tensor:
            with self._exchange.capturing() if self._exchange else contextlib.nullcontext():
                return self._pass(on_device)

        self.graph = PassGraph(run, batch.to(self.world.device))

    def accumulate(self, batch: Any, scale: float, last: bool) -> Tensor:
        self._scale.fill_(scale)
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
        """Over all ranks, which must all enter. They are zero afterwards."""
        if self._exchange:
            self._exchange.finish()
        yield self.gradients
        self.forget_gradients()

    def forget_gradients(self) -> None:
        for gradients in self.gradients:
            gradients.zero_()

    def step(self, step: int) -> Tensor:
        with self.summed_gradients():
            checks = [self._update_group(index, own, step) for index, own in enumerate(self._own_gradients())]
            self.publish_weights()
        return torch.stack(checks).sum()

    def _own_gradients(self) -> Sequence[Tensor]:
        """Those of the partitions."""
        return self.gradients


class PlainEngine(LocalEngine):
    """Every rank has everything."""

    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        self.gradients = []
        self.partitions = [self._flattened(group) for group in self.groups]
        model.to(world.device)
        self._prepare(weight_decay)

    def _flattened(self, group: Group) -> Partition:
        weights = torch.empty(sum(p.numel() for p in group.parameters.values()), device=self.world.device)
        self.gradients.append(torch.zeros_like(weights))
        slices, offset = [], 0
        for name, parameter in group.parameters.items():
            piece = Slice(name, tuple(parameter.shape), 0, parameter.numel(), offset)
            parameter.data = piece.of(weights).view(piece.shape).copy_(parameter.detach())
            parameter.grad = piece.of(self.gradients[-1]).view(piece.shape)
            slices.append(piece)
            offset += piece.length
        return Partition(weights, slices, sharded=False)

    def publish_weights(self) -> None:
        """The model's parameters are views of them."""
