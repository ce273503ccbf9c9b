"""The GPU's fast paths, as far as a CPU can follow them: a dense stand-in takes the flash kernel's place."""

import pytest
import torch
from dense import dense_attention, random_pairs, shape_for
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

from gapsum.model import attention as model_attention
from gapsum.model import cudnn
from gapsum.model import loss as model_loss
from gapsum.model.memory import HardwareLayout
from gapsum.model.packed import layers
from gapsum.model.packed.fast_paths import Twin
from gapsum.model.packing import PackedBatch, packed_batches
from gapsum.model.pegasus.architecture import PegasusArchitecture
from gapsum.model.pegasus.network import Pegasus
from gapsum.model.static_shape import Budget
from gapsum.training.distributed.launch import Place
from gapsum.training.distributed.world import World
from gapsum.training.engines.engine import PlainEngine
from gapsum.training.optim.schedules import InverseSqrt
from gapsum.training.task import Group
from gapsum.training.tuning.practice import practise

SHAPE = PegasusArchitecture.symmetric(301, 3, 64, 80, 2)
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
    layers._compiled.cache_clear()
    model_loss._compiled_logit_gradient.cache_clear()
    torch._dynamo.reset()


def loss_and_gradients(model, batches, device=CPU):
    loss = sum(model(batch.to(device)) for batch in batches)
    return [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss, list(model.parameters())))]


def static_batches(pairs):
    return packed_batches(pairs, Budget(500, shape_for(500, pairs)), 0)


def engine_of(model, device, bf16=False):
    layout = HardwareLayout(device.type, 0, 1, 0, bf16, False, False, "adafactor")
    return PlainEngine(
        model, [Group(dict(model.named_parameters()), InverseSqrt(0.01))], World(Place(), device), layout, 0
    )


