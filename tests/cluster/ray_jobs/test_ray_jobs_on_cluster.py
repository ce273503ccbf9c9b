"""`gapsum submit ray` on a real Ray of a head and two nodes. Every result is compared with a local run's."""

import contextlib
import csv
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from prose import documents, write_corpus, write_jsonl
from ray_cluster import ray_cluster
from shards import contents, make_shards
from small_models import rows_in
from sweeps import EASY_GRID, write_easy_data
from tiny import TINY, assert_same_weights, flags, losses

from cluster.jobs.executor import LIVE
from cluster.jobs.status import StatusSettings, status
from cluster.jobs.submission import Submission
from cluster.ray_jobs.api import _request
from finetune import Summarizer
from gapsum.cli import main

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The user's folder, in which Ray is started too."""
    folder = tmp_path_factory.mktemp("it's mine")
    for name in ("tokenizer", "pretrain", "finetune", "cluster"):
        (folder / f"{name}.py").write_text("raise SystemExit('this is the script of a user')\n")
    return folder


@pytest.fixture(scope="module")
def running_ray(work):
    with ray_cluster(work) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def cluster(running_ray, work, monkeypatch):
    monkeypatch.chdir(work)
    for name, value in (running_ray.environment | {"XDG_CONFIG_HOME": str(work)}).items():
        monkeypatch.setenv(name, value)
    while len(running_ray.nodes) < 2:
        running_ray.add_node()
    return running_ray


def submit(*arguments, expect=0):
    assert main(["submit", "ray", *map(str, arguments)]) == expect


def stages(folder):
    return status(StatusSettings(run=folder))


def states(folder):
    return [stage.state for stage in stages(folder)]


@pytest.fixture
def log(capsys):
    def read(folder):
        capsys.readouterr()
        assert main(["logs", str(folder)]) == 0
        return capsys.readouterr().out

    return read


@pytest.fixture
def until(log):
    def wait(folder, condition=lambda: False, *, ended=None):
        """For `condition` while the work goes on, or else for the work to end in the states `ended`."""
        deadline = time.monotonic() + 400
        while not condition():
            if not set(Submission.read(str(folder)).states()) & set(LIVE):
                assert states(folder) == ended, log(folder)
                return
            assert time.monotonic() < deadline, log(folder)
            time.sleep(0.05)

    return wait


def test_two_nodes_pretrain_to_the_local_weights_through_a_kill_and_a_cancel(cluster, work, small_shards, log, until):
    command = ["pretrain", str(small_shards), *flags(steps=60, save_every=5, zero_stage=2, **TINY)]
    job, run = ["--nodes=2", "--", *command, "--out=run"], work / "run"
    submit(*job)
    until(run, lambda: (stages(run)[0].step or 0) > 10)
    assert [len(cluster.processes("cluster.ray_jobs.node", node)) for node in cluster.nodes] == [1, 1]
    (first,) = (rank for rank in cluster.processes("cluster.ray_jobs.node") if rank.environ()["RANK"] == "0")
    assert first.parent().cmdline()[0].startswith("ray::RayTrainWorker")
    first.parent().kill()

    until(run, lambda: "Resuming at step" in log(run))
    held = cluster.processes("cluster.ray_jobs.node")[0]
    held.suspend()  # Or so small a run could end before the request arrives.
    submit(*job, expect=2)  # One job at a time.
    assert main(["cancel", "run"]) == 0
    until(run, lambda: "ShdPnd:\t0000000000000000" not in Path(f"/proc/{held.pid}/status").read_text())
    held.resume()
    until(run, ended=["cancelled"])
    (stopped,) = stages(run)
    assert (stopped.executor, stopped.restarts, stopped.steps) == ("ray", 1, 60)
    assert f"Stopped and saved at step {stopped.step}." in log(run)
    assert not cluster.processes("cluster.ray_jobs.node")

    submit(*job)
    assert main([*command, "--out=local", "--processes=2"]) == 0
    until(run, ended=["finished"])
    text = log(run)
    assert "Ray lost a worker or its node). Restart 1 of 3" in text and f"Resuming at step {stopped.step}:" in text
    assert "2 CPU ranks, ZeRO stage 2" in text and "Traceback" not in text
    assert losses(run) == losses(work / "local")
    assert_same_weights(run, work / "local")


