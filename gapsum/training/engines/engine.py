"""The interface between the loop and the hardware, and the engine that needs only PyTorch.

An engine runs the forward and backward passes, sums the gradients over the ranks, and updates the weights:

    Engine
        LocalEngine           each rank accumulates its whole gradient, and the ranks sum them once in a step
            PlainEngine       ZeRO stage 0
            LocalZeroEngine   stage 1 in bf16, in `zero.py`
        DeepSpeedEngine       stage 1 in fp32 or with offload, and stages 2 and 3, in `zero.py`

`zero.build_engine` chooses among them. By default, one process has stage 0, and several have the lowest stage from 1 up
that fits the memory. In every engine, `Engine._update_weights` hands the learning rate to the optimizers.
"""

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import HardwareLayout
from gapsum.training.distributed.world import World
from gapsum.training.engines.buckets import Bucket, slices_of_rank, split_into_buckets
from gapsum.training.engines.cuda_graph import ForwardBackwardGraph
from gapsum.training.engines.gradients import GradientAccumulator, GradientReducer
from gapsum.training.optim.adafactor import Adafactor
from gapsum.training.optim.adamw import AdamW
from gapsum.training.optim.guard import GradientGuard
from gapsum.training.optim.muon import Muon, hidden_matrices
from gapsum.training.optim.optimizer import Optimizer, OptimizerStep
from gapsum.training.optim.slices import Partition
from gapsum.training.task import ParameterGroup

# The optimizer of the parameters that Muon does not take.
_ADAMW_BESIDE_MUON = "adamw-beside-muon"
# Each optimizer is made from a partition, the ranks and the weight decay.
OPTIMIZERS: dict[str, Callable[[Partition, World, float], Optimizer]] = {
    "adafactor": Adafactor,
    "adamw": AdamW,
    "muon": Muon,
    _ADAMW_BESIDE_MUON: functools.partial(AdamW, beta2=0.95),
}

# The factor of each term of the loss, or one factor for all terms.
LossScales = float | Sequence[float]
_MAX_LOSS_TERMS = 16


