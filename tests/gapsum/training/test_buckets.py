"""Stage 1 in bf16 with many buckets, on three ranks. The file is also the ranks' script."""

import copy
import dataclasses
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from dense import random_pairs
from ranks import script_on_ranks
from torch import nn

from gapsum.model.batches.packing import PackedBatch
from gapsum.model.memory import HardwareLayout
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.modern.network import ModernNetwork
from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World, connect_ranks
from gapsum.training.engines import buckets
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.engines.zero import build_engine
from gapsum.training.optim.schedules import ConstantSchedule
from gapsum.training.task import ParameterGroup

RANKS = 3
MODELS = {
    "adafactor": lambda: PegasusNetwork(PegasusArchitecture.symmetric(301, 3, 24, 50, 2)),
    "adamw": lambda: PegasusNetwork(dataclasses.replace(PegasusArchitecture.symmetric(301, 3, 24, 50, 2), shared=True)),
    "muon": lambda: ModernNetwork(ModernArchitecture.symmetric(301, 3, 24, 50, 2)),
}


def whole_group(model):
    return ParameterGroup(dict(model.named_parameters()), ConstantSchedule(0.01))


@pytest.mark.parametrize("ranks", [1, 7, 24, 256])
def test_the_ranks_shards_of_large_cover_every_weight_once_and_are_aligned(ranks):
    with torch.device("meta"):
        model = PegasusNetwork(PegasusArchitecture.symmetric(96_103, *SIZES["large"]))
    group = whole_group(model)
    layout = buckets.split_into_buckets(model, group, ranks)
    assert len(layout) == 11 and all(bucket.size % (64 * ranks) == 0 for bucket in layout)
    assert sum(bucket.padding for bucket in layout) < 0.002 * sum(bucket.size for bucket in layout)
    covered = dict.fromkeys(group.parameters, 0)
    for rank in range(ranks):
        for piece in buckets.slices_of_rank(group, layout, ranks, rank):
            assert not piece.length or piece.start == covered[piece.name]
            covered[piece.name] += piece.length
    assert covered == {name: parameter.numel() for name, parameter in group.parameters.items()}


def test_a_bias_of_one_number_misaligns_nothing():
    """As in BertSumExt. Stages 2 and 3 lay a group out in its order, and stages 0 and 1 by its buckets."""
    model = nn.Sequential(nn.Linear(64, 1), nn.Linear(64, 64), nn.LayerNorm(64))
    layout = HardwareLayout("cpu", 0, 1, 0, False, False, False, "adamw")
    engine = PlainEngine(model, [whole_group(model)], World(RankInfo(), torch.device("cpu")), layout, 0)
    assert all(parameter.data_ptr() % 16 == 0 for parameter in model.parameters())
    assert list(engine.groups[0].parameters)[-1] == "0.bias"


def test_buckets_are_neither_sent_too_early_nor_used_too_early():
    assert script_on_ranks(RANKS, __file__).count("all agrees") == RANKS * len(MODELS)


def reduce_at_once(own_sum, gradients, async_op, reduce=dist.reduce_scatter_tensor):
    """The earliest that it could read the gradients."""
    reduce(own_sum, gradients)
    return mock.Mock()


def gather_when_awaited(weights, own_shard, async_op, gather=dist.all_gather_into_tensor):
    """The latest that the weights could arrive."""
    gather(arrived := torch.empty_like(weights), own_shard)
    weights.data.fill_(torch.nan)
    return mock.Mock(wait=lambda: weights.data.copy_(arrived))


def compare_with_one_process(world, optimizer):
    """A plain engine on one rank gets the summed gradients, which must be autograd's, and must make the same update."""
    torch.manual_seed(0)
    model, layout = MODELS[optimizer](), HardwareLayout("cpu", 0, RANKS, 1, True, False, False, optimizer)
    master, rounded = copy.deepcopy(model), copy.deepcopy(model)
    alone = PlainEngine(master, [whole_group(master)], World(RankInfo(), world.device), layout, 0.1)
    engine = build_engine(model, [whole_group(model)], world, layout, 0.1)
    bucket_count = sum(map(len, engine.buckets_by_group))
    assert bucket_count > 3
    for step in (1, 2):
        batches = [PackedBatch.of(random_pairs(2, seed=10 * step + index)) for index in range(2 * RANKS)]
        engine.forward_backward(batches[world.rank], 0.1, last=False)
        engine.forward_backward(batches[RANKS + world.rank], 0.1, last=True)
        assert len(engine._reducer._handles) == bucket_count - 1  # All but the one with the vectors.
        rounded.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
        with engine.autocast():
            loss = 0.1 * sum(map(rounded, batches))
        loss.backward()
        with pytest.raises(AssertionError, match="reduce_gradients must come before step"):
            engine.step(step)
        engine.reduce_gradients()
        summed = {}
        with mock.patch.object(engine, "_update_weights", noting_gradients(engine, summed)):
            engine.step(step)
        for name, gradient in summed.items():
            expected = rounded.get_parameter(name).grad
            assert (gradient - expected).norm() < 0.03 * expected.norm(), name
        for partition, gradients in zip(alone.partitions, alone.gradients, strict=True):
            for piece in partition.slices:
                piece.of(gradients).copy_(summed[piece.name].flatten())
        alone.step(step)
    masters = whole_tensors(engine, [partition.weights for partition in engine.partitions])
    torch.testing.assert_close(masters, dict(master.named_parameters()), rtol=0, atol=1e-5)
    with engine.model_for_evaluation():
        assert all(parameter.equal(masters[name].bfloat16()) for name, parameter in model.named_parameters())
    print("all agrees", file=sys.stderr)


def whole_tensors(engine, buffers):
    pairs = zip(engine.partitions, buffers, strict=True)
    return {
        piece.name: part.gather_tensor(piece, buffer, engine.world) for part, buffer in pairs for piece in part.slices
    }


def noting_gradients(engine, noted):
    update = engine._update_weights

    def note_and_update(gradients, *rest):
        noted.update(whole_tensors(engine, gradients))
        return update(gradients, *rest)

    return note_and_update


if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=RANKS)
    buckets.gradient_bucket_size = lambda ranks: 5000
    dist.reduce_scatter_tensor, dist.all_gather_into_tensor = reduce_at_once, gather_when_awaited
    with connect_ranks(RankInfo(rank, RANKS, rank, RANKS), True) as world:
        for optimizer in MODELS:
            compare_with_one_process(world, optimizer)
    dist.destroy_process_group()
