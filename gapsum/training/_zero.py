"""The DeepSpeed ZeRO engine."""

import contextlib
import copy
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gapsum._errors import GapsumError
from gapsum.training import _zero_layout
from gapsum.training._engine import Engine
from gapsum.training._memory import BUCKET_NUMBERS, Layout
from gapsum.training._task import Group
from gapsum.training._world import World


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


class ZeroEngine(Engine):
    def __init__(
        self, model: nn.Module, groups: Sequence[Group], world: World, layout: Layout, weight_decay: float
    ) -> None:
        super().__init__(model, groups, world, layout)
        self._step = 0
        originals = {name: p.data for group in self.groups for name, p in group.parameters.items()}
        if layout.zero_stage == 3:
            _require_unshared_blocks(model, world)
            self._skeleton = _copy_with(model, {name: weights.to("meta") for name, weights in originals.items()})
        relay = _Relay(self.groups, lambda index: self._update_group(index, self._step))
        with _starting_deepspeed(world) as deepspeed:
            if whole := {type(module) for module in model.modules() if getattr(module, "gathered_whole", False)}:
                deepspeed.utils.set_z3_leaf_modules(model, list(whole))
            config = deepspeed_config(layout, sum(weights.numel() for weights in originals.values()))
            wrapped = _WithPrecision(model, self.computing)
            self._deepspeed = deepspeed.initialize(model=wrapped, optimizer=relay, config=config)[0]
        # Gradients arrive in about this order, so few wait.
        _zero_layout.exchange_in_order(self._deepspeed.optimizer, list(model.parameters())[::-1])
        shapes = {name: tuple(weights.shape) for name, weights in originals.items()}
        self.partitions = _zero_layout.partitions(self._deepspeed.optimizer, self.groups, shapes, world)
        if layout.bf16:  # DeepSpeed makes its fp32 masters from weights that it has already rounded.
            for partition in self.partitions:
                for piece in partition.slices:
                    piece.of(partition.weights).copy_(originals[piece.name].flatten()[piece.start :][: piece.length])
        self._make_rules(weight_decay)

    def accumulate(self, batch: Any, scale: float, last: bool) -> Tensor:
        self._deepspeed.set_gradient_accumulation_boundary(last)
        loss = self._deepspeed(batch)
        # DeepSpeed takes the mean over the ranks.
        self._deepspeed.backward(loss * (scale * self.world.size), scale_wrt_gas=False)
        return loss.detach()

    def step(self, step: int) -> bool:
        self._step = step
        self._deepspeed.step()
        return bool(self._deepspeed.was_step_applied())

    def publish_weights(self) -> None:
        _zero_layout.publish_weights(self._deepspeed.optimizer)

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


def deepspeed_config(layout: Layout, parameters: int) -> dict[str, Any]:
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
    if layout.zero_stage == 3:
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
        "bf16": {"enabled": layout.bf16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
    }


@contextlib.contextmanager
def _starting_deepspeed(world: World) -> Iterator[Any]:
    """DeepSpeed reads its place from the environment, and reports on standard output, which is for results."""
    place: dict[str, object] = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}  # Unused: the ranks have met.
    place |= {"RANK": world.rank, "WORLD_SIZE": world.size}
    before = {name: os.environ.get(name) for name in place}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)  # Its GPU; stage 3 reads this again while training.
    os.environ.setdefault("DS_ACCELERATOR", world.device.type)
    logging.disable(logging.WARNING)
    # DeepSpeed calls collectives by names that torch is retiring; users can do nothing about that.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            try:
                import deepspeed
            except ImportError as error:
                raise GapsumError(f"ZeRO needs DeepSpeed ({error}). Install it, or give --zero-stage 0.") from error
            _zero_layout.skip_shared_memory_build()
            yield deepspeed
            logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    finally:
        logging.disable(logging.NOTSET)
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