class Engine(ABC):
    """Holds the model and its optimizers.

    A training step calls `forward_backward` for each micro-batch, then `reduce_gradients`, and then `step`. None of
    these makes the host wait for the device, unless DeepSpeed does.
    """

    # Each parameter group has a partition, which is this rank's part of its fp32 weights, and an optimizer.
    partitions: list[Partition]
    optimizers: list[Optimizer]
    # This clips the gradients and skips spikes, if the run asks for either.
    guard: GradientGuard | None = None

    def __init__(
        self, model: nn.Module, groups: Sequence[ParameterGroup], world: World, layout: HardwareLayout
    ) -> None:
        self.model = model
        self.world = world
        self.layout = layout
        self.groups = [_sort_by_shape(group) for group in _split_muon_groups(model, groups, layout.optimizer)]
        # Stages 2 and 3 communicate in every micro-batch, so all ranks must run equally many.
        self.needs_equal_micro_batch_counts = layout.zero_stage >= 2
        # The scales are on the device, where a CUDA graph reads them anew in every replay.
        self._loss_scales = torch.zeros(_MAX_LOSS_TERMS, device=world.device)

    @abstractmethod
    def forward_backward(self, micro_batch: Any, loss_scales: LossScales, last: bool) -> Tensor:
        """Run a micro-batch that is on the host, and accumulate the gradient of its scaled loss.

        Return the unscaled sum of each term of the loss. `last` marks the step's last micro-batch, during whose
        backward pass the ranks begin to sum their gradients.
        """

    @abstractmethod
    def reduce_gradients(self) -> None:
        """Finish summing the gradients over the ranks. All ranks must call this before `step`."""

    @abstractmethod
    def step(self, step: int, loss_sums: Tensor | None = None) -> Tensor:
        """Update the weights and zero the gradients. Return this rank's part of the squared gradient norm.

        The norm covers all groups, and is taken before clipping. A guard needs `loss_sums`, the sum of what
        `forward_backward` has returned on this rank in this step.
        """

    @abstractmethod
    def publish_weights(self) -> None:
        """Make the model use the partitions' weights, after those were overwritten from a checkpoint."""

    @contextlib.contextmanager
    def model_for_evaluation(self) -> Iterator[nn.Module]:
        """Yield a whole model in evaluation mode, which each rank can run alone. All ranks must enter."""
        model = self._whole_model().eval()
        with torch.no_grad(), self.autocast():
            yield model
        self.model.train()

    def autocast(self) -> torch.autocast:
        """Return the context in which the model computes in the run's precision."""
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled=self.layout.bf16)

    def close(self) -> None:  # noqa: B027
        """Let the engine's memory be freed, for the next run in this process."""

    def _whole_model(self) -> nn.Module:
        """Return a model that has all its current weights on this rank."""
        return self.model

    def _build_optimizers(self, weight_decay: float) -> None:
        """Give each partition its group's optimizer, or else the run's `--optimizer`, which the layout names."""
        self.optimizers = [
            OPTIMIZERS[group.optimizer or self.layout.optimizer](partition, self.world, weight_decay)
            for group, partition in zip(self.groups, self.partitions, strict=True)
        ]

    def _set_loss_scales(self, loss_scales: LossScales) -> None:
        """Put the scales on the device. This uses `fill_`, because assigning a number would wait for the GPU."""
        scales = loss_scales if isinstance(loss_scales, Sequence) else [loss_scales]
        if len(set(scales)) == 1:
            self._loss_scales.fill_(scales[0])
            return
        self._loss_scales.zero_()
        for index, scale in enumerate(scales):
            if scale:
                self._loss_scales[index].fill_(scale)

    def _scaled_loss(self, loss_sums: Tensor) -> Tensor:
        """Return the scalar to differentiate: the sum of each term times its scale."""
        return (loss_sums * self._loss_scales[: loss_sums.numel()]).sum()

    @torch.no_grad()
    def _update_weights(self, gradients: Sequence[Tensor], step: int, loss_sums: Tensor | None) -> Tensor:
        """Run each partition's optimizer on its summed gradients. Return this rank's part of their squared norm."""
        # Where the weights are not sharded, every rank has the whole gradient, and counts an equal share of it.
        copies = 1 if self.partitions[0].is_sharded else self.world.size
        norms = torch.stack([torch.linalg.vector_norm(gradient) for gradient in gradients])
        squared_norm = (norms.square().sum() / copies).to(self.world.device)

        # The guard clips the gradients in place, and may skip the step. The `learning_rate` of `unit_step` is only a
        # factor on the schedule's: 1, or 0 for a skipped step.
        unit_step = OptimizerStep(learning_rate=1.0, number=step)
        if self.guard:
            assert loss_sums is not None
            rank_values = torch.stack([self._scaled_loss(loss_sums).float(), squared_norm])
            loss, total_squared_norm = self.world.all_reduce_(rank_values)
            unit_step = self.guard.apply(gradients, loss, total_squared_norm.sqrt(), step)

        for group, optimizer, gradient in zip(self.groups, self.optimizers, gradients, strict=True):
            learning_rate = unit_step.learning_rate * group.schedule.learning_rate(step)
            optimizer.update(gradient, dataclasses.replace(unit_step, learning_rate=learning_rate))
        return squared_norm


