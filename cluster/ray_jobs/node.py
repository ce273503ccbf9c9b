"""One node's part of a stage. The command runs in processes of its own, where signals reach it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.ray_jobs.folder import BEGUN, SAVING_SECONDS, STOP, Ending, Start, Work
from gapsum.cli import main
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.training.distributed.launch import LAUNCHER_VARIABLE, LOOPBACK_INTERFACE, end_with_launcher

# For the other ranks to print the cause, once one has failed.
REPORTING_SECONDS = 5.0
_POLL_SECONDS = 0.25
_LONGEST_LOGGED_RESULT = 100_000
# These would make the command take itself for a Ray worker, or for a rank of the launcher that started Ray.
_NOT_INHERITED = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")


@dataclass(frozen=True)
class Launch:
    work: Work
    start: Start
    working_folder: str
    ray_address: str
    environment: Mapping[str, str]


def run_on_node(launch: Launch, node: int = 0, master: tuple[str, int] | None = None) -> Ending:
    """`master` is where the ranks of several nodes meet."""
    work, processes = launch.work, []
    for folder in (launch.working_folder, os.path.dirname(work.log)):
        if not os.path.isdir(folder):
            return Ending(GapsumError.exit_code, f"{socket.gethostname()} lacks {folder}, which all nodes must share")
    launch.start.mark(BEGUN)
    # Such a command's results are what it prints, and must not be mixed with its progress or an earlier start's.
    result = None if work.folder or node else work.log.removesuffix(".log") + ".out"
    if node == 0:
        work.note(f"Started on {socket.gethostname()}{f' and {work.nodes - 1} more' * bool(master)}.")
    with contextlib.ExitStack() as files:
        log = files.enter_context(open(launch.start.log_of(node) if node else work.log, "ab"))
        output = files.enter_context(open(result, "wb")) if result else log
        try:
            for environment in _environments(launch, node, master):
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, *work.arguments],
                        cwd=launch.working_folder,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=log,
                    )
                )
            ending = _watch(processes, launch)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        if result and (size := storage.size(result)):
            log.write(storage.read_bytes(result) if size <= _LONGEST_LOGGED_RESULT else b"")
            log.flush()
            work.note(f"Its standard output is in {result}")
    return ending


def _environments(launch: Launch, node: int, master: tuple[str, int] | None) -> list[dict[str, str]]:
    """One for each process. On a single node, training starts its ranks itself."""
    work = launch.work
    shared = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    shared |= {LAUNCHER_VARIABLE: str(os.getpid()), "PYTHONUNBUFFERED": "1"}
    if work.kind == "ray":  # How a program that a job starts hands the job's variables to its own actors.
        job = json.dumps({"runtime_env": {"env_vars": dict(launch.environment)}})
        shared |= {"RAY_ADDRESS": launch.ray_address, "RAY_JOB_CONFIG_JSON_ENV_VAR": job}
    elif "OMP_NUM_THREADS" not in launch.environment:
        shared["OMP_NUM_THREADS"] = str(max(int(work.resources["CPU"]) // work.ranks, 1))
    if not work.resources.get("GPU"):  # Ray would show it all of the node's, which are other stages'.
        shared["CUDA_VISIBLE_DEVICES"] = ""
    if master is None:
        return [shared]
    if master[0] == "127.0.0.1":
        shared.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    shared |= {"MASTER_ADDR": master[0], "MASTER_PORT": str(master[1])}
    shared |= {"WORLD_SIZE": str(work.nodes * work.ranks), "LOCAL_WORLD_SIZE": str(work.ranks)}
    return [shared | {"RANK": str(node * work.ranks + rank), "LOCAL_RANK": str(rank)} for rank in range(work.ranks)]


def _watch(processes: Sequence[subprocess.Popen[bytes]], launch: Launch) -> Ending:
    limit = time.monotonic() + (launch.work.seconds or float("inf"))
    give_up, asked, out_of_time = float("inf"), False, False
    while None in (codes := [process.poll() for process in processes]) and (now := time.monotonic()) < give_up:
        if not asked and ((out_of_time := now > limit) or launch.start.has(STOP)):
            asked, give_up = True, min(give_up, now + SAVING_SECONDS)
            for process in processes:
                process.terminate()
        if any(codes):
            give_up = min(give_up, now + REPORTING_SECONDS)
        time.sleep(_POLL_SECONDS)
    endings = [Ending(code, _cause(code), out_of_time) for code in codes if code]
    if not endings and None in codes:
        return Ending(-signal.SIGKILL, f"it had not stopped after {SAVING_SECONDS} s, and was killed", out_of_time)
    return worst(endings) if endings else Ending(0)


def _cause(code: int) -> str:
    if code > 0:
        return f"exit code {code}"
    hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
    return f"a process on {socket.gethostname()} was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def worst(endings: Sequence[Ending]) -> Ending:
    """The one that explains the others: ranks fail when a peer has gone."""

    def weight(ending: Ending) -> tuple[bool, ...]:
        code = ending.code
        return code == GapsumError.exit_code, code is None or code < 0, code != StoppedError.exit_code

    return max(endings, key=weight)


if __name__ == "__main__":
    end_with_launcher()  # Or the command of a lost worker would keep its folder from its successor.
    del os.environ[LAUNCHER_VARIABLE]
    sys.exit(main())
