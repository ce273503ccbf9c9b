"""Any checkpoint is a model: it equals what its run would export, and outlasts the run's rotation."""

import functools
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from encoders import save_encoder
from matplotlib.figure import Figure
from prose import write_jsonl
from safetensors.torch import load_file
from seq2seq_folders import random_seq2seq, save_with_letters
from small_models import TEXTS
from stopping import stopping_after
from tiny import TINY, flags
from transformers import AutoModelForSeq2SeqLM

from cluster.jobs.executor import SubmitSettings
from cluster.jobs.stage import Stage, copy_checkpoints
from cluster.jobs.submit import submit_to
from finetune.reports.steps_plot import steps_plots
from finetune.reports.sweeps.results import SweepScores
from finetune.reports.sweeps.sweep_folder import SweepFolder
from gapsum.cli import main
from gapsum.io.models import checkpoint_readers
from gapsum.io.models.checkpoint import finished_steps
from gapsum.model.checkpoints.source import CheckpointSource
from gapsum.model.checkpoints.writing import write_model
from gapsum.model.resolve import resolve_model
from gapsum.training.checkpoint.exporting import SnapshotWriter
from gapsum.training.checkpoint.starting import copy_init
from gapsum.training.distributed.launch import RankInfo

TUNING = "--batch-size=4 --target-tokens=8 --learning-rate=0.01 --validation-size=0 --test-size=2 --save-every=1"
PRETRAINING = " ".join(flags(**TINY, input_tokens=32, target_tokens=8, validation_examples=0, save_every=1))


@pytest.fixture(scope="module")
def stopped(small_shards, tmp_path_factory):
    """A pretraining run of 8 steps that was stopped after 4, with snapshots planned at 2 and 6."""
    run = tmp_path_factory.mktemp("stopped") / "run"
    with stopping_after(4):
        assert main(f"pretrain {small_shards} --out={run} --steps=8 --snapshots=2,6 {PRETRAINING}".split()) == 75
    return run


@pytest.fixture
def gapsum(stopped, run_line):
    """Runs a command line in a folder that has that `run`, labelled `data.jsonl` and `in.jsonl`."""
    shutil.copytree(stopped, "run")
    return functools.partial(run_line, TUNING.split())


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.name != ".gapsum_export.json"}


def model_of(name):
    return files(resolve_model(name).folder_with_weights)


def weights_of(name):
    return load_file(f"{resolve_model(name).folder_with_weights}/model.safetensors")


def stage_of(line):
    return Stage.of(line.split())


def damage(checkpoint):
    part = Path(checkpoint, "part-0.safetensors")
    data = bytearray(part.read_bytes())
    data[-1] ^= 1
    part.write_bytes(data)


def base_model(kind, pegasus):
    if kind == "bert":
        save_encoder(Path("base"))
    elif kind == "pegasus":
        shutil.copytree(pegasus, "base")
    else:
        save_with_letters(random_seq2seq(kind), Path("base"))


@pytest.mark.parametrize(
    ("base", "line"),
    [
        (None, "pretrain SHARDS --preset=modern-tiny --hidden=32"),
        (None, "pretrain SHARDS --strategy=none"),
        ("pegasus", "finetune data.jsonl --init=base --beams=2"),
        ("pegasus", "finetune data.jsonl --init=base --lora=2"),
        ("t5", "finetune data.jsonl --init=base"),
        ("bart", "finetune data.jsonl --init=base --lora=2 --input-tokens=16"),
        ("bert", "finetune data.jsonl --init=base --system=bertsum-abs --preset=tiny"),
    ],
)
def test_the_last_checkpoint_is_the_runs_model_file_for_file(gapsum, base, line, pegasus, small_shards):
    if base:
        base_model(base, pegasus)
    else:
        line = line.replace("SHARDS", f"{shutil.copytree(small_shards, 'shards')} {PRETRAINING}")
    gapsum(f"{line} --out=new --steps=2")
    for needless in ("shards", *["base"] * ("--lora" not in line)):
        shutil.rmtree(needless, ignore_errors=True)
    Path("data.jsonl").unlink()

    before = files("new")
    gapsum("export new/checkpoints/step-2 --out=out --format=transformers")
    assert files("out") == files("new/model") and files("new") == before
    earlier = model_of("new/checkpoints/step-1")
    assert b"for 1 steps" in earlier["README.md"] and b"| This model" not in earlier["README.md"]
    assert earlier["model.safetensors"] != before["model/model.safetensors"]


