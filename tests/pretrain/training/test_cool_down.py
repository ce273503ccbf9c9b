import json
import shutil

import pytest
from tiny import TINY, assert_same_weights, flags, losses, metrics

from gapsum.cli import main

MODERN = TINY | {"preset": "modern-tiny", "warmup_steps": 2, "save_every": 4, "schedule": "wsd"}


def pretrain(shards, out, **settings):
    return main(["pretrain", *map(str, shards), "--out", str(out), *flags(**MODERN | settings)])


@pytest.fixture(scope="module")
def stable(tmp_path_factory, small_shards):
    run = tmp_path_factory.mktemp("stable") / "run"
    assert pretrain([small_shards], run, steps=12) == 0
    return run


def test_a_cool_down_equals_the_run_that_was_planned_to_end_there(stable, small_shards, tmp_path):
    origin = shutil.copytree(stable, tmp_path / "origin")
    branch = {"cool_down_from": origin / "checkpoints" / "step-8", "cool_down_steps": 3}
    assert pretrain([small_shards], tmp_path / "branch", **branch) == 0
    assert pretrain([small_shards], tmp_path / "planned", steps=11, cool_down_steps=3) == 0
    assert metrics(tmp_path / "branch") == metrics(tmp_path / "planned")
    assert_same_weights(tmp_path / "branch", tmp_path / "planned")
    rates = losses(tmp_path / "branch", "learning_rate")
    assert rates[7] == rates[8] > rates[9] > rates[10] > 0
    assert metrics(origin) == metrics(stable)
    shutil.rmtree(origin)
    assert pretrain([small_shards], tmp_path / "branch", **branch) == 0


@pytest.mark.parametrize(
    ("checkpoint", "settings", "message"),
    [
        ("checkpoints/step-5", {}, "has no checkpoint of step 5. It has: 4, 8, 12."),
        ("snapshots/step-5", {}, "has no checkpoint of step 5. It has: 4, 8, 12."),
        ("model", {}, "takes a folder like"),
        ("checkpoints/step-8", {"seed": 6}, "--seed: 0 there, 6 now"),
        ("checkpoints/step-8", {"schedule": "linear"}, "Leave out --schedule"),
    ],
)
def test_a_cool_down_that_cannot_be_is_refused(stable, small_shards, tmp_path, capsys, checkpoint, settings, message):
    assert pretrain([small_shards], tmp_path / "branch", cool_down_from=stable / checkpoint, **settings) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "branch").exists()


def test_extending_a_cooled_run_says_that_the_rate_rises(stable, small_shards, tmp_path, capsys):
    assert pretrain([small_shards], shutil.copytree(stable, tmp_path / "run"), steps=13) == 0
    assert "The learning rate was falling towards step 12" in capsys.readouterr().err


def test_a_run_from_before_schedules_is_not_given_another(stable, small_shards, tmp_path, capsys):
    run = shutil.copytree(stable, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    del config["identity"]["schedule"]
    (run / "config.json").write_text(json.dumps(config))
    assert pretrain([small_shards], run, steps=13) == 2
    assert "schedule: inverse-sqrt there, wsd now" in capsys.readouterr().err


def test_each_corpus_has_its_validation_loss_and_the_epoch_counts_all(small_shards, tmp_path):
    other = shutil.copytree(small_shards, tmp_path / "other")
    assert pretrain([small_shards], tmp_path / "one", steps=1, learning_rate=0, validation_examples=2) == 0
    assert pretrain([small_shards, other], tmp_path / "two", steps=1, learning_rate=0, validation_examples=4) == 0
    first, second = (losses(tmp_path / "two", f"validation_loss/{it.name}")[0] for it in (small_shards, other))
    assert first == pytest.approx(losses(tmp_path / "one", "validation_loss")[0])
    assert min(first, second) <= losses(tmp_path / "two", "validation_loss")[0] <= max(first, second)
    assert losses(tmp_path / "one", "epoch")[0] == pytest.approx(2 * losses(tmp_path / "two", "epoch")[0], rel=1e-3)


def test_the_copied_checkpoint_is_whole_without_a_migration(stable, small_shards, tmp_path):
    assert pretrain([small_shards], tmp_path, cool_down_from=stable / "checkpoints" / "step-8", cool_down_steps=1) == 0
    state = json.loads((tmp_path / "checkpoints/step-8/checkpoint.json").read_text())["state"]
    assert state["ranking"] == {"best": [], "validations_since_best": 0}
    assert (state["watch"]["calm_step"], state["watch"]["seen"]) == (8, 0)