class LocalEngine(Engine):
    """Accumulates each rank's whole gradient in fp32, and sums the ranks' gradients once in a step.

    "Local" says where the micro-batches' gradients are accumulated. The run may have any number of ranks.
    A forward and backward pass then needs no other rank, so it can be captured as a CUDA graph.
    """

    # Each parameter group has its buckets, and a flat fp32 buffer with this rank's gradients.
    buckets_by_group: list[list[Bucket]]
    gradients: list[Tensor]
    graph: ForwardBackwardGraph | None = None

    def _set_up_gradients(self, gradient_shards: list[Tensor] | None = None) -> None:
        """Hook into the backward pass. With sharded weights, `gradient_shards` receive this rank's part of the sum."""
        # After `reduce_gradients`, these hold the summed gradient of each partition.
        self.reduced_gradients = self.gradients if gradient_shards is None else gradient_shards
        self._reducer = None
        if gradient_shards is not None or self.world.size > 1:
            self._reducer = GradientReducer(self.model, self.buckets_by_group, self.gradients, gradient_shards)
        on_ready = self._reducer.mark_ready if self._reducer else lambda name: None
        self._accumulator = GradientAccumulator(self.buckets_by_group, self.gradients, on_ready)

    def forward_backward(self, micro_batch: Any, loss_scales: LossScales, last: bool) -> Tensor:
        """Replay the CUDA graph if the micro-batch has its fixed shape, and otherwise run the model.

        With several ranks, the last micro-batch also starts the collectives that sum the gradients.
        """
        self._set_loss_scales(loss_scales)
        reducer = self._reducer if last else None
        if self.graph and micro_batch.static:
            loss_sums = self.graph.replay(micro_batch)
            if reducer:
                reducer.reduce_during_replay()
            return loss_sums
        if reducer:
            reducer.reduce_during_next_backward()
        return self._run_model(micro_batch.to(self.world.device))

    def _run_model(self, micro_batch: Any) -> Tensor:
        """Run the forward and the backward pass on a micro-batch that is on the device."""
        with self.autocast():
            loss_sums = self.model(micro_batch)
        self._scaled_loss(loss_sums).backward()
        self._accumulator.add_vector_gradients()
        return loss_sums.detach()

    def reduce_gradients(self) -> None:
        """Finish the collectives that the last backward pass began. One process without ZeRO has none."""
        if self._reducer:
            self._reducer.finish()

    def step(self, step: int, loss_sums: Tensor | None = None) -> Tensor:
        """Run the optimizers on the summed gradients, and zero the buffers for the next step."""
        assert not (self._reducer and self._reducer.is_under_way), "reduce_gradients must come before step"
        squared_norm = self._update_weights(self.reduced_gradients, step, loss_sums)
        self.zero_gradients()
        return squared_norm

    def zero_gradients(self) -> None:
        """Discard all that was accumulated."""
        self._accumulator.drop_vector_gradients()
        for gradient in self.gradients:
            gradient.zero_()

    def capture(self, micro_batch: PackedBatch) -> None:
        """Record a CUDA graph, so that each later micro-batch of this static shape takes one launch."""

        def run_model(on_device: PackedBatch) -> Tensor:
            with self._reducer.capturing() if self._reducer else contextlib.nullcontext():
                return self._run_model(on_device)

        self.graph = ForwardBackwardGraph(run_model, micro_batch.to(self.world.device))

    def poison_weights(self) -> None:
        """Make the next forward pass give NaN unless it waits for the gathered weights. The tuner tests with this.

        It does nothing in an engine that gathers no weights.
        """


class PlainEngine(LocalEngine):
    """Trains with plain data parallelism: every rank has all weights and all optimizer state."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[ParameterGroup],
        world: World,
        layout: HardwareLayout,
        weight_decay: float,
    ) -> None:
        super().__init__(model, groups, world, layout)
        self.buckets_by_group = [split_into_buckets(model, group, shards=1) for group in self.groups]
        self.partitions = [
            self._flatten_weights(group, buckets)
            for group, buckets in zip(self.groups, self.buckets_by_group, strict=True)
        ]
        self.gradients = [torch.zeros_like(partition.weights) for partition in self.partitions]
        model.to(world.device)
        self._set_up_gradients()
        self._build_optimizers(weight_decay)

    def _flatten_weights(self, group: ParameterGroup, buckets: Sequence[Bucket]) -> Partition:
        """Move a group's weights into one flat buffer on the device, and make its parameters views of that."""
        weights = torch.zeros(sum(bucket.size for bucket in buckets), device=self.world.device)
        for bucket in buckets:
            for name, span in bucket.spans().items():
                parameter = group.parameters[name]
                parameter.data = weights[span].view(parameter.shape).copy_(parameter.detach())
        return Partition(weights, slices_of_rank(group, buckets, shards=1, rank=0))

    def publish_weights(self) -> None:
        """Do nothing, because the model's parameters are views of the partitions' weights."""


def _split_muon_groups(
    model: nn.Module, groups: Sequence[ParameterGroup], default_optimizer: str
) -> Iterator[ParameterGroup]:
    """Yield the groups, with each group of Muon split in two: its hidden matrices, and the rest for AdamW."""
    for group in groups:
        if (group.optimizer or default_optimizer) != "muon":
            yield group
            continue
        matrices = hidden_matrices(model)
        for_muon = {name: parameter for name, parameter in group.parameters.items() if parameter in matrices}
        for_adamw = {name: parameter for name, parameter in group.parameters.items() if name not in for_muon}
        if for_muon:
            yield ParameterGroup(for_muon, group.schedule, group.name, "muon")
        if for_adamw:
            name = f"{group.name}_adamw" if group.name else "adamw"
            yield ParameterGroup(for_adamw, group.schedule, name, _ADAMW_BESIDE_MUON)


def _sort_by_shape(group: ParameterGroup) -> ParameterGroup:
    """Return the group with tensors of one shape side by side, since the optimizers process those together.

    Small vectors go last, where they misalign no matrix.
    """
    parameters = group.parameters
    names = sorted(parameters, key=lambda name: (parameters[name].dim(), parameters[name].shape), reverse=True)
    return dataclasses.replace(group, parameters={name: parameters[name] for name in names})