def test_an_unfinished_run_means_its_newest_intact_checkpoint_and_a_named_one_must_be_intact(gapsum):
    assert "newest checkpoint is used" in (said := gapsum("summarize run in.jsonl")) and "step-4" in said
    damage("run/checkpoints/step-4")
    said = gapsum("export run --out=out --format=transformers")
    assert "step-4 is damaged" in said and files("out") == model_of("run/checkpoints/step-3")
    assert "is finished" in gapsum("export run/checkpoints/step-3 --out=out --format=transformers")
    assert "step-4 is damaged" in gapsum("summarize run/checkpoints/step-4 in.jsonl", expect=2)
    assert "has: 2, 3, 4" in gapsum("finetune data.jsonl --init=run/checkpoints/step-1 --out=new", expect=2)
    shutil.copytree("run/checkpoints/step-3", "alone")
    assert "outside its run" in gapsum("summarize alone in.jsonl", expect=2)
    assert "may replace" in gapsum("export run --out=run/checkpoints/step-9 --format=transformers", expect=2)
    assert not Path("new").exists()


def test_checks_read_no_weights_and_import_no_torch(gapsum):
    for part in Path("run/checkpoints").glob("*/part-*"):
        part.unlink()
    program = """
import sys
from gapsum.commands.table import parse
for line in ("finetune data.jsonl --init=run --out=a", "export run --out=b --average=2", "serve run"):
    command, settings = parse(line.split())
    command.check(settings)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_rotation_passes_over_a_checkpoint_while_it_is_read(gapsum):
    expected = model_of("run/checkpoints/step-3")
    killed_reader = int(time.time()) - checkpoint_readers._EXPIRY_SECONDS
    Path(f"run/checkpoints/step-4/.reader-0-{killed_reader}").touch()
    with CheckpointSource(str(Path("run").resolve()), 3).opened() as checkpoints:
        gapsum("pretrain --out=run --keep-checkpoints=1")
        assert finished_steps("run/checkpoints") == [2, 3, 6, 8]
        shutil.rmtree("run/checkpoints/step-3")  # This is what happens to a reader that cannot write a lease.
        write_model("run", checkpoints, "out")
    assert files("out") == expected


def test_a_job_keeps_its_step_when_the_run_has_moved_on(gapsum):
    save_with_letters(random_seq2seq("t5"), Path("base"))
    source = "finetune data.jsonl --init=base --out=t5 --steps=6 --keep-checkpoints=1"
    with stopping_after(2):
        gapsum(source, expect=75)
    expected = model_of("t5/checkpoints/step-2")
    tuning, summarizing = "finetune data.jsonl --init=t5 --out=new --steps=3", "summarize t5 in.jsonl --out=out.jsonl"
    with stopping_after(2):
        gapsum(tuning, expect=75)
    gapsum(summarizing)

    gapsum(source)
    assert "is finished" not in gapsum(tuning) and "`t5-step-2`" in Path("new/model/README.md").read_text()
    write_jsonl(Path("in.jsonl"), [{"text": text} for text in TEXTS[:2]])
    assert "2 rows are in" in gapsum(summarizing)
    assert files("new/.init/t5-step-2") == files("out.jsonl.job/.init/t5-step-2") == expected

    Path("out.jsonl").unlink()
    gapsum(summarizing)
    assert not Path("out.jsonl.job/.init").exists()


@pytest.mark.parametrize(("model", "code"), [("run/checkpoints/step-4", 2), ("out.jsonl.job/.init/run-step-4", 0)])
def test_beginning_anew_does_not_remove_the_last_copy_of_a_checkpoint(gapsum, model, code):
    gapsum("summarize run/checkpoints/step-4 in.jsonl --out=out.jsonl")
    shutil.rmtree("run/checkpoints/step-4")
    Path("out.jsonl").unlink()
    gapsum(f"summarize {model} in.jsonl --out=out.jsonl", expect=code)
    assert Path("out.jsonl.job/.init/run-step-4/model.safetensors").exists()


def test_a_queued_job_has_its_copy_but_a_later_stage_waits_for_the_finished_model(gapsum):
    line = "finetune data.jsonl --init=run/checkpoints/step-3 --out=new --steps=1"
    sweep = stage_of("sweep data.jsonl --init=run --out=sweep --examples=0,2 --seeds=0 --test-size=2")
    assert not copy_checkpoints([sweep], [str(Path("run").resolve())]) and not Path("sweep").exists()
    with mock.patch("cluster.jobs.submit.executor_class") as executor_class:
        queue = executor_class.return_value.return_value.submit
        queue.side_effect = lambda stages, _: {stage.name: {} for stage in stages}
        for stage in (stage_of(line), sweep):
            submit_to("slurm", SubmitSettings(command=stage.arguments))
    *cells, _ = queue.call_args.args[0]
    assert {cell.settings.init for cell in cells} == {str(Path("sweep/.init/run-step-4").resolve())}

    shutil.rmtree("run")
    gapsum(f"{line} --keep-weights=model")
    assert not Path("new/.init/run-step-3/model.safetensors").exists()
    assert "is finished" in gapsum(f"{line} --keep-weights=model")


def test_other_ranks_wait_for_the_copy_of_the_first(gapsum):
    settings = stage_of("finetune data.jsonl --init=run --out=new").settings
    with (
        mock.patch("gapsum.training.checkpoint.starting.rank_from_environment") as rank,
        mock.patch("time.sleep", side_effect=lambda _: copy_init(settings, "finetune")) as sleep,
    ):
        rank.side_effect = [RankInfo(rank=1, size=2), RankInfo(rank=0, size=2)]
        assert copy_init(settings, "finetune").init == str(Path("new/.init/run-step-4").resolve())
    sleep.assert_called_once()


def test_an_average_is_the_mean_of_the_checkpoints(gapsum):
    models = [weights_of(f"run/checkpoints/step-{step}") for step in (2, 3, 4)]
    for name, count, averaged in (("run", 3, models), ("run/checkpoints/step-3", 2, models[:2])):
        said = gapsum(f"export {name} --out=mean-{count} --format=transformers --average={count}")
        mean = {key: torch.stack([model[key] for model in averaged]).double().mean(0).float() for key in models[0]}
        torch.testing.assert_close(weights_of(f"mean-{count}"), mean, rtol=0, atol=0)
    assert "steps 2, 3." in said and "steps 2, 3." in Path("mean-2/README.md").read_text()

    gapsum("export run --out=direct --average=3")
    gapsum("export mean-3 --out=converted")
    assert Path("direct/model.bin").read_bytes() == Path("converted/model.bin").read_bytes()
    for line, cause in (
        ("run --out=new --average=4", "has 3: 2, 3, 4"),
        ("mean-2 --out=new --average=2", "is neither"),
        ("run --out=mean-3 --format=transformers", "average: 3 there, 1 now"),
        ("run --out=new --format=transformers --beams=2", "--beams does not apply"),
    ):
        assert cause in gapsum(f"export {line}", expect=2)


def test_an_average_of_lora_is_the_mean_of_the_models_and_an_adapter_is_exported_merged(gapsum):
    gapsum("finetune data.jsonl --init=run --out=lora --lora=2 --steps=3 --warmup-steps=0")
    shutil.rmtree("run")
    gapsum("export lora --out=mean --format=transformers --average=3")
    models = [weights_of(f"lora/checkpoints/step-{step}") for step in (1, 2, 3)]
    mean = {key: torch.stack([model[key] for model in models]).mean(0) for key in models[0]}
    torch.testing.assert_close(weights_of("mean"), mean, rtol=0, atol=1e-6)

    gapsum("export lora/adapter --out=merged --format=transformers")
    merged, expected = (AutoModelForSeq2SeqLM.from_pretrained(name).state_dict() for name in ("merged", "lora/model"))
    torch.testing.assert_close(merged, expected, rtol=0, atol=1e-6)


def test_snapshots_appear_on_the_way_and_steps_0_keeps_the_plan(gapsum):
    snapshot = files("run/snapshots/step-2")
    assert snapshot == model_of("run/checkpoints/step-2")
    Path("run/snapshots/step-2/config.json").unlink()  # A kill came before the snapshot's last file.
    with stopping_after(6), mock.patch.object(SnapshotWriter, "write_missing") as at_the_end:
        gapsum("pretrain --out=run", expect=75)
    assert files("run/snapshots/step-2") == snapshot and Path("run/snapshots/step-6/config.json").exists()
    at_the_end.assert_not_called()

    assert "Finished at step 6" in gapsum("pretrain --out=run --steps=0 --snapshots=2,6,7")
    settings = json.loads(Path("run/config.json").read_text())["settings"]
    assert (settings["steps"], settings["snapshots"]) == (8, [2, 6])
    assert "Finished at step 8" in gapsum("pretrain --out=run")


def test_a_sweep_over_a_runs_steps_names_them_and_plots_rouge_against_them(gapsum):
    line = "sweep data.jsonl --init=run,run/snapshots/step-2,run/checkpoints/step-3 --out=sweep --examples=0"
    gapsum(line)
    gapsum("pretrain --out=run --keep-checkpoints=1")
    assert "of which 3 are finished" in gapsum(line)

    results = SweepScores(SweepFolder("sweep"))
    assert [row.cell.model for row in results.rows] == ["run-step-4", "run-step-2", "run-step-3"]
    (plot,) = steps_plots(results, "data").values()
    plot.draw(figure := Figure())
    scores = [results.rows[index].mean("rouge1") for index in (1, 2, 0)]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [
        list(point) for point in zip((2, 3, 4), scores, strict=True)
    ]
    assert Path("sweep/data/rouge-by-steps.png").exists()
    assert "another step of the run" in Path("sweep/report.html").read_text()
