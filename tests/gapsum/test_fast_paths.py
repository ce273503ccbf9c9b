"""The GPU's fast paths, as far as a CPU can follow them: a dense stand-in takes the flash kernel's place."""

import pytest
import torch
from dense import dense_attention, random_pairs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from gapsum.model import _attention, _blocks, _loss
from gapsum.model._architecture import Architecture
from gapsum.model._fast_paths import speed_up
from gapsum.model._packing import PackedBatch, packed_batches
from gapsum.model._pegasus import Pegasus
from gapsum.model._room import Room
from gapsum.training._engine import PlainEngine
from gapsum.training._launch import Place
from gapsum.training._memory import Layout
from gapsum.training._task import Group, Schedule
from gapsum.training._world import World

SHAPE = Architecture.symmetric(301, 3, 64, 80, 2)
CPU = torch.device("cpu")


@pytest.fixture
def graphs(monkeypatch):
    """The forward graphs that are traced. A graph break is an error."""
    traced, compile_ = [], torch.compile

    def keep(graph, inputs):
        traced.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, inputs: make_boxed_func(graph))
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic: compile_(f, dynamic=dynamic, fullgraph=True, backend=backend)
    )
    yield traced
    _blocks._compiled.cache_clear()
    _loss._compiled_slope.cache_clear()
    torch._dynamo.reset()


def loss_and_gradients(model, batches, device=CPU):
    loss = sum(model(batch.to(device)) for batch in batches)
    return [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss, list(model.parameters())))]


@settings(deadline=None, max_examples=40)
@given(st.integers(1, 300), st.integers(300, 2000), st.booleans(), st.integers(0, 99))
def test_full_micro_batches_have_one_shape_and_hold_every_example_once(count, budget, masked, seed):
    pairs = random_pairs(count, seed, masked)
    room = Room.for_budget(budget, random_pairs(50, masked=masked), 32, 16)
    batches = packed_batches(pairs, budget, 0, room)
    found = [
        (source.tolist(), labels.tolist())
        for batch in batches
        for source, labels in zip(
            batch.source.tokens.split(batch.source.lengths), batch.labels.split(batch.target.lengths), strict=True
        )
        if labels[0] >= 0
    ]
    assert sorted(found) == sorted((pair.source.tolist(), pair.target.tolist()) for pair in pairs)
    for batch in batches[:-1] if room else []:
        assert (len(batch.source.tokens), len(batch.labels), len(batch.masked_labels)) == (
            room.source,
            room.target,
            room.masked,
        )
        for side in (batch.source, batch.target):
            assert len(side.boundaries) == room.examples + 1
            assert 0 < min(side.lengths) <= max(side.lengths) <= side.longest


