"""The restart policy of all executors."""

import contextlib
import json

import pytest

from cluster.jobs.restarts import FailedAttempt, RestartCounts, decide_restart, saved_work
from cluster.jobs.stage import Stage
from gapsum.io.folder import own_folder

TIME, PREEMPTION = "time limit", "preemption"


@pytest.mark.parametrize(
    ("facts", "code", "stopped_by", "before", "state", "after", "words"),
    [
        ("", 1, None, (0, 0), "waiting", (1, 0), "Restart 1 of 2"),
        ("", None, None, (1, 1), "waiting", (2, 1), "Restart 2 of 2"),
        ("", -9, None, (2, 0), "failed", (3, 0), "no restart left"),
        ("saved", 1, None, (0, 2), "waiting", (1, 0), "Restart 1"),
        ("", 75, PREEMPTION, (2, 2), "waiting", (2, 2), "queued to continue"),
        ("plain", 75, PREEMPTION, (0, 0), "waiting", (0, 0), "queued to continue"),
        ("", 75, TIME, (2, 0), "waiting", (2, 1), "queued to continue"),
        ("", -9, TIME, (2, 0), "waiting", (2, 1), "queued to continue"),
        ("", 75, TIME, (0, 2), "failed", (0, 3), "3 starts saved nothing new"),
        ("saved", 75, TIME, (0, 2), "waiting", (0, 0), "queued to continue"),
        ("plain", 75, TIME, (0, 0), "failed", (0, 0), "cannot continue"),
        ("plain", 75, "signal", (0, 0), "waiting", (0, 1), "queued to continue"),
        ("", 2, None, (0, 0), "failed", (0, 0), "the same way"),
        ("", 2, TIME, (0, 0), "failed", (0, 0), "the same way"),
        ("owned", 2, None, (0, 0), "failed", (0, 0), "the same way"),
        ("again", 2, None, (1, 0), "failed", (1, 0), "the same way"),
        ("owned again", 2, None, (1, 0), "waiting", (2, 0), "Restart 2"),
        ("diverged", 1, None, (0, 0), "failed", (0, 0), "the same way"),
        ("diverged", 75, TIME, (0, 0), "failed", (0, 0), "the same way"),
        ("check", 1, None, (0, 0), "failed", (0, 0), "the same way"),
        ("check", None, None, (0, 0), "waiting", (1, 0), "Restart 1"),
    ],
)
def test_what_follows_a_failed_attempt(tmp_path, facts, code, stopped_by, before, state, after, words):
    folder, counts = str(tmp_path), RestartCounts(*before)
    arguments = ["tokenizer", "train", "text"] if "plain" in facts else ["pretrain", "shards"]
    stage = Stage("a", (*arguments, f"--out={folder}"), despite_failures="check" in facts)
    attempt = FailedAttempt(
        exit_code=code,
        cause="why",
        stopped_by=stopped_by,
        is_first_attempt="again" not in facts,
        saved_before=saved_work(stage),
    )
    if "saved" in facts:
        (tmp_path / "checkpoints/step-1").mkdir(parents=True)
        (tmp_path / "checkpoints/step-1/checkpoint.json").touch()
    if "diverged" in facts:
        (tmp_path / "config.json").write_text(
            json.dumps({"format": "gapsum-run", "format_version": 1, "diverged": True})
        )
    with own_folder(folder) if "owned" in facts else contextlib.nullcontext():
        decided, message = decide_restart(stage, attempt, counts, max_restarts=2)
    assert (decided, counts) == (state, RestartCounts(*after)) and words in message


def test_the_doctor_and_a_sweeps_gathering_are_checks():
    assert Stage.of(["gapsum", "doctor"]).is_check and Stage("gather", ("sweep",), despite_failures=True).is_check
    assert not Stage.of(["sweep"]).is_check


@pytest.mark.parametrize(
    ("command", "first_record", "saved_file", "unfinished_file"),
    [
        ("shard text --tokenizer t --out o", "o/job/job.json", "o/train-00000-00000.tar", "o/a.tar.0123abcd.partial"),
        ("corpus text --out o", "o/.job.json", "o/.unfinished-corpus/part-0.json", "o/.unfinished-corpus/refused"),
        (
            "pretrain shards --out o",
            "o/metrics.jsonl",
            "o/checkpoints/step-1/checkpoint.json",
            "o/checkpoints/step-2/a",
        ),
        ("finetune pairs.csv --out o", "o/metrics.jsonl", "o/.latest_part.json", "o/checkpoints/step-2/a"),
        ("summarize model text --out o.jsonl", "o.jsonl.job/rejected.jsonl", "o.jsonl.job/file-job.json", "o.jsonl"),
    ],
)
def test_each_command_says_when_it_has_saved_more(
    tmp_path, monkeypatch, command, first_record, saved_file, unfinished_file
):
    def write(name):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")

    monkeypatch.chdir(tmp_path)
    stage = Stage.of(command.split())
    before = saved_work(stage)
    write(first_record)
    write(unfinished_file)
    assert saved_work(stage) == before
    write(saved_file)
    assert saved_work(stage) != before
