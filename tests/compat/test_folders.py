"""This code opens and continues the folders that each release wrote, and comes to what that release came to."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from commands import gapsum
from prose import write_jsonl
from tiny import losses, metrics

from cluster import StatusSettings, status
from cluster.jobs.stage import Stage
from cluster.jobs.submission import Submission
from cluster.ray_jobs.folder import JobFolder
from finetune import HumanScoreSettings, Summarizer, human_score
from finetune.models.decoding import read_decoding
from gapsum.cli import main
from gapsum.doctor.report import DoctorReport
from gapsum.io import formats
from gapsum.model.resolve import resolve_model
from gapsum.runtime.errors import GapsumError
from gapsum.training.run import RunFolder
from pretrain import ShardFolder
from pretrain.corpora.overlap import held_out_texts
from tokenizer import Tokenizer

from . import pinned

ROUNDING = 1e-4


def releases_with(name):
    """Generates a test only for the releases that have written this folder or file."""
    releases = [release for release in pinned.RELEASES if (release / "folders" / name).exists()]
    assert releases, name
    return pytest.mark.parametrize("release", releases, indirect=True, ids=lambda path: path.name)


def command(expected, out, *more):
    """The command line that began the folder."""
    return [*expected["commands"][out.removeprefix("half-")].split(), f"--out={out}", *more]


def stamps(folder, pattern="*"):
    """These change when a file is written again, even with the same bytes."""
    found = {path: path.stat() for path in Path(folder).rglob(pattern) if path.is_file()}
    assert found
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in found.items()}


def states(folder):
    return [stage.state for stage in status(StatusSettings(run=folder))]


def continued(run, proceed):
    """The run's losses after `proceed`. A step that was taken again would show in its line's timings."""
    before = Path(run, "metrics.jsonl").read_text()
    proceed()
    assert before and Path(run, "metrics.jsonl").read_text().startswith(before)
    steps = [step for step, _ in metrics(Path(run))]
    assert steps == list(range(1, len(steps) + 1))
    return losses(Path(run))


def succeed(arguments):
    assert main(arguments) == 0


def picked(found, like):
    """`found` without the keys that came later, and with room for rounding."""
    if isinstance(like, dict):
        return {key: picked(found[key], value) for key, value in like.items()}
    return found if like is None or isinstance(like, str) else pytest.approx(found, abs=ROUNDING)


@pytest.mark.parametrize("folder", ["tokenizer", "shards/tokenizer", "pretrained", "tuned/model"])
def test_a_tokenizer_gives_the_same_ids(expected, folder):
    tokenizer, then = Tokenizer.load(folder), expected["tokenizer"]
    assert tokenizer.fingerprint == then["fingerprint"]
    assert tokenizer.encode(then["text"]) == then["ids"]
    assert tokenizer.decode(then["ids"]) == then["text"]


@pytest.mark.parametrize("folder", ["tokenizer", "corpus", "shards", "pretrained", "tuned", "extractor", "abstractor"])
def test_finished_work_is_left_as_it_is(expected, folder):
    before = stamps(folder)
    succeed(command(expected, folder))
    assert stamps(folder) == before
    assert states(folder) == ["finished"]


@pytest.mark.parametrize(("folder", "change"), [("half-shards", "--window=32"), ("half-pretrained", "--seed=1")])
def test_other_settings_are_still_refused(expected, folder, change, capsys):
    assert main(command(expected, folder, change)) == 2
    assert "other settings" in capsys.readouterr().err


def test_shards_give_the_same_examples(expected):
    succeed(["verify", "shards"])
    assert ShardFolder("shards").fingerprint == expected["shards"]["fingerprint"]
    assert pinned.examples_digest("shards") == expected["shards"]["examples"]


def test_half_finished_shards_keep_their_tars_and_get_the_rest(expected):
    done = stamps("half-shards", "*.tar")
    gapsum(*command(expected, "half-shards"))
    assert done.items() < stamps("half-shards", "*.tar").items()
    succeed(["verify", "half-shards"])
    assert pinned.examples_digest("half-shards") == expected["shards"]["examples"]
    # A run knows its shards by this.
    assert ShardFolder("half-shards").fingerprint == expected["shards"]["fingerprint"]


def test_a_corpus_is_read_as_input(expected, capsys):
    succeed(["select", "corpus"])
    assert len(capsys.readouterr().out.splitlines()) == len(expected["corpus"])


@pytest.mark.parametrize("folder", ["half-corpus", "half-shards"])
def test_a_half_finished_job_on_text_is_shown_as_stopped(expected, folder):
    assert states(folder) == ["stopped"]


@pytest.mark.cluster
def test_a_half_finished_corpus_gets_the_same_documents(expected):
    gapsum(*command(expected, "half-corpus"))
    assert pinned.corpus_texts("half-corpus") == expected["corpus"]
    now, then = (json.loads(Path(folder, "manifest.json").read_text()) for folder in ("half-corpus", "corpus"))
    assert (now["pages"], now["files"]) == (then["pages"], then["files"])


def test_a_run_that_two_ranks_saved_continues_on_one(expected):
    assert states("half-pretrained") == ["stopped"]
    found = continued("half-pretrained", lambda: succeed(command(expected, "half-pretrained", "--processes=1")))
    assert found == pytest.approx(expected["losses"]["pretrained"], abs=ROUNDING)


@pytest.mark.cluster
def test_a_run_that_two_ranks_saved_continues_on_two_with_its_micro_batches(expected):
    def micro_batches():
        return json.loads(Path("half-pretrained/config.json").read_text())["derived"]["micro_batches"]

    (stored,) = micro_batches()
    # The default stage differs between releases, and micro-batches are stored for each.
    stage = f"--zero-stage={stored['layout']['zero_stage']}"
    found = continued("half-pretrained", lambda: gapsum(*command(expected, "half-pretrained", stage)))
    assert found == pytest.approx(expected["losses"]["pretrained"], abs=ROUNDING)
    # Only a machine with other memory than the release's may add an entry.
    memory = stored["layout"]["memory_bytes"]
    assert [it["tokens"] for it in micro_batches() if it["layout"]["memory_bytes"] == memory] == [stored["tokens"]]


@pytest.mark.parametrize("model", ["tuned", "extractor", "abstractor"])
def test_a_model_gives_the_same_summaries(expected, model):
    assert pinned.summaries(model) == expected["summaries"][model]


@pytest.mark.parametrize("run", ["tuned", "extractor"])
def test_more_steps_extend_a_fine_tuned_run(expected, run):
    then = expected["extended"][run]
    found = continued(run, lambda: succeed(command(expected, run, f"--steps={then['steps']}")))
    assert found[-len(then["losses"]) :] == pytest.approx(then["losses"], abs=ROUNDING)


def test_a_sweep_runs_only_the_cells_that_are_missing(expected):
    finished, stopped, _ = (f"half-sweep/{cell}" for cell in sorted(expected["sweep"]))
    before = stamps(finished)
    continued(stopped, lambda: succeed(command(expected, "half-sweep")))
    assert stamps(finished) == before
    cells = pinned.sweep_cells("half-sweep")
    assert cells.keys() == expected["sweep"].keys()
    assert picked(cells, expected["sweep"]) == expected["sweep"]
    assert len({RunFolder(f"half-sweep/{cell}").identity["cut"] for cell in cells}) == 1


def test_a_recipe_goes_on_in_the_stage_that_was_stopped(expected):
    assert states("half-recipe") == ["finished", "cancelled"]
    before = stamps("half-recipe/first")
    found = continued("half-recipe/second", lambda: succeed(command(expected, "half-recipe")))
    assert found == pytest.approx(expected["losses"]["recipe/second"], abs=ROUNDING)
    assert stamps("half-recipe/first") == before
    assert states("half-recipe") == ["finished", "finished"]


def write_threads():
    """Pairs of rows share a summary. The release tests on the rows 10 and 13 of this file."""
    rows = ({"id": str(n), "document": f"Message {n}.", "summary": f"Topic {n // 2}"} for n in range(20))
    write_jsonl(Path("threads.jsonl"), rows)


def ids_in(file):
    return [row["id"] for row in pinned.rows(file)]


@pytest.mark.parametrize("folder", ["half-recipe", "half-sweep"])
def test_what_has_yet_to_begin_in_a_recipe_or_sweep_gets_the_releases_split(expected, folder):
    write_threads()
    for begun_again in (os.path.abspath(folder), os.path.abspath(f"{folder}/inner")):
        Submission.of(begun_again, "local", [Stage.of(["recipes"])], {}).save()
    for out, ids in {f"{folder}/inner/test.jsonl": ["10", "13"], "test.jsonl": ["10", "11"]}.items():
        succeed(["examples", "threads.jsonl", f"--out={out}"])
        assert ids_in(out) == ids
    assert list(held_out_texts(["threads.jsonl"], f"{folder}/corpus"))[-2:] == ["Message 13.", "Topic 6"]


@releases_with("modern")
def test_a_run_and_those_that_start_from_it_keep_the_releases_split(expected):
    write_threads()
    quick = ["threads.jsonl", "--batch-size=4", "--target-tokens=2", "--beams=1"]
    line = ["finetune", *quick, "--init=tuned", "--out=run"]
    succeed([*line, "--steps=1", "--split-rules=1"])
    config = json.loads(Path("run/config.json").read_text())
    del config["identity"]["split_rules"], config["settings"]["split_rules"]  # As the release stores it.
    assert config["identity"]["dataset_fingerprint"] == "3e2a48175848ca00eb007e258c545e4b"
    Path("run/config.json").write_text(json.dumps(config))
    assert main([*line, "--steps=2", "--split-rules=2"]) == 2
    continued("run", lambda: succeed([*line, "--steps=2"]))
    succeed(["finetune", *quick, "--init=run/model", "--examples=0", "--out=further"])
    succeed(["sweep", *quick, "--init=run,tuned", "--examples=0", "--out=compared"])
    succeed(["finetune", *quick, "--init=tuned", "--examples=0", "--out=new"])
    for run in ("run", "further", "compared/threads/tuned/examples-0"):
        assert ids_in(f"{run}/eval/test/predictions.jsonl") == ["10", "13"]
    assert ids_in("new/eval/test/predictions.jsonl") == ["10", "11"]


def test_a_study_gets_the_same_scores(expected):
    assert picked(human_score(HumanScoreSettings(study="study")), expected["study"]) == expected["study"]


def start_queued_job(tmp_path, monkeypatch, **tools):
    """As Slurm does, for the job's second start."""
    monkeypatch.setenv("PATH", f"{pinned.stand_ins(tmp_path / 'tools', **tools)}:{os.environ['PATH']}")
    assert states("queued") == ["cancelled"]  # The stand-in's queue is empty.
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
    script = pinned.queued_script(tmp_path / "queued")
    # The first release's script calls a module that is gone. With today's in its place, its record is still read.
    script.write_text(script.read_text().replace("cluster._slurm_job", "cluster.slurm.job"))
    return subprocess.run(["bash", script], cwd="/", env=env, capture_output=True, text=True, timeout=300)