def test_compiled_static_batches_give_the_plain_loss_and_gradients(monkeypatch, graphs):
    monkeypatch.setattr(_attention, "attend_fused", dense_attention)
    torch.manual_seed(0)
    model, pairs = Pegasus(SHAPE, label_smoothing=0.1), random_pairs(55, masked=True)
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.fused = model.compiled = True
    batches = packed_batches(pairs, 500, 0, Room.for_budget(500, pairs, 32, 16))
    assert {batch.source.static for batch in batches} == {True, False}
    torch.testing.assert_close(loss_and_gradients(model, batches), expected, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 5  # Two kinds of block in two forms, and the loss.


def test_a_step_with_the_flash_operator_never_recompiles_and_never_reads_a_value(graphs):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    meta = torch.device("meta")
    model = Pegasus(SHAPE, dropout=0.1)
    model.logits_bias()
    model.to(meta).fused = model.compiled = True
    layout = Layout("cuda", 0, 1, 0, False, False, False, "adafactor")
    engine = PlainEngine(
        model, [Group(dict(model.named_parameters()), Schedule(0.01))], World(Place(), meta), layout, 0
    )
    engine.computing = lambda: torch.autocast("cpu", enabled=False)
    room = Room.for_budget(500, random_pairs(50), 32, 16)
    for step in range(1, 7):
        for batch in [*packed_batches(random_pairs(44 + 3 * step, step), 500, 0, room), PackedBatch.filler()]:
            engine.accumulate(batch.to(meta), 0.01, last=False)
        engine.step(step)
    assert len(graphs) == 5
    assert sum("_flash_attention_forward" in graph.code for graph in graphs) == 4


def test_a_fast_path_that_is_wrong_or_fails_is_left_out(monkeypatch, capsys):
    def tuned(attention, compile_):
        monkeypatch.setattr(_attention, "attend_fused", attention)
        monkeypatch.setattr(_blocks, "_compiled", compile_)
        monkeypatch.setattr(_loss, "_compiled_slope", lambda: _loss._slope)
        speed_up(model := Pegasus(SHAPE), CPU, compiled=True)
        return model.fused, model.compiled, capsys.readouterr().err

    def no_compiler(static):
        raise RuntimeError("no compiler")

    assert tuned(dense_attention, lambda static: _blocks.Block._compute)[:2] == (True, True)
    *paths, said = tuned(lambda *given: dense_attention(*given[:5], False, 0.0), no_compiler)
    assert paths == [False, False]
    assert "Fused attention is not used" in said
    *paths, said = tuned(dense_attention, no_compiler)
    assert paths == [True, False]
    assert "Compiling is not used, so training is slower: no compiler" in said


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("compiled", "static"), [(False, False), (False, True), (True, True)])
def test_each_fast_path_on_the_gpu_is_close_to_fp32_on_the_cpu(compiled, static, recompute):
    torch.manual_seed(0)
    model, pairs, gpu = Pegasus(SHAPE, label_smoothing=0.1), random_pairs(50, masked=True), torch.device("cuda", 0)
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    speed_up(model, gpu, compiled)
    assert (model.fused, model.compiled) == (True, compiled)
    if recompute:
        _blocks.recompute_blocks(model)
    batches = packed_batches(pairs, 500, 0, Room.for_budget(500, pairs, 32, 16) if static else None)
    with torch.autocast("cuda", torch.bfloat16):
        found = loss_and_gradients(model.to(gpu), [batch.pinned() for batch in batches], gpu)
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < 0.1


@pytest.mark.gpu
def test_a_step_on_the_gpu_does_not_wait_for_it():
    gpu, model = torch.device("cuda", 0), Pegasus(SHAPE, dropout=0.1)
    speed_up(model, gpu, compiled=True)
    layout = Layout("cuda", 0, 1, 0, True, False, False, "adafactor")
    engine = PlainEngine(model, [Group(dict(model.named_parameters()), Schedule(0.01))], World(Place(), gpu), layout, 0)
    pairs = random_pairs(50)
    batches = [batch.pinned() for batch in packed_batches(pairs, 500, 0, Room.for_budget(500, pairs, 32, 16))]
    losses = []
    try:
        for step, mode in enumerate(("default", "error", "error"), 1):
            torch.cuda.set_sync_debug_mode(mode)
            losses.append(sum(engine.accumulate(batch.to(gpu), 0.001, last=False) for batch in batches))
            engine.step(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < losses[0]


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_an_update_on_the_gpu_equals_that_on_the_cpu(optimizer):
    def updated(device):
        torch.manual_seed(0)
        model, layout = Pegasus(SHAPE), Layout(device.type, 0, 1, 0, False, False, False, optimizer)
        groups = [Group(dict(model.named_parameters()), Schedule(0.01))]
        engine = PlainEngine(model, groups, World(Place(), device), layout, 0.1)
        weights = engine.partitions[0].weights
        for step in (1, 2, 3):
            weights.grad.copy_(torch.randn(len(weights)))
            engine.step(step)
        return weights.cpu()

    torch.testing.assert_close(updated(torch.device("cuda", 0)), updated(CPU), rtol=1e-4, atol=1e-6)
