"""The DeepSpeed ZeRO engines."""

import contextlib
import copy
import functools
import io
import logging
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import DEEPSPEED_BUFFER_NUMBERS, HardwareLayout
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.world import PATIENCE, World
from gapsum.training.engines import zero_layout
from gapsum.training.engines.buckets import buckets_of, slices_of
from gapsum.training.engines.engine import Engine, LocalEngine, PlainEngine, Scale
from gapsum.training.engines.weight_gather import WeightGather
from gapsum.training.optim.slices import Partition
from gapsum.training.task import Group


class _Relay(torch.optim.Optimizer):
    """DeepSpeed calls `step` once for each group, or once for all; either way our update rules do the work."""

    def __init__(self, groups: Sequence[list[nn.Parameter]], update: Callable[[int], None]) -> None:
        super().__init__([{"params": members, "index": index} for index, members in enumerate(groups)], {"lr": 0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["params"]:
                self._update(group["index"])


class _WithPrecision(nn.Module):
    """On a GPU, DeepSpeed turns off any autocast that surrounds it, so ours must begin inside."""

    def __init__(
        self, model: nn.Module, computing: Callable[[], torch.autocast], padding: Sequence[nn.Parameter]
    ) -> None:
        super().__init__()
        self.model, self._computing = model, computing
        self.padding = nn.ParameterList(padding)  # DeepSpeed takes only parameters that the module has.

    def forward(self, batch: Any) -> Tensor:
        with self._computing():
            return self.model(batch)


def engine_for(
    model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
) -> Engine:
    kind = PlainEngine if not layout.zero_stage else LocalZeroEngine if layout.has_local_passes else ZeroEngine
    return kind(model, groups, world, layout, weight_decay)


class _Sharded(Engine):
    """DeepSpeed makes the flat buffers, with each rank's part of the fp32 weights."""

    def _shard(
        self, members: Sequence[list[nn.Parameter]], update: Callable[[int], None], padding: Sequence[nn.Parameter] = ()
    ) -> None:
        """`members` has each group's parameters in the order of its buffer, with the `padding` among them."""
        model, world = self.model, self.world
        originals = {name: p.data for group in self.groups for name, p in group.parameters.items()}
        with _starting_deepspeed(world) as deepspeed:
            if whole := {type(module) for module in model.modules() if getattr(module, "gathered_whole", False)}:
                deepspeed.utils.set_z3_leaf_modules(model, list(whole))
            config = deepspeed_config(self.layout, sum(weights.numel() for weights in originals.values()))
            wrapped, relay = _WithPrecision(model, self.computing, padding), _Relay(members, update)
            self._deepspeed = deepspeed.initialize(model=wrapped, optimizer=relay, config=config)[0]
        self._zero = self._deepspeed.optimizer
        # DeepSpeed makes a group of its own, which has torch's default.
        self._deepspeed.data_parallel_group.set_timeout(PATIENCE)
        self.partitions = self._partitions({name: tuple(weights.shape) for name, weights in originals.items()})
        if self.layout.bf16:  # DeepSpeed makes its fp32 masters from weights that it has already rounded.
            for partition in self.partitions:
                for piece in partition.slices:
                    piece.of(partition.weights).copy_(originals[piece.name].flatten()[piece.start :][: piece.length])

    @abstractmethod
    def _partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        """Say what this rank's fp32 weights are part of. `shapes` has the whole tensors', by name."""

    def close(self) -> None:
        if self.world.size == 1:  # Ranks end with their run, and may be stuck in an exchange.
            self._deepspeed.destroy()


class LocalZeroEngine(_Sharded, LocalEngine):
    """Stage 1 in bf16, on DeepSpeed's buffers.

    DeepSpeed itself would all-reduce only after the last pass, wait for a norm of every tensor, and then gather the
    weights before anything else runs. Here each bucket is reduced to its owners during the backward pass, which sends
    half as much, and is gathered during the next forward pass.
    """

    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        self.layouts = [buckets_of(model, group, shards=world.size) for group in self.groups]
        members: list[list[nn.Parameter]] = [[] for _ in self.groups]
        padding = []
        for own, buckets in zip(members, self.layouts, strict=True):
            for bucket in buckets:
                own += bucket.parameters.values()
                if bucket.padding:
                    padding.append(nn.Parameter(torch.zeros(bucket.padding)))
                    own.append(padding[-1])
        # Or DeepSpeed's flat buffer would keep autograd's nodes on the default stream, which no graph can capture.
        with torch.no_grad():
            self._shard(members, lambda index: None, padding)
        self._weights, self.gradients, masters = zero_layout.bf16_buffers(self._zero)
        self._gather = WeightGather(model, self.layouts, self._weights, masters)
        self._prepare(weight_decay, own_sums=[torch.zeros_like(master.detach()) for master in masters])
        self.publish_weights()

    def _partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        """A rank has its shard of each bucket in turn, and not the one stretch that DeepSpeed has filled in."""
        *_, masters = zero_layout.bf16_buffers(self._zero)
        partitions = []
        for group, buckets, master in zip(self.groups, self.layouts, masters, strict=True):
            slices_of_rank = functools.partial(slices_of, group, buckets, self.world.size)
            partitions.append(Partition(master.zero_(), slices_of_rank(self.world.rank), slices_of_rank))
        return partitions

    def capture(self, batch: PackedBatch) -> None:
        self._gather.before_capture()
        super().capture(batch)

    def accumulate(self, batch: Any, scale: Scale, last: bool) -> Tensor:
        self._gather.before_pass()
        return super().accumulate(batch, scale, last)

    def step(self, step: int, sums: Tensor | None = None) -> Tensor:
        squares = super().step(step, sums)
        self._gather.masters_changed()
        return squares

    def publish_weights(self) -> None:
        self._gather.masters_changed()
        self._gather.finish()

    def spoil_weights(self) -> None:
        self._gather.finish()
        for weights in self._weights:
            weights.detach().fill_(torch.nan)
        self._gather.masters_changed()

    def _whole_model(self) -> nn.Module:
        self._gather.finish()
        return self.model


class ZeroEngine(_Sharded):
    """DeepSpeed makes the passes and the step."""

    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        self._gradients: dict[int, Tensor] = {}
        self._squares = self._not_finite = torch.full((), torch.inf, device=world.device)
        if layout.zero_stage == 3:
            _require_unshared_blocks(model, world)
            self._skeleton = _copy_with(model, {name: p.data.to("meta") for name, p in model.named_parameters()})
        self._shard([list(group.parameters.values()) for group in self.groups], self._arrived)
        # Gradients arrive in about this order, so few wait.
        zero_layout.exchange_in_order(self._zero, list(model.parameters())[::-1])
        self._make_rules(weight_decay)

    def _partitions(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Partition]:
        return zero_layout.partitions(self._zero, self.groups, shapes, self.world)

    def publish_weights(self) -> None:
        zero_layout.publish_weights(self._zero)

    def accumulate(self, batch: Any, scale: Scale, last: bool) -> Tensor:
        self._set_scales(scale)
        self._deepspeed.set_gradient_accumulation_boundary(last)
        loss = self._deepspeed(batch.to(self.world.device))
        # DeepSpeed takes the mean over the ranks.
        self._deepspeed.backward(self._scaled_sum(loss) * self.world.size, scale_wrt_gas=False)
        return loss.detach()

    def _arrived(self, index: int) -> None:
        """The norm is taken over all groups, so their updates wait for the last one."""
        gradients = self.partitions[index].weights.grad
        assert gradients is not None
        self._gradients[index] = gradients
        if len(self._gradients) == len(self.groups):
            self._squares = self._update([self._gradients.pop(it) for it in range(len(self.groups))], *self._step)

    def step(self, step: int, sums: Tensor | None = None) -> Tensor:
        # DeepSpeed leaves out a step whose gradients it found not to be finite.
        self._step, self._squares = (step, sums), self._not_finite
        self._deepspeed.step()
        if len(self.groups) > 1:  # It has published all but the last too early.
            self.publish_weights()
        return self._squares

    def _whole_model(self) -> nn.Module:
        if self.layout.zero_stage < 3:
            return self.model
        # A plain copy, since the sharded model would need all ranks to make the same calls.
        dtype = torch.bfloat16 if self.layout.bf16 else torch.float32
        weights = {
            piece.name: partition.whole(piece, partition.weights, self.world).to(self.world.device, dtype)
            for partition in self.partitions
            for piece in partition.slices
        }
        return _copy_with(self._skeleton, weights, dict(self.model.named_buffers())).to(self.world.device)


def _require_unshared_blocks(model: nn.Module, world: World) -> None:
    """Stage 3 sends a block's gradients when its backward pass ends, and would lose what another block adds later."""
    blocks = (module for module in model.modules() if getattr(module, "gathered_whole", False))
    held = [parameter for block in blocks for parameter in block.parameters()]
    if len(set(held)) < len(held):
        message = "ZeRO stage 3 cannot train a decoder that shares the encoder's weights. Give --zero-stage 2."
        world.raise_first(GapsumError(message))


def _copy_with(
    model: nn.Module, weights: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None = None
) -> nn.Module:
    """A copy of `model` that holds these tensors in place of its own. Tied weights stay tied."""
    replacements: dict[int, Any] = {id(model.get_parameter(name)): nn.Parameter(w) for name, w in weights.items()}
    replacements |= {id(model.get_buffer(name)): buffer for name, buffer in (buffers or {}).items()}
    return copy.deepcopy(model, replacements)


def deepspeed_config(layout: HardwareLayout, parameters: int) -> dict[str, Any]:
    bucket = min(parameters + -parameters % 1024, DEEPSPEED_BUFFER_NUMBERS)
    zero: dict[str, Any] = {
        "stage": layout.zero_stage,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "overlap_comm": layout.device == "cuda",
    }
    in_host_memory = {"device": "cpu", "pin_memory": layout.device == "cuda"}
    if layout.offload:
        zero["offload_optimizer"] = in_host_memory
    elif layout.zero_stage < 3 and not layout.has_local_passes:  # Elsewhere DeepSpeed refuses this.
        zero["compute_grad_norm"] = False
    if layout.zero_stage == 3:
        # Gathering and scattering would take the host a call for each tensor and rank.
        zero |= {"stage3_use_all_reduce_for_fetch_params": True, "reduce_scatter": False}
        # Adafactor takes a group in one call, and no weight may outlive a restored checkpoint in gathered form.
        zero |= {"sub_group_size": 10**12, "stage3_param_persistence_threshold": 0}
        # By default, a model of under a billion parameters would stay gathered from the forward pass to the backward.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": DEEPSPEED_BUFFER_NUMBERS}
        if layout.offload:
            zero["offload_param"] = in_host_memory
    return {
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # We mark the end of each step ourselves. Any count above 1 makes DeepSpeed accumulate.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        # These two wait for the device. Our own norm shows a gradient that is not finite.
        "bf16": {"enabled": layout.bf16, "check_grad_overflow": False},
        "timers": {"throughput": {"enabled": False}},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }


@contextlib.contextmanager
def _starting_deepspeed(world: World) -> Iterator[Any]:
    """DeepSpeed reads its place from the environment, and prints notes on its memory to standard output."""
    place: dict[str, object] = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # Unused: the ranks have met.
    place |= {"RANK": world.rank, "WORLD_SIZE": world.size}
    before = {name: os.environ.get(name) for name in place}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # Its GPU; stage 3 reads this again while training.
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    logging.disable(logging.WARNING)
    # torch is retiring the names of some collectives, which DeepSpeed calls, and gapsum too while it takes torch 2.11.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")  # It is set.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            try:
                import deepspeed
            except ImportError as error:
                raise GapsumError(f"ZeRO needs DeepSpeed ({error}). Install it, or give --zero-stage 0.") from error
            zero_layout.skip_shared_memory_build()
            yield deepspeed
            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    finally:
        logging.disable(logging.NOTSET)
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
