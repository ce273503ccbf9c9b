import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import Adafactor

from gapsum.model.memory import HardwareLayout
from gapsum.training.distributed.launch import Place
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim import adafactor
from gapsum.training.optim.schedules import InverseSqrt
from gapsum.training.optim.slices import Slice, tensor_blocks
from gapsum.training.task import Group


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(50, 7), *(nn.Linear(7, 7) for _ in range(3)), nn.LayerNorm(7), nn.Linear(7, 3)
        )

    def forward(self, tokens):
        return (self.layers(tokens) - 1).square().sum()


@pytest.mark.parametrize(
    ("optimizer", "decay", "tensor_block"), [("adafactor", 0, 10**6), ("adafactor", 0.5, 20), ("adamw", 0.5, 20)]
)
def test_two_groups_equal_the_library_optimizer(monkeypatch, optimizer, decay, tensor_block):
    monkeypatch.setitem(adafactor._BLOCK_NUMBERS, "cpu", tensor_block)
    torch.manual_seed(0)
    ours = Regression()
    theirs = copy.deepcopy(ours)
    schedules = {"layers.0": InverseSqrt(0.05, warmup=4, decay_from=6), "other": InverseSqrt(0.01)}

    def schedule_of(name):
        return schedules.get(name[:8], schedules["other"])

    groups = [Group({n: p for n, p in ours.named_parameters() if schedule_of(n) is s}, s) for s in schedules.values()]
    layout = HardwareLayout("cpu", 0, 1, 0, False, False, False, optimizer)
    engine = PlainEngine(ours, groups, World(Place(), torch.device("cpu")), layout, decay)
    their_groups = [
        {"params": [p], "name": n, "weight_decay": decay * (p.dim() > 1)} for n, p in theirs.named_parameters()
    ]
    judge = (
        torch.optim.AdamW(their_groups) if optimizer == "adamw" else Adafactor(their_groups, lr=1, relative_step=False)
    )
    for step in range(1, 21):
        tokens = torch.randint(40, (6,))
        engine.accumulate(tokens, 0.5, last=True)
        engine.step(step)
        for group in judge.param_groups:
            group["lr"] = schedule_of(group["name"]).rate(step)
        (0.5 * theirs(tokens)).backward()
        judge.step()
        judge.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-6, rtol=1e-5)


def test_schedule_is_the_papers():
    for step in (1, 10_000, 40_000, 500_000):
        assert InverseSqrt(0.01).rate(step) == pytest.approx(0.01 * 100 / max(step, 10_000) ** 0.5)
    assert InverseSqrt(1.0, warmup=10).rate(5) == 0.5


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 40), st.data())
def test_bricks_cover_each_number_of_the_slices_once(rows, columns, most, data):
    size = rows * columns
    cuts = st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)
    usual = data.draw(cuts)
    slices, offset, expected = [], 0, {}
    for index in range(data.draw(st.integers(1, 5))):
        start, end = data.draw(st.just(usual) | cuts)
        slices.append(Slice(str(index), (rows, columns), start, end - start, offset))
        expected |= {(index, *divmod(at, columns)): offset + at - start for at in range(start, end)}
        offset += end - start + data.draw(st.sampled_from([0, 0, 3]))
    found = [
        ((tensor_block.tensors.start + t, tensor_block.rows.start + r, tensor_block.columns.start + c), value)
        for tensor_block in tensor_blocks(slices, most)
        for t, matrix in enumerate(tensor_block.of(torch.arange(offset)).tolist())
        for r, row in enumerate(matrix)
        for c, value in enumerate(row)
    ]
    assert sorted(found) == sorted(expected.items())
