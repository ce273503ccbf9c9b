"""This code opens and continues the folders that each release wrote, and comes to what that release came to."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from commands import gapsum
from tiny import losses, metrics

from cluster import StatusSettings, status
from finetune import HumanScoreSettings, human_score
from gapsum.cli import main
from pretrain import ShardFolder
from tokenizer import Tokenizer

from . import pinned

ROUNDING = 1e-4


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
    # That was the default stage, and micro-batches are stored for each.
    found = continued("half-pretrained", lambda: gapsum(*command(expected, "half-pretrained", "--zero-stage=2")))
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


def test_a_recipe_goes_on_in_the_stage_that_was_stopped(expected):
    assert states("half-recipe") == ["finished", "cancelled"]
    before = stamps("half-recipe/first")
    found = continued("half-recipe/second", lambda: succeed(command(expected, "half-recipe")))
    assert found == pytest.approx(expected["losses"]["recipe/second"], abs=ROUNDING)
    assert stamps("half-recipe/first") == before
    assert states("half-recipe") == ["finished", "finished"]


def test_a_study_gets_the_same_scores(expected):
    assert picked(human_score(HumanScoreSettings(study="study")), expected["study"]) == expected["study"]


def start_queued_job(tmp_path, monkeypatch, **tools):
    """As Slurm does, for the job's second start."""
    monkeypatch.setenv("PATH", f"{pinned.stand_ins(tmp_path / 'tools', **tools)}:{os.environ['PATH']}")
    assert states("queued") == ["cancelled"]  # The stand-in's queue is empty.
    env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
    script = pinned.queued_script(tmp_path / "queued")
    return subprocess.run(["bash", script], cwd="/", env=env, capture_output=True, text=True, timeout=300)


def test_a_queued_slurm_script_runs_its_stage(expected, tmp_path, monkeypatch):
    job = start_queued_job(tmp_path, monkeypatch)
    assert job.returncode == 0, job.stderr
    assert losses(Path("queued")) == pytest.approx(expected["losses"]["queued"], abs=ROUNDING)
    assert states("queued") == ["finished"]


def test_a_queued_slurm_job_remembers_that_it_has_used_its_restart(expected, tmp_path, monkeypatch):
    job = start_queued_job(tmp_path, monkeypatch, srun="exit 1")
    assert job.returncode == 1 and "Traceback" not in job.stderr, job.stderr
    calls = tmp_path / "tools/scontrol.calls"
    assert not calls.exists() or "requeue" not in calls.read_text()
    assert states("queued") == ["failed"]
