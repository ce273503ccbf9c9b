"""The two engines that shard the training state with DeepSpeed's ZeRO, and the choice among all engines."""

import copy
import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import HardwareLayout
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.world import COLLECTIVE_TIMEOUT, World
from gapsum.training.engines import deepspeed_internals
from gapsum.training.engines.buckets import slices_of_rank, split_into_buckets
from gapsum.training.engines.deepspeed_setup import deepspeed_config, importing_deepspeed
from gapsum.training.engines.engine import Engine, LocalEngine, LossScales, PlainEngine
from gapsum.training.engines.weight_gather import WeightGatherer, is_block
from gapsum.training.optim.slices import Partition
from gapsum.training.task import ParameterGroup


def build_engine(
    model: nn.Module, groups: Sequence[ParameterGroup], world: World, layout: HardwareLayout, weight_decay: float
) -> Engine:
    """Return the engine for the layout's ZeRO stage and precision. It moves the model to the device."""
    if layout.zero_stage == 0:
        return PlainEngine(model, groups, world, layout, weight_decay)
    if layout.accumulates_locally:
        return LocalZeroEngine(model, groups, world, layout, weight_decay)
    return DeepSpeedEngine(model, groups, world, layout, weight_decay)


class _ShardedEngine(Engine):
    """An engine whose flat buffers DeepSpeed makes, with each rank's shard of the fp32 master weights."""

    def _initialize_deepspeed(
        self,
        parameters_by_group: Sequence[list[nn.Parameter]],
        on_step: Callable[[int], None],
        padding: Sequence[nn.Parameter] = (),
    ) -> None:
        """Hand the model to DeepSpeed, and find this rank's partitions in its buffers.

        Each group's parameters are in the order of its buffer, with those of `padding` among them. `on_step` gets a
        group's index when DeepSpeed wants that group updated.
        """
        original_weights = {
            name: parameter.data for group in self.groups for name, parameter in group.parameters.items()
        }
        parameter_count = sum(weights.numel() for weights in original_weights.values())
        with importing_deepspeed(self.world) as deepspeed:
            block_classes = {type(module) for module in self.model.modules() if is_block(module)}
            if block_classes:
                deepspeed.utils.set_z3_leaf_modules(self.model, list(block_classes))
            self._deepspeed, *_ = deepspeed.initialize(
                model=_AutocastModel(self.model, self.autocast, padding),
                optimizer=_CallbackOptimizer(parameters_by_group, on_step),
                config=deepspeed_config(self.layout, parameter_count),
            )
        self._zero_optimizer = self._deepspeed.optimizer
        # DeepSpeed makes a process group of its own, which has torch's shorter default timeout.
        self._deepspeed.data_parallel_group.set_timeout(COLLECTIVE_TIMEOUT)

        shapes = {name: tuple(weights.shape) for name, weights in original_weights.items()}
        self.partitions = self._find_partitions(shapes)
        if self.layout.bf16:  # DeepSpeed makes its fp32 masters from weights that it has already rounded.
            for partition in self.partitions:
                for piece in partition.slices:
                    piece.of(partition.weights).copy_(original_weights[piece.name].flatten()[piece.span])

    @abstractmethod
    def _find_partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        """Return this rank's partition of each group. `shapes` has the shapes of the whole tensors, by name."""

    def close(self) -> None:
        """Free DeepSpeed's buffers and hooks, if this process is the only rank."""
        if self.world.size == 1:  # Several ranks exit when their run ends, and one may be stuck in a collective.
            self._deepspeed.destroy()


