"""`gapsum submit ray` without a Ray: its client, its schedule, and one node's processes."""

import dataclasses
import http.server
import json
import os
import shlex
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import yaml
from prose import write_jsonl

from cluster.ray_jobs import node
from cluster.ray_jobs.api import dashboard_address, job_details
from cluster.ray_jobs.executor import RayExecutor
from cluster.ray_jobs.folder import BEGUN, STOP, AttemptFolder, AttemptResult, JobFolder, JobPlan, RayStage
from cluster.ray_jobs.node import Launch, run_on_node
from cluster.ray_jobs.schedule import StageScheduler
from gapsum import GapsumError
from gapsum.cli import main
from gapsum.io.folder import own_folder
from gapsum.runtime.errors import JobFailedError


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.fixture
def closed_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def dashboard():
    """Gives each request the `code` and `body` that the test has set."""
    board = types.SimpleNamespace(code=200, body={}, headers=None)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            board.headers = self.headers
            self.send_response(board.code)
            self.end_headers()
            self.wfile.write(board.body if isinstance(board.body, bytes) else json.dumps(board.body).encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        board.address = f"http://127.0.0.1:{server.server_port}"
        yield board
        server.shutdown()


@pytest.mark.parametrize(
    ("given", "environment", "expected"),
    [
        (None, {}, "http://127.0.0.1:8265"),
        (None, {"RAY_ADDRESS": "auto"}, "http://127.0.0.1:8265"),
        (None, {"RAY_ADDRESS": "head:6379"}, "http://head:8265"),
        (None, {"RAY_ADDRESS": "ray://[::1]:10001"}, "http://[::1]:8265"),
        (None, {"RAY_ADDRESS": "http://a:1", "RAY_API_SERVER_ADDRESS": "https://b/ray/"}, "https://b/ray"),
        ("c:2", {"RAY_ADDRESS": "http://a:1", "RAY_API_SERVER_ADDRESS": "http://b"}, "http://c:2"),
    ],
)
def test_the_address(monkeypatch, given, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert dashboard_address(given) == expected


@pytest.mark.parametrize("given", ["ray://head:10001", "http://", "head:port"])
def test_an_address_that_is_no_dashboard_is_refused(given):
    with pytest.raises(GapsumError, match="--address must be"):
        dashboard_address(given)


def test_the_token_is_found_as_ray_finds_it(dashboard, tmp_path, monkeypatch):
    def sent(header="Authorization"):
        job_details(dashboard.address, "job")
        return dashboard.headers[header]

    assert sent() is None
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text("usual\n")
    assert sent() == "Bearer usual"
    (tmp_path / "token").write_text("named")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", "token")
    assert sent() == "Bearer named"
    monkeypatch.setenv("RAY_AUTH_TOKEN", "given")
    assert sent() == "Bearer given"
    monkeypatch.setenv("RAY_JOB_HEADERS", '{"Authorization": "Basic proxy"}')
    assert (sent(), sent("X-Ray-Authorization")) == ("Basic proxy", "Bearer given")
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    assert sent("X-Ray-Authorization") is None


@pytest.mark.parametrize(
    ("code", "token", "message"),
    [
        (401, "", "wants a token"),
        (401, "x", "RAY_AUTH_MODE=disabled"),
        (500, "", "500: why"),
        (200, "", "not the dash"),
    ],
)
def test_a_refusal_is_explained(dashboard, monkeypatch, code, token, message):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    dashboard.code, dashboard.body = code, b"Traceback\nwhy"
    with pytest.raises(GapsumError, match=message):
        job_details(dashboard.address, "job")


def test_a_dashboard_on_this_machine_is_not_asked_through_a_proxy(dashboard, closed_address, monkeypatch):
    monkeypatch.setenv("http_proxy", closed_address)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    dashboard.body = {"status": "RUNNING"}
    assert job_details(dashboard.address, "job") == dashboard.body


def test_an_unreachable_cluster_is_one_message_and_loads_neither_ray_nor_torch(tmp_path, closed_address):
    write_jsonl(tmp_path / "a.jsonl", [{"document": "One."}])
    program = "import sys, gapsum.cli as c; print(c.main(), {'ray', 'torch'} & sys.modules.keys())"
    arguments = ["submit", "ray", "--address", closed_address, "--", "baseline", "lead", "a.jsonl"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert f"Cannot reach Ray's dashboard at {closed_address} (Connection refused)" in message
    assert result.stdout == "2 set()\n"


def test_a_dry_run_shows_the_stages_and_changes_nothing(tmp_path, closed_address, capsys):
    write_jsonl(tmp_path / "it's a.jsonl", [{"document": "One."}])
    (tmp_path / "r.toml").write_text(
        """format_version = 1
        [[stage]]
        name = "lead"
        command = "baseline lead \\"it's a.jsonl\\""
        [[stage]]
        name = "shard"
        command = "shard {out}/c --tokenizer {out}/t --out {out}/s"
        after = ["lead"]
        [[stage]]
        name = "train"
        command = "pretrain {out}/s --out {out}/p"
        after = ["shard"]
        """
    )
    asked = ["--nodes=2", "--gpus=4", "--cpus=8", "--memory=64G", "--time=2:00:00", "--gpu-type=H100", "--env=A=hush"]
    command = ["--address", closed_address, "--dry-run", "--", "run", "r.toml", "--out=out"]
    assert main(["submit", "ray", *asked, *command]) == 0
    text = capsys.readouterr().out
    lead, shard, train = (shlex.split(line) for line in text.splitlines() if line.startswith("gapsum "))
    assert lead == ["gapsum", "baseline", "lead", "it's a.jsonl"]
    assert {"--workers=16", "--ray-address=auto"} <= set(shard) and "--processes=4" in train
    assert "# lead: 1 node with 8 CPUs, 64 GiB of memory;" in text
    assert "2 nodes with 8 CPUs, 4 GPUs, 64 GiB of memory, GPU type H100; 8 rank(s); at most 2.0 h" in text
    assert "hush" not in text and sorted(os.listdir()) == ["it's a.jsonl", "r.toml"]


def work(name, **more):
    usual = {"arguments": ("pretrain",), "log_path": os.path.abspath(f"{name}.log"), "reserved": {"CPU": 1}}
    return RayStage(name=name, **usual | more)


class Bench:
    """A schedule, and a cluster whose stages begin and end when the test says so."""

    def __init__(self, *stages, at_once=16, max_restarts=3):
        self.folder, self.launched, self.results, self.lacking = JobFolder(os.path.abspath("job")), {}, {}, None
        self.folder.save_plan(JobPlan(working_folder=".", at_once=at_once, max_restarts=max_restarts, stages=stages))
        self.schedule = StageScheduler(self.folder, self.folder.plan(), self)
        self.schedule.advance()

    def launch(self, work, start):
        self.launched[work.name] = start
        return work.name

    def result(self, name):
        return self.results.pop(name, None)

    def withdraw(self, name):
        del self.launched[name]

    def shortage(self, work):
        return self.lacking

    def end(self, name, code, **more):
        del self.launched[name]
        self.results[name] = AttemptResult(code, **more)
        return self.states()

    def states(self):
        self.schedule.advance()
        return self.folder.states()


def test_stages_keep_to_their_order_and_to_the_cap():
    cells = [work(name, after=["first"], family="cells") for name in "abc"]
    last = [work("held", after=["a"]), work("gather", after=[*"abc"], despite_failures=True)]
    bench = Bench(work("first"), *cells, *last, at_once=2)
    seen = [set(bench.launched)]
    for name, code in [("first", 0), ("a", 2), ("c", 0), ("b", 0), ("gather", 0)]:
        states = bench.end(name, code)
        seen.append(set(bench.launched))
    assert seen == [{"first"}, {"a", "b"}, {"b", "c"}, {"b"}, {"gather"}, set()]
    assert states == ["finished", "failed", "finished", "finished", "failed", "finished"]
    assert not bench.schedule.advance()


def test_only_failures_use_up_restarts():
    bench = Bench(work("a", kind="ranks", time_limit_seconds=60), max_restarts=2)
    for code, late in [(75, True), (None, False), (75, False), (-9, False), (75, True)]:
        assert bench.end("a", code, out_of_time=late) == ["waiting"]
    assert bench.end("a", 1) == ["failed"]
    assert Path("a.log").read_text().count("time limit of 60 s), and queued to continue") == 2


def test_what_would_fail_again_is_not_restarted(tmp_path):
    (tmp_path / "config.json").write_text('{"format": "gapsum-run", "format_version": 1, "diverged": true}')
    bench = Bench(work("bad"), work("diverged", kind="ranks", folder=str(tmp_path)), work("slow", time_limit_seconds=1))
    bench.end("bad", 2)
    bench.end("diverged", 1)
    assert bench.end("slow", -15, out_of_time=True) == ["failed"] * 3


def test_a_folder_that_a_lost_start_still_holds_is_tried_again(tmp_path):
    bench = Bench(work("a", folder=str(tmp_path)))
    bench.end("a", None)
    with own_folder(str(tmp_path)):
        assert bench.end("a", 2) == ["waiting"]
    assert bench.end("a", 2) == ["failed"]


def test_a_cancelled_stage_saves_first_and_the_others_go_on():
    bench = Bench(work("running", nodes=2), work("queued"), work("other"), work("later", after=["running"]))
    (start := bench.launched["running"]).add_mark(BEGUN)
    Path(start.node_log_path(1)).write_text("Last words\n")
    bench.folder.ask_to_cancel([0, 1])
    assert bench.states() == ["running", "cancelled", "waiting", "waiting"] and start.has_mark(STOP)
    assert bench.end("running", 75) == ["cancelled", "cancelled", "waiting", "cancelled"]
    assert set(bench.launched) == {"other"} and "Node 1 printed:\nLast words" in Path("running.log").read_text()


def test_a_reason_to_wait_is_logged_once():
    bench = Bench(work("a"))
    bench.lacking = "No GPUs."
    assert bench.states() == bench.states() == ["waiting"]
    assert Path("a.log").read_text().count("No GPUs.") == 1


def test_the_schedule_outlives_a_full_disk(monkeypatch):
    def full(*_):
        raise JobFailedError("There is no room")

    bench = Bench(work("a"), work("b", after=["a"]))
    with monkeypatch.context() as patch:
        patch.setattr(JobFolder, "save_states", full)
        assert bench.end("a", 0) == ["waiting", "waiting"] and "b" in bench.launched
    assert bench.states() == ["finished", "waiting"]


def test_states_when_the_driver_has_gone(dashboard, closed_address):
    folder = JobFolder(os.path.abspath("job"))
    handles = [{"job": "job", "folder": folder.path, "number": number, "log": "none"} for number in (0, 1)]

    def states(status, address=dashboard.address):
        dashboard.code, dashboard.body = 200 if status else 404, {"status": status}
        return RayExecutor.states([handle | {"address": address} for handle in handles])

    assert states("PENDING") == ["waiting"] * 2
    folder.save_states(["finished", "running"])
    with own_folder(folder.path):
        assert states(None, closed_address) == ["finished", "running"]
    assert [states(status)[1] for status in ("FAILED", "STOPPED", None)] == ["failed", "cancelled", "unknown"]
    assert states(None, closed_address) == ["finished", "unknown"]
    assert ["driver has gone" in RayExecutor.log(handle) for handle in handles] == [False, True]


@pytest.fixture
def launch(tmp_path):
    return lambda **more: Launch(work("a", **more), AttemptFolder(str(tmp_path / "start")), str(tmp_path), "", {})


def test_a_command_is_stopped_at_its_time_limit(launch):
    os.mkfifo("silent.jsonl")
    result = run_on_node(launch(arguments=["baseline", "lead", "silent.jsonl"], time_limit_seconds=0.1))
    assert (result.exit_code, result.out_of_time) == (-15, True)


def test_a_node_that_does_not_share_the_folder_says_so(launch):
    result = run_on_node(dataclasses.replace(launch(), working_folder="/no/such/folder"))
    assert result.exit_code == 2 and "must share" in result.cause


def test_each_rank_gets_its_place_and_its_share_of_the_cpus(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    training = launch(kind="ranks", nodes=3, ranks_per_node=2, reserved={"CPU": 8, "GPU": 2})
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
    seen = [[given[name] for name in names] for given in node._process_environments(training, 2, ("head", 1))]
    assert seen == [["4", "0", "6", "2", "4", "2,3"], ["5", "1", "6", "2", "4", "2,3"]]


def test_a_stage_of_the_plan_is_read_as_it_was_saved_and_needs_no_parsing():
    stages = [work("a", arguments=("doctor", "--no-such-flag"), kind="ranks"), work("b", after=("a",), folder="/b")]
    folder = JobFolder(os.path.abspath("job"))
    folder.save_plan(JobPlan(working_folder=".", at_once=1, max_restarts=0, stages=stages))
    assert folder.plan().stages == stages
    assert [stage.is_check for stage in folder.plan().stages] == [True, False]


def test_every_pod_of_the_kuberay_example_shares_the_folder_and_the_token():
    spec = yaml.safe_load((Path(__file__).parents[3] / "examples/kuberay.yaml").read_text())["spec"]
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        (container,) = group["template"]["spec"]["containers"]
        assert "/shared" in [mount["mountPath"] for mount in container["volumeMounts"]]
        assert "RAY_AUTH_TOKEN" in [variable["name"] for variable in container["env"]]
