"""Real ranks that freeze, hang, are suspended, or lose their terminal."""

import json
import signal
import socket
import subprocess
import time

import psutil
import pytest
from commands import GAPSUM
from forked import Job, fork_server, wait_until
from tiny import TINY, assert_same_weights, flags

from cluster import StatusSettings, status
from gapsum.cli import main

pytestmark = pytest.mark.cluster

RUN = TINY | {"processes": 2, "input_tokens": 64, "target_tokens": 12, "steps": 12, "save_every": 3}
RUN |= {"validation_examples": 0}


@pytest.fixture(scope="module", autouse=True)
def forks():
    with fork_server():
        yield


@pytest.fixture
def train(small_shards, tmp_path):
    def start(*hook, out=tmp_path / "run", **settings):
        return Job(["pretrain", small_shards, "--out", out, *flags(**RUN | settings)], hook and ("mishaps", *hook))

    return start


def state(run):
    return status(StatusSettings(run=run))[0].state


def frozen(job):
    return [rank for rank in job._living_ranks() if rank.status() == psutil.STATUS_STOPPED]


@pytest.mark.parametrize(("rank", "how"), [(0, "stop"), (1, "hang")])
def test_a_stall_is_named_and_ends_all_ranks_and_the_run_goes_on(train, tmp_path, rank, how):
    said = train("freeze_at", rank, 7, how, stall_minutes=0.15).wait(1).said
    named = f"rank {rank} on {socket.gethostname()}"
    assert (f"No answer from {named}." if how == "stop" else f"{named} may be the cause") in said
    assert "The stacks of rank" in said
    assert "in train_step" in (tmp_path / f"run/.jobs/stacks/rank-{1 - rank}.txt").read_text()
    assert state(tmp_path / "run") == "stalled"
    assert "Resuming at step" in train().wait(0).said
    assert state(tmp_path / "run") == "finished"
    train(out=tmp_path / "whole").wait(0)
    assert_same_weights(tmp_path / "run", tmp_path / "whole")


def test_a_job_that_is_suspended_as_a_whole_has_not_stalled(train):
    job = train("freeze_at", None, 7, "stop", stall_minutes=0.15)
    wait_until(lambda: len(frozen(job)) == 2)
    time.sleep(12)
    for rank in frozen(job):
        rank.resume()
    assert "No progress" not in job.wait(0).said


def test_steps_that_all_take_longer_than_the_limit_are_no_stall(train):
    assert "No progress" not in train("slow_steps", 7, stall_minutes=0.1, steps=5, processes=1).wait(0).said


def test_cancel_ends_a_stalled_job(train, tmp_path, monkeypatch):
    monkeypatch.setattr("cluster.jobs.cancel._LAST_CHANCE_SECONDS", 1)
    job = train("freeze_at", 1, 7, "hang", stall_minutes=0.4)
    wait_until(lambda: (tmp_path / "run/config.json").exists() and state(tmp_path / "run") == "stalled")
    assert main(["cancel", str(tmp_path / "run")]) == 0
    assert "No progress" not in job.wait(1).said


def test_cancel_wakes_a_frozen_rank_so_that_the_run_is_saved(train, tmp_path):
    job = train("freeze_at", 1, 7, "stop", steps=100)
    wait_until(lambda: frozen(job))
    assert main(["cancel", str(tmp_path / "run")]) == 0
    assert "Stopped and saved" in job.wait(75).said


def test_a_closed_pipe_does_not_end_training_and_a_hang_up_saves(small_shards, tmp_path):
    settings = {"processes": 1, "steps": 10**6, "save_every": 10**6, "validate_every": 5, "validation_examples": 2}
    with subprocess.Popen(
        [*GAPSUM, "pretrain", small_shards, "--out", tmp_path, *flags(**RUN | settings)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # The tests may run under nohup.
    ) as job:
        try:
            job.stdout.readline()
            job.stdout.close()
            log = tmp_path / ".jobs/messages.log"
            wait_until(lambda: job.poll() is not None or (log.exists() and "Step 20:" in log.read_text()))
            job.send_signal(signal.SIGHUP)
            assert job.wait(120) == 75
        finally:
            job.kill()
    (saved,) = tmp_path.glob("checkpoints/*/checkpoint.json")
    assert status(StatusSettings(run=tmp_path))[0].step == json.loads(saved.read_text())["step"] >= 20