class LocalZeroEngine(_ShardedEngine, LocalEngine):
    """Runs ZeRO stage 1 in bf16 on DeepSpeed's buffers, but with gapsum's own collectives.

    DeepSpeed itself would all-reduce only after the last backward pass, wait for a norm of every tensor, and then
    gather the weights before anything else runs. Here each bucket is reduce-scattered during the backward pass, which
    sends half as much, and is gathered during the next forward pass.
    """

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[ParameterGroup],
        world: World,
        layout: HardwareLayout,
        weight_decay: float,
    ) -> None:
        super().__init__(model, groups, world, layout)
        self.buckets_by_group = [split_into_buckets(model, group, shards=world.size) for group in self.groups]
        parameters_by_group, padding = self._parameters_with_padding()
        # Without this, DeepSpeed's flat buffer would keep autograd's nodes on the default stream, which no CUDA graph
        # can capture.
        with torch.no_grad():
            self._initialize_deepspeed(parameters_by_group, on_step=lambda group_index: None, padding=padding)

        buffers = deepspeed_internals.bf16_buffers(self._zero_optimizer)
        self._weights = buffers.weights
        self.gradients = buffers.gradients
        self._gatherer = WeightGatherer(model, self.buckets_by_group, buffers.weights, buffers.master_shards)
        self._set_up_gradients(gradient_shards=[torch.zeros_like(shards.detach()) for shards in buffers.master_shards])
        self._build_optimizers(weight_decay)
        self.publish_weights()

    def _parameters_with_padding(self) -> tuple[list[list[nn.Parameter]], list[nn.Parameter]]:
        """Return each group's parameters in the order of its buckets, and the dummies among them that are padding."""
        parameters_by_group, padding = [], []
        for buckets in self.buckets_by_group:
            parameters: list[nn.Parameter] = []
            for bucket in buckets:
                parameters += bucket.parameters.values()
                if bucket.padding:
                    dummy = nn.Parameter(torch.zeros(bucket.padding))
                    parameters.append(dummy)
                    padding.append(dummy)
            parameters_by_group.append(parameters)
        return parameters_by_group, padding

    def _find_partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        """Give the rank its shard of each bucket in turn, in place of the one range that DeepSpeed has filled in."""
        master_shards = deepspeed_internals.bf16_buffers(self._zero_optimizer).master_shards
        partitions = []
        for group, buckets, shards in zip(self.groups, self.buckets_by_group, master_shards, strict=True):
            slices_of = functools.partial(slices_of_rank, group, buckets, self.world.size)
            partitions.append(Partition(shards.zero_(), slices_of(self.world.rank), slices_of))
        return partitions

    def forward_backward(self, micro_batch: Any, loss_scales: LossScales, last: bool) -> Tensor:
        """Start gathering the weights if the last step has changed them, and then run the micro-batch."""
        self._gatherer.before_forward()
        return super().forward_backward(micro_batch, loss_scales, last)

    def step(self, step: int, loss_sums: Tensor | None = None) -> Tensor:
        """Update this rank's fp32 shards and round them to bf16. The next forward pass gathers them."""
        squared_norm = super().step(step, loss_sums)
        self._gatherer.masters_changed()
        return squared_norm

    def publish_weights(self) -> None:
        """Round the fp32 shards to bf16, and gather them at once."""
        self._gatherer.masters_changed()
        self._gatherer.finish()

    def capture(self, micro_batch: PackedBatch) -> None:
        """Record a CUDA graph in which each block waits for its gathered weights."""
        self._gatherer.before_capture()
        super().capture(micro_batch)

    def poison_weights(self) -> None:
        """Fill the model's bf16 weights with NaN, which the next gather overwrites from the fp32 shards."""
        self._gatherer.finish()
        for weights in self._weights:
            weights.detach().fill_(torch.nan)
        self._gatherer.masters_changed()

    def _whole_model(self) -> nn.Module:
        """Return the model, once all its weights are gathered."""
        self._gatherer.finish()
        return self.model


