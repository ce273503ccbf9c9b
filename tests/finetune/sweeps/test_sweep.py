import csv
import json
import shutil
import signal
import statistics

import pytest
from prose import documents, write_jsonl
from tiny import TINY, flags

from finetune.sweeps.command import COMMAND, SweepSettings
from finetune.training.plan import resolve
from finetune.training.tasks.base import FinetuneTask
from gapsum.cli import main
from gapsum.commands.table import parse
from gapsum.runtime.errors import GapsumError

QUICK = flags(steps=2, batch_size=4, input_tokens=32, target_tokens=6, learning_rate=0.05, processes=1)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep") / "mail"
    folder.mkdir()
    for seed, (split, count) in enumerate({"train": 12, "validation": 4, "test": 5}.items()):
        records = ({"document": text, "summary": " ".join(text.split()[:4])} for text in documents(count, seed, 4))
        write_jsonl(folder / f"{split}.jsonl", records)
    return folder


@pytest.fixture(scope="module")
def pretrained(small_shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("sweep") / "pre"
    assert main(["pretrain", str(small_shards), *flags(out=run, steps=2, target_tokens=16, **TINY)]) == 0
    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "sweep"


@pytest.fixture
def sweep(data, pretrained, out):
    return lambda *more: main(["sweep", str(data), *flags(init=pretrained, out=out), *QUICK, *more])


def cells(out):
    with open(out / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def planned(*arguments):
    """Each cell's command line."""
    _, settings = parse(["sweep", *map(str, arguments)])
    return [cell.stage.arguments for cell in COMMAND.check(settings)]


def test_a_sweep_runs_and_a_rerun_adds_only_what_is_missing(sweep, out, data, pretrained, tmp_path, capsys):
    assert sweep("--examples=0,4", "--seeds=0,1") == 0
    verdict, _, table_text = capsys.readouterr().out.rpartition("\n\n")
    table = table_text.splitlines()
    assert verdict.startswith("mail, ROUGE-1 on 5 test documents:\n  At 0 and 4 labels, pre scores ")
    assert all(float(cell["documents_per_second"]) > 0 for cell in cells(out))
    assert [(cell["examples"], cell["seed"]) for cell in cells(out)] == [("0", ""), ("4", "0"), ("4", "1")]
    runs = [out / cell["run"] for cell in cells(out)]
    scores = [json.loads((run / "eval/test/scores.json").read_text()) for run in runs]
    rouge1 = [score["rouge1"] for score in scores[1:]]
    assert len(table) == 4
    assert f"{statistics.mean(rouge1):.2f} ± {statistics.stdev(rouge1):.2f}" in table[3]
    assert [path.parent for path in out.rglob("*.safetensors")] == [out / "mail/best"]
    assert {path.name for path in out.rglob("*.png")} == {"rouge.png", "loss.png", "cost.png"}
    assert "LEAD-1" in (out / "results.md").read_text()
    assert "pre, 4 examples" in (out / "report.html").read_text()

    alone = tmp_path / "alone"
    assert main(["finetune", str(data), *flags(init=pretrained, out=alone, examples=4, seed=1), *QUICK]) == 0
    assert json.loads((alone / "config.json").read_text())["best"]["criterion"] == float(
        cells(out)[2]["validation_criterion"]
    )

    stamps = [(run / "config.json").stat().st_mtime_ns for run in runs]
    assert sweep("--examples=4,100,1000", "--seeds=0", "--keep-weights=model") == 0
    assert "12 training examples, so 12 takes the place of 100 and 1,000" in capsys.readouterr().err
    assert [cell["examples"] for cell in cells(out)] == ["0", "4", "4", "12"]
    assert stamps == [(run / "config.json").stat().st_mtime_ns for run in runs]
    largest = out / cells(out)[3]["run"]
    assert {path.parent for path in out.rglob("*.safetensors")} == {largest / "model", out / "mail/best"}
    few, more = (json.loads((run / "train_ids.json").read_text()) for run in (runs[1], largest))
    assert few == more[:4]

    for changed, message in [("--dropout=0.3", "dropout: not set there, 0.3 now"), ("--steps=3", "no checkpoint")]:
        assert sweep("--examples=8" if "dropout" in changed else "--examples=4", changed) == 2
        assert message in capsys.readouterr().err
    assert main(["report", str(pretrained), str(alone), str(out), f"--out={tmp_path}/all.html"]) == 0
    assert "At step 2." in (tmp_path / "all.html").read_text()


def test_a_failed_cell_is_recorded_and_tried_again(sweep, out, monkeypatch, capsys):
    work = FinetuneTask.load_batch
    with monkeypatch.context() as patch:
        patch.setattr(FinetuneTask, "load_batch", lambda task, *rest: 1 / task.settings.seed and work(task, *rest))
        assert sweep("--examples=all", "--seeds=0,1") == 1
    assert "1 of 2" in capsys.readouterr().out
    assert [(cell["status"], cell["error"][:17]) for cell in cells(out)] == [
        ("failed", "ZeroDivisionError"),
        ("finished", ""),
    ]
    assert sweep("--examples=all", "--seeds=0,1") == 0
    assert "all 12" in capsys.readouterr().out
    assert [(cell["status"], cell["error"]) for cell in cells(out)] == [("finished", "")] * 2


def test_a_signal_stops_the_sweep_even_after_a_cells_last_step(sweep, out, monkeypatch):
    test = FinetuneTask.test
    monkeypatch.setattr(FinetuneTask, "test", lambda *all: test(*all) or signal.raise_signal(signal.SIGTERM))
    assert sweep("--examples=4", "--seeds=0,1") == 75
    assert [cell["status"] for cell in cells(out)] == ["finished", "unfinished"]


def test_cells_get_only_the_flags_that_were_given(data, pretrained, small_tokenizer, out):
    lines = planned(
        data,
        *flags(init=f"{pretrained},scratch", out=out, tokenizer=small_tokenizer, examples="0,5,all", seeds="1,2"),
        *("--grid=learning-rate=1e-4,0.0001,0.5", "--grid=cap_validation=true,false", "--beams=2"),
    )
    assert len(set(lines)) == len(lines) == 2 * (1 + 2 * 2 * 4)
    given = [{argument.partition("=")[0] for argument in line[2:]} for line in lines]
    always = {"--out", "--beams", "--keep-weights", "--score-validation", "--compare-examples"}
    assert all(always <= names and ("--init" in names) != ("--tokenizer" in names) for names in given)
    assert given[0] == always | {"--init", "--examples"}
    assert set.union(*given) == given[0] | {"--tokenizer", "--seed", "--learning-rate", "--cap-validation"}
    assert not out.exists()


def test_a_dry_run_prints_the_cells_or_their_scripts_and_writes_nothing(sweep, out, tmp_path, capsys):
    assert sweep("--examples=0,4", "--seeds=0,1", "--dry-run") == 0
    assert capsys.readouterr().out.count("\ngapsum finetune ") == 3
    (tmp_path / "site.toml").write_text("[slurm]\ngpus = 1\n")
    on_slurm = ("--examples=0,4", "--seeds=0,1", "--dry-run", "--on=slurm", f"--profile={tmp_path}/site.toml")
    assert sweep(*on_slurm) == 0
    scripts = capsys.readouterr().out
    assert all(f"#SBATCH --{it}" in scripts for it in ("array=0-2", "job-name=sweep-cells", "mem=8192M"))
    assert "--gather" in scripts and "--dry-run" not in scripts
    assert sweep(*on_slurm, "--gather") == 0
    assert "finetune" not in capsys.readouterr().out
    assert not out.exists()


def test_on_takes_the_flags_of_submit(sweep, data, capsys):
    given = ("--examples=4", "--seeds=0,1", "--dry-run", "--on", "slurm", "--at-once", "7")
    assert sweep(*given) == 0
    assert "#SBATCH --array=0-1%7" in capsys.readouterr().out
    assert sweep(*given, "--gpus", "1", "--time=30", "--sbatch", "qos=high", "--sbatch=exclusive") == 0
    scripts = capsys.readouterr().out
    assert all(f"#SBATCH --{it}" in scripts for it in ("array=0-1%7", "gres=gpu:1", "time=30", "qos=high", "exclusive"))
    assert sweep(*given, "--env=A=b") == 2
    assert "Give it with --on ray." in capsys.readouterr().err
    assert main(["finetune", str(data), "--out=run", "--on=ray", "--max-restarts", "9", "--dry-run"]) == 0
    assert "Restarts of each: 9" in capsys.readouterr().out
    assert main(["pretrain", "shards", "--out=run", "--nodes=2"]) == 2
    assert "`gapsum submit slurm --nodes ... -- pretrain ...`" in capsys.readouterr().err


def test_a_grid_may_be_a_dict():
    def points(grid):
        return SweepSettings(datasets="d", init="m", out="o", grid=grid)._grid_points()

    as_dict = {"learning_rate": [1e-4, 0.5], "cap-validation": (True, False), "beams": 2, "dropout": "0,0.1"}
    assert points(as_dict) == points(["learning-rate=1e-4,0.5", "cap-validation=true,false", "beams=2", "dropout=0,.1"])
    for grid, message in [({"prefix": ["a, b"]}, "comma"), ({"lora": [None, 4]}, "None"), ({"beams": []}, "V1,V2")]:
        with pytest.raises(GapsumError, match=message):
            points(grid)


def test_the_default_is_the_papers_protocol(data, pretrained, out):
    settings = [resolve(parse(line)[1]).settings for line in planned(data, *flags(init=pretrained, out=out))]
    trained = {(size, seed, 2000, 256, 5e-4) for size in (10, 100, 1000, 10000) for seed in (0, 1, 2)}
    assert {(s.examples, s.seed, s.steps, s.batch_size, s.learning_rate) for s in settings[1:]} == trained
    assert (settings[0].examples, settings[0].steps) == (0, 0)


def test_models_of_one_name_keep_their_folders_in_any_order(sweep, out, pretrained, data, tmp_path):
    twin = shutil.copytree(pretrained / "model", tmp_path / "pre" / "model")
    assert sweep("--examples=0") == 0
    lines = planned(data, *flags(init=f"{twin},{pretrained}", out=out, examples=0), *QUICK)
    assert [parse(line)[1].out for line in lines] == [f"{out}/mail/{name}/examples-0" for name in ("pre-2", "pre")]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--examples=1,ten", "not 'ten'"),
        ("--examples=-1", "not '-1'"),
        ("--seeds=", "at least one value"),
        ("--seed=-1", "--seed must be at least 0"),
        ("--grid=dropout", "NAME=V1,V2"),
        ("--grid=dropuot=0.1", "Did you mean 'dropout'?"),
        ("--grid=dropout=0.1,2", "--dropout must be below 1"),
        ("--grid=seed=1,2", "Use --seeds"),
        ("--grid=batch-size=1,2", "also in --grid"),
        ("--grid=min-tokens=1,6", "must be below --target-tokens"),
        ("--tokenizer=t", "Add scratch to --init"),
        ("--init=scratch,/no/such/model", "/no/such/model does not exist"),
        ("--test-examples=0", "at least 1"),
        ("--at-once=2", "Give --at-once with --on"),
        ("--gpus=1", "--gpus is a flag of `gapsum submit`. Give it with --on slurm or --on ray."),
        ("--partition=a", "Give it with --on slurm."),
    ],
)
def test_a_bad_cell_is_refused_before_any_starts(sweep, out, capsys, flag, message):
    assert sweep(flag) == 2
    assert message in capsys.readouterr().err
    assert not out.exists()


def test_a_folder_of_other_files_is_refused(sweep, pretrained, capsys):
    assert sweep(f"--out={pretrained}") == 2
    assert "is not a sweep" in capsys.readouterr().err


def test_a_modern_model_is_planned_and_swept_from_nothing(data, small_tokenizer, out, capsys):
    settings = flags(init="scratch", preset="modern-tiny", tokenizer=small_tokenizer, out=out, examples=4, seeds=0)
    assert main(["plan", "--json", "--", "sweep", str(data), *settings, *QUICK]) == 0
    (row,) = json.loads(capsys.readouterr().out)["stages"]
    assert main(["sweep", str(data), *settings, *QUICK]) == 0
    assert f"Starting: {row['parameters']:,} parameters" in capsys.readouterr().err
    (config,) = (json.loads(path.read_text()) for path in out.glob("*/*/*/config.json"))
    assert (config["settings"]["optimizer"], config["derived"]["start"]["kind"]) == ("muon", "modern")
