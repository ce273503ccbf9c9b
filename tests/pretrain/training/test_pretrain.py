import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from commands import GAPSUM, gapsum
from padded import padded_inputs, random_pegasus
from prose import write_corpus
from shards import make_shards
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import TINY, assert_same_weights, flags, losses, metrics, weights
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from gapsum import GapsumError
from gapsum.io.folder import own_folder
from gapsum.model.batches.packing import PackedBatch
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training import loop
from gapsum.training import rank as training_rank
from gapsum.training.distributed import async_all_reduce
from gapsum.training.run import RunFolder
from pretrain.training.command import PretrainSettings, pretrain
from pretrain.training.task import PretrainTask
from tokenizer.tokenizer import Tokenizer
from tokenizer.train import TokenizerSettings, train_tokenizer


@pytest.fixture
def train(small_shards, tmp_path):
    def run(name="run", **settings):
        sizes = {"batch_size": 5, "log_every": 1} if "init" in settings else TINY
        pretrain(PretrainSettings(**{"shards": small_shards, "out": tmp_path / name, "steps": 4} | sizes | settings))
        return tmp_path / name

    return run


def test_training_learns_and_reports(train):
    run = train(steps=60, validate_every=20, log_every=20, save_every=10, keep_checkpoints=2)
    first, second, third = losses(run, "validation_loss")
    assert first > second > third
    assert [step for step, _ in metrics(run)] == [1, 20, 40, 60]
    assert min(losses(run, "tokens_per_second") + losses(run, "memory_gb")) > 0
    assert losses(run, "samples")[-1][0].keys() == {"input", "target", "output"}
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-50", "step-60"]
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(losses(run))
    assert board.Tensors("sample/0/text_summary")


def test_exported_model_gives_the_logits_of_the_trained_one(train, monkeypatch, small_tokenizer):
    seen = {}

    def validate(task, model, world, token_budget):
        seen["pairs"] = [masked.pair for masked in task._stream.training(1, range(3))]
        seen["logits"] = model.states(PackedBatch.of(seen["pairs"]))[1] @ model.embedding.T
        return original(task, model, world, token_budget)

    original = PretrainTask.validate
    monkeypatch.setattr(PretrainTask, "validate", validate)
    folder = train() / "model"
    model, inputs = AutoModelForSeq2SeqLM.from_pretrained(folder), padded_inputs(seen["pairs"])
    torch.testing.assert_close(model(**inputs).logits[inputs["labels"] >= 0], seen["logits"], atol=1e-5, rtol=1e-5)
    encoded = AutoTokenizer.from_pretrained(folder)("Gi dovode da.", return_tensors="pt")
    assert encoded.input_ids[0].tolist() == [*Tokenizer.load(str(small_tokenizer)).encode("Gi dovode da."), 1]
    assert model.generate(**encoded, max_length=5).shape[1] > 1


def test_init_continues_a_folder_that_transformers_saved(train, small_tokenizer, tmp_path):
    foreign = random_pegasus(rows=1103, max_position_embeddings=256)
    foreign.save_pretrained(tmp_path / "foreign")
    AutoTokenizer.from_pretrained(small_tokenizer).save_pretrained(tmp_path / "foreign")
    shards = make_shards(write_corpus(tmp_path / "c.jsonl", 30), tmp_path / "foreign", tmp_path / "shards").path
    run = train(shards=shards, init=tmp_path / "foreign", steps=0)
    inputs = {"input_ids": torch.randint(1103, (2, 40)), "labels": torch.randint(1103, (2, 9))}
    exported = AutoModelForSeq2SeqLM.from_pretrained(run / "model")
    torch.testing.assert_close(exported(**inputs).logits, foreign(**inputs).logits)
    assert exported.config.max_position_embeddings == 512

    whole = train("whole", shards=shards, init=tmp_path / "foreign")
    shutil.rmtree(tmp_path / "foreign")
    assert_same_weights(train(shards=shards, init=tmp_path / "foreign"), whole)