class DeepSpeedEngine(_ShardedEngine):
    """Lets DeepSpeed run the forward and backward passes and all collectives. Only the optimizers are gapsum's."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[ParameterGroup],
        world: World,
        layout: HardwareLayout,
        weight_decay: float,
    ) -> None:
        super().__init__(model, groups, world, layout)
        self._infinity = torch.full((), torch.inf, device=world.device)
        # `step` and the callback that DeepSpeed makes within it share these.
        self._step_number = 0
        self._loss_sums: Tensor | None = None
        self._gradients_by_group: dict[int, Tensor] = {}
        self._squared_norm = self._infinity

        if layout.zero_stage == 3:
            _require_unshared_blocks(model, world)
            no_weights = {name: parameter.data.to("meta") for name, parameter in model.named_parameters()}
            self._model_without_weights = _copy_with_tensors(model, no_weights, buffers={})
        parameters_by_group = [list(group.parameters.values()) for group in self.groups]
        self._initialize_deepspeed(parameters_by_group, on_step=self._on_group_ready)
        # The backward pass gives the gradients in about this order, so few have to wait.
        deepspeed_internals.reduce_in_fixed_order(self._zero_optimizer, list(model.parameters())[::-1])
        self._build_optimizers(weight_decay)

    def _find_partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        return deepspeed_internals.find_partitions(self._zero_optimizer, self.groups, shapes, self.world)

    def forward_backward(self, micro_batch: Any, loss_scales: LossScales, last: bool) -> Tensor:
        """Run the micro-batch through DeepSpeed, which also reduces the gradients as its ZeRO stage requires."""
        self._set_loss_scales(loss_scales)
        self._deepspeed.set_gradient_accumulation_boundary(last)
        loss_sums = self._deepspeed(micro_batch.to(self.world.device))
        # DeepSpeed takes the mean of the ranks' gradients, and this factor makes it their sum.
        self._deepspeed.backward(self._scaled_loss(loss_sums) * self.world.size, scale_wrt_gas=False)
        return loss_sums.detach()

    def reduce_gradients(self) -> None:
        """Do nothing, because DeepSpeed has summed the gradients at the end of the last backward pass."""

    def step(self, step: int, loss_sums: Tensor | None = None) -> Tensor:
        """Run DeepSpeed's step, which calls `_on_group_ready` for the update and then publishes the new weights."""
        self._step_number, self._loss_sums = step, loss_sums
        # If DeepSpeed finds a gradient that is not finite, it makes no callback, and the norm stays infinite.
        self._squared_norm = self._infinity
        self._deepspeed.step()
        if len(self.groups) > 1:  # DeepSpeed has published all groups but the last before they were updated.
            self.publish_weights()
        return self._squared_norm

    def _on_group_ready(self, group_index: int) -> None:
        """Take a group's gradients from DeepSpeed. Update all groups after the last, since the norm needs all."""
        gradient = self.partitions[group_index].weights.grad
        assert gradient is not None
        self._gradients_by_group[group_index] = gradient
        if len(self._gradients_by_group) == len(self.groups):
            gradients = [self._gradients_by_group.pop(index) for index in range(len(self.groups))]
            self._squared_norm = self._update_weights(gradients, self._step_number, self._loss_sums)

    def publish_weights(self) -> None:
        deepspeed_internals.publish_weights(self._zero_optimizer)

    def _whole_model(self) -> nn.Module:
        """Return the model, or in stage 3 a copy with the weights of all ranks."""
        if self.layout.zero_stage < 3:
            return self.model
        # Make a plain copy, since the sharded model would need all ranks to make the same calls.
        device = self.world.device
        dtype = torch.bfloat16 if self.layout.bf16 else torch.float32
        weights = {
            piece.name: partition.gather_tensor(piece, partition.weights, self.world).to(device, dtype)
            for partition in self.partitions
            for piece in partition.slices
        }
        buffers = dict(self.model.named_buffers())
        return _copy_with_tensors(self._model_without_weights, weights, buffers).to(device)


class _CallbackOptimizer(torch.optim.Optimizer):
    """The optimizer that DeepSpeed sees. It only tells the engine which groups to update.

    DeepSpeed calls `step` once for each group, with the others hidden, or once for all.
    """

    def __init__(self, parameters_by_group: Sequence[list[nn.Parameter]], on_step: Callable[[int], None]) -> None:
        groups = [{"params": parameters, "index": index} for index, parameters in enumerate(parameters_by_group)]
        super().__init__(groups, {"lr": 0})
        self._on_step = on_step

    def step(self, closure: Any = None) -> Any:
        """Report each group that DeepSpeed shows, and update nothing."""
        for group in self.param_groups:
            if group["params"]:
                self._on_step(group["index"])


class _AutocastModel(nn.Module):
    """The model that DeepSpeed sees. On a GPU, DeepSpeed turns off any autocast around it, so ours begins inside."""

    def __init__(
        self, model: nn.Module, autocast: Callable[[], torch.autocast], padding: Sequence[nn.Parameter]
    ) -> None:
        super().__init__()
        self.model = model
        self.padding = nn.ParameterList(padding)  # DeepSpeed takes only parameters that the module has.
        self._autocast = autocast

    def forward(self, micro_batch: Any) -> Tensor:
        with self._autocast():
            return self.model(micro_batch)


def _require_unshared_blocks(model: nn.Module, world: World) -> None:
    """Raise if two blocks share a parameter.

    Stage 3 sends a block's gradients when its backward pass ends, and would lose what another block adds later.
    """
    parameters = [parameter for block in filter(is_block, model.modules()) for parameter in block.parameters()]
    if len(set(parameters)) < len(parameters):
        message = "ZeRO stage 3 cannot train a decoder that shares the encoder's weights. Give --zero-stage 2."
        world.raise_if_any_failed(GapsumError(message))


def _copy_with_tensors(model: nn.Module, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> nn.Module:
    """Return a copy of the model that holds these tensors in place of its own. Tied weights stay tied."""
    # `deepcopy` takes whatever its memo has under an object's id for the copy of that object.
    memo: dict[int, Any] = {id(model.get_parameter(name)): nn.Parameter(tensor) for name, tensor in weights.items()}
    memo |= {id(model.get_buffer(name)): tensor for name, tensor in buffers.items()}
    return copy.deepcopy(model, memo)
