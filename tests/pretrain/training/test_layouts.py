"""The rank count, the ZeRO stage and resuming change nothing. The judge is transformers' model and Adafactor."""

import shutil
from unittest import mock

import pytest
import torch
from padded import padded_inputs
from ranks import run_on_ranks
from safetensors.torch import load_file
from tiny import TINY, assert_same_weights, flags, losses, metrics, weights
from transformers import Adafactor, AutoModelForSeq2SeqLM

from gapsum.cli import main
from pretrain.gaps.masking import Masker, MaskingObjective
from pretrain.shards.folder import ShardFolder
from pretrain.shards.stream import ExampleStream
from tokenizer.tokenizer import Tokenizer

STEPS = 6
SIZES = ("layers", "hidden", "feed_forward", "heads")
EXACT = {"dropout": 0, "validation_examples": 4, "micro_batch_tokens": 200}
# The paper's rate, at which the tolerances are set. AdamW has the preset's.
RATES = {None: {"learning_rate": 0.01}, "adamw": {}, "muon": {}}
ONE_EXAMPLE = {"batch_size": 1, "validation_examples": 1, "word_mask_ratio": 0.15}
ADAMW = {"optimizer": "adamw", "weight_decay": 0.1, "warmup_steps": 2}
MUON = {"optimizer": "muon", "preset": "modern-tiny", "layers": 2, "warmup_steps": 2, "schedule": "constant"}
# One step of 64 micro-batches, which would lose digits if their gradients were summed in bf16.
ACCUMULATING = {"precision": "bf16", "batch_size": 64, "steps": 1, "input_tokens": 12, "target_tokens": 8} | ADAMW

# name: (ranks, settings)
PLAIN = {f"{ranks} ranks, stage {stage}": (ranks, {"zero_stage": stage}) for ranks in (1, 2, 3) for stage in range(4)}
PLAIN |= {f"offload {stage}": (2, {"zero_stage": stage, "offload": True}) for stage in (1, 2, 3)}
PLAIN |= {f"recompute {stage}": (2, {"zero_stage": stage, "activation_checkpointing": True}) for stage in (2, 3)}
WITH_MUON = ["1 ranks, stage 0", *(f"3 ranks, stage {stage}" for stage in range(4)), "offload 3"]
RESUMED = {f"stage {stage}": {"zero_stage": stage, "dropout": 0.1} for stage in range(4)}
RESUMED |= {f"bf16 {stage}": {"zero_stage": stage, "dropout": 0.1, "precision": "bf16"} for stage in (1, 2, 3)}
RESUMED |= {"muon": {"zero_stage": 1, "precision": "bf16", "dropout": 0.1} | MUON}
RESUMED |= {"adamw": {"zero_stage": 3} | ADAMW, "offload": {"zero_stage": 3, "offload": True}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_shards):
    folder = tmp_path_factory.mktemp("layouts")
    commands = {1: [], 2: [], 3: []}
    # The modern family's own first weights saturate one attention, and Muon would magnify its gradient's rounding.
    random_modern = folder / "random modern"
    with mock.patch("gapsum.model.modern.network.initialize_for_copying"):
        assert main(["pretrain", str(small_shards), *flags(**TINY | MUON, steps=0, out=random_modern)]) == 0

    def add(ranks, name, **settings):
        values = TINY | EXACT | {"steps": STEPS} | RATES[settings.get("optimizer")] | settings
        if values.get("optimizer") == "muon":
            values = {key: value for key, value in values.items() if key not in SIZES} | {"init": random_modern}
        options = flags(**values)
        commands[ranks].append(["pretrain", str(small_shards), "--out", str(folder / name), *options])

    for name, (ranks, settings) in PLAIN.items():
        add(ranks, name, **settings)
    for name in WITH_MUON:
        add(PLAIN[name][0], f"muon {name}", **PLAIN[name][1], **MUON)
    for name, settings in RESUMED.items():
        add(2, f"whole {name}", **settings)
        add(2, f"resumed {name}", **settings, steps=3)
        add(2, f"resumed {name}", **settings)
    for name, settings in {"moved": {}, "moved adamw": ADAMW, "moved muon": MUON}.items():
        for ranks, stage, steps in ((1, 0, 2), (2, 3, 4), (3, 1, 5), (3, 2, 6)):
            add(ranks, name, **settings, zero_stage=stage, steps=steps)
    for stage in range(4):
        add(3, f"idle {stage}", zero_stage=stage, **ONE_EXAMPLE)
        add(2, f"accumulated {stage}", zero_stage=stage, micro_batch_tokens=1, **ACCUMULATING)
        add(2, f"bf16 start {stage}", zero_stage=stage, precision="bf16", steps=0)
    add(1, "one example", **ONE_EXAMPLE)
    add(1, "start", steps=0)
    add(1, "at once", **ACCUMULATING | {"precision": "fp32"}, micro_batch_tokens=10_000)
    for ranks, lines in commands.items():
        run_on_ranks(ranks, lines)
    return folder


