"""`gapsum serve` on a real Ray Serve."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from commands import GAPSUM
from forked import wait_until
from small_models import TEXTS
from sockets import listeners

from finetune import SummarizeSettings, summarize
from gapsum.cli import main

# On loopback too, but not the address of the other listeners.
HOST = "127.0.0.2"


def test_a_port_that_is_taken_is_refused(pegasus, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(pegasus), f"--port={taken.getsockname()[1]}"]) == 2
    assert "Give another --port" in capfd.readouterr().err


@pytest.mark.cluster
def test_it_answers_refuses_sheds_load_and_leaves_nothing(pegasus, tmp_path):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]

    def ask(body, path="/summarize", method="POST"):
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=200)) as connection:
            connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    def replicas():
        processes = psutil.Process(server.pid).children(recursive=True)
        return [process for process in processes if "ServeReplica" in process.name() and process.status() != "zombie"]

    (tmp_path / "finetune.py").write_text("raise SystemExit('this is the script of a user')\n")
    command = [*GAPSUM, "serve", pegasus, f"--port={port}", "--max-batch=4", "--max-queue=4", "--max-request-mb=0.1"]
    environment = os.environ | {"RAY_AUTH_MODE": "disabled", "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1"}
    options = {"cwd": tmp_path, "env": environment, "start_new_session": True}
    with subprocess.Popen([*command, f"--host={HOST}"], stderr=subprocess.PIPE, text=True, **options) as server:
        try:
            rows = list(summarize(SummarizeSettings(model=pegasus, file=[{"document": text} for text in TEXTS])))
            expected = [row["prediction"] for row in rows]
            reply = {"summaries": expected} | {
                key: [row[key] for row in rows] for key in ("share_read", "hit_length_limit")
            }
            assert any("Serving at" in line for line in server.stderr)
            started = psutil.Process(server.pid).children(recursive=True)
            assert ask(None, "/health", "GET") == (200, {"status": "ok"})
            with ThreadPoolExecutor(3) as clients:
                answers = clients.map(ask, ({"documents": TEXTS[n : n + 3]} for n in (0, 3, 6)))
                assert [summary for _, answer in answers for summary in answer["summaries"]] == expected
            for request, status, cause in (
                ((b"{",), 400, "not JSON"),
                (({"documents": "text"},), 400, "no list"),
                (({"documents": ["a", None]},), 400, "documents[1]"),
                (({"documents": [], "beams": 2},), 400, "'beams'"),
                (({"documents": ["a"] * 65},), 413, "--max-documents"),
                (({"documents": ["a" * 200_000]},), 413, "--max-request-mb"),
                ((None, "/summarize", "GET"), 405, "POST"),
                ((None, "/", "GET"), 404, "/summarize"),
            ):
                code, answer = ask(*request)
                assert code == status and cause in answer["error"]
            with ThreadPoolExecutor(40) as clients:
                answers = list(clients.map(ask, [{"documents": TEXTS * 7}] * 40))
            assert {code for code, _ in answers} == {200, 503}
            assert all(answer["summaries"] == expected * 7 for code, answer in answers if code == 200)

            listening = listeners(server.pid)
            assert len(listening) > 5 and {address for address in listening if address[0] != "127.0.0.1"} == {
                (HOST, port)
            }
            (replica,) = replicas()
            assert replica.environ()["RAY_AUTH_MODE"] == "token" and len(replica.environ()["RAY_AUTH_TOKEN"]) == 64

            with ThreadPoolExecutor(1) as client:
                replica.suspend()
                under_way = client.submit(ask, {"documents": TEXTS})
                time.sleep(0.5)
                replica.kill()
                for code, answer in (under_way.result(), ask({"documents": TEXTS}), ask(None, "/health", "GET")):
                    assert code == 503 and "replica" in answer["error"]
                wait_until(lambda: ask(None, "/health", "GET") == (200, {"status": "ok"}))
                assert ask({"documents": TEXTS}) == (200, reply)
                assert {host for host, _ in listeners(server.pid)} == {"127.0.0.1", HOST}
                started += psutil.Process(server.pid).children(recursive=True)

                (replica,) = replicas()
                replica.suspend()
                under_way = client.submit(ask, {"documents": TEXTS})
                time.sleep(0.5)
                os.killpg(server.pid, signal.SIGTERM)  # As systemd and Slurm do.
                wait_until(lambda: (HOST, port) not in listeners(server.pid))
                time.sleep(3)
                replica.resume()
                assert under_way.result() == (200, reply)
                server.wait(100)
        finally:
            server.terminate()
        assert server.wait(100) == 0 and "Traceback" not in server.stderr.read()
    assert all(it.status() == psutil.STATUS_ZOMBIE for it in psutil.wait_procs(started, 10)[1])
