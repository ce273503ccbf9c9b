import json
import re
import signal
import subprocess
import time

import pytest
from commands import GAPSUM
from prose import documents, write_corpus, write_jsonl
from tiny import TINY, flags, losses

from cluster.jobs.resources import Resources, time_in_seconds
from cluster.jobs.stage import check_stages, expand_stages, resolve_resources
from cluster.recipes.recipe import recipe_stages, shipped_recipes
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.commands.command import read_toml
from gapsum.runtime.credentials import has_credentials

SIZES = " ".join(flags(**TINY))
CHAIN = f"""
[variables]
shards = ""
dataset = ""
steps = 2

[[stage]]
name = "pretrain"
command = "pretrain {{shards}} --out {{out}}/pretrained --steps {{steps}} {SIZES}"

[[stage]]
name = "tune-{{seed}}"
command = '''finetune {{dataset}} --init {{out}}/pretrained --out {{out}}/tuned/{{seed}} --steps 1 --seed {{seed}}
  --target-tokens 4'''
grid = {{ seed = [0, 1] }}
after = ["pretrain"]

[[stage]]
name = "report"
command = "report {{out}}/tuned --out {{out}}/report.html"
after = ["tune-*"]
"""


@pytest.fixture
def dataset(tmp_path):
    return write_jsonl(
        tmp_path / "my pairs.jsonl", ({"document": text, "summary": text[:20]} for text in documents(20))
    )


@pytest.fixture
def chain(tmp_path, small_shards, dataset):
    (tmp_path / "chain.toml").write_text(CHAIN)
    return [
        "run",
        str(tmp_path / "chain.toml"),
        f"--out={tmp_path}/o",
        f"--set=shards={small_shards}",
        f"--set=dataset={dataset}",
    ]


def status(folder, capsys):
    capsys.readouterr()
    assert main(["status", str(folder), "--json"]) == 0
    return {stage["name"]: stage for stage in json.loads(capsys.readouterr().out)}


def test_a_recipe_runs_once_and_can_be_followed(chain, tmp_path, capsys):
    assert main(chain) == 0
    stages = status(tmp_path / "o", capsys)
    assert {name: stage["state"] for name, stage in stages.items()} == dict.fromkeys(
        ["pretrain", "tune-0", "tune-1", "report"], "finished"
    )
    assert (stages["pretrain"]["step"], stages["pretrain"]["loss"]) == (2, losses(tmp_path / "o" / "pretrained")[-1])
    assert list(status(tmp_path / "o" / "tuned" / "1", capsys)) == ["tune-1"]
    assert main(["logs", str(tmp_path / "o")]) == 0
    assert "[3/4] tune-1" in capsys.readouterr().out

    (tmp_path / "o" / "report.html").unlink()
    assert main(chain) == 0
    assert "3 of the 4 stages are finished" in capsys.readouterr().err
    assert (tmp_path / "o" / "report.html").exists()

    assert main([*chain, "--set=steps=3"]) == 1  # The fine-tuned models now come from another model than the recipe's.
    assert "init_weights: " in capsys.readouterr().err
    assert [stage["state"] for stage in status(tmp_path / "o", capsys).values()] == ["finished", *["failed"] * 3]


def test_a_local_run_is_seen_running_and_is_cancelled(small_shards, tmp_path, capsys):
    run = tmp_path / "run"
    arguments = ["pretrain", str(small_shards), f"--out={run}", *flags(**TINY)]
    with subprocess.Popen([*GAPSUM, *arguments, "--steps=1000000"]) as process:
        try:
            while not (run / "metrics.jsonl").exists() or not (run / "metrics.jsonl").read_text():
                assert process.poll() is None
                time.sleep(0.1)
            running = status(run, capsys)["run"]
            assert main(["cancel", str(run)]) == 0
            assert process.wait(60) == 75
        finally:
            process.send_signal(signal.SIGKILL)
    assert (running["state"], running["restarts"]) == ("running", 0)
    assert min(running["seconds_left"], running["tokens_per_second"], running["loss"]) > 0
    stopped = status(run, capsys)["run"]
    assert stopped["state"] == "stopped"
    assert main(["logs", str(run), "--lines=1"]) == 0
    assert "Stopped and saved" in capsys.readouterr().out
    assert main([*arguments, f"--steps={stopped['step'] + 1}"]) == 0
    assert [status(run, capsys)["run"][key] for key in ("state", "restarts")] == ["finished", 1]


