"""Starts a training command's ranks on this machine, or finds that another launcher has. Needs no torch."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from gapsum.runtime.errors import AlreadyReportedError, GapsumError, JobFailedError, StoppedError
from gapsum.runtime.machine import usable_cpus
from gapsum.runtime.signals import handling_stop_signals
from gapsum.training.distributed.processes import RankProcesses

RENDEZVOUS_VARIABLE = "GAPSUM_RENDEZVOUS"
LAUNCHER_VARIABLE = "GAPSUM_LAUNCHER_PID"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class RankInfo:
    """The number of this process and the count of all, in the whole job and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


# In a rank


def rank_from_environment() -> RankInfo | None:
    """Return the rank that torchrun, deepspeed, srun or `start_ranks` gave this process, or None if none did."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return RankInfo(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1),
        )
    # Only srun sets this variable. A batch script has Slurm's other variables too, but is no rank.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1:
        nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
        return RankInfo(
            rank=int(env["SLURM_PROCID"]),
            size=tasks,
            local_rank=int(env["SLURM_LOCALID"]),
            local_size=math.ceil(tasks / nodes),
        )
    return None


def rendezvous() -> str:
    """Return where the ranks meet, as torch's `init_method`. Under srun, set MASTER_ADDR and MASTER_PORT for it."""
    env = os.environ
    if RENDEZVOUS_VARIABLE in env:
        return env[RENDEZVOUS_VARIABLE]
    if "SLURM_STEP_NODELIST" in env:
        if "MASTER_ADDR" not in env:
            hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
            env["MASTER_ADDR"] = hosts.split()[0]
        # Each job step gets a port of its own, below the range from which Linux hands out ports.
        job_step = int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])
        env.setdefault("MASTER_PORT", str(20000 + job_step % 10000))
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise GapsumError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. Set all four, or none.")
    return "env://"


def started_by_gapsum() -> bool:
    """Return whether `start_ranks` started this process. Its caller then prints the results."""
    return LAUNCHER_VARIABLE in os.environ


def exit_when_launcher_dies() -> None:
    """Make this process exit when gapsum's launcher dies. Otherwise it would keep the run's folder and its GPU."""
    launcher_pid = os.environ.get(LAUNCHER_VARIABLE)
    if not launcher_pid:
        return

    def exit_when_orphaned() -> None:
        while os.getppid() == int(launcher_pid):
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=exit_when_orphaned, daemon=True).start()


# In the launcher


def start_ranks(arguments: Sequence[str], count: int) -> None:
    """Run `gapsum ARGUMENTS` as `count` ranks and wait for them. Raise unless all succeed."""
    ranks = RankProcesses()
    with tempfile.TemporaryDirectory(prefix="gapsum-ranks-") as folder, handling_stop_signals(ranks.send_signal), ranks:
        for rank in range(count):
            ranks.start("gapsum", arguments, _rank_environment(rank, count, folder))
        while ranks.should_wait():
            time.sleep(0.05)
        _raise_if_failed(ranks.exit_codes())


def _rank_environment(rank: int, count: int, meeting_folder: str) -> dict[str, str]:
    """Return the environment variables of one rank. The user's own override the first three."""
    return {
        "OMP_NUM_THREADS": str(max(1, usable_cpus() // count)),
        "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        **os.environ,
        RENDEZVOUS_VARIABLE: f"file://{meeting_folder}/store",  # Meeting in a file needs no free port.
        LAUNCHER_VARIABLE: str(os.getpid()),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
    }


def _raise_if_failed(exit_codes: Sequence[int | None]) -> None:
    """Raise if any rank was killed or has failed. A rank that failed has printed the cause, but a killed one cannot."""
    for rank, code in enumerate(exit_codes):
        if code is not None and code < 0:
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            raise JobFailedError(
                f"Rank {rank} was ended by {signal.Signals(-code).name}.{hint} "
                "The same command continues from the last checkpoint."
            )
    highest_code = max((code for code in exit_codes if code), default=0)
    if highest_code:
        outcome = "was stopped" if highest_code == StoppedError.exit_code else "failed"
        raise AlreadyReportedError(f"Training {outcome}; the cause is on standard error.", highest_code)
