"""Sources and workers are defined inside the tests, so that Ray sends their code and need not import this file."""

import http.server
import importlib
import os
import secrets
import signal
import socket
import threading
import time

import psutil
import pytest
from forked import wait_until
from sockets import listeners

from cluster.ray_data.pipeline import ray_pipeline
from cluster.ray_data.session import ray_session
from gapsum.io.remote import retries
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.machine import usable_cpus


def test_cpus_are_those_of_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5}, raising=False)
    assert usable_cpus() == 1


def test_an_address_where_nothing_listens():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(GapsumError, match=f"Cannot connect to Ray at {address}"), ray_session(address):
            pass


def test_an_address_where_a_web_server_listens():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(GapsumError, match="something else listens"), ray_session(f"127.0.0.1:{server.server_port}"):
            pass


@pytest.mark.parametrize("address", ["localhost", "http://127.0.0.1:8265", "127.0.0.1:port", ""])
def test_a_malformed_address(address):
    with pytest.raises(GapsumError, match="must be HOST:PORT"), ray_session(address):
        pass


@pytest.fixture(scope="module")
def run():
    def run(sources, work, workers, **options):
        with ray_pipeline(lambda: work, workers=workers, address=None, batch_bytes=1, **options) as pipeline:
            return list(pipeline(sources))

    with pytest.MonkeyPatch.context() as patch:
        # As in a program that has imported Ray for a cluster without authentication.
        patch.setenv("RAY_AUTH_MODE", "disabled")
        importlib.import_module("ray._raylet").Config.initialize("")
        with ray_session(None, cpus=2):
            patch.undo()
            yield run


def test_a_private_ray_wants_its_token_and_listens_on_loopback_only(run):
    import grpc
    import ray
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    assert run([[1]], str, 1) == ["1"]
    with (
        grpc.insecure_channel(ray.get_runtime_context().gcs_address) as channel,
        pytest.raises(grpc.RpcError) as caught,
    ):
        gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).GetClusterId(gcs_service_pb2.GetClusterIdRequest(), 30)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert {host for host, _ in listeners(os.getpid())} == {"127.0.0.1"}


def test_the_expected_workers_start_before_a_batch_is_read(run, tmp_path):
    def make_worker():
        (tmp_path / str(os.getpid())).touch()
        return int

    class Source:
        def __iter__(self):
            deadline = time.monotonic() + 120
            while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
                time.sleep(0.1)
            yield len(list(tmp_path.iterdir()))

    with ray_pipeline(make_worker, workers=2, address=None, batch_bytes=1, expected_batches=9) as pipeline:
        assert list(pipeline([Source()])) == [2]


def test_one_source_feeds_all_workers_with_bounded_work_in_flight(run, tmp_path):
    class Source:
        def __iter__(self):
            for number in range(40):
                (tmp_path / f"read{number}").touch()
                yield number, len(list(tmp_path.glob("read*"))) - len(list(tmp_path.glob("done*")))

    def work(batch):
        (tmp_path / f"worker{os.getpid()}").touch()
        deadline = time.monotonic() + 120
        while len(list(tmp_path.glob("worker*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.02)
        (tmp_path / f"done{batch[0]}").touch()
        return *batch, os.getpid(), os.environ["HOME"]

    # The third worker never gets a CPU, and must not hold work back.
    numbers, in_flight, workers, homes = zip(*run([Source()], work, workers=3), strict=True)
    assert sorted(numbers) == list(range(40))
    assert max(in_flight) <= 5
    assert len(set(workers)) == 2
    assert set(homes) == {os.path.expanduser("~")}


def test_sources_are_read_side_by_side(run, tmp_path):
    class Source:
        def __iter__(self):
            (tmp_path / str(os.getpid())).touch()
            deadline = time.monotonic() + 120
            while len(os.listdir(tmp_path)) < 2 and time.monotonic() < deadline:
                time.sleep(0.02)
            yield os.getpid()

    assert len(set(run([Source(), Source()], lambda reader: reader, workers=5)) - {os.getpid()}) == 2


def test_a_killed_reader_and_a_killed_worker_lose_nothing(run, tmp_path):
    def die_once(role):
        if not (tmp_path / role).exists():
            (tmp_path / role).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Source:
        def __iter__(self):
            yield from range(4)
            die_once("reader")
            yield from range(4, 8)

    def work(number):
        if number == 2:
            die_once("worker")
        return number

    assert sorted(run([Source(), [8, 9], []], work, workers=1)) == list(range(10))
    assert sorted(os.listdir(tmp_path)) == ["reader", "worker"]


@pytest.mark.cluster
def test_no_more_sources_are_read_at_once_than_their_server_allows(run):
    class Source:
        def __iter__(self):
            yield os.getpid()

    assert len(set(run([Source() for _ in range(20)], int, workers=9, max_readers=1))) == 1


@pytest.mark.cluster
def test_a_frozen_reader_and_a_hung_worker_are_named_and_replaced(run, tmp_path, capsys):
    def stall_once(role, stall):
        if not (tmp_path / role).exists():
            (tmp_path / role).write_text(str(os.getpid()))
            stall()

    class Source:
        def __iter__(self):
            yield from range(2)
            stall_once("reader", lambda: os.kill(os.getpid(), signal.SIGSTOP))
            yield from range(2, 4)

    def work(number):
        stall_once("worker", threading.Event().wait)
        return number

    assert sorted(run([Source()], work, workers=1, stall_minutes=0.03)) == list(range(4))
    warnings = capsys.readouterr().err
    for role in ("reader", "worker"):
        pid = int((tmp_path / role).read_text())
        assert f"The {role} with process {pid} on {socket.gethostname()} (127.0.0.1) has stalled" in warnings
        wait_until(lambda pid=pid: not psutil.pid_exists(pid))


@pytest.mark.cluster
def test_slow_work_and_a_wait_for_a_server_are_no_stall(run, capsys):
    def work(kind):
        end = time.monotonic() + 6
        while kind == "computing" and time.monotonic() < end:
            pass
        retries._sleep(end - time.monotonic())
        return kind

    assert sorted(run([["computing", "waiting"]], work, workers=2, stall_minutes=0.04)) == ["computing", "waiting"]
    assert "stalled" not in capsys.readouterr().err


def test_retries_are_bounded(run, tmp_path):
    def work(_):
        (tmp_path / secrets.token_hex(8)).touch()
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(JobFailedError, match="worker died 4 times"):
        run([[1]], work, workers=1)
    assert len(os.listdir(tmp_path)) == 4


def test_an_input_error_arrives_as_its_message(run):
    def work(_):
        raise GapsumError("a.jsonl, line 3 is bad.")

    with pytest.raises(GapsumError) as caught:
        run([[1, 2, 3]], work, workers=1)
    assert (type(caught.value), str(caught.value)) == (GapsumError, "a.jsonl, line 3 is bad.")