def test_init_and_mixing_refuse_another_tokenizer(train, small_shards, tmp_path):
    corpus = write_corpus(tmp_path / "c.jsonl", 500, seed=5)
    train_tokenizer(TokenizerSettings(corpus=corpus, out=tmp_path / "other", vocab_size=1000))
    other = make_shards(corpus, tmp_path / "other", tmp_path / "shards").path
    with pytest.raises(GapsumError, match="Shard again with `--tokenizer"):
        train("second", shards=other, init=train())
    with pytest.raises(GapsumError, match="different tokenizers"):
        train("third", shards=(small_shards, other))
    assert not (tmp_path / "second").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": "seq-orig"}, "not for seq-orig"),
        ({"ratio": (0.5, 0.2)}, "from low to high"),
        ({"weights": (1, 2)}, "2 numbers for 1 shard"),
        ({"hidden": 21}, "multiple of --heads"),
        ({"offload": True, "zero_stage": 0}, "--offload needs"),
        ({"init": "/nowhere/model"}, "does not exist"),
        ({"shards": "/nowhere/shards"}, "/nowhere/shards"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(train, tmp_path, settings, message):
    with pytest.raises(GapsumError, match=message):
        train(**settings)
    assert not (tmp_path / "run").exists()


def test_other_settings_and_other_files_are_never_overwritten(train, tmp_path):
    before = weights(run := train())
    with pytest.raises(GapsumError, match=r"(?s)batch_size: 5 there, 6 now.*seed: 0 there, 1 now"):
        train(batch_size=6, seed=1)
    with own_folder(str(run)), pytest.raises(GapsumError, match="in use by process"):
        train(steps=9)
    torch.testing.assert_close(weights(run), before)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "thesis.tex").touch()
    with pytest.raises(GapsumError, match=r"thesis\.tex"):
        train("notes")


def test_moved_shards_continue_a_run(train, small_shards, tmp_path):
    train(steps=2)
    assert_same_weights(train(shards=shutil.copytree(small_shards, tmp_path / "moved")), train("whole"))


def test_warm_up_is_derived_once(train):
    train(optimizer="adamw", steps=20)
    assert RunFolder(str(train(optimizer="adamw", steps=40))).config["derived"]["warmup_steps"] == 2


def test_a_finished_run_returns_without_loading_torch(train, small_shards):
    arguments = ["pretrain", small_shards, "--out", train(), *flags(**TINY, steps=4, processes=2)]
    result = gapsum(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "is finished" in result.stderr
    assert " torch\n" not in result.stderr


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: loss + (loss - loss.detach()).sqrt()])
def test_a_loss_or_gradient_that_is_not_finite_is_never_saved(train, tmp_path, monkeypatch, stage, spoil):
    calls, original = iter(range(1, 100)), PegasusNetwork.forward
    with monkeypatch.context() as patch:
        patch.setattr(PegasusNetwork, "forward", lambda *a: spoil(original(*a)) if next(calls) == 4 else original(*a))
        with pytest.raises(GapsumError, match="not finite"):
            train(steps=6, save_every=2, log_every=100, zero_stage=stage)
    assert [path.parent.name for path in tmp_path.glob("run/checkpoints/*/checkpoint.json")] == ["step-2"]
    assert not (tmp_path / "run" / "model").exists()
    shutil.copytree(tmp_path / "run", tmp_path / "slower")
    assert losses(train("slower", steps=4, learning_rate=0.001), "learning_rate") == [0.03, 0.001, 0.001]
    assert_same_weights(train(steps=6, zero_stage=stage), train("whole", steps=6, zero_stage=stage))


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw"])
def test_a_gradient_that_is_not_finite_is_named_with_its_step(train, monkeypatch, optimizer):
    calls, original = iter(range(1, 100)), PegasusNetwork.forward

    def forward(*given):
        loss = original(*given)
        return loss + (loss - loss.detach()).sqrt() if next(calls) == 3 else loss

    monkeypatch.setattr(PegasusNetwork, "forward", forward)
    with pytest.raises(GapsumError, match="The gradient is not finite at step 3"):
        train(steps=9, log_every=100, optimizer=optimizer)