def test_two_nodes_shard_to_the_local_bytes_though_one_is_lost(cluster, work, small_tokenizer, log, until):
    corpus, out = write_corpus(work / "corpus.jsonl", 8000), work / "shards"
    command = ["shard", "corpus.jsonl", *flags(tokenizer=small_tokenizer, out="shards", tar_text_mb=0.01)]
    submit("--nodes=2", "--", *command)
    until(out, lambda: list(out.glob("*.tar")) and all(cluster.processes("ray::Host", n) for n in cluster.nodes))
    assert "--workers=2" in cluster.processes("cluster.ray_jobs.node")[0].cmdline()
    cluster.lose_node(cluster.nodes[0])
    make_shards(corpus, small_tokenizer, work / "expected", tar_text_mb=0.01)
    until(out, ended=["finished"])
    assert "died. Another takes over" in log(out)
    assert {name: data for name, data in contents(out).items() if name[0] != "."} == contents(work / "expected")


READERS = """
import sys, ray
from cluster.ray_data.pipeline import ray_pipeline
class Source:
    def __iter__(self):
        yield ray.get_runtime_context().get_node_id()
with ray_pipeline(lambda: str, workers=20, address=sys.argv[1], batch_bytes=1) as run:
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes()}
    print(*(int(cpus[node]) for node in run([Source() for _ in range(5)])))
"""


def test_readers_keep_off_a_head_without_cpus(cluster):
    (address,) = (word.partition("=")[2] for word in cluster.nodes[0].cmdline() if word.startswith("--gcs-address="))
    environment = os.environ | cluster.environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-P", "-c", READERS, address]
    assert subprocess.check_output(command, env=environment, text=True, timeout=240).split() == ["1"] * 5


def test_a_sweep_runs_on_both_nodes_and_has_the_local_scores(cluster, work, small_shards, until):
    write_easy_data(work / "mail")
    assert main(["pretrain", str(small_shards), *flags(out="start", steps=2, target_tokens=16, **TINY)]) == 0
    sizes = flags(batch_size=4, input_tokens=32, target_tokens=6)
    command = ["sweep", "mail", "--init=start", "--examples=4", "--seeds=0,1", *sizes, *EASY_GRID]
    assert main([*command, "--out=sweep", "--on=ray", "--memory=1G", "--env=WORD=it's here"]) == 0
    until(
        work / "sweep", lambda: all(cluster.processes("cluster.ray_jobs.node finetune", node) for node in cluster.nodes)
    )
    seen = cluster.processes("cluster.ray_jobs.node finetune")[0].environ()
    assert (seen["WORD"], seen["CUDA_VISIBLE_DEVICES"]) == ("it's here", "")
    assert main([*command, "--out=local-sweep"]) == 0
    until(work / "sweep", ended=[*["finished"] * 3, "pruned", "finished", "finished"])
    assert list((work / "sweep").rglob("*.safetensors")) == [work / "sweep/mail/best/model.safetensors"]
    winners = [json.loads((work / name / "mail/best/winner.json").read_text()) for name in ("sweep", "local-sweep")]
    assert winners[0]["cell"] == winners[1]["cell"]

    def scores(name):
        with open(work / name / "results.csv", newline="") as file:
            return {row["run"]: (row["rouge1"], row["rougeL"]) for row in csv.DictReader(file) if row["rouge1"]}

    assert scores("sweep") == scores("local-sweep") and len(scores("sweep")) == 3
    for cell in scores("sweep"):
        assert losses(work / "sweep" / cell) == pytest.approx(losses(work / "local-sweep" / cell), rel=1e-5)


