"""Starts a training command's ranks on this machine, or finds that a launcher has. Needs no torch."""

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

RENDEZVOUS_VARIABLE = "GAPSUM_RENDEZVOUS"
LAUNCHER_VARIABLE = "GAPSUM_LAUNCHER_PID"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class Place:
    """This process among the job's ranks."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def given_place() -> Place | None:
    """The place that torchrun, deepspeed, srun or `start_ranks` gave this process."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local_size = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
        return Place(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_size))
    # Only srun sets this; a batch script has the other variables too, and is no rank.
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        nodes = int(env.get("SLURM_STEP_NUM_NODES", 1))
        return Place(int(env["SLURM_PROCID"]), size, int(env["SLURM_LOCALID"]), -(-size // nodes))
    return None


def rendezvous() -> str:
    """Where the ranks meet, as torch's `init_method`."""
    env = os.environ
    if RENDEZVOUS_VARIABLE in env:
        return env[RENDEZVOUS_VARIABLE]
    if "SLURM_STEP_NODELIST" in env:
        if "MASTER_ADDR" not in env:
            hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
            env["MASTER_ADDR"] = hosts.split()[0]
        # Below the range from which Linux hands out ports.
        env.setdefault("MASTER_PORT", str(20000 + (int(env["SLURM_JOB_ID"]) * 7 + int(env["SLURM_STEP_ID"])) % 10000))
    if "MASTER_ADDR" not in env or "MASTER_PORT" not in env:
        raise GapsumError("RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. Set all four, or none.")
    return "env://"


def start_ranks(arguments: Sequence[str], count: int) -> None:
    """Run `gapsum ARGUMENTS` as `count` ranks, and return when all have succeeded."""
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with tempfile.TemporaryDirectory(prefix="gapsum-ranks-") as folder, handling_stop_signals(forward):
        defaults = {
            "OMP_NUM_THREADS": str(max(1, usable_cpus() // count)),
            "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
            "NCCL_SOCKET_IFNAME": LOOPBACK_INTERFACE,
        }
        # Meeting in a file needs no free port.
        shared = {RENDEZVOUS_VARIABLE: f"file://{folder}/store", LAUNCHER_VARIABLE: str(os.getpid())}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        try:
            for rank in range(count):
                env = defaults | dict(os.environ) | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
                ranks.append(subprocess.Popen([sys.executable, "-P", "-m", "gapsum", *arguments], env=env))
            _wait_for(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()


def _wait_for(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):  # The others may still be printing the cause.
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        time.sleep(0.05)
    for rank, code in enumerate(codes):
        if code is not None and code < 0:
            hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
            raise JobFailedError(
                f"Rank {rank} was ended by {signal.Signals(-code).name}.{hint} "
                "The same command continues from the last checkpoint."
            )
    if failures := [code for code in codes if code]:
        outcome = "was stopped" if max(failures) == StoppedError.exit_code else "failed"
        raise AlreadyReportedError(f"Training {outcome}; the cause is on standard error.", max(failures))


def started_by_gapsum() -> bool:
    """Whether this is a rank of `start_ranks`, whose caller prints the results."""
    return LAUNCHER_VARIABLE in os.environ


def end_with_launcher() -> None:
    """A rank whose launcher was killed would go on holding the run's folder and its GPU."""
    if launcher := os.environ.get(LAUNCHER_VARIABLE):

        def watch() -> None:
            while os.getppid() == int(launcher):
                time.sleep(0.1)
            os._exit(1)

        threading.Thread(target=watch, daemon=True).start()