SCALED = [(name, scale) for name, path in shipped_recipes().items() for scale in read_toml(path).get("scales", [None])]


@pytest.mark.parametrize(("name", "scale"), SCALED)
def test_every_shipped_recipe_holds_together(name, scale, tmp_path, dataset, capsys):
    assert main(["recipes", name]) == 0
    (copy := tmp_path / "copy.toml").write_text(text := capsys.readouterr().out)
    assert not has_credentials(text)  # A folder continues with a copy from which they would be taken out.
    corpus = write_corpus(tmp_path / "corpus.jsonl", 3)
    own = {"corpus = [": f"corpus={corpus}", "\ndataset = ": f"dataset={dataset}", "\nnews = ": f"news={corpus}"}
    own["\nteacher = "] = "teacher=some/model"
    own["\nshards = "] = "shards=some/shards"
    given = [assignment for declared, assignment in own.items() if declared in text]
    if name == "language":
        given.append("language=fr")
    stages = recipe_stages(str(copy), "/out", given, scale)
    assert stages == recipe_stages(name, "/out", given, scale)
    check_stages(stages, inputs=False)
    made, awaited = {}, {}
    for stage in stages:
        awaited[stage.name] = {*stage.after, *(name for other in stage.after for name in awaited[other])}
        own_out = getattr(stage.parsed[1], "out", None)
        for path in (part for word in stage.arguments for part in re.split("[,=]", word) if part.startswith("/out/")):
            makers = {
                maker
                for folder, maker in made.items()
                if f"{path}/".startswith(f"{folder}/") or folder.startswith(f"{path}/")
            }
            assert path == own_out or (makers and makers <= awaited[stage.name]), (
                f"{stage.name} does not wait for {path}"
            )
        if own_out:
            assert made.setdefault(own_out, stage.name) == stage.name


def stages_of(tmp_path, text, *assignments):
    (tmp_path / "r.toml").write_text(text)
    return recipe_stages(str(tmp_path / "r.toml"), str(tmp_path / "o"), assignments)


def test_a_scale_replaces_variables_and_a_star_repeats_a_text(tmp_path):
    (path := tmp_path / "r.toml").write_text("""
    [variables]
    sizes = [1, 2]
    files = ["f-{*sizes}-{*sizes}"]
    [scales.small]
    sizes = [3]
    [[stage]]
    name = "a"
    command = "report {files}"
    """)
    assert recipe_stages(str(path), "/o", [])[0].arguments == ("report", "f-1-1", "f-2-2")
    assert recipe_stages(str(path), "/o", [], "small")[0].arguments == ("report", "f-3-3")
    assert recipe_stages(str(path), "/o", ["sizes=4,5"], "small")[0].arguments == ("report", "f-4-4", "f-5-5")
    with pytest.raises(GapsumError, match="no scale 'big', only: small"):
        recipe_stages(str(path), "/o", [], "big")


def test_values_stay_whole_lists_spread_and_shared_stages_run_once(tmp_path):
    text = """
    [variables]
    files = ["a b", "it's"]
    gpus = 1
    [[stage]]
    name = "{arm.corpus}"
    command = "x {files} --all={files} '{{a}} b' {arm.corpus.label}"
    grid = { arm = [{ corpus = "n=p/q", ratio = 1 }, { corpus = "n=p/q", ratio = 2 }] }
    resources = { gpus = "{gpus}" }
    """
    (stage,) = stages_of(tmp_path, text, "gpus=4")
    assert stage.arguments == ("x", "a b", "it's", "--all=a b,it's", "{a} b", "n")
    assert stage.resources == Resources(gpus=4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no [[stage]]"),
        ('[[stage]]\nname = "a"', "has no 'command'"),
        ('[[stage]]\nname = "a"\ncommand = "x"\nafer = []', "unknown key 'afer'"),
        ('[[stage]]\nname = "a"\ncommand = "x {y}"', "{y} is not defined"),
        ('[[stage]]\nname = "a"\ncommand = "x \'"', "cannot be read"),
        ('[[stage]]\nname = "a"\ncommand = "x"\nafter = ["a"]', "not an earlier stage"),
        ('[[stage]]\nname = "a"\ncommand = "x {n}"\ngrid = { n = [1, 2] }', "Two different stages are named a"),
        ('[[stage]]\nname = "a"\ncommand = "x"\nresources = { memory = "64" }', "a number and a unit"),
        ('[variables]\ny = ""\n[[stage]]\nname = "a"\ncommand = "x"', "needs --set y=VALUE"),
    ],
)
def test_a_bad_recipe_is_named_with_its_fault(tmp_path, text, message):
    with pytest.raises(GapsumError, match=r"r\.toml") as refusal:
        stages_of(tmp_path, text)
    assert message in str(refusal.value)


