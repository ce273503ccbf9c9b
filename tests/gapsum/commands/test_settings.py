import copy
import pickle
import subprocess
import sys
from dataclasses import asdict

import pytest

from finetune import CalibrateSettings
from gapsum.cli import main
from gapsum.commands.command import settings_to_arguments
from gapsum.commands.table import COMMANDS, parse
from pretrain.training.command import PretrainSettings
from pretrain.training.plan import resolve


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    (tmp_path / "c.toml").write_text('preset = "mixed"\nbatch-size = 7\nsteps = 9\noffload = true\n')
    _, settings = parse(
        ["pretrain", "a", "--config", str(tmp_path / "c.toml"), "--steps", "3", "b", "--out", "o", "--local_rank=1"]
    )
    settings = resolve(settings, is_estimate=True).settings
    assert (settings.shards, settings.steps, settings.batch_size, settings.offload) == (("a", "b"), 3, 7, True)
    assert (settings.ratio, settings.kept_share, settings.score_noise) == ((0.15, 0.45), 0.1, 0.04)


@pytest.mark.parametrize("shards", [("a b", "c,d"), ("-odd",)])
def test_settings_survive_the_way_through_a_command_line(shards):
    settings = PretrainSettings(
        shards=shards, out="-x y", preset="mixed", offload=True, zero_stage=3, learning_rate=1e-7
    )
    assert parse(["pretrain", *settings_to_arguments(settings)])[1] == settings


def test_a_none_that_is_not_the_default_survives_it_too():
    settings = CalibrateSettings(dataset="d", init="m", out="o", rank_alpha=None)
    assert parse(["calibrate", *settings_to_arguments(settings)])[1].rank_alpha is None


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["pretrain", "a"], None, "--out must be given"),
        (["pretrain", "a", "--out=o", "--steps=many"], None, "--steps must be a whole number, not 'many'"),
        (["pretrain", "a", "--out=o", "--dropout=1"], None, "--dropout must be below 1"),
        (["pretrain", "a", "--out=o", "--learning-rate=inf"], None, "must be a finite number"),
        (["pretrain", "a", "--out=o", "--zero-stage=4"], None, "one of 0, 1, 2, 3"),
        (["pretrain", "a", "--out=o", "--stpes=4"], None, "--stpes"),
        (["pretrain", "a", "--out=o"], "stpes = 4", "c.toml: There is no setting 'stpes'. Did you mean 'steps'?"),
        (["pretrain", "a", "--out=o"], "steps = true", "c.toml: --steps must be a whole number"),
        (["pretrain", "a", "--out=o"], "steps =", "c.toml is not valid TOML"),
        (["pretrian"], None, "Did you mean `gapsum pretrain`?"),
        (["tokenizer"], None, "Did you mean `gapsum tokenizer train` or `gapsum tokenizer adapt` or"),
    ],
)
def test_bad_settings_get_one_message(tmp_path, capsys, arguments, config, message):
    if config:
        (tmp_path / "c.toml").write_text(config)
        arguments = [*arguments, "--config", str(tmp_path / "c.toml")]
    assert main(arguments) == 2
    said = capsys.readouterr().err
    assert message in said
    assert said.count("\n") == 1


def test_no_commands_help_loads_a_heavy_library():
    script = f"""
import sys
from gapsum.cli import main
for name in {list(COMMANDS)}:
    main([*name.split(), "--help"])
assert not {{"torch", "deepspeed", "ray", "transformers"}} & set(sys.modules)
"""
    shown = subprocess.run([sys.executable, "-P", "-c", script], check=True, capture_output=True, text=True).stdout
    assert shown.count("usage: gapsum ") == len(COMMANDS)


def test_a_copy_of_the_settings_still_leaves_the_same_values_to_the_preset():
    settings = PretrainSettings(shards=("a",), out="o", preset="mixed")
    copies = pickle.loads(pickle.dumps(settings)), copy.deepcopy(settings), PretrainSettings(**asdict(settings))
    for duplicate in copies:
        assert duplicate == settings
        assert resolve(duplicate, is_estimate=True).settings.ratio == (0.15, 0.45)
