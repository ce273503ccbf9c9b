import copy

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import Adafactor

from gapsum.model.memory import HardwareLayout
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim import adafactor, muon
from gapsum.training.optim.guard import GradientGuard
from gapsum.training.optim.schedules import ConstantSchedule, InverseSqrtSchedule, build_schedule
from gapsum.training.optim.slices import TensorSlice, tensor_blocks
from gapsum.training.task import ParameterGroup


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Embedding(50, 7), *(nn.Linear(7, 7) for _ in range(3)), nn.LayerNorm(7), nn.Linear(7, 3)
        )

    def forward(self, tokens):
        return (self.layers(tokens) - 1).square().sum()


@pytest.mark.parametrize(
    ("optimizer", "decay", "block"), [("adafactor", 0, 10**6), ("adafactor", 0.5, 20), ("adamw", 0.5, 20)]
)
def test_two_groups_equal_the_library_optimizer(monkeypatch, optimizer, decay, block):
    monkeypatch.setitem(adafactor._BLOCK_NUMBERS, "cpu", block)
    torch.manual_seed(0)
    ours = Regression()
    theirs = copy.deepcopy(ours)
    schedules = {"layers.0": InverseSqrtSchedule(0.05, warmup=4, decay_from=6), "other": InverseSqrtSchedule(0.01)}

    def schedule_of(name):
        return schedules.get(name[:8], schedules["other"])

    groups = [
        ParameterGroup({n: p for n, p in ours.named_parameters() if schedule_of(n) is s}, s) for s in schedules.values()
    ]
    layout = HardwareLayout("cpu", 0, 1, 0, False, False, False, optimizer)
    engine = PlainEngine(ours, groups, World(RankInfo(), torch.device("cpu")), layout, decay)
    their_groups = [
        {"params": [p], "name": n, "weight_decay": decay * (p.dim() > 1)} for n, p in theirs.named_parameters()
    ]
    judge = (
        torch.optim.AdamW(their_groups) if optimizer == "adamw" else Adafactor(their_groups, lr=1, relative_step=False)
    )
    for step in range(1, 21):
        tokens = torch.randint(40, (6,))
        engine.forward_backward(tokens, 0.5, last=True)
        engine.step(step)
        for group in judge.param_groups:
            group["lr"] = schedule_of(group["name"]).learning_rate(step)
        (0.5 * theirs(tokens)).backward()
        judge.step()
        judge.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-6, rtol=1e-5)


def plain_engine(model, optimizer, decay=0.0, **guard):
    layout, cpu = HardwareLayout("cpu", 0, 1, 0, False, False, False, optimizer), torch.device("cpu")
    engine = PlainEngine(
        model,
        [ParameterGroup(dict(model.named_parameters()), ConstantSchedule(0.01))],
        World(RankInfo(), cpu),
        layout,
        decay,
    )
    engine.guard = GradientGuard(**guard, device=cpu) if guard else None
    return engine


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_clipped_muon_equals_torchs_with_adamw_for_the_rest(monkeypatch, dtype):
    monkeypatch.setitem(muon._NEWTON_SCHULZ_DTYPE, "cpu", dtype)
    torch.manual_seed(0)
    ours = Regression()
    ours.layers.append(nn.Linear(3, 9))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    engine = plain_engine(ours, "muon", 0.5, clip_norm=20, skips_spikes=False)
    matrices = [it.weight for it in theirs.modules() if isinstance(it, nn.Linear)]
    rest = [{"params": [p], "weight_decay": 0.5 * (p.dim() > 1)} for p in set(theirs.parameters()) - set(matrices)]
    judges = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95)),
    ]
    norms = []
    for step in range(1, 11):
        tokens = torch.randint(40, (60 if step % 3 else 4,))
        squares = engine.step(step, engine.forward_backward(tokens, 0.1, last=True))
        (0.1 * theirs(tokens)).backward()
        norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 20))
        assert squares.sqrt().item() == pytest.approx(norms[-1].item(), rel=0.02)
        for judge in judges:
            judge.step()
            judge.zero_grad()
    assert min(norms) < 20 < max(norms)
    # torch iterates in bf16, whose rounding the small singular values amplify.
    for name, expected in theirs.state_dict().items():
        assert (ours.state_dict()[name] - expected).norm() < 0.06 * (expected - start[name]).norm(), name


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw", "muon"])
def test_a_spike_is_as_if_its_step_had_not_been(optimizer):
    torch.manual_seed(0)
    model, batches = Regression(), torch.randint(40, (70, 6))
    plain, guarded = (
        plain_engine(copy.deepcopy(model), optimizer, 0.1),
        plain_engine(model, optimizer, 0.1, clip_norm=0, skips_spikes=True),
    )
    for step, tokens in enumerate(batches, 1):
        plain.step(step, plain.forward_backward(tokens, 0.1, last=True))
    for step, tokens in enumerate([*batches[:66], batches[0], *batches[66:]], 1):
        guarded.step(step, guarded.forward_backward(tokens, 1e6 if step == 67 else 0.1, last=True))
    assert guarded.guard.state_dict()["skipped"] == 1
    torch.testing.assert_close(model.state_dict(), plain.model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "judge", "options"),
    [
        ("constant", "constant_with_warmup", {}),
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("wsd", "warmup_stable_decay", {"num_decay_steps": 20, "decay_type": "1-sqrt"}),
    ],
)
def test_schedules_equal_those_of_transformers_after_the_warm_up(name, judge, options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
    (share,) = transformers.get_scheduler(judge, optimizer, 10, 100, scheduler_specific_kwargs=options).lr_lambdas
    ours = build_schedule(name, InverseSqrtSchedule(0.5, warmup=10), 100, None)
    # transformers counts from 0, and so wastes its first step on a rate of 0.
    expected = [0.5 * share(step if step <= 10 else step - 1) for step in range(1, 101)]
    assert [ours.learning_rate(step) for step in range(1, 101)] == pytest.approx(expected)


def test_schedule_is_the_papers():
    for step in (1, 10_000, 40_000, 500_000):
        assert InverseSqrtSchedule(0.01).learning_rate(step) == pytest.approx(0.01 * 100 / max(step, 10_000) ** 0.5)
    assert InverseSqrtSchedule(1.0, warmup=10).learning_rate(5) == 0.5


@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 40), st.data())
def test_blocks_cover_each_number_of_the_slices_once(rows, columns, most, data):
    size = rows * columns
    cuts = st.lists(st.integers(0, size), min_size=2, max_size=2).map(sorted)
    usual = data.draw(cuts)
    slices, offset, expected = [], 0, {}
    for index in range(data.draw(st.integers(1, 12))):
        start, end = data.draw(st.just(usual) | cuts)
        slices.append(TensorSlice(str(index), (rows, columns), start, end - start, offset))
        expected |= {(index, *divmod(at, columns)): offset + at - start for at in range(start, end)}
        offset += end - start + data.draw(st.sampled_from([0, 0, 3]))
    found = [
        ((block.tensors.start + t * block.tensors.step, block.rows.start + r, block.columns.start + c), value)
        for block in tensor_blocks(slices, most)
        for t, matrix in enumerate(block.of(torch.arange(offset)).tolist())
        for r, row in enumerate(matrix)
        for c, value in enumerate(row)
    ]
    assert sorted(found) == sorted(expected.items())
