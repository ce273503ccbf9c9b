"""`--config` takes a run's own config.json, and says what any other file is."""

import json
import shutil
from pathlib import Path

import pytest
from labelled import rows
from prose import write_jsonl
from tiny import TINY, assert_same_weights, flags, losses

from finetune.training.plan import resolve
from gapsum.cli import main
from gapsum.commands.table import parse
from gapsum.training.run import RunFolder

TUNING = "--preset few-shot --input-tokens 24 --target-tokens 4 --beams 1 --log-every 1 --test-examples 2"


def succeed(line):
    assert main(line.split()) == 0


def settings_of(line):
    return parse(line.split())[1]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def project(tmp_path_factory, pegasus, small_shards):
    """Has the runs `pretrained`, `tuned` and `untrained`, which were given relative paths."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(pegasus, folder / "base")
    shutil.copytree(small_shards, folder / "shards")
    write_jsonl(folder / "data.jsonl", rows(40, 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        succeed(f"pretrain shards --out pretrained --steps 2 --seed 3 --input-tokens 32 {' '.join(flags(**TINY))}")
        cell = f"finetune data.jsonl --init base {TUNING} --keep-weights none"
        succeed(f"{cell} --out tuned --examples 4 --seed 5 --steps 2 --learning-rate 0.004")
        succeed(f"{cell} --out untrained --examples 0")
    return folder


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_cell_is_repeated_from_another_folder_and_keeps_its_weights(project):
    before = contents(project)
    Path("data.jsonl").write_text("This file has the same name, and must not be read.")
    succeed(f"finetune --config {project}/tuned/config.json --out again")
    assert losses(Path("again")) == losses(project / "tuned")
    assert RunFolder("again").identity == RunFolder(str(project / "tuned")).identity
    assert Path("again/model/model.safetensors").exists()
    assert contents(project) == before


def test_pretraining_is_repeated_from_a_renamed_copy_of_its_file(project):
    shutil.copy(project / "pretrained/config.json", "mine.json")
    succeed("pretrain --config mine.json --out again")
    assert_same_weights(Path("again"), project / "pretrained")


def test_a_branch_and_a_run_from_a_checkpoint_name_that_checkpoint(project):
    checkpoint = f"{project}/pretrained/checkpoints/step-2"
    succeed(f"pretrain --branch-from {checkpoint} --steps 3 --batch-size 2 --out branch")
    succeed("pretrain --config branch --out again")
    assert_same_weights(Path("again"), Path("branch"))
    succeed(f"finetune {project}/data.jsonl --init {checkpoint} {TUNING} --steps 1 --out tuned")
    assert settings_of("finetune --config tuned --out other").init == checkpoint


def test_a_moved_project_finds_its_own_files(project):
    shutil.copytree(project, "moved")
    config = json.loads(Path("moved/tuned/config.json").read_text())
    Path("moved/tuned/config.json").write_text(json.dumps(config | {"working_folder": "/no/such/folder"}))
    settings = settings_of("finetune --config moved/tuned --out again")
    assert Path(settings.dataset).samefile("moved/data.jsonl") and Path(settings.init).samefile("moved/base")


@pytest.mark.parametrize(
    ("run", "chosen", "change"),
    [
        ("untrained", "", "--examples 25"),
        ("untrained", "", "--examples 25 --optimizer adamw"),
        ("tuned", "--seed 5 --steps 2 --learning-rate 0.004", "--examples 25 --dropout 0"),
        ("tuned", "--seed 5 --learning-rate 0.004 --examples 4", "--epochs 3"),
        ("tuned", "--seed 5 --steps 2 --learning-rate 0.004 --examples 4", "--preset base"),
    ],
)
def test_flags_act_as_if_they_were_added_to_the_first_command(project, run, chosen, change):
    typed = settings_of(f"finetune {project}/data.jsonl --init {project}/base {TUNING} {chosen} {change} --out again")
    repeated = settings_of(f"finetune --config {project}/{run}/config.json {change} --out again")
    assert vars(resolve(repeated).settings) == vars(resolve(typed).settings) | {"split_rules": 2}


def test_a_sweep_takes_the_data_the_model_and_the_chosen_settings(project):
    settings = settings_of(f"sweep --config {project}/tuned --grid learning-rate=1e-3,1e-2 --out sweep")
    typed = settings_of(
        f"sweep {project}/data.jsonl --init {project}/base {TUNING} --steps 2 --grid learning-rate=1e-3,1e-2 "
        "--split-rules 2 --out sweep"
    )
    assert settings == typed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune --config @/tuned/config.json", "--out must be given"),
        ("finetune --config @/tuned/config.json --out @/tuned --steps 9", "To continue the run itself"),
        ("finetune --config @/tuned --out link/more", "needs an --out outside"),
        ("finetune --config @/tuned --out o --optimizer adamw", "give --learning-rate too"),
        ("finetune --config @/pretrained --out o", "has the settings of `gapsum pretrain`"),
        ("calibrate --config @/tuned --out o", "give the run's folder as MODEL or --init"),
        ("summarize --config @/tuned/config.json", "do not apply to `gapsum summarize`"),
        ("pretrain --config @/pretrained/model/config.json --out o", "its run are in @/pretrained/config.json"),
        ("pretrain --config @/base --out o", "is a model's architecture"),
        ("pretrain --config @/pretrained/metrics.jsonl --out o", "is a list of rows in JSON"),
        ("pretrain --config @/pretrained/checkpoints/step-2/checkpoint.json --out o", "the manifest of a checkpoint"),
        ("shard --config @/shards/manifest.json --out o", "is the manifest of a folder of shards"),
        ("run @/tuned/config.json --out o", "`gapsum finetune --config` repeats that run"),
        ("finetune --config @ --out o", "is a folder, and no run"),
        ("finetune --config recipe.toml --out o", "is a recipe"),
        ("finetune --config site.toml --out o", "is a site's profile"),
        ("finetune --config cut.json --out o", "cut.json is damaged"),
        ("finetune --config empty.json --out o", "empty.json is damaged"),
        ("finetune --config later.json --out o", "Upgrade gapsum"),
    ],
)
def test_what_cannot_work_is_refused_by_name_and_changes_nothing(project, capsys, line, message):
    Path("link").symlink_to(project / "tuned")
    Path("recipe.toml").write_text('[[stage]]\nname = "a"\n')
    Path("site.toml").write_text('[slurm]\npartition = "gpu"\n')
    Path("cut.json").write_text((project / "tuned/config.json").read_text()[:200])
    Path("empty.json").write_text('{"format": "gapsum-run", "format_version": 1}')
    Path("later.json").write_text('{"format": "gapsum-run", "format_version": 99}')
    before = contents(project)
    assert main(line.replace("@", str(project)).split()) == 2
    assert message.replace("@", str(project)) in capsys.readouterr().err
    assert contents(project) == before and not Path("o").exists()
