"""Starts a Ray cluster inside a Slurm allocation. Each of srun's tasks starts one node, and the first is the head."""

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
from cluster.slurm.record import RAY_ADDRESS_FILE, SECOND_NODE_VARIABLE
from gapsum.io import storage
from gapsum.runtime.errors import JobFailedError
from gapsum.runtime.machine import usable_cpus, usable_memory
from gapsum.runtime.progress import say

_JOIN_TIMEOUT_SECONDS = 600
_STORE_BYTES_PER_CPU = 256 << 20
_ENVIRONMENT = {
    # Every node is told its address. With this, Ray does not also look for it by way of a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray would report here that usage reports are off. No client speaks this scheme, so nothing is sent.
    "RAY_USAGE_STATS_REPORT_URL": "off:",
}


def task_cpus() -> int:
    """Return the CPUs that Slurm has given this task, or fewer if the task can use only fewer."""
    given = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"]
    return min(int(given), usable_cpus())


def _task_gpus() -> int:
    import torch

    return torch.cuda.device_count()


def join_ray(attempt_folder: Path, task: int, nodes: int, cleanup: contextlib.ExitStack, with_gpus: bool) -> str:
    """Start this task's Ray node, and return the cluster's address. Closing `cleanup` ends the node.

    The first task returns only once all nodes have joined.
    """
    os.environ.update(_ENVIRONMENT)
    gpus = _task_gpus() if with_gpus else 0
    address_file = str(attempt_folder / RAY_ADDRESS_FILE)
    if task != 0:
        _wait_until(lambda: RAY_ADDRESS_FILE in os.listdir(attempt_folder), "Ray's head did not start")
        address = storage.read_bytes(address_file).decode()
        head_host = address.rpartition(":")[0].strip("[]")
        _start_node(_local_address_towards(head_host), address, gpus, cleanup)
        return address

    head = _start_node(_head_node_address(), None, gpus, cleanup)
    storage.write_bytes(address_file, head.gcs_address.encode())

    def joined_nodes() -> list[Any]:
        return list(head.get_gcs_client().get_all_node_info().values())

    _wait_until(lambda: len(joined_nodes()) >= nodes, f"Not all nodes reached Ray at {head.gcs_address}")
    members = joined_nodes()
    total_cpus = sum(node.resources_total["CPU"] for node in members)
    say(f"Ray has {len(members)} nodes and {total_cpus:.0f} CPUs.")
    return head.gcs_address


def _head_node_address() -> str:
    """Return the address at which the other nodes reach this one, the first."""
    address = _local_address_towards(os.environ["MASTER_ADDR"])
    if ipaddress.ip_address(address).is_loopback:  # On many systems a machine's own name stands for loopback.
        return _local_address_towards(os.environ[SECOND_NODE_VARIABLE])
    return address


def _local_address_towards(host: str) -> str:
    """Return this machine's address on the route to `host`. Connecting a datagram socket finds it and sends nothing."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 sorts first.
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise JobFailedError(f"{host} cannot be reached ({error}). Set MASTER_ADDR to the first node.") from error


def _start_node(node_address: str, head_address: str | None, gpus: int, cleanup: contextlib.ExitStack) -> Any:
    """Start and return a Ray node that joins `head_address`, or else is the head."""
    folder = session.create_temporary_folder()
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_kill_descendants)
    is_head = head_address is None
    with session.ray_start_environment(folder), session.private_home(folder):
        # Ray's internals are used because `ray start` refuses to join under RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0.
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        parameters = RayParams(
            gcs_address=head_address,
            node_ip_address=node_address,
            num_cpus=task_cpus(),
            num_gpus=gpus,
            object_store_memory=_object_store_bytes(),
            temp_dir=os.path.join(folder, "r"),
            include_dashboard=False,
            include_log_monitor=False,
            no_monitor=True,
            # With port 0, each of these servers takes a free port, as those that are not named here do anyway.
            node_manager_port=0,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
        )
        try:
            with session.shielded_from_sigterm():
                return Node(parameters, head=is_head, shutdown_at_exit=False, ray_init_cluster=is_head)
        except Exception as error:  # Ray raises plain exceptions of many classes.
            raise JobFailedError(f"Ray could not start on {socket.gethostname()}: {error}") from error


def _kill_descendants() -> None:
    task = psutil.Process()
    session.kill(task.children(recursive=True), task.children())


def _object_store_bytes() -> int:
    """Return a size for Ray's object store that grows with the CPUs, up to a quarter of the node's memory."""
    memory = usable_memory()
    if given_mib := int(os.environ.get("SLURM_MEM_PER_NODE", 0)):
        memory = min(memory, given_mib << 20)
    return max(min(task_cpus() * _STORE_BYTES_PER_CPU, memory // 4), session.MIN_STORE_BYTES)


def _wait_until(condition: Callable[[], bool], problem: str) -> None:
    """Wait for `condition`. If it does not come true in time, raise an error that begins with `problem`."""
    deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise JobFailedError(f"{problem} in {_JOIN_TIMEOUT_SECONDS} s. Check MASTER_ADDR and the nodes' firewalls.")
        time.sleep(0.25)
