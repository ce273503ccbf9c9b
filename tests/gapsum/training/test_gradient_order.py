"""Under ZeRO, one rank may run compiled blocks while another runs plain ones. The file is also the ranks' script."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from dense import dense_attention, random_pairs
from ranks import script_on_ranks

from gapsum.model.batches.budget import StaticShape
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.losses import cross_entropy as loss
from gapsum.model.memory import HardwareLayout
from gapsum.model.ops import attention
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import connect_ranks
from gapsum.training.engines.zero import build_engine
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import ParameterGroup


def test_gradients_are_summed_by_parameter_though_they_arrive_in_other_orders():
    assert script_on_ranks(2, __file__).count("gradients agree") == 2 * 5


def compare_with_one_process(world, stage, bf16, offload):
    torch.manual_seed(0)
    model = PegasusNetwork(PegasusArchitecture.symmetric(301, 1, 64, 80, 2))
    plain, found = copy.deepcopy(model), []
    model.fused_attention = model.compiled = True
    layout = HardwareLayout("cpu", 0, 2, stage, bf16, offload, False, "adafactor")
    engine = build_engine(
        model, [ParameterGroup(dict(model.named_parameters()), InverseSqrtSchedule(0.0))], world, layout, 0
    )
    engine.optimizers[0].update = lambda gradients, step: found.append(gradients.clone())
    full = PackedBatch.padded_to(StaticShape(128, 64, 0, 12, 32, 16), random_pairs(3))
    # Only batches of the static shape are compiled.
    for step, uncompiled in enumerate([PackedBatch.filler(), PackedBatch.of(random_pairs(1, seed=1))], 1):
        plain.zero_grad()
        (3 * plain(full) + plain(uncompiled)).backward()
        engine.forward_backward(full, 1.0, last=False)
        engine.forward_backward(uncompiled if world.rank else full, 1.0, last=True)
        engine.reduce_gradients()
        engine.step(step)
        for piece in engine.partitions[0].slices:
            expected = plain.get_parameter(piece.name).grad.flatten()[piece.start :][: piece.length]
            assert (piece.of(found[-1]) - expected).norm() <= (0.2 if bf16 else 1e-4) * expected.norm(), piece.name
    print("gradients agree", file=sys.stderr)


if __name__ == "__main__":
    rank, compile_ = int(os.environ["RANK"]), torch.compile
    dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
    attention.attend_fused, loss._compiled_logit_gradient = dense_attention, lambda: loss._logit_gradient
    torch.compile = lambda function=None, **_: compile_(function, dynamic=False, backend="aot_eager")
    with connect_ranks(RankInfo(rank, 2, rank, 2), True) as world:
        for layout in ((2, False, False), (2, False, True), (2, True, False), (1, False, False), (1, True, False)):
            compare_with_one_process(world, *layout)
    dist.destroy_process_group()
