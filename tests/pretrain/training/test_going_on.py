"""A run after a blow-up or damage, or with nothing but its folder's name."""

import json
import random
import shutil

import pytest
import torch
from tiny import TINY, assert_same_weights, flags, losses
from torch.nn import functional

from cluster import StatusSettings, status
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.io.models.checkpoint import Checkpoint, finished_steps, write_manifest
from gapsum.model.losses.cross_entropy import summed_loss
from gapsum.training.divergence import LossMonitor
from gapsum.training.look_ahead import RankStatus
from gapsum.training.optim.schedules import InverseSqrtSchedule
from tokenizer.files import schema

RUN = TINY | {"target_tokens": 12, "validation_examples": 0, "processes": 1}


def train(shards, out, **settings):
    return main(["pretrain", str(shards), *flags(**RUN | settings, out=out)])


@pytest.fixture(scope="module")
def finished(small_shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    assert train(small_shards, run, steps=4, save_every=2) == 0
    return run


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_huge_loss_is_reported_as_it_is(smoothing):
    torch.manual_seed(0)
    states, table, labels = torch.randn(6, 8) * 300, torch.randn(50, 8), torch.arange(6)
    expected = functional.cross_entropy(states @ table.T, labels, reduction="none", label_smoothing=smoothing)
    assert expected.max() > 1000
    torch.testing.assert_close(summed_loss(states, table, labels, smoothing)[1], expected)


def test_a_blow_up_stops_the_run_and_it_goes_on_from_before(small_shards, tmp_path, monkeypatch, capsys):
    run, settings, rate = (
        tmp_path / "run",
        {"steps": 70, "save_every": 10, "keep_checkpoints": 1},
        InverseSqrtSchedule.learning_rate,
    )
    with monkeypatch.context() as patch:
        # Three steps wreck the model, which then hardly moves. With many more, attention's gradient would overflow.
        wrecking = {22: 2.0, 23: 2.0, 24: 2.0}
        patch.setattr(
            InverseSqrtSchedule,
            "learning_rate",
            lambda self, step: rate(self, step) if step < 22 else wrecking.get(step, 1e-3),
        )
        assert train(small_shards, run, **settings) == 1
    assert "The loss has blown up" in (said := capsys.readouterr().err)
    assert "The checkpoint of step 20 is kept" in said
    assert finished_steps(str(run / "checkpoints")) == [20]
    assert train(small_shards, run, **settings, learning_rate=0.01) == 0
    assert "Resuming at step 20" in capsys.readouterr().err
    assert max(losses(run)[20:]) < losses(run)[0] * 1.1
    assert finished_steps(str(run / "checkpoints")) == [70]


def test_a_run_that_was_never_sound_begins_again(small_shards, tmp_path, capsys):
    assert train(small_shards, tmp_path, steps=5, save_every=3, learning_rate=2) == 1
    assert train(small_shards, tmp_path, steps=3, learning_rate=0.01) == 0
    assert "Resuming" not in capsys.readouterr().err
    assert train(small_shards, tmp_path / "anyway", steps=5, learning_rate=2, no_stop_on_blow_up=True) == 0


def test_nothing_is_removed_if_the_sound_checkpoint_is_damaged(small_shards, tmp_path, monkeypatch):
    monkeypatch.setattr(InverseSqrtSchedule, "learning_rate", lambda self, step: 1.0 if step > 12 else 0.01)
    settings = {"save_every": 10, "keep_checkpoints": 9}
    assert train(small_shards, tmp_path, steps=20, no_stop_on_blow_up=True, **settings) == 0
    (tmp_path / "checkpoints/step-10/part-0.safetensors").write_bytes(b"")
    assert train(small_shards, tmp_path, steps=60, **settings) == 1
    assert finished_steps(str(tmp_path / "checkpoints"))[:2] == [10, 20]


@pytest.mark.parametrize(
    "loss",
    [
        lambda step, rng: rng.expovariate(1 / 3) * (step > 1),  # Batches of one, and a lucky first.
        lambda step, rng: 5 * 0.97**step + rng.expovariate(5),  # A few examples, learnt by heart.
        lambda step, rng: 30 if 500 < step < 515 else 3,  # A spike that passes.
    ],
)
def test_noise_and_spikes_are_no_blow_up(loss):
    watch, rng = LossMonitor(), random.Random(0)
    for step in range(1, 3000):
        watch.add(step, loss(step, rng))
        assert not watch.has_blown_up()
    assert watch.calm_step > 2950


@pytest.mark.parametrize(
    ("batch_size", "earlier_validation", "last_validation", "is_wrecked"),
    [
        (1, None, None, False),
        (1, None, 3.0, False),
        (1, None, 7.0, False),
        (1, None, 30.0, True),
        (64, 3.2, 3.0, False),
        (1, 8.0, 8.1, False),  # A few examples, learnt by heart.
        (1, 3.2, 9.0, True),
        (64, None, None, True),
    ],
)
def test_three_hard_examples_at_the_end_are_no_blow_up(batch_size, earlier_validation, last_validation, is_wrecked):
    watch = LossMonitor(validation_loss=earlier_validation)
    for step, loss in enumerate([2.0] * 50 + [9.0] * 3, 1):
        watch.add(step, loss)
    assert watch.ends_in_a_spike(batch_size, last_validation) == is_wrecked


def test_the_last_validation_tells_hard_examples_from_a_wreck(small_shards, tmp_path, monkeypatch):
    settings, add = {"steps": 8, "batch_size": 1, "validation_examples": 4}, LossMonitor.add
    with monkeypatch.context() as patch:
        patch.setattr(LossMonitor, "add", lambda watch, step, loss: add(watch, step, loss + 20 * (step > 5)))
        assert train(small_shards, tmp_path / "healthy", **settings) == 0
    assert train(small_shards, tmp_path / "wrecked", **settings | {"steps": 5, "learning_rate": 2}) == 1


def test_a_huge_loss_does_not_make_a_large_one_look_calm():
    watch = LossMonitor()
    for step, loss in enumerate([3.0] * 30 + [1e8] * 10 + [500.0] * 10, 1):
        watch.add(step, loss)
    assert (watch.calm_step, watch.has_blown_up()) == (30, True)


@pytest.mark.parametrize("has_checksum", [True, False])
def test_no_flipped_bit_in_a_manifest_gets_through(finished, tmp_path, has_checksum):
    path = shutil.copytree(finished / "checkpoints", tmp_path / "c") / "step-4/checkpoint.json"
    manifest = {key: value for key, value in json.loads(path.read_text()).items() if has_checksum or key != "crc32"}
    data = json.dumps(manifest).encode()
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :])
        checkpoint = Checkpoint.at(str(tmp_path / "c"), 4)
        if checkpoint and all(map(checkpoint.is_intact, checkpoint.parts)):
            assert checkpoint.weights()
            assert not has_checksum or checkpoint.manifest["state"] == manifest["state"]


