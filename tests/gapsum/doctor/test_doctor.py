"""`gapsum doctor`, on real ranks where it can be. GPUs and drivers are described to it, or are a script."""

import dataclasses
import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from commands import gapsum

from cluster import PlanSettings, plan
from gapsum.cli import main
from gapsum.doctor.diagnosis import diagnose_bandwidth, diagnose_machines, diagnose_speeds
from gapsum.doctor.machine import Machine, inspect_machine
from gapsum.doctor.report import RankSpeed

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
HEALTHY = Machine(
    host="a",
    torch="2.13.0",
    cuda="13.0",
    driver="580.65.06",
    expects_gpu=True,
    gpu="NVIDIA H100",
    gpu_id="0",
    gpu_memory_bytes=80 << 30,
    cpu_ids=list(range(8)),
    cpus=8,
    memory_bytes=1 << 38,
)
BROKEN = dataclasses.replace(HEALTHY, gpu=None, gpu_id=None, gpu_error="No kernel image")
# Rank 1 is ten times slower, and nothing is trained.
RANK = """
import dataclasses, os, sys
from gapsum.cli import main
from gapsum.doctor import examination
from gapsum.doctor import probes
from gapsum.training.tuning.benchmark import StepBenchmark
rank, seen = int(os.environ["RANK"]), examination.inspect_machine(0)
examination.benchmark_step = lambda *_, **__: StepBenchmark({}, 1000, 1e3 / 10**rank, 1e9 / 10**rank, 1e10, 1)
examination.inspect_machine = lambda _: dataclasses.replace(seen, host=f"host{rank}")
probes._FILE_VISIBILITY_SECONDS = 0.1
exec(sys.argv[1])
sys.exit(main(["doctor", *sys.argv[2:]]))
"""


def problems(*machines):
    return diagnose_machines(machines, None, "/").problems


