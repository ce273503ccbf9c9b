"""A Ray cluster inside an allocation. Each of srun's tasks starts one node of it, and the first is the head."""

import contextlib
import ipaddress
import os
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from cluster.ray_data import session
from cluster.slurm.record import RAY_ADDRESS, SECOND_NODE
from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.machine import usable_cpus, usable_memory
from gapsum.runtime.progress import say

_SECONDS_TO_JOIN = 600
_STORE_BYTES_FOR_A_CPU = 256 << 20
_ENVIRONMENT = {
    # Every node is told its address. With this, Ray does not also look for it by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Where Ray would report that reports are off. No client speaks this scheme.
    "RAY_USAGE_STATS_REPORT_URL": "off:",
}


def task_cpus() -> int:
    return min(int(os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]), usable_cpus())


def _task_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def join_ray(notes: Path, task: int, nodes: int, cleanup: contextlib.ExitStack, with_gpus: bool) -> str:
    """The cluster's address; for the first task, once all have joined. Closing `cleanup` ends this node."""
    os.environ.update(_ENVIRONMENT)
    gpus = _task_gpus() if with_gpus else 0
    if task:
        _wait_until(lambda: RAY_ADDRESS in os.listdir(notes), "Ray's head did not start")
        address = storage.read_bytes(str(notes / RAY_ADDRESS)).decode()
        _start_node(_own_address_towards(address.rpartition(":")[0].strip("[]")), address, gpus, cleanup)
        return address
    head = _start_node(_head_address(), None, gpus, cleanup)
    storage.write_bytes(str(notes / RAY_ADDRESS), head.gcs_address.encode())

    def members() -> list[Any]:
        return list(head.get_gcs_client().get_all_node_info().values())

    _wait_until(lambda: len(members()) >= nodes, f"Not all nodes reached Ray at {head.gcs_address}")
    say(f"Ray has {len(members())} nodes and {sum(node.resources_total['CPU'] for node in members()):.0f} CPUs.")
    return head.gcs_address


def _head_address() -> str:
    address = _own_address_towards(os.environ["MASTER_ADDR"])
    # On many systems a machine's own name stands for a loopback address.
    return _own_address_towards(os.environ[SECOND_NODE]) if ipaddress.ip_address(address).is_loopback else address


def _own_address_towards(host: str) -> str:
    """Connecting a datagram socket chooses the route, and sends nothing."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first.
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise JobFailedError(f"{host} cannot be reached ({error}). Set MASTER_ADDR to the first node.") from error


def _start_node(own_address: str, head: str | None, gpus: int, cleanup: contextlib.ExitStack) -> Any:
    folder = session.temporary_folder()
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(lambda: session.kill(psutil.Process().children(recursive=True), psutil.Process().children()))
    memory = min(usable_memory(), int(os.environ.get("SLURM_MEM_PER_NODE", 0)) << 20 or usable_memory())
    with session.starting_from(folder), session.private_home(folder):
        # `ray start` refuses to join a cluster under the first of the settings above.
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        parameters = RayParams(
            gcs_address=head,
            node_ip_address=own_address,
            num_cpus=task_cpus(),
            num_gpus=gpus,
            object_store_memory=max(min(task_cpus() * _STORE_BYTES_FOR_A_CPU, memory // 4), session.LEAST_STORE_BYTES),
            temp_dir=os.path.join(folder, "r"),
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            # Each server takes a free port itself, as those do that are not named here.
            **dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port"), 0),
            dashboard_agent_listen_port=0,
        )
        try:
            with session.shielded_from_sigterm():
                return Node(parameters, head=head is None, shutdown_at_exit=False, ray_init_cluster=head is None)
        except Exception as error:  # Ray raises plain exceptions of many classes.
            raise JobFailedError(f"Ray could not start on {socket.gethostname()}: {error}") from error


def _wait_until(holds: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_JOIN
    while not holds():
        if time.monotonic() > deadline:
            raise JobFailedError(f"{complaint} in {_SECONDS_TO_JOIN} s. Check MASTER_ADDR and the nodes' firewalls.")
        time.sleep(0.25)
