"""`gapsum shard` as users run it. Every result is compared with that of the same job in one process."""

import contextlib
import gzip
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from commands import GAPSUM, gapsum
from prose import write_corpus
from shards import contents, make_shards, small_tokenizer
from web_server import HUB_LIMITS, c4_files, web_server

from cluster.ray_data.session import ray_session
from pretrain import ShardFolder

TAR_TEXT_MB = 0.01


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A folder with one long gzip file and many tiny ones, a tokenizer, the expected shards, and a user's own code."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "corpus").mkdir()
    (folder / "corpus/a.jsonl.gz").write_bytes(gzip.compress(write_corpus(folder / "long", 4000).read_bytes()))
    for number in range(40):
        write_corpus(folder / f"corpus/b{number}.jsonl", 1, seed=number)
    small_tokenizer(folder / "vocabulary")
    make_shards(folder / "corpus", folder / "vocabulary/tokenizer", folder / "expected", tar_text_mb=TAR_TEXT_MB)
    for name in ("tokenizer", "pretrain", "cluster"):
        (folder / f"{name}.py").write_text("raise SystemExit('this is the script of a user')\n")
    return folder


def arguments(out, *more, corpus="corpus"):
    flags = ["--tokenizer", "vocabulary/tokenizer", "--out", out, "--tar-text-mb", TAR_TEXT_MB, *more]
    return ["shard", corpus, "--language=en", *map(str, flags)]  # Without it, a line says which language is taken.


@contextlib.contextmanager
def running(job, out, *more, env=None):
    """The command, from when it has written a tar."""
    before = len(list(out.glob("*.tar")))
    with subprocess.Popen(
        [*GAPSUM, *arguments(out, *more)],
        cwd=job,
        env=os.environ | (env or {}),
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background jobs ignore it.
    ) as process:
        try:
            deadline = time.monotonic() + 240
            while len(list(out.glob("*.tar"))) == before:
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline
                time.sleep(0.005)
            yield process
        finally:
            process.kill()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_a_local_run_contacts_no_outside_address(job, tmp_path):
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", tmp_path / "trace"]
    if subprocess.run([*strace, "true"], capture_output=True).returncode:
        pytest.skip("strace may not trace here")
    result = subprocess.run(
        [*strace, *GAPSUM, *arguments(tmp_path / "out", "--workers", 1)],
        cwd=job,
        env=os.environ | {"RAY_ADDRESS": "127.0.0.1:1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("Sharding:")] == []
    contacts = re.findall(r'sin6?_port=htons\((\d+)\)[^}]*?"([^"]+)"', (tmp_path / "trace").read_text())
    assert contacts
    assert {host for _, host in contacts} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "53" not in {port for port, _ in contacts}  # A local name server would pass the question on.
    assert contents(tmp_path / "out") == contents(job / "expected")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 75)])
def test_a_signal_leaves_nothing_behind_and_the_job_continues(job, tmp_path, number, code):
    with running(job, tmp_path, "--workers", 1) as process:
        family = psutil.Process(process.pid).children(recursive=True)
        ray_folder = Path(next(member for member in family if member.name() == "raylet").cwd())
        assert list(ray_folder.glob("r/session_*")) and ray_folder.stat().st_mode & 0o077 == 0
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)  # Ctrl-C reaches the whole group.
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == code, errors
    (message,) = (line for line in errors.splitlines() if not line.startswith("Sharding:"))
    assert "same command continues" in message
    assert not any(map(is_alive, family)) and not ray_folder.exists()
    make_shards(job / "corpus", job / "vocabulary/tokenizer", tmp_path, tar_text_mb=TAR_TEXT_MB)
    assert contents(tmp_path) == contents(job / "expected")


@pytest.mark.cluster
def test_a_suspended_job_is_no_stall_but_a_frozen_worker_is(job, tmp_path):
    with running(job, tmp_path, "--workers", 1, "--stall-minutes", 0.04) as process:
        family = [driver := psutil.Process(process.pid), *driver.children(recursive=True)]
        try:
            for member in family:
                member.suspend()
            time.sleep(6)
        finally:
            for member in family:
                member.resume()
        hosts = [member for member in family if " ".join(member.cmdline()).startswith("ray::Host")]
        (worker,) = (host for host in hosts if any("numba" in area.path for area in host.memory_maps()))
        worker.suspend()
        errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors
    (warning,) = (line for line in errors.splitlines() if line.startswith("Warning"))
    assert f"The worker with process {worker.pid} on {socket.gethostname()} (127.0.0.1) has stalled" in warning
    assert not is_alive(worker)
    assert contents(tmp_path) == contents(job / "expected")


@pytest.mark.cluster
def test_many_readers_get_all_of_c4_within_the_limits_of_the_hub(job, tmp_path):
    def body_of(number):
        return gzip.compress(write_corpus(tmp_path / "one", 1, seed=number).read_bytes())

    with web_server() as hub, pytest.MonkeyPatch.context() as patch:
        hub.repositories = c4_files(body_of)
        # Others at the same address have used most of this window.
        hub.used["resolvers"], hub.window_seconds = HUB_LIMITS["resolvers"] - 500, 3
        values = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        values |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        values |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        for name, value in values.items():
            patch.setenv(name, value)
        with ray_session(None, cpus=2):  # All 8 readers start, though only 2 of the workers do.
            address = sys.modules["ray"].get_runtime_context().gcs_address
            gapsum(*arguments(tmp_path / "out", "--workers", 32, "--ray-address", address, corpus="c4"), cwd=job)
    counts = ShardFolder(str(tmp_path / "out")).counts
    assert counts["train"]["documents"] + counts["validation"]["documents"] == 1024
    assert (hub.count(bucket="api"), hub.count(bucket="resolvers", status=302)) == (3, 1025)  # With a first look.
    assert 1 <= hub.count(status=429) <= 8


@pytest.fixture(scope="module")
def cluster():
    """The address of a Ray on loopback, and the environment that lets another process join it."""
    import ray

    environment = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", environment["RAY_AUTH_TOKEN"])
        with ray_session(None, cpus=3):
            yield ray.get_runtime_context().gcs_address, environment


def test_three_workers_on_a_cluster_give_the_same_bytes_though_all_are_killed(job, cluster, tmp_path):
    address, environment = cluster
    with running(job, tmp_path, "--ray-address", address, env=environment) as process:
        for member in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if " ".join(member.cmdline()).startswith("ray::Host"):
                    member.kill()
        errors = process.communicate(timeout=240)[1]
    assert process.returncode == 0, errors
    assert "A worker died" in errors and "A reader died" in errors
    assert contents(tmp_path) == contents(job / "expected")


def test_an_input_error_in_an_actor_is_one_message(job, cluster, tmp_path):
    address, environment = cluster
    write_corpus(tmp_path / "a.jsonl", 5)
    (tmp_path / "b.jsonl.gz").write_bytes((job / "corpus/a.jsonl.gz").read_bytes()[:3000])
    command = arguments(tmp_path / "out", "--ray-address", address, corpus=tmp_path)
    (message,) = gapsum(*command, cwd=job, env=environment, expect=2).stderr.splitlines()
    assert message.startswith("gapsum: ") and "b.jsonl.gz" in message