def test_the_share_of_peak_is_torchs_count_of_flops_over_the_time(train, monkeypatch):
    monkeypatch.setattr(training_rank, "peak_flops", lambda *_: 1e8)
    monkeypatch.setattr(async_all_reduce.DeviceTimestamp, "seconds_since", lambda *_: 2.0)
    counted, train_step = [], loop.Loop.train_step

    def counting(*given):
        # torch has no count for a matmul that adds in place, nor for the CPU's fused attention.
        in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
        with FlopCounterMode(display=False, custom_mapping=in_place) as counter, sdpa_kernel(SDPBackend.MATH):
            results = train_step(*given)
        counted.append(counter.get_total_flops())
        return results

    monkeypatch.setattr(loop.Loop, "train_step", counting)
    # torch counts the whole of a causal attention.
    assert losses(train(steps=3), "share_of_peak") == pytest.approx([flops / 2e8 for flops in counted], rel=0.05)


def test_a_model_without_checkpoints_is_not_trained_over(train):
    before = weights(run := train())
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(GapsumError, match="no checkpoint to continue from"):
        train(steps=9)
    torch.testing.assert_close(weights(train()), before)


def test_the_steps_before_an_unreadable_shard_are_saved(train, tmp_path, monkeypatch):
    def work(task, step, *rest):
        if step == 4:
            raise GapsumError("a shard is damaged")
        return original(task, step, *rest)

    original = PretrainTask.load_batch
    monkeypatch.setattr(PretrainTask, "load_batch", work)
    with pytest.raises(GapsumError, match="a shard is damaged"):
        train()
    assert (tmp_path / "run" / "checkpoints" / "step-3" / "checkpoint.json").exists()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_ranks_save_on_a_signal_and_end_with_their_launcher(train, small_shards, tmp_path):
    for name in ("tokenizer", "pretrain", "cluster"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s own file was imported')")
    settings = TINY | {"dropout": 0, "processes": 2, "zero_stage": 0, "steps": 10**6}
    command = [*GAPSUM, "pretrain", small_shards, "--out", "run", *flags(**settings)]
    log = tmp_path / "run" / "metrics.jsonl"

    def logged():
        return log.read_text().count("\n") if log.exists() else 0

    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        wait_until(lambda: logged() >= 3 or launcher.poll())
        launcher.send_signal(signal.SIGTERM)
        said = launcher.communicate(timeout=60)[1]
    stopped_at = logged()
    assert launcher.returncode == 75, said
    assert said.count(f"Stopped and saved at step {stopped_at}.") == 1

    with subprocess.Popen(command, cwd=tmp_path) as launcher:
        wait_until(lambda: logged() >= stopped_at + 3 or launcher.poll())
        ranks = psutil.Process(launcher.pid).children()
        launcher.kill()
    wait_until(lambda: not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks))
    steps = stopped_at + 2
    assert losses(train(steps=steps, dropout=0)) == pytest.approx(
        losses(train("whole", steps=steps, dropout=0)), abs=1e-4
    )


def test_the_same_command_works_under_torchrun(train, small_shards, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options = flags(**TINY, dropout=0, steps=4, processes=2, zero_stage=2)
    script = Path(sys.executable).with_name("gapsum")
    command = [
        *launcher,
        f"--master-port={port}",
        script,
        "pretrain",
        small_shards,
        "--out",
        tmp_path / "ranks",
        *options,
    ]
    subprocess.run(
        command, check=True, timeout=300, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    )
    assert losses(tmp_path / "ranks", "world_size") == [2] * 4
    assert losses(tmp_path / "ranks") == pytest.approx(losses(train(dropout=0)), abs=1e-5)


def test_a_newer_format_is_refused(train):
    path = train() / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(GapsumError, match="format version 99"):
        train(steps=5)
