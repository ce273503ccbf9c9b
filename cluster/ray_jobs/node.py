"""Runs one node's part of a stage. The command runs in processes of its own, where signals reach it.

Those processes are this module, started as `python -m cluster.ray_jobs.node ARGUMENTS`.
"""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.ray_jobs.folder import BEGUN, SAVING_SECONDS, STOP, AttemptFolder, AttemptResult, RayStage
from gapsum.cli import main
from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, StoppedError
from gapsum.training.distributed.launch import LAUNCHER_VARIABLE, LOOPBACK_INTERFACE, exit_when_launcher_dies
from gapsum.training.distributed.processes import RankProcesses

_POLL_SECONDS = 0.25
# A command's standard output is copied into its log if it is no longer than this.
_MAX_LOGGED_OUTPUT_BYTES = 100_000
# These would make the command take itself for a Ray worker, or for a rank of the launcher that started Ray.
_NOT_INHERITED = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RANK", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST")


@dataclass(frozen=True)
class Launch:
    """Holds all that a worker needs to run one attempt at a stage."""

    stage: RayStage
    attempt_folder: AttemptFolder
    working_folder: str
    ray_address: str
    job_environment: Mapping[str, str]


def run_on_node(launch: Launch, node: int = 0, master: tuple[str, int] | None = None) -> AttemptResult:
    """Run the stage's command on this node, and return how it ended.

    For training on several nodes, `master` is the host and port where the ranks meet.
    """
    stage, host = launch.stage, socket.gethostname()
    for folder in (launch.working_folder, os.path.dirname(stage.log_path)):
        if not os.path.isdir(folder):
            return AttemptResult(GapsumError.exit_code, f"{host} lacks {folder}, which all nodes must share")
    launch.attempt_folder.add_mark(BEGUN)
    if node == 0:
        stage.write_to_log(f"Started on {host} and {stage.nodes - 1} more." if master else f"Started on {host}.")

    log_path = stage.log_path if node == 0 else launch.attempt_folder.node_log_path(node)
    # A command without a folder prints its results. They must not be mixed with its progress or an earlier attempt's.
    prints_results = stage.folder is None and node == 0
    output_path = stage.log_path.removesuffix(".log") + ".out"
    with contextlib.ExitStack() as files:
        log = files.enter_context(open(log_path, "ab"))
        output = files.enter_context(open(output_path, "wb")) if prints_results else log
        with RankProcesses() as processes:
            for environment in _process_environments(launch, node, master):
                processes.start(
                    __name__,
                    stage.arguments,
                    environment,
                    cwd=launch.working_folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=log,
                )
            result = _wait_for(processes, launch)
        if prints_results and (output_bytes := storage.size(output_path)):
            if output_bytes <= _MAX_LOGGED_OUTPUT_BYTES:
                log.write(storage.read_bytes(output_path))
                log.flush()
            stage.write_to_log(f"Its standard output is in {output_path}")
    return result


def _process_environments(launch: Launch, node: int, master: tuple[str, int] | None) -> list[dict[str, str]]:
    """Return the environment of each process to start. On a single node, training is one that starts its own ranks."""
    stage = launch.stage
    shared = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    shared |= {LAUNCHER_VARIABLE: str(os.getpid()), "PYTHONUNBUFFERED": "1"}
    if stage.kind == "ray":
        shared["RAY_ADDRESS"] = launch.ray_address
        # This is how a program that a Ray job starts hands the job's variables on to its own actors.
        shared["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": {"env_vars": dict(launch.job_environment)}})
    elif "OMP_NUM_THREADS" not in launch.job_environment:
        cpus_per_rank = int(stage.reserved["CPU"]) // stage.ranks_per_node
        shared["OMP_NUM_THREADS"] = str(max(cpus_per_rank, 1))
    if not stage.reserved.get("GPU"):  # Ray would show it all of the node's GPUs, which belong to other stages.
        shared["CUDA_VISIBLE_DEVICES"] = ""
    if master is None:
        return [shared]

    master_host, master_port = master
    if master_host == "127.0.0.1":
        shared.setdefault("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    shared |= {
        "MASTER_ADDR": master_host,
        "MASTER_PORT": str(master_port),
        "WORLD_SIZE": str(stage.nodes * stage.ranks_per_node),
        "LOCAL_WORLD_SIZE": str(stage.ranks_per_node),
    }
    first_rank = node * stage.ranks_per_node
    return [
        shared | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
        for local_rank in range(stage.ranks_per_node)
    ]


def _wait_for(processes: RankProcesses, launch: Launch) -> AttemptResult:
    """Wait until the processes end. Ask them to save and stop at the time limit, or when the driver says so."""
    time_limit = time.monotonic() + (launch.stage.time_limit_seconds or math.inf)
    asked_to_stop, out_of_time = False, False
    while processes.should_wait():
        if not asked_to_stop:
            out_of_time = time.monotonic() > time_limit
            asked_to_stop = out_of_time or launch.attempt_folder.has_mark(STOP)
            if asked_to_stop:
                processes.send_signal(signal.SIGTERM)
                processes.give_up_in(SAVING_SECONDS)
        time.sleep(_POLL_SECONDS)

    codes = processes.exit_codes()
    if failures := [AttemptResult(code, _describe_exit(code), out_of_time) for code in codes if code]:
        return root_cause(failures)
    if None in codes:
        cause = f"it had not stopped after {SAVING_SECONDS} s, and was killed"
        return AttemptResult(-signal.SIGKILL, cause, out_of_time)
    return AttemptResult(0)


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exit code {code}"
    hint = ", as when memory runs out" if code == -signal.SIGKILL else ""
    return f"a process on {socket.gethostname()} was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def root_cause(failures: Sequence[AttemptResult]) -> AttemptResult:
    """Return the failure that best explains the others, since ranks also fail merely because a peer has gone."""

    def priority(failure: AttemptResult) -> int:
        if failure.exit_code == GapsumError.exit_code:  # Bad input.
            return 3
        if failure.exit_code is None or failure.exit_code < 0:  # A lost or killed process.
            return 2
        return 0 if failure.exit_code == StoppedError.exit_code else 1

    return max(failures, key=priority)


if __name__ == "__main__":
    exit_when_launcher_dies()  # Otherwise the command of a lost worker would keep its folder from the next attempt.
    del os.environ[LAUNCHER_VARIABLE]
    sys.exit(main())
