"""`gapsum serve` on a real Ray Serve."""

import contextlib
import http.client
import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from commands import GAPSUM
from small_models import TEXTS

from finetune import Summarizer
from gapsum.cli import main


def test_a_port_that_is_taken_is_refused(pegasus, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(pegasus), f"--port={taken.getsockname()[1]}"]) == 2
    assert "Give another --port" in capfd.readouterr().err


@pytest.mark.cluster
def test_it_answers_refuses_sheds_load_and_leaves_nothing(pegasus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(body, path="/summarize", method="POST"):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=200)) as connection:
            connection.request(method, path, body if isinstance(body, bytes | None) else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    (tmp_path / "finetune.py").write_text("raise SystemExit('this is the script of a user')\n")
    command = [*GAPSUM, "serve", pegasus, f"--port={port}", "--max-batch=4", "--max-queue=4", "--max-request-mb=0.1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as server:
        try:
            expected = Summarizer(pegasus)(TEXTS)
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
            listening = [it.laddr for it in psutil.net_connections() if it.laddr.port == port and not it.raddr]
            assert {address.ip for address in listening} == {"127.0.0.1"}
        finally:
            server.terminate()
        assert server.wait(100) == 0 and "Traceback" not in server.stderr.read()
    assert all(it.status() == psutil.STATUS_ZOMBIE for it in psutil.wait_procs(started, 10)[1])
