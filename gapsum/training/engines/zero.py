"""The DeepSpeed ZeRO engines."""

import contextlib
import copy
import functools
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum.model.memory import BUCKET_NUMBERS, HardwareLayout
from gapsum.runtime.errors import GapsumError
from gapsum.training.distributed.world import PATIENCE, World
from gapsum.training.engines import zero_layout
from gapsum.training.engines.engine import Engine, LocalEngine, PlainEngine, Scale
from gapsum.training.task import Group


class _Relay(torch.optim.Optimizer):
    """DeepSpeed calls `step` once for each group, or once for all; either way our update rules do the work."""

    def __init__(self, groups: Sequence[Group], update: Callable[[int], None]) -> None:
        super().__init__([{"params": list(g.parameters.values()), "index": i} for i, g in enumerate(groups)], {"lr": 0})
        self._update = update

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["params"]:
                self._update(group["index"])


class _WithPrecision(nn.Module):
    """On a GPU, DeepSpeed turns off any autocast that surrounds it, so ours must begin inside."""

    def __init__(self, model: nn.Module, computing: Callable[[], torch.autocast]) -> None:
        super().__init__()
        self.model, self._computing = model, computing

    def forward(self, batch: Any) -> Tensor:
        with self._computing():
            return self.model(batch)


def engine_for(
    model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
) -> Engine:
    kind = PlainEngine if not layout.zero_stage else LocalZeroEngine if layout.has_local_passes else ZeroEngine
    return kind(model, groups, world, layout, weight_decay)


class _Sharded(Engine):
    """DeepSpeed cuts the fp32 weights among the ranks, and gathers what the passes work with."""

    def _shard(self, update: Callable[[int], None]) -> None:
        model, world = self.model, self.world
        originals = {name: p.data for group in self.groups for name, p in group.parameters.items()}
        with _starting_deepspeed(world) as deepspeed:
            if whole := {type(module) for module in model.modules() if getattr(module, "gathered_whole", False)}:
                deepspeed.utils.set_z3_leaf_modules(model, list(whole))
            config = deepspeed_config(self.layout, sum(weights.numel() for weights in originals.values()))
            wrapped, relay = _WithPrecision(model, self.computing), _Relay(self.groups, update)
            with zero_layout.aligned_partitions():
                self._deepspeed = deepspeed.initialize(model=wrapped, optimizer=relay, config=config)[0]
        self._zero = self._deepspeed.optimizer
        # DeepSpeed makes a group of its own, which has torch's default.
        self._deepspeed.data_parallel_group.set_timeout(PATIENCE)
        shapes = {name: tuple(weights.shape) for name, weights in originals.items()}
        self.partitions = zero_layout.partitions(self._zero, self.groups, shapes, world)
        if self.layout.bf16:  # DeepSpeed makes its fp32 masters from weights that it has already rounded.
            for partition in self.partitions:
                for piece in partition.slices:
                    piece.of(partition.weights).copy_(originals[piece.name].flatten()[piece.start :][: piece.length])

    def publish_weights(self) -> None:
        zero_layout.publish_weights(self._zero)

    def close(self) -> None:
        if self.world.size == 1:  # Ranks end with their run, and may be stuck in an exchange.
            self._deepspeed.destroy()


class LocalZeroEngine(_Sharded, LocalEngine):
    """Stage 1 in bf16, on DeepSpeed's buffers.

    Its own `backward` would exchange only after the last pass, and its `step` waits for a norm of every tensor.
    """

    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: HardwareLayout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        # Or DeepSpeed's flat buffer would keep autograd's nodes on the default stream, which no graph can capture.
        with torch.no_grad():
            self._shard(lambda index: None)
        self.gradients, self._own, by_parameter = zero_layout.whole_gradients(self._zero)
        for parameter, total in by_parameter:
            parameter.register_post_accumulate_grad_hook(functools.partial(_add_in_fp32, total))
        self._prepare(weight_decay)

    def _own_gradients(self) -> Sequence[Tensor]:
        return self._own


def _add_in_fp32(total: Tensor, parameter: Tensor) -> None:
    assert parameter.grad is not None
    total.add_(parameter.grad)
    parameter.grad = None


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
        self._shard(self._arrived)
        # Gradients arrive in about this order, so few wait.
        zero_layout.exchange_in_order(self._zero, list(model.parameters())[::-1])
        self._make_rules(weight_decay)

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
    bucket = min(parameters + -parameters % 1024, BUCKET_NUMBERS)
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
        zero |= {"stage3_max_reuse_distance": 0, "stage3_max_live_parameters": BUCKET_NUMBERS}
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
    # DeepSpeed calls collectives by names that torch is retiring; users can do nothing about that.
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
