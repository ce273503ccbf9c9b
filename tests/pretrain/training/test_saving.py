"""When checkpoints are made, and what making one costs."""

import os
import threading
import time
import types

import psutil
import pytest
import torch
from tiny import TINY

from gapsum.model.pegasus.architecture import SIZES, PegasusArchitecture
from gapsum.model.pegasus.network import PegasusNetwork
from gapsum.training import loop as training_loop
from gapsum.training.checkpoint import saving
from pretrain.training.command import PretrainSettings, pretrain


@pytest.fixture
def train(small_shards, tmp_path):
    def run(**settings):
        given = {"shards": small_shards, "out": tmp_path / "run", "validation_examples": 0}
        pretrain(PretrainSettings(**TINY | given | settings))

    return run


@pytest.mark.parametrize(("keep", "kept"), [(9, [5, 7, 12, 14, 17]), (2, [14, 17])])
def test_checkpoints_come_by_time_and_by_step_and_the_last_stay(train, tmp_path, monkeypatch, keep, kept):
    minutes, train_step = [0], training_loop.Loop.train_step

    def a_minute_long(loop, *given):
        minutes[0] += 1
        return train_step(loop, *given)

    monkeypatch.setattr(training_loop, "time", types.SimpleNamespace(monotonic=lambda: minutes[0] * 60))
    monkeypatch.setattr(training_loop.Loop, "train_step", a_minute_long)
    train(steps=17, save_every=7, save_minutes=3.5, keep_checkpoints=keep)
    assert {path.name for path in (tmp_path / "run" / "checkpoints").iterdir()} == {f"step-{step}" for step in kept}


def test_training_goes_on_while_the_disk_is_flushed(train, tmp_path, monkeypatch):
    went_on, train_step, fsync, seen = threading.Event(), training_loop.Loop.train_step, os.fsync, []
    checkpoint = tmp_path / "run" / "checkpoints" / "step-4"

    def slow_fsync(descriptor):
        if any(os.path.samestat(os.fstat(descriptor), part.stat()) for part in checkpoint.glob("part-*.partial")):
            assert went_on.wait(60)
        fsync(descriptor)

    def watched(loop, *given):
        if loop.step == 7:
            seen.extend(path.suffix for path in checkpoint.iterdir())
            went_on.set()
        return train_step(loop, *given)

    monkeypatch.setattr(os, "fsync", slow_fsync)
    monkeypatch.setattr(training_loop.Loop, "train_step", watched)
    train(steps=8, save_every=4)
    assert seen == [".partial"]
    assert (checkpoint / "checkpoint.json").exists()


def test_a_save_holds_no_copy_of_the_model(train, tmp_path, monkeypatch):
    save, process, growth = saving.CheckpointSaver.start_save, psutil.Process(), []

    def measured(saver, *arguments):
        before, done = process.memory_info().rss, threading.Event()

        def watch():
            while not done.is_set():
                growth.append(process.memory_info().rss - before)
                time.sleep(0.001)

        threading.Thread(target=watch, daemon=True).start()
        save(saver, *arguments)
        saver.finish_save()
        done.set()

    monkeypatch.setattr(saving.CheckpointSaver, "start_save", measured)
    train(steps=0, layers=4, hidden=512, feed_forward=2048, input_tokens=16, target_tokens=4)
    model_bytes = (tmp_path / "run" / "model" / "model.safetensors").stat().st_size
    assert model_bytes > 100e6
    assert max(growth) < model_bytes / 10


def test_the_writers_of_a_checkpoint_write_at_the_same_time():
    """Between two exchanges all wait for the one that has most to write, so those amounts add up to the time."""
    with torch.device("meta"):
        sizes = sorted(
            p.numel() for p in PegasusNetwork(PegasusArchitecture.symmetric(96_103, *SIZES["large"])).parameters()
        )
    writers = saving._assign_to_ranks(sizes, 256)
    turns = saving._split_into_rounds(sizes, writers)
    assert sorted(index for turn in turns for index in turn) == list(range(len(sizes)))
    waited = sum(max(sum(sizes[i] for i in turn if writers[i] == writer) for writer in set(writers)) for turn in turns)
    assert waited < sum(sizes) / 4
