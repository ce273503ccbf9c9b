"""All that gapsum knows of DeepSpeed's internals: where a rank's fp32 weights lie, and how they are exchanged."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gapsum.training.distributed.world import World
from gapsum.training.optim.slices import Partition, Slice
from gapsum.training.task import Group


def skip_shared_memory_build() -> None:
    """On a CPU, DeepSpeed would compile an operator for a minute at its first start. gloo does the same work."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def bf16_buffers(zero: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Stage 1 in bf16: return each group's flat bf16 weights, its flat fp32 gradients, and this rank's fp32 weights."""
    return zero.bf16_groups_flat, zero.fp32_groups_gradients_flat, zero.fp32_groups_flat_partition


def exchange_in_order(zero: Any, order: Sequence[Any]) -> None:
    """Hold each gradient back until those before it in `order` have been handed to DeepSpeed.

    Stages 1 and 2 fill their buckets as gradients arrive, and add up the ranks' buckets unseen. A compiled block gives
    its gradients in another order than a plain one, so one parameter's would be added to another's.
    """
    if not hasattr(zero, "single_partition_of_fp32_groups"):
        return
    add_to_bucket = zero.reduce_independent_p_g_buckets_and_remove_grads
    end_pass = zero.independent_gradient_partition_epilogue
    places = {id(parameter): place for place, parameter in enumerate(order)}
    held: dict[int, int] = {}  # From a parameter's place to its group.
    due = 0

    def arrived(parameter: Any, group: int) -> None:
        nonlocal due
        held[places[id(parameter)]] = group
        while due in held:
            add_to_bucket(order[due], held.pop(due))
            due += 1

    def ended() -> None:
        nonlocal due
        for place in sorted(held):  # These waited for a parameter that has no gradient.
            add_to_bucket(order[place], held.pop(place))
        due = 0
        end_pass()

    zero.reduce_independent_p_g_buckets_and_remove_grads, zero.independent_gradient_partition_epilogue = arrived, ended


def partitions(
    zero: Any, groups: Sequence[Group], shapes: Mapping[str, tuple[int, ...]], world: World
) -> list[Partition]:
    """`zero` is the DeepSpeed engine's optimizer."""
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        masters = zero.fp32_partitioned_groups_flat
        cuts = [partial(_cut_by_tensor, *pair, shapes) for pair in zip(groups, zero.fp16_groups, strict=True)]
    else:
        masters, flats = zero.single_partition_of_fp32_groups, zero.bit16_groups_flat
        cuts = [partial(_cut_by_group, *pair, world.size) for pair in zip(groups, flats, strict=True)]
    return [Partition(weights, cut(world.rank), cut) for weights, cut in zip(masters, cuts, strict=True)]


def _cut_by_group(group: Group, flat: Any, ranks: int, rank: int) -> list[Slice]:
    """Stages 1 and 2: the parameters are views of one buffer, of which each rank has an equal stretch."""
    stretch = flat.numel() // ranks
    shard = range(stretch * rank, stretch * (rank + 1))
    slices = []
    for name, parameter in group.parameters.items():
        at = (parameter.data_ptr() - flat.data_ptr()) // flat.element_size()
        assert 0 <= at <= flat.numel() - parameter.numel(), f"{name} is not in DeepSpeed's flat buffer"
        slices.append(Slice.in_shard(name, tuple(parameter.shape), at, shard))
    return slices


def _cut_by_tensor(
    group: Group, members: Sequence[Any], shapes: Mapping[str, tuple[int, ...]], rank: int
) -> list[Slice]:
    """Stage 3: each rank has an equal, padded stretch of every parameter."""
    names = {id(parameter): name for name, parameter in group.parameters.items()}
    slices, offset = [], 0
    for parameter in members:
        name, stretch = names[id(parameter)], parameter.partition_numel()
        start = min(stretch * rank, parameter.ds_numel)
        slices.append(Slice(name, shapes[name], start, min(stretch, parameter.ds_numel - start), offset))
        offset += stretch
    return slices


def publish_weights(zero: Any) -> None:
    if hasattr(zero, "fp32_partitioned_groups_flat"):
        zero._partition_all_parameters()
        for index in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
    else:
        zero.update_lp_params()