def test_a_mistake_in_the_last_stage_is_found_before_the_first_runs(chain, tmp_path, capsys):
    (tmp_path / "chain.toml").write_text(CHAIN.replace("report.html", "report.html --colour"))
    assert main(chain) == 2
    assert "report: Unrecognized arguments: --colour" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_a_missing_input_of_a_late_stage_is_found_before_the_first_runs(chain, tmp_path, capsys):
    assert main([*chain, f"--set=dataset={tmp_path}/gone.csv"]) == 2
    assert "gone.csv" in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_only_an_input_that_is_yet_to_be_made_is_excused(chain, tmp_path, capsys):
    (tmp_path / "o/pretrained").mkdir(parents=True)
    assert main([*chain, "--dry-run"]) == 0
    # Its path only begins like that of the recipe's folder.
    assert main([*chain, f"--set=dataset={tmp_path}/other.csv", "--dry-run"]) == 2
    assert "other.csv does not exist" in capsys.readouterr().err
    (tmp_path / "o/tuned/1").mkdir(parents=True)
    (tmp_path / "o/tuned/1/notes.txt").touch()
    assert main([*chain, "--dry-run"]) == 2
    assert "holds other files" in capsys.readouterr().err


def test_for_a_scheduler_a_sweep_becomes_its_cells(tmp_path, dataset):
    text = f"""
    [[stage]]
    name = "first"
    command = "docstrings --out {{out}}/d"
    [[stage]]
    name = "curve"
    command = "sweep '{dataset}' --init {{out}}/m --out {{out}}/s --examples 2 --seeds 0,1"
    after = ["first"]
    resources = {{ gpus = 2 }}
    [[stage]]
    name = "last"
    command = "report {{out}}/s"
    after = ["curve"]
    """
    stages = [
        resolve_resources(s, Resources(nodes=3, gpus=8)) for s in expand_stages(stages_of(tmp_path, text), record=False)
    ]
    _, one, other, gather, last = stages
    assert (one.after, other.after, gather.after, last.after) == (
        ("first",),
        ("first",),
        (one.name, other.name),
        (gather.name,),
    )
    assert [(s.resources.nodes, s.resources.gpus) for s in stages] == [(1, 0), (3, 2), (3, 2), (1, 0), (1, 0)]
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    ("time", "seconds"), [("5", 300), ("5:30", 330), ("2:00:01", 7201), ("1-2", 93600), ("1-0:1", 86460)]
)
def test_times_are_read_as_slurm_reads_them(time, seconds):
    assert time_in_seconds(time) == seconds


def own_inputs(recipe, tmp_path, dataset):
    """Values for the variables of a shipped recipe that name the user's data."""
    corpus = write_corpus(tmp_path / "corpus.jsonl", 3)
    values = {"corpus": corpus, "crawl": corpus, "dataset": dataset, "teacher": "some/model"}
    declared = read_toml(shipped_recipes()[recipe])["variables"]
    if recipe == "language":
        values["language"] = "fr"
    return [f"{name}={value}" for name, value in values.items() if name in declared]


@pytest.mark.parametrize("name", ["quickstart", "tiny", "adapt", "language", "distil", "cc-news"])
def test_a_recipe_reads_the_users_text_only_to_remove_the_held_out_documents(name, tmp_path, dataset):
    stages = recipe_stages(name, "/out", own_inputs(name, tmp_path, dataset))
    (reader,) = (stage for stage in stages if str(tmp_path / "corpus.jsonl") in stage.arguments)
    assert reader.arguments[0] == "corpus"
    assert reader.parsed[1].exclude == (("xsum", "cnn_dailymail") if name == "cc-news" else (str(dataset),))
