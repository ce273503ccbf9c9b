"""A recipe's folder stores its recipe, and continues with it."""

import os
from pathlib import Path

import pytest
from prose import write_corpus

from cluster.jobs.stage import expand_stages
from cluster.jobs.submission import Submission
from cluster.recipes import recipe
from cluster.recipes.recipe import recipe_stages
from gapsum.cli import main

COPY = Path("out/.jobs/recipes/demo.toml")


def stage(name, command, *after):
    return f'[[stage]]\nname = "{name}"\ncommand = "{command}"\nafter = {list(after)}\n'


def vocabulary(name="vocabulary", folder="vocabulary", text="text.jsonl", size=1000, after=()):
    return stage(name, f"tokenizer train {text} --out {{out}}/{folder} --vocab-size {size} --fit-vocab-size", *after)


FIRST = vocabulary() + stage("lead", "baseline lead text.jsonl", "vocabulary")
ADDED = stage("added", "baseline lead text.jsonl", "lead")


@pytest.fixture(autouse=True)
def shipped(tmp_path, monkeypatch):
    """The file of a shipped recipe `demo`, which a test changes as a new release would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    write_corpus(tmp_path / "text.jsonl", 300)
    (tmp_path / "shipped").mkdir()
    monkeypatch.setattr(recipe, "_SHIPPED_FOLDER", tmp_path / "shipped")
    (path := tmp_path / "shipped/demo.toml").write_text(FIRST)
    return path


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Sets the bodies of stand-ins for Slurm's tools."""

    def set_tools(**bodies):
        for name, body in bodies.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / "bin" / name).chmod(0o755)

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    set_tools(sbatch="echo 7", squeue="", scontrol="", scancel="")
    return set_tools


def run(name="demo", *flags):
    return main(["run", name, "--out=out", *flags])


def stage_names():
    return [entry.name for entry in Submission.read(os.path.abspath("out")).entries]


def all_files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def begin_as_a_release_did():
    assert run() == 0
    COPY.unlink()
    COPY.parent.rmdir()


def test_a_folder_continues_with_its_stored_recipe_and_says_if_the_shipped_one_differs(shipped, capsys):
    assert run() == run() == 0
    assert COPY.read_text() == FIRST and "stored recipe" not in capsys.readouterr().err
    shipped.write_text(vocabulary(size=1001) + stage("other", "recipes"))
    assert run() == 0
    assert capsys.readouterr().err.count("continues with its stored recipe") == 1
    assert stage_names() == ["vocabulary", "lead"] and COPY.read_text() == FIRST
    shipped.unlink()
    assert run() == 0


def test_the_users_own_file_counts_and_no_file_of_the_user_is_written(capsys):
    Path("out").mkdir()
    mine = Path("out/demo.toml")
    for name in ("demo.toml", "recipe.toml"):
        Path("out", name).write_text(FIRST)
    assert run(str(mine)) == 0
    mine.write_text(FIRST + ADDED)
    assert run(str(mine)) == 0
    assert "has changed since it last ran" in capsys.readouterr().err
    assert stage_names() == ["vocabulary", "lead", "added"]
    assert COPY.read_text() == mine.read_text() == FIRST + ADDED and Path("out/recipe.toml").read_text() == FIRST

    mine.write_text(vocabulary(size=1001))
    assert run(str(mine)) == 2
    assert "other settings" in capsys.readouterr().err and COPY.read_text() == FIRST + ADDED
    mine.unlink()
    assert run(str(mine)) == 2
    assert str(COPY) in capsys.readouterr().err
    assert run(str(COPY)) == 0


def test_the_copy_holds_no_credentials():
    Path("demo.toml").write_text('description = "From https://me:hush@example.org/a?token=hush"\n' + FIRST)
    assert run("demo.toml") == 0
    assert COPY.read_text() == 'description = "From https://example.org/a"\n' + FIRST


def test_nothing_is_stored_until_the_work_begins(shipped, slurm):
    assert run("demo", "--dry-run") == main(["submit", "slurm", "--dry-run", "--", "run", "demo", "--out=out"]) == 0
    main(["plan", "--", "run", "demo", "--out=out"])
    assert run("demo", "--set=unknown=1") == 2
    assert not Path("out").exists()
    slurm(sbatch="exit 1")
    assert run("demo", "--on=slurm") == 2
    assert not COPY.exists()

    slurm(sbatch="echo 7")
    assert run("demo", "--on=slurm") == 0
    assert COPY.read_text() == FIRST
    script = Submission.read(os.path.abspath("out")).entries[1].handle["script"]
    slurm(squeue=f"echo '7|PENDING|None|{script}'")
    Path("demo.toml").write_text(FIRST + ADDED)
    assert run("demo.toml") == run("demo.toml", "--on=slurm") == 2
    assert COPY.read_text() == FIRST


def test_a_recipe_inside_a_submitted_one_is_stored_too(slurm):
    Path("outer.toml").write_text(stage("inner", "run demo --out {out}/inner"))
    assert run("outer.toml", "--on=slurm") == 0
    assert Path("out/inner/.jobs/recipes/demo.toml").read_text() == FIRST


@pytest.mark.parametrize("today", [FIRST, FIRST + ADDED, vocabulary(name="renamed")])
def test_a_folder_without_a_stored_recipe_continues_if_todays_fits(shipped, today):
    begin_as_a_release_did()
    shipped.write_text(today)
    assert run() == 0
    assert COPY.read_text() == today


NEW_INPUT = stage("copy", "examples text.jsonl --out {out}/copy.jsonl")


@pytest.mark.parametrize(
    ("today", "cause"),
    [
        (NEW_INPUT + vocabulary(text="{out}/copy.jsonl", after=["copy"]), "would now wait for the new stage copy"),
        (vocabulary(folder="elsewhere"), "No stage would continue the work in"),
        (vocabulary(size=1001), "other settings"),
    ],
)
def test_a_folder_that_todays_recipe_does_not_fit_is_refused_whole_and_the_remedy_works(
    shipped, slurm, capsys, today, cause
):
    begin_as_a_release_did()
    shipped.write_text(today)
    before = all_files()
    for flags in ([], ["--on=slurm"], ["--dry-run"]):
        assert run("demo", *flags) == 2
        message = capsys.readouterr().err
        assert cause in message and "`gapsum recipes demo > demo.toml`" in message
    assert [main([command, "out"]) for command in ("status", "logs", "cancel")] == [0, 0, 0]
    assert all_files() == before

    Path("demo.toml").write_text(FIRST)
    assert run("demo.toml") == run("demo") == 0
    assert stage_names() == ["vocabulary", "lead"]


def test_the_cells_of_a_submitted_sweep_count_as_its_stage(shipped, capsys):
    Path("pairs.jsonl").write_text("".join(f'{{"document": "Text {n}.", "summary": "{n}"}}\n' for n in range(20)))
    sweep = stage("curve", "sweep pairs.jsonl --init scratch --examples 2 --out {out}/curve", "vocabulary")
    shipped.write_text(vocabulary() + sweep + vocabulary("last", "last", after=["curve"]))
    out = os.path.abspath("out")
    Submission.of(out, "local", expand_stages(recipe_stages("demo", out, []), record=True), {}).save()
    assert main(["tokenizer", "train", "text.jsonl", "--out=out/last", "--vocab-size=1000", "--fit-vocab-size"]) == 0
    assert run("demo", "--dry-run") == 0, capsys.readouterr().err