def launched(folders, *flags, first="", size=None):
    """A rank in each working folder, started as torchrun would. None may be ready. Returns what the first prints."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        env = os.environ | NO_GPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    env |= {"WORLD_SIZE": str(size or len(folders)), "GLOO_SOCKET_IFNAME": "lo"}
    command, pipes = [sys.executable, "-P", "-c", RANK, first, *flags], dict.fromkeys(("stdout", "stderr"), -1)
    ranks = [
        subprocess.Popen(command, cwd=folder, env=env | {"RANK": str(rank)}, text=True, **pipes)
        for rank, folder in enumerate(folders)
    ]
    try:
        printed, said = zip(*(rank.communicate(timeout=200) for rank in ranks), strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1] * len(ranks) and "Traceback" not in "".join(said), said
    assert not any(printed[1:])
    return printed[0]


def test_two_ranks_are_measured_and_the_plan_takes_their_report(tmp_path):
    (folder := tmp_path / "shared").mkdir()
    command = [sys.executable, "-P", "-m", "gapsum", "doctor", "--processes=2", "--steps=1", "--json", "--out=../it"]
    result = subprocess.run(command, cwd=folder, env=os.environ | NO_GPU, capture_output=True, text=True, timeout=300)
    report = json.loads(result.stdout)
    # Whether two ranks have a CPU each, and keep pace, depends on this machine and its load.
    assert {problem["check"] for problem in report["problems"]} <= {"cpus", "speed"}
    assert result.returncode == (not report["ready"]) == bool(report["problems"]), result.stderr
    assert report == json.loads((tmp_path / "it").read_text())
    assert (report["preset"], report["folder"], report["folder_is_shared"]) == ("tiny", str(folder), True)
    assert report["bus_bytes_per_second"] > 0
    assert [rank["rank"] for rank in report["ranks"] if rank["speed"]["share_of_peak"] > 0] == [0, 1]
    assert not os.listdir(folder)
    command = ("pretrain", "missing", "--out=o", "--preset=tiny", "--batch-size=1200")
    (row,) = plan(PlanSettings(command=command, doctor=str(tmp_path / "it")))["stages"]
    slowest = min(rank["speed"]["flops_per_second"] for rank in report["ranks"])
    assert row["flops"] / (row["hours"] * 3600) == pytest.approx(slowest, rel=0.1)


def test_one_rank_needs_no_more_than_torch_and_transformers(tmp_path):
    absent = "ray deepspeed webdataset numba sentencex sentencepiece rouge_score pyarrow orjson psutil tensorboard"
    absent += " scipy matplotlib xopen zstandard openpyxl webencodings"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); from gapsum.cli import main\n"
    command = [sys.executable, "-P", "-c", script + "sys.exit(main(['doctor', '--steps=1']))"]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | NO_GPU, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, ["Ready."]), result.stdout + result.stderr


def test_a_folder_that_is_not_shared_and_a_slow_rank_are_named(tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
    text = launched(folders)
    assert "Problem of ranks 0-1 on host0, host1: The folder there lacks files" in text
    assert "Problem of rank 1 on host1: This rank runs at 10% of the median speed" in text
    assert text.count("Problem") == text.count("Remedy") == 2
    assert not [*tmp_path.glob("*/*")]


def test_a_rank_with_an_old_driver_is_reported_by_the_first(tmp_path):
    old = "seen = dataclasses.replace(seen, expects_gpu=True, cuda='13.0', driver='535.1', gpu=None if rank else 'H')"
    (problem,) = (
        it for it in json.loads(launched([tmp_path] * 2, "--json", first=old))["problems"] if "535" in str(it)
    )
    assert (problem["check"], problem["ranks"]) == ("gpu", [1])


def test_a_rank_that_never_comes_is_not_waited_for(tmp_path):
    text = launched([tmp_path], first="examination._NETWORK_TIMEOUT_SECONDS = 0.5", size=2)
    assert "The rendezvous of the 2 ranks has not ended" in text


@pytest.mark.parametrize(
    ("changes", "message", "remedy"),
    [
        ({"driver": "570.1"}, "needs driver 580. This one is 570.1", "580 or newer, or install a cu12 build"),
        ({"driver": "470.1"}, "needs driver 580", "Update the driver to 580 or newer."),
        ({"driver": "570.1", "cuda": "12.8"}, "cannot use the GPUs: No kernel image", "must be 525 or newer"),
        ({"driver": None}, "cannot use the GPUs", "must be 580 or newer"),
        ({"cuda": None}, "a build without CUDA", "install a cu12 or cu13 build"),
        ({"cuda": None, "driver": "550.1"}, "a build without CUDA", "install a cu12 build"),
        ({"expects_gpu": False}, "no GPU, and other ranks have", "GPUs on every node"),
    ],
)
def test_each_reason_for_having_no_gpu_has_its_remedy(changes, message, remedy):
    (problem,) = problems(HEALTHY, dataclasses.replace(BROKEN, host="b", **changes))
    assert (problem.ranks, message in problem.message, remedy in problem.remedy) == ([1], True, True), problem


def test_a_gpu_that_works_is_not_faulted_for_its_driver_but_for_being_shared():
    assert not problems(dataclasses.replace(HEALTHY, driver="535.1"), dataclasses.replace(HEALTHY, gpu_id="1"))
    assert [(problem.check, problem.ranks) for problem in problems(HEALTHY, HEALTHY)] == [("gpu", [0, 1])]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_the_driver_is_asked_about_gpus_that_torch_does_not_see(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 550.54.15; echo 550.54.15\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["doctor", "--processes=1"]) == 1
    text = capsys.readouterr().out
    assert "driver 550.54.15" in text and "cu12" in text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not inspect_machine(0).expects_gpu


def test_cpus_and_memory_are_divided_among_a_hosts_ranks():
    unbound = [dataclasses.replace(HEALTHY, gpu_id=str(n), cpus=3, memory_bytes=12 * 10**9) for n in range(2)]
    bound = [dataclasses.replace(HEALTHY, host="b", gpu_id=str(n), cpus=2, cpu_ids=[n, n + 2]) for n in range(2)]
    report = diagnose_machines(unbound + bound, None, "/")
    assert [rank.cpus for rank in report.ranks] == [1.5, 1.5, 2, 2]
    assert [(problem.check, problem.ranks) for problem in report.problems] == [("cpus", [0, 1]), ("memory", [0, 1])]


def test_a_slow_gpu_a_dropped_path_and_a_slow_network_are_problems():
    report = diagnose_machines([dataclasses.replace(HEALTHY, host=f"node{n}") for n in range(4)], None, "/")
    for rank, rate, why in zip(report.ranks, (100, 97, 80, 101), (None, "differs", None, None), strict=True):
        rank.speed = RankSpeed({"cuda-graphs": why, "flash-attention-3": "fails"}, 1, rate, 1, 1, 1, 1)
    diagnose_speeds(report)
    for report.bus_bytes_per_second in (3e11, 1e9):
        diagnose_bandwidth(report)
    assert [(it.check, it.ranks) for it in report.problems] == [("fast paths", [1]), ("speed", [2]), ("all-reduce", [])]
    assert "takes 3.4 s" in report.problems[-1].message  # 2 * 3/4 * 2.27 GB


@pytest.mark.parametrize("flag", ["--folder=missing", "--out=."])
def test_bad_input_is_refused_here_and_before_it_is_queued(tmp_path, flag):
    for before in ((), ("submit", "slurm", "--dry-run", "--")):
        assert flag.replace("=", " ") in gapsum(*before, "doctor", flag, cwd=tmp_path, expect=2).stderr