def assert_ran_the_queued_command(expected, run):
    """A job that had not begun takes today's default learning rate. With the release's, it has the release's losses."""
    line = [word for word in command(expected, "queued") if not word.startswith("--out")]
    succeed([*line, "--out=todays-rate"])
    succeed([*line, "--out=releases-rate", "--learning-rate=0.03"])
    assert losses(Path(run)) == pytest.approx(losses(Path("todays-rate")), abs=ROUNDING)
    assert losses(Path("releases-rate")) == pytest.approx(expected["losses"]["queued"], abs=ROUNDING)


def test_a_queued_slurm_script_runs_its_stage(expected, tmp_path, monkeypatch):
    job = start_queued_job(tmp_path, monkeypatch)
    assert job.returncode == 0, job.stderr
    assert_ran_the_queued_command(expected, "queued")
    assert states("queued") == ["finished"]


def test_a_job_that_left_the_queue_unfinished_can_be_submitted_again(expected, tmp_path, monkeypatch):
    """This is the upgrade step for a queued script that calls `cluster._slurm_job`."""
    monkeypatch.setenv("PATH", f"{pinned.stand_ins(tmp_path / 'tools')}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    succeed(["submit", "slurm", "--", *command(expected, "queued")])
    (script,) = Path("queued/.jobs/slurm-2").glob("*.sbatch")
    job = subprocess.run(["bash", script], env=os.environ | {"SLURM_JOB_ID": "7"}, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert states("queued") == ["finished"]


def test_a_queued_slurm_job_remembers_that_it_has_used_its_restart(expected, tmp_path, monkeypatch):
    job = start_queued_job(tmp_path, monkeypatch, srun="exit 1")
    assert job.returncode == 1 and "Traceback" not in job.stderr, job.stderr
    calls = tmp_path / "tools/scontrol.calls"
    assert not calls.exists() or "requeue" not in calls.read_text()
    assert states("queued") == ["failed"]


@releases_with("modern")
@pytest.mark.parametrize("folder", ["modern", "lora", "folded", "calibrated"])
def test_a_finished_run_of_a_later_kind_is_left_as_it_is(expected, folder):
    before = stamps(folder)
    succeed(command(expected, folder))
    assert stamps(folder) == before
    assert states(folder) == ["finished"]


@releases_with("lora")
@pytest.mark.parametrize("model", ["lora/model", "lora/adapter", "folded", "calibrated", "export"])
def test_a_model_of_a_later_kind_gives_the_same_summaries(expected, model):
    assert pinned.summaries(model) == expected["summaries"][model]


@releases_with("half-modern")
def test_a_modern_run_that_two_ranks_saved_continues_on_one_with_its_muon_and_its_guard(expected):
    assert states("half-modern") == ["stopped"]
    found = continued("half-modern", lambda: succeed(command(expected, "half-modern", "--processes=1")))
    assert found == pytest.approx(expected["losses"]["modern"], abs=ROUNDING)
    now, then = pinned.guard_state("half-modern"), expected["guard"]
    assert now["skipped"] == then["skipped"]
    assert now["history"] == [pytest.approx(row, rel=ROUNDING) for row in then["history"]]


@releases_with("modern")
def test_a_model_names_the_optimizer_that_trained_it(expected):
    assert resolve_model("modern").last_optimizer == "muon"


@releases_with("half-stored")
def test_a_run_continues_from_its_stored_settings_alone(expected):
    assert json.loads(Path("half-stored/config.json").read_text())["settings"]["without"] == ["cudnn-attention"]
    found = continued("half-stored", lambda: succeed(["pretrain", "--out=half-stored"]))
    assert found == pytest.approx(expected["losses"]["stored"], abs=ROUNDING)
    assert states("half-stored") == ["finished"]


@releases_with("tracked")
def test_more_steps_go_to_the_same_run_of_the_tracker(expected, tmp_path, monkeypatch):
    for name, value in pinned.offline_wandb(tmp_path / "tracker").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("gapsum.training.reporting.trackers._LAST_WAIT_SECONDS", 200)
    id = json.loads(Path("tracked/tracker.json").read_text())["wandb"]
    succeed(command(expected, "tracked", "--steps=3"))
    assert {file.name for file in Path("tracker").rglob("*.wandb")} == {f"run-{id}.wandb"}


@releases_with("half-lora")
def test_a_stopped_lora_run_comes_to_the_same_adapter(expected):
    found = continued("half-lora", lambda: succeed(command(expected, "half-lora")))
    assert found == pytest.approx(expected["losses"]["lora"], abs=ROUNDING)
    for model in ("model", "adapter"):
        assert pinned.summaries(f"half-lora/{model}") == expected["summaries"][f"lora/{model}"]
    assert pinned.summaries("half-lora/adapter") != expected["summaries"]["tuned"]


@releases_with("lora")
def test_an_adapter_notices_that_its_base_has_changed(expected, capsys):
    shutil.copy("pretrained/model/model.safetensors", "tuned/model")
    assert main(["summarize", "lora/adapter", "mail/test.jsonl"]) == 2
    assert "has changed" in capsys.readouterr().err


@releases_with("half-folded")
def test_cross_validation_goes_on_in_the_fold_that_was_stopped(expected):
    before = stamps("half-folded/folds/1")
    continued("half-folded/folds/2", lambda: succeed(command(expected, "half-folded")))
    assert stamps("half-folded/folds/1") == before
    assert picked(pinned.folds("half-folded"), expected["folds"]) == expected["folds"]


@releases_with("half-tested")
def test_a_run_that_failed_in_its_test_keeps_the_summaries_that_it_had_stored(expected):
    (part,) = Path("half-tested/eval/test/.parts").glob("*/0.json")
    first, *others = expected["tested"]
    part.write_text(part.read_text().replace(first, "No model wrote this."))
    succeed(command(expected, "half-tested"))
    assert pinned.predictions("half-tested") == ["No model wrote this.", *others]


@releases_with("calibrated")
def test_more_steps_extend_a_calibration_and_write_only_the_candidates_that_are_missing(expected):
    before, then = stamps("calibrated/candidates"), expected["extended"]["calibrated"]
    found = continued("calibrated", lambda: succeed(command(expected, "calibrated", f"--steps={then['steps']}")))
    assert found[-len(then["losses"]) :] == pytest.approx(then["losses"], abs=ROUNDING)
    assert before.items() < stamps("calibrated/candidates").items()
    assert pinned.candidates("calibrated") == expected["candidates"]


@releases_with("export")
def test_an_export_is_left_as_it_is_and_knows_its_model(expected, capsys):
    before = stamps("export")
    succeed(command(expected, "export"))
    assert main(["export", "folded", "--out=export"]) == 2
    assert "other settings" in capsys.readouterr().err
    assert stamps("export") == before


@releases_with("summaries.jsonl")
def test_a_finished_file_of_summaries_is_left_as_it_is(expected):
    before = Path("summaries.jsonl").read_bytes()
    succeed(command(expected, "summaries.jsonl"))
    assert Path("summaries.jsonl").read_bytes() == before
    assert states("summaries.jsonl") == ["finished"]


@releases_with("half-summaries.jsonl")
def test_a_half_finished_file_of_summaries_keeps_its_rows_and_gets_the_rest(expected, capsys):
    done = len(pinned.rows("half-summaries.jsonl"))
    assert main(command(expected, "half-summaries.jsonl", "--beams=3")) == 2
    succeed(command(expected, "half-summaries.jsonl"))
    assert f"Continuing after row {done}" in capsys.readouterr().err
    for now, then in zip(pinned.rows("half-summaries.jsonl"), pinned.rows("summaries.jsonl"), strict=True):
        assert picked(now, then) == then


@releases_with("cached-mail")
def test_a_cached_data_set_gives_the_same_rows(expected):
    """The name of a cached folder follows from its files' times, so the release's takes the place of a new one."""
    if json.loads(Path("cached-mail/dataset.json").read_text())["format_version"] == formats.DATASET.version:
        shutil.rmtree(folder := pinned.dataset("mail").folder)
        shutil.copytree("cached-mail", folder)
    assert pinned.dataset_contents("mail") == expected["dataset"]


@releases_with("on-ray")
def test_a_ray_job_keeps_its_state_and_a_plan_that_runs(expected):
    assert states("on-ray") == ["cancelled"]
    (plan,) = Path("on-ray/.jobs/ray").glob("*/plan.json")
    folder = JobFolder(str(plan.parent))
    assert folder.to_cancel() == {0}
    (stage,) = folder.plan().stages
    succeed(list(stage.arguments))
    assert_ran_the_queued_command(expected, "on-ray")


@releases_with("doctor.json")
def test_a_report_of_the_doctor_gives_its_rates_to_a_plan(expected, capsys):
    (then,) = json.loads(Path("doctor.json").read_text())["ranks"]
    (now,) = DoctorReport.read("doctor.json").as_json()["ranks"]
    assert picked(now, then) == then
    succeed(["plan", "--doctor=doctor.json", "--", *expected["commands"]["queued"].split(), "--out=planned"])
    assert f"{then['speed']['flops_per_second'] / 1e12:.3g}" in capsys.readouterr().out


def test_a_pretraining_run_from_before_gap_marks_saves_its_model_without_them(expected):
    succeed(command(expected, "half-pretrained", "--processes=1"))
    assert read_decoding(resolve_model("half-pretrained")).gap_marks == 0


@pytest.mark.parametrize("folder", ["half-pretrained", "tuned", "half-sweep"])
def test_gap_marks_cannot_join_work_that_began_without_them(expected, folder, capsys):
    assert main(command(expected, folder, "--gap-marks=1")) == 2
    assert "gap_marks" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["extractor", "abstractor"])
def test_a_bertsum_takes_no_gap_marks(expected, model):
    with pytest.raises(GapsumError, match="--gap-marks does not apply"):
        Summarizer(model, gap_marks=1)