RECIPE = """
format_version = 1
[[stage]]
name = "lead"
command = "baseline lead 'two words.jsonl'"
[[stage]]
name = "bad"
command = "pretrain {out}/nowhere --out {out}/bad"
after = ["lead"]
resources = { gpus = 1 }
[[stage]]
name = "held"
command = "evaluate {out}/nothing"
after = ["bad"]
[[stage]]
name = "huge"
command = "pretrain {out}/nowhere --out {out}/huge"
after = ["lead"]
resources = { nodes = 3, gpus = 1 }
[[stage]]
name = "wide"
command = "baseline lead 'two words.jsonl'"
resources = { cpus = 64 }
"""


def test_a_recipe_with_bad_input_and_requests_that_cannot_be_met(cluster, work, log, until):
    write_jsonl(work / "two words.jsonl", [{"document": "One two. Three four."}])
    (work / "recipe.toml").write_text(RECIPE)
    out = work / "chain"
    submit("--gpu-type=Paper", "--", "run", "recipe.toml", "--out=chain")
    until(out, lambda: states(out) == ["finished", "failed", "failed", "waiting", "waiting"])
    text = log(out)
    assert '"prediction":"One two.' in text and "Restart" not in text and "Traceback" not in text
    assert len(re.findall(r"gapsum: .*nowhere", text)) == 1 and "It waits for bad, which failed" in text
    assert "Waiting for 3 nodes with 1 CPU, 1 GPU, GPU type Paper. The cluster has 2 such" in text
    assert "Waiting for 1 node with 64 CPUs. The cluster has 0 such" in text

    assert main(["cancel", "chain/huge"]) == 0
    until(out, lambda: states(out)[3:] == ["cancelled", "waiting"] and not cluster.processes("ray::TrainController"))
    (driver,) = cluster.processes("cluster.ray_jobs.driver " + str(out))
    _request(cluster.address, f"/api/jobs/{Submission.read(str(out)).entries[0].handle['job']}/stop", {})
    until(out, ended=["finished", "failed", "failed", "cancelled", "cancelled"])
    with contextlib.suppress(psutil.NoSuchProcess):
        driver.wait(60)


def test_a_wrong_token_or_python_is_one_message(work, monkeypatch, capsys):
    command = ["--", "baseline", "lead", write_jsonl(work / "one.jsonl", [{"document": "One two."}])]
    submit("--python=/no/python", *command, expect=1)
    assert re.search(
        r"could not start on the cluster: .*\nEvery node needs gapsum in /no/python", capsys.readouterr().err
    )
    monkeypatch.setenv("RAY_AUTH_TOKEN", "another")
    submit(*command, expect=2)
    assert "refuses this token" in capsys.readouterr().err


def test_the_doctor_examines_two_nodes_and_its_answer_is_not_retried(capsys, log, until):
    def examined(*options):
        submit("--nodes=2", "--", "doctor", "--steps=1", "--json", *options)
        folder = Path(capsys.readouterr().out.strip())
        until(folder, lambda: not set(states(folder)) & set(LIVE))
        (printed,) = folder.glob(".jobs/ray/*.out")
        report = json.loads(printed.read_text())
        assert states(folder) == ["finished" if report["ready"] else "failed"]
        assert log(folder).count("Started on") == log(folder).count('"ready"') == 1
        return report

    report = examined()
    # Whether two ranks have a CPU each, and keep pace, depends on this machine and its load.
    assert {problem["check"] for problem in report["problems"]} <= {"cpus", "speed"}
    assert report["bus_bytes_per_second"] > 0 and [bool(rank["speed"]) for rank in report["ranks"]] == [True, True]
    assert ("folder", [0, 1]) in [(it["check"], it["ranks"]) for it in examined("--folder=/proc")["problems"]]


def test_each_gpu_of_two_nodes_summarizes_into_one_file(cluster, work, pegasus, until):
    texts, out = [*documents(9)] * 15, work / "summaries.jsonl"
    command = ["summarize", pegasus, write_jsonl(work / "texts.jsonl", ({"text": it} for it in texts)), f"--out={out}"]
    submit("--nodes=2", "--gpus=1", "--", *command)
    until(f"{out}.job", lambda: all(cluster.processes("ray::Host", node) for node in cluster.nodes))
    until(f"{out}.job", ended=["finished"])
    assert [row["prediction"] for row in rows_in(out)] == Summarizer(pegasus)(texts[:9]) * 15