def test_compiled_static_batches_give_the_plain_loss_and_gradients(monkeypatch, graphs):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    torch.manual_seed(0)
    model, pairs = Pegasus(SHAPE, label_smoothing=0.1), random_pairs(55, masked=True)
    model.final_logits_bias.normal_()
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.kernel, model.compiled = "flash", True
    torch.testing.assert_close(loss_and_gradients(model, static_batches(pairs)), expected, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 3  # Two kinds of block, and the loss.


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
    model, batch = Pegasus(SHAPE), PackedBatch.of(random_pairs(5))
    expected = loss_and_gradients(model, [batch])
    engine_of(model, CPU)
    attention = model.decoder.layers[1].self_attn
    stacked = layers.stacked_weights(attention.q_proj, attention.k_proj, attention.v_proj)
    assert stacked.data_ptr() == attention.q_proj.weight.data_ptr()
    torch.testing.assert_close(loss_and_gradients(model, [batch]), expected)


def test_a_step_with_the_flash_operator_never_recompiles_and_never_reads_a_value(graphs):
    """Tensors on the meta device have no values, so anything that would wait for a GPU raises."""
    model = Pegasus(SHAPE, dropout=0.1)
    model.logits_bias()
    model.to("meta").kernel, model.compiled = "flash", True
    engine = engine_of(model, torch.device("meta"))
    engine.computing = lambda: torch.autocast("cpu", enabled=False)
    budget = Budget(500, shape_for(500, random_pairs(50)))
    for step in range(1, 7):
        for batch in [*packed_batches(random_pairs(44 + 3 * step, step), budget, 0), PackedBatch.filler()]:
            engine.accumulate(batch, 0.01, last=False)
        engine.step(step)
    assert len(graphs) == 3
    assert sum("_flash_attention_forward" in graph.code for graph in graphs) == 2


def without_causal_mask(*given):
    return dense_attention(*given[:5], False, given[6])


def with_wrong_gradient(query, *rest):
    return dense_attention(1.3 * query - 0.3 * query.detach(), *rest)


def with_other_dropout_backward(*given):
    first, second = dense_attention(*given), dense_attention(*given)
    return first.detach() + (second - second.detach())


@pytest.fixture
def twin():
    batch = static_batches(random_pairs(20, masked=True))[0]
    return Twin(Pegasus(SHAPE, dropout=0.1).bfloat16(), batch, torch.autocast("cpu", torch.bfloat16))


@pytest.mark.parametrize("wrong", [without_causal_mask, with_wrong_gradient, with_other_dropout_backward])
def test_the_trial_tells_a_wrong_attention_kernel_from_a_right_one(monkeypatch, twin, wrong):
    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    twin.check_attention("flash")
    monkeypatch.setattr(model_attention, "attend_fused", wrong)
    with pytest.raises(ArithmeticError, match="differs from the plain one"):
        twin.check_attention("flash")


def test_the_trial_compares_compiled_blocks_with_their_dropout(monkeypatch, graphs, twin):
    def without_masks(block, x, weights, masks, *rest):
        return block.compute(x, weights, torch.ones_like(masks), *rest)

    monkeypatch.setattr(model_attention, "attend_fused", dense_attention)
    twin.check_compiled("flash")
    with monkeypatch.context() as patch, pytest.raises(ArithmeticError, match="differs from the plain one"):
        patch.setattr(layers, "_compiled", lambda _: without_masks)
        twin.check_compiled("flash")


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_each_fast_path_on_the_gpu_is_close_to_fp32_on_the_cpu(kernel, compiled, recompute):
    torch.manual_seed(0)
    model, pairs, gpu = Pegasus(SHAPE, label_smoothing=0.1), random_pairs(50, masked=True), torch.device("cuda", 0)
    if kernel == "cudnn" and not cudnn.is_offered(gpu, 32):
        pytest.skip("torch does not offer cuDNN's attention here")
    expected = loss_and_gradients(model, [PackedBatch.of(pairs)])
    model.kernel, model.compiled = kernel, compiled
    if recompute:
        layers.recompute_blocks(model)
    with torch.autocast("cuda", torch.bfloat16):
        found = loss_and_gradients(model.to(gpu), [batch.pinned() for batch in static_batches(pairs)], gpu)
    assert max((a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)) < 0.1


@pytest.mark.gpu
def test_every_fast_path_passes_its_trial_on_the_gpu():
    paths = practise(
        PegasusArchitecture.symmetric(8103, 2, 256, 1024, 4), torch.device("cuda", 0), examples=32, steps=2
    ).fast_paths
    assert paths.items() >= dict.fromkeys(("fused-attention", "compiling", "cuda-graphs")).items()


@pytest.mark.gpu
def test_replayed_steps_on_the_gpu_learn_and_do_not_wait_for_it():
    model, batches = Pegasus(SHAPE, dropout=0.1), [batch.pinned() for batch in static_batches(random_pairs(50))]
    model.kernel, model.compiled = "flash", True
    engine, losses = engine_of(model, torch.device("cuda", 0), bf16=True), []
    engine.accumulate(batches[0], 0.0, last=False)
    engine.capture(batches[0])
    try:
        torch.cuda.set_sync_debug_mode("error")
        for step in range(1, 6):
            losses.append(sum(engine.accumulate(batch, 0.001, last=False) for batch in batches))
            engine.step(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < losses[0]


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_an_update_on_the_gpu_equals_that_on_the_cpu(optimizer):
    def updated(device):
        torch.manual_seed(0)
        model, layout = Pegasus(SHAPE), HardwareLayout(device.type, 0, 1, 0, False, False, False, optimizer)
        groups = [Group(dict(model.named_parameters()), InverseSqrt(0.01))]
        engine = PlainEngine(model, groups, World(Place(), device), layout, 0.1)
        weights = engine.partitions[0].weights
        for step in (1, 2, 3):
            engine.gradients[0].copy_(torch.randn(len(weights)))
            engine.step(step)
        return weights.cpu()

    torch.testing.assert_close(updated(torch.device("cuda", 0)), updated(CPU), rtol=1e-4, atol=1e-6)