@pytest.fixture(scope="module")
def judged(runs, small_shards, small_tokenizer):
    """The losses and the weights that transformers gets from the same start and the same examples."""
    model = AutoModelForSeq2SeqLM.from_pretrained(runs / "start" / "model")
    trained = [p for name, p in model.named_parameters() if "embed_positions" not in name and "k_proj.bias" not in name]
    optimizer = Adafactor(trained, lr=0.01, relative_step=False, scale_parameter=True)
    masker = Masker(
        MaskingObjective(strategy="ind-orig", ratios=(0.3,), kept_share=0.5),
        Tokenizer.load(str(small_tokenizer)).word_starts(),
    )
    stream = ExampleStream([ShardFolder(small_shards)], (), masker, TINY["batch_size"], seed=0)
    history = []
    for step in range(1, STEPS + 1):
        loss = model(**padded_inputs([masked.pair for masked in stream.training(step, range(TINY["batch_size"]))])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history, model.state_dict()


@pytest.mark.parametrize("name", [*PLAIN, "moved"])
def test_every_layout_equals_transformers_with_its_adafactor(runs, judged, name):
    expected_losses, expected_weights = judged
    assert losses(runs / name) == pytest.approx(expected_losses, abs=1e-5)
    found = weights(runs / name)
    torch.testing.assert_close(found, {key: expected_weights[key] for key in found}, rtol=0, atol=5e-6)
    assert losses(runs / name, "validation_loss")[-1] == pytest.approx(
        losses(runs / "1 ranks, stage 0", "validation_loss")[-1], abs=1e-5
    )


def test_the_runs_had_the_ranks_they_were_meant_to(runs):
    assert losses(runs / "moved", "world_size") == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_on_the_same_layout_is_exact(runs, name):
    assert metrics(runs / f"resumed {name}") == metrics(runs / f"whole {name}")
    assert_same_weights(runs / f"resumed {name}", runs / f"whole {name}")


@pytest.mark.parametrize("name", [*(f"muon {name}" for name in WITH_MUON[1:]), "moved muon"])
def test_clipped_muon_on_every_layout_equals_one_process(runs, name):
    alone = runs / f"muon {WITH_MUON[0]}"
    assert max(losses(alone, "gradient_norm")) > 1  # So it was clipped.
    for key in ("loss", "gradient_norm", "loss_removed_gaps", "validation_loss"):
        assert losses(runs / name, key)[-1] == pytest.approx(losses(alone, key)[-1], rel=1e-4)
    assert_same_weights(runs / name, alone, tolerance=5e-5)


def test_adamw_moves_between_layouts(runs):
    assert losses(runs / "moved adamw") == pytest.approx(losses(runs / "whole adamw"), abs=1e-5)
    assert_same_weights(runs / "moved adamw", runs / "whole adamw", tolerance=2e-5)


@pytest.mark.parametrize("stage", range(4))
def test_ranks_without_examples_change_nothing(runs, stage):
    for key in ("loss", "validation_loss"):
        assert losses(runs / f"idle {stage}", key) == pytest.approx(losses(runs / "one example", key), abs=1e-5)


@pytest.mark.parametrize("stage", range(4))
def test_bf16_keeps_fp32_master_weights(runs, stage):
    assert_same_weights(runs / f"bf16 start {stage}", runs / "start")


@pytest.mark.parametrize("stage", range(4))
def test_bf16_gradients_are_summed_in_fp32(runs, stage):
    def gradient(run):  # After one step, Adam's first moment is a tenth of it.
        parts = [load_file(part) for part in (runs / run / "checkpoints" / "step-1").glob("*.safetensors")]
        return next(part[name] for part in parts if (name := "first_moment/decoder.layer_norm.weight") in part)

    expected = gradient("at once")
    assert (gradient(f"accumulated {stage}") - expected).norm() < 0.003 * expected.norm()


def test_a_damaged_checkpoint_is_passed_over(runs, small_shards, tmp_path, capsys):
    run = shutil.copytree(runs / "moved", tmp_path / "run")
    part = run / "checkpoints" / "step-6" / "part-2.safetensors"
    part.write_bytes(part.read_bytes()[:-4] + b"oops")
    assert main(["pretrain", str(small_shards), "--out", str(run), *flags(**TINY | EXACT | RATES[None], steps=7)]) == 0
    assert "step-6 is damaged" in (said := capsys.readouterr().err)
    assert "Resuming at step 5" in said
    assert losses(run)[:6] == pytest.approx(losses(runs / "moved"), abs=1e-5)
