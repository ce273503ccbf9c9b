"""The GPU's fast paths, as far as a CPU can follow them: a dense stand-in takes the flash kernel's place."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch._inductor.config
from dense import dense_attention, random_pairs, shape_for
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

from gapsum.model.batches.budget import MicroBatchBudget
from gapsum.model.batches.packing import PackedBatch, packed_batches
from gapsum.model.losses import cross_entropy as model_loss
from gapsum.model.memory import HardwareLayout
from gapsum.model.modern.architecture import ModernArchitecture
from gapsum.model.modern.network import ModernNetwork
from gapsum.model.ops import attention as model_attention
from gapsum.model.ops import linear
from gapsum.model.packed import layers
from gapsum.model.packed.fast_paths import ReferenceModel
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training.distributed.launch import RankInfo
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim.schedules import InverseSqrtSchedule
from gapsum.training.task import ParameterGroup
from gapsum.training.tuning import tuner
from gapsum.training.tuning.benchmark import benchmark_step

SHAPE = PegasusArchitecture.symmetric(301, 3, 64, 80, 2)
CPU = torch.device("cpu")
# Self-attention in each stack's first block and in its others, each stack's feed-forward, cross-attention, the loss.
GRAPHS = 4 + 2 + 1 + 1


@pytest.fixture
def graphs(monkeypatch):
    """The forward graphs that are traced. A graph break is an error."""
    traced, compile_ = [], torch.compile

    def keep(graph, inputs):
        traced.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, inputs: make_boxed_func(graph))
    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, options=None: compile_(f, dynamic=dynamic, fullgraph=True, backend=backend)
    )
    yield traced
    layers._compiled.cache_clear()
    model_loss._compiled_logit_gradient.cache_clear()
    torch._dynamo.reset()


def loss_and_gradients(model, batches, device=CPU):
    loss = sum(model(batch.to(device)) for batch in batches)
    return [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss, list(model.parameters())))]


def static_batches(pairs):
    return packed_batches(pairs, MicroBatchBudget(500, shape_for(500, pairs)), 0)


def engine_of(model, device, bf16=False):
    layout = HardwareLayout(device.type, 0, 1, 0, bf16, False, False, "adafactor")
    return PlainEngine(
        model,
        [ParameterGroup(dict(model.named_parameters()), InverseSqrtSchedule(0.01))],
        World(RankInfo(), device),
        layout,
        0,
    )


def summed_gradients(engine):
    sums = {piece.name: piece.of(engine.gradients[0]).view(piece.shape) for piece in engine.partitions[0].slices}
    return [sums[name] for name, _ in engine.model.named_parameters()]


def test_compiled_static_batches_give_the_plain_loss_and_gradients(monkeypatch, graphs):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    torch.manual_seed(0)
    model, pairs = PegasusNetwork(SHAPE, label_smoothing=0.1), random_pairs(55, masked=True)
    model.final_logits_bias.normal_()
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.fused_attention = model.compiled = True
    torch.testing.assert_close(loss_and_gradients(model, static_batches(pairs)), expected, rtol=1e-4, atol=1e-4)
    assert len(graphs) == GRAPHS


def test_the_compiled_loss_ignores_the_columns_that_pad_the_vocabulary():
    logits, labels = torch.randn(5, 301, requires_grad=True), torch.randint(301, (5,))
    expected = functional.cross_entropy(logits, labels, label_smoothing=0.1, reduction="none")
    expected.sum().backward()
    losses, logit_gradient = model_loss._logit_gradient(
        functional.pad(logits.detach(), (0, 83)), 301, labels[:, None], None, 0.1
    )
    torch.testing.assert_close((losses[:, 0], logit_gradient), (expected, functional.pad(logits.grad, (0, 83))))


def test_weights_in_an_engine_are_stacked_without_a_copy():
    torch.manual_seed(0)
    model, batch = PegasusNetwork(SHAPE), PackedBatch.of(random_pairs(5))
    engine_of(model, CPU)
    block = model.decoder.layers[1]
    stacked = block.projections(batch.target, batch.source)["self_qkv"].weight
    assert stacked.data_ptr() == block.self_attn.q_proj.weight.data_ptr()
    assert stacked.shape == (3 * SHAPE.hidden, SHAPE.hidden)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["pegasus", "modern"])
def test_compiled_blocks_add_the_plain_gradients_to_an_engines_sums(monkeypatch, graphs, family, recompute):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    torch.manual_seed(0)
    model = (
        PegasusNetwork(SHAPE) if family == "pegasus" else ModernNetwork(ModernArchitecture.symmetric(301, 2, 64, 80, 2))
    )
    pairs = random_pairs(55, masked=True)
    _, *expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.fused_attention = model.compiled = True
    if recompute:
        layers.enable_checkpointing(model)
    engine = engine_of(model, CPU)
    for batch in static_batches(pairs):
        engine.forward_backward(batch, 0.5, last=False)
    found = [2 * total for total in summed_gradients(engine)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_a_step_with_the_flash_operator_never_recompiles_and_never_reads_a_value(graphs):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    model = PegasusNetwork(SHAPE, dropout=0.1)
    model.logits_bias()
    model.to("meta").fused_attention = model.compiled = True
    engine = engine_of(model, torch.device("meta"))
    engine.autocast = lambda: torch.autocast("cpu", enabled=False)
    budget = MicroBatchBudget(500, shape_for(500, random_pairs(50)))
    for step in range(1, 7):
        for batch in [*packed_batches(random_pairs(44 + 3 * step, step), budget, 0), PackedBatch.filler()]:
            engine.forward_backward(batch, 0.01, last=False)
        engine.step(step)
    assert len(graphs) == GRAPHS
    assert sum("_varlen_attn" in graph.code for graph in graphs) == 5


def without_causal_mask(*given):
    return dense_attention(*given[:5], False)


def with_wrong_gradient(query, *rest):
    return dense_attention(1.3 * query - 0.3 * query.detach(), *rest)


def with_late_boundaries(query, key, value, queries, keys, causal):
    late = [dataclasses.replace(side, boundaries=side.boundaries + 1) for side in (queries, keys)]
    return dense_attention(query, key, value, *late, causal)


@pytest.fixture
def twin():
    batch = static_batches(random_pairs(20, masked=True))[0]
    return ReferenceModel(PegasusNetwork(SHAPE, dropout=0.1).bfloat16(), batch, torch.autocast("cpu", torch.bfloat16))


@pytest.mark.parametrize("wrong", [without_causal_mask, with_wrong_gradient, with_late_boundaries])
def test_the_trial_tells_a_wrong_attention_kernel_from_a_right_one(monkeypatch, twin, wrong):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    twin.check_attention()
    monkeypatch.setattr(model_attention, "attend_fused", wrong)
    with pytest.raises(ArithmeticError, match="differs from the plain one"):
        twin.check_attention()


def test_the_trial_compares_compiled_blocks_with_their_dropout(monkeypatch, graphs, twin):
    def without_value_masks(sublayer):
        def run(block, residual, projections, masks, *rest):
            masks = masks._replace(self_attention_values=None, cross_attention_values=None)
            return sublayer(block, residual, projections, masks, *rest)

        return run

    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    twin.check_compiled(fused_attention=True)
    with monkeypatch.context() as patch, pytest.raises(ArithmeticError, match="differs from the plain one"):
        patch.setattr(layers, "_compiled", without_value_masks)
        twin.check_compiled(fused_attention=True)


def test_the_trial_notices_a_matmul_that_overwrites_its_sum(monkeypatch, graphs, twin):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    twin._has_main_grads = True
    twin.check_compiled(fused_attention=True)
    monkeypatch.setattr(linear, "add_matmul_", lambda total, left, right, compiled: total.copy_(left @ right))
    with pytest.raises(ArithmeticError, match="a gradient differs"):
        twin.check_compiled(fused_attention=True)


def test_compiling_is_tried_again_without_the_fusion_of_norm_gradients(capsys):
    def check_compiled(fused_attention):
        if torch._inductor.config.triton.mix_order_reduction:
            raise ArithmeticError("a gradient differs")

    with torch._inductor.config.patch({"triton.mix_order_reduction": True}):
        tuner._check_compiled(mock.Mock(check_compiled=check_compiled), True)
        assert "separate kernels, since the fused one failed: a gradient differs" in capsys.readouterr().err
        with pytest.raises(RuntimeError, match="no compiler"):
            tuner._check_compiled(mock.Mock(**{"check_compiled.side_effect": RuntimeError("no compiler")}), True)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_each_fast_path_on_the_gpu_is_close_to_fp32_on_the_cpu(compiled, recompute):
    torch.manual_seed(0)
    model, pairs, gpu = (
        PegasusNetwork(SHAPE, label_smoothing=0.1),
        random_pairs(50, masked=True),
        torch.device("cuda", 0),
    )
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.fused_attention, model.compiled = True, compiled
    if recompute:
        layers.enable_checkpointing(model)
    engine = engine_of(model, gpu, bf16=True)
    loss = sum(engine.forward_backward(batch.pinned(), 1.0, last=False) for batch in static_batches(pairs))
    found = [tensor.cpu() for tensor in (loss, *summed_gradients(engine))]
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < 0.1


@pytest.mark.gpu
def test_every_fast_path_passes_its_trial_on_the_gpu():
    paths = benchmark_step(
        PegasusArchitecture.symmetric(8103, 2, 256, 1024, 4), torch.device("cuda", 0), examples=32, steps=2
    ).fast_paths
    assert paths.items() >= dict.fromkeys(("fused-attention", "compiling", "cuda-graphs")).items()


@pytest.mark.gpu
def test_replayed_steps_on_the_gpu_learn_and_do_not_wait_for_it():
    torch.compiler.reset()  # Earlier tests' graphs would count against the compiler's limit.
    model, batches = PegasusNetwork(SHAPE, dropout=0.1), [batch.pinned() for batch in static_batches(random_pairs(50))]
    model.fused_attention = model.compiled = True
    engine, losses = engine_of(model, torch.device("cuda", 0), bf16=True), []
    engine.forward_backward(batches[0], 0.0, last=False)
    engine.capture(batches[0])
    try:
        torch.cuda.set_sync_debug_mode("error")
        for step in range(1, 6):
            losses.append(sum(engine.forward_backward(batch, 0.001, last=False) for batch in batches))
            engine.step(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < losses[0]


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_an_update_on_the_gpu_equals_that_on_the_cpu(optimizer):
    def updated(device):
        torch.manual_seed(0)
        model, layout = PegasusNetwork(SHAPE), HardwareLayout(device.type, 0, 1, 0, False, False, False, optimizer)
        groups = [ParameterGroup(dict(model.named_parameters()), InverseSqrtSchedule(0.01))]
        engine = PlainEngine(model, groups, World(RankInfo(), device), layout, 0.1)
        weights = engine.partitions[0].weights
        for step in (1, 2, 3):
            engine.gradients[0].copy_(torch.randn(len(weights)))
            engine.step(step)
        return weights.cpu()

    torch.testing.assert_close(updated(torch.device("cuda", 0)), updated(CPU), rtol=1e-4, atol=1e-6)
