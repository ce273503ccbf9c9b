"""All that gapsum knows of DeepSpeed's internals: where a rank's fp32 weights lie, and how they are exchanged.

`zero_optimizer` is always the `optimizer` of a DeepSpeed engine. Its class depends on the stage and the precision.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition, TensorSlice
from gapsum.training.task import ParameterGroup


def skip_shared_memory_build() -> None:
    """Keep DeepSpeed from compiling a CPU operator for a minute at its first start. gloo does the same work."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@dataclass(frozen=True)
class Bf16Buffers:
    """The flat buffers of stage 1 in bf16. Each list has one for each parameter group."""

    weights: list[Tensor]  # Whole, in bf16.
    gradients: list[Tensor]  # Whole, in fp32.
    master_shards: list[Tensor]  # This rank's part of the weights, in fp32.


def bf16_buffers(zero_optimizer: Any) -> Bf16Buffers:
    """Return the flat buffers that DeepSpeed has made for stage 1 in bf16."""
    return Bf16Buffers(
        weights=zero_optimizer.bf16_groups_flat,
        gradients=zero_optimizer.fp32_groups_gradients_flat,
        master_shards=zero_optimizer.fp32_groups_flat_partition,
    )


def reduce_in_fixed_order(zero_optimizer: Any, order: Sequence[Any]) -> None:
    """Hold each parameter's gradient back until those before it in `order` have been handed to DeepSpeed.

    Stages 1 and 2 fill their buckets as gradients arrive, and add up the ranks' buckets without checking what they
    hold. A compiled block gives its gradients in another order than a plain one, so if the ranks run different blocks,
    one parameter's gradient would be added to another's.
    """
    is_stage_1_or_2 = hasattr(zero_optimizer, "single_partition_of_fp32_groups")
    if not is_stage_1_or_2:
        return
    add_to_bucket = zero_optimizer.reduce_independent_p_g_buckets_and_remove_grads
    end_backward = zero_optimizer.independent_gradient_partition_epilogue
    position_of = {id(parameter): position for position, parameter in enumerate(order)}
    held_back: dict[int, int] = {}  # This maps a parameter's position to the index of its group.
    next_position = 0

    def add_in_order(parameter: Any, group_index: int) -> None:
        nonlocal next_position
        held_back[position_of[id(parameter)]] = group_index
        while next_position in held_back:
            add_to_bucket(order[next_position], held_back.pop(next_position))
            next_position += 1

    def add_rest_and_end_backward() -> None:
        nonlocal next_position
        for position in sorted(held_back):  # These have waited for a parameter that got no gradient.
            add_to_bucket(order[position], held_back.pop(position))
        next_position = 0
        end_backward()

    zero_optimizer.reduce_independent_p_g_buckets_and_remove_grads = add_in_order
    zero_optimizer.independent_gradient_partition_epilogue = add_rest_and_end_backward


def find_partitions(
    zero_optimizer: Any, groups: Sequence[ParameterGroup], shapes: Mapping[str, tuple[int, ...]], world: World
) -> list[Partition]:
    """Return this rank's partition of each group. `shapes` has the shapes of the whole tensors, by name."""
    partitions = []
    for index, group in enumerate(groups):
        if _is_stage_3(zero_optimizer):
            master_shard = zero_optimizer.fp32_partitioned_groups_flat[index]
            slices_of = functools.partial(_stage_3_slices, group, zero_optimizer.fp16_groups[index], shapes)
        else:
            master_shard = zero_optimizer.single_partition_of_fp32_groups[index]
            flat_weights = zero_optimizer.bit16_groups_flat[index]
            slices_of = functools.partial(_stage_1_and_2_slices, group, flat_weights, world.size)
        partitions.append(Partition(master_shard, slices_of(world.rank), slices_of))
    return partitions


def _stage_1_and_2_slices(group: ParameterGroup, flat_weights: Tensor, world_size: int, rank: int) -> list[TensorSlice]:
    """Return a rank's slices where the parameters are views of one buffer, of which each rank owns an equal range."""
    shard_size = flat_weights.numel() // world_size
    shard = range(shard_size * rank, shard_size * (rank + 1))
    slices = []
    for name, parameter in group.parameters.items():
        start = (parameter.data_ptr() - flat_weights.data_ptr()) // flat_weights.element_size()
        assert 0 <= start <= flat_weights.numel() - parameter.numel(), f"{name} is not in DeepSpeed's flat buffer"
        slices.append(TensorSlice.in_shard(name, tuple(parameter.shape), start, shard))
    return slices


def _stage_3_slices(
    group: ParameterGroup, parameters: Sequence[Any], shapes: Mapping[str, tuple[int, ...]], rank: int
) -> list[TensorSlice]:
    """Return a rank's slices where each rank owns an equal, padded range of every parameter."""
    name_of = {id(parameter): name for name, parameter in group.parameters.items()}
    slices, offset = [], 0
    for parameter in parameters:
        name, shard_size = name_of[id(parameter)], parameter.partition_numel()
        start = min(shard_size * rank, parameter.ds_numel)
        length = min(shard_size, parameter.ds_numel - start)
        slices.append(TensorSlice(name, shapes[name], start, length, offset))
        offset += shard_size
    return slices


def publish_weights(zero_optimizer: Any) -> None:
    """Copy the fp32 master weights into the weights that the model computes with, on all ranks."""
    if _is_stage_3(zero_optimizer):
        zero_optimizer._partition_all_parameters()
        for index in range(len(zero_optimizer.fp32_partitioned_groups_flat)):
            zero_optimizer._reassign_or_swap_out_partitioned_parameters(index)
    else:
        zero_optimizer.update_lp_params()


def _is_stage_3(zero_optimizer: Any) -> bool:
    return hasattr(zero_optimizer, "fp32_partitioned_groups_flat")