def test_a_manifest_without_the_loops_state_starts_it_afresh_at_its_step(finished, tmp_path):
    checkpoints = shutil.copytree(finished / "checkpoints", tmp_path / "c")
    manifest = json.loads((checkpoints / "step-4/checkpoint.json").read_text())
    assert Checkpoint.at(str(checkpoints), 4).manifest == manifest
    write_manifest(str(checkpoints / "step-4"), manifest | {"state": {}})
    assert Checkpoint.at(str(checkpoints), 4).manifest["state"] == {
        "ranking": {"best": [], "validations_since_best": 0},
        "watch": {"calm_step": 4, "high_steps": 0, "seen": 0, "mean": 0.0, "lowest": None, "validation_loss": None},
        "guard": None,
    }


def test_a_newer_manifest_is_refused_but_a_damaged_version_is_only_damage(finished, tmp_path):
    checkpoints = shutil.copytree(finished / "checkpoints", tmp_path / "c")
    path = checkpoints / "step-4/checkpoint.json"
    newer = json.loads(path.read_text()) | {"format_version": 99}
    path.write_text(json.dumps(newer))
    assert Checkpoint.at(str(checkpoints), 4) is None
    write_manifest(str(path.parent), newer)
    with pytest.raises(GapsumError, match="format version 99"):
        Checkpoint.at(str(checkpoints), 4)


def test_a_cut_off_model_is_exported_again_and_leftovers_go(small_shards, finished, tmp_path):
    run = shutil.copytree(finished, tmp_path / "run")
    (run / "model/model.safetensors").write_bytes((finished / "model/model.safetensors").read_bytes()[:-9])
    (run / "eval/test").mkdir(parents=True)
    (left := run / "eval/test/predictions.jsonl.0123abcd.partial").touch()
    assert train(small_shards, run, steps=4) == 0
    assert_same_weights(run, finished)
    assert not left.exists()


@pytest.mark.parametrize("field", ["piece", "score"])
def test_a_damaged_vocabulary_in_the_shards_is_refused(small_shards, tmp_path, capsys, field):
    path = shutil.copytree(small_shards, tmp_path / "shards") / "tokenizer/spiece.model"
    model = schema.ModelProto.FromString(path.read_bytes())
    setattr(model.pieces[500], field, {"piece": "▁qqq", "score": -1.0}[field])
    path.write_bytes(model.SerializeToString())
    assert train(tmp_path / "shards", tmp_path / "run", steps=1) == 2
    assert str(path.parent) in (said := capsys.readouterr().err)
    assert "spiece.model" in said


def test_the_folder_alone_continues_a_run_from_anywhere(small_shards, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(small_shards.parent)
    run = tmp_path / "run"
    assert train(small_shards.name, run, steps=2) == 0
    monkeypatch.chdir(tmp_path)
    assert main(["pretrain", "--out", "run"]) == 0
    assert main(["pretrain", "--out", "run", "--steps", "4"]) == 0
    assert_same_weights(run, finished)
    assert status(StatusSettings(run=run))[0].restarts == 0
    assert main(["pretrain", "--out", "nothing"]) == 2


@pytest.mark.parametrize("command", [[], ["plan", "--"]])
def test_cut_tokens_and_endless_epochs_are_warned_of(small_shards, tmp_path, capsys, monkeypatch, command):
    monkeypatch.setattr("gapsum.training.loop.Loop._rank_status", lambda loop: RankStatus(wants_to_stop=True))

    def warnings(name, **settings):
        code = main([*command, "pretrain", str(small_shards), *flags(**TINY, **settings, out=tmp_path / name)])
        assert code == (0 if command else 75)
        return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]

    assert warnings("sound", steps=10) == []
    cut, epochs = warnings("doubtful", steps=10**6, input_tokens=8)
    count = json.loads((small_shards / "manifest.json").read_text())["counts"]["train"]["examples"]
    assert "--input-tokens 8" in cut
    assert f"{5 * 10**6 / count:,.0f} epochs" in epochs
