"""Starts a private Ray on this machine, which contacts no other address, or connects to a running cluster."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import psutil

from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.machine import usable_cpus
from gapsum.runtime.signals import handling_signals, raise_stopped

_REAL_HOME = "GAPSUM_REAL_HOME"
# Ray puts some 70 characters behind its folder, and a socket's path may have 107.
_MAX_TEMPORARY_ROOT_LENGTH = 20
MIN_STORE_BYTES = 80 << 20
_CONNECT_SECONDS = 10
# Ray speaks HTTP/2, where a server answers the client's preface with a settings frame.
_GRPC_GREETING, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_QUIET = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}


def restore_home() -> None:
    """Give a new worker of a private Ray the user's real HOME, where credentials and caches lie."""
    if _REAL_HOME in os.environ:
        os.environ["HOME"] = os.environ.pop(_REAL_HOME)


@contextlib.contextmanager
def ray_session(address: str | None, *, cpus: int | None = None, gpus: int = 0, store_bytes: int = 0) -> Iterator[int]:
    """Stay connected to Ray for the block, and yield its number of CPUs. The keywords size a private Ray.

    Without an address, a Ray that the calling program has already connected to is used, and left running.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        if address is not None:
            raise GapsumError(f"This program is already connected to a Ray. Leave out the address {address} to use it.")
        yield _cluster_cpus()
        return
    if address is not None:
        _require_listener(address)
    earlier_children = set(psutil.Process().children())
    started: set[psutil.Process] = set()
    folder = create_temporary_folder()
    try:
        with handling_signals(raise_stopped, signal.SIGTERM):
            try:
                with ray_start_environment(folder):
                    if address is None:
                        _start_private_ray(folder, cpus or usable_cpus(), gpus, store_bytes)
                    else:
                        _connect(address)
            except SystemExit:  # Ray's own handler of SIGTERM raises this.
                raise_stopped()
            finally:
                started = set(psutil.Process().children()) - earlier_children
            with handling_signals(raise_stopped, signal.SIGTERM):  # ray.init has replaced the handler.
                yield _cluster_cpus()
    finally:
        with handling_signals(signal.SIG_IGN, signal.SIGINT, signal.SIGTERM):
            _shut_down(started)
            shutil.rmtree(folder, ignore_errors=True)


def create_temporary_folder() -> str:
    """Create a folder for one Ray's files, and return its path. The caller removes it."""
    root = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="gapsum-", dir=root if len(root) <= _MAX_TEMPORARY_ROOT_LENGTH else "/tmp")


@contextlib.contextmanager
def ray_start_environment(folder: str) -> Iterator[None]:
    """Set the working folder and the environment in which the block starts Ray.

    Ray puts the working folder on its workers' sys.path, where a user's tokenizer.py would hide gapsum's package.
    """
    with _environment(_ENVIRONMENT | _python_environment()), contextlib.chdir(folder):
        yield


def private_home(folder: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which HOME is `folder`, with a file that says that Ray runs on no cloud.

    Without that file in its HOME, Ray asks the metadata addresses of three clouds where it runs.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return _environment({"HOME": folder, _REAL_HOME: os.path.expanduser("~")})


@contextlib.contextmanager
def shielded_from_sigterm() -> Iterator[None]:
    """Make the processes that start in the block ignore SIGTERM.

    Slurm and systemd send it to every process of a job, and the command needs Ray until it has stopped.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_private_ray(folder: str, cpus: int, gpus: int, store_bytes: int) -> None:
    """Start a Ray for this process alone, with its files in `folder`."""
    with private_home(folder), _environment(_private_environment()):
        import ray
        from ray._private import ray_constants

        _reload_authentication()
        # Limit Ray to one machine, or it finds its address through a public DNS server. It reads the flag on import.
        clusters_were_enabled = ray_constants.ENABLE_RAY_CLUSTER
        ray_constants.ENABLE_RAY_CLUSTER = False
        max_store_bytes = psutil.virtual_memory().total // 4
        try:
            with _environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}):
                ray.init(
                    address="local",  # This overrules RAY_ADDRESS.
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=max(min(store_bytes, max_store_bytes), MIN_STORE_BYTES),
                    include_dashboard=False,
                    _temp_dir=os.path.join(folder, "r"),  # Ray lets every user write to this folder.
                    **_QUIET,
                )
        except GapsumError:
            raise
        except Exception as error:  # Ray raises plain exceptions of many classes.
            raise JobFailedError(f"Ray could not start on this machine: {error}") from error
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = clusters_were_enabled


def _private_environment() -> dict[str, str | None]:
    """Return the variables that make a Ray private, whatever the user has set for other clusters.

    Ray Serve's variables are unset, since several of them open further ports on all interfaces.
    """
    unset = dict.fromkeys(name for name in os.environ if name.startswith(("RAY_SERVE_", "RAY_ENABLE_K8S_")))
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip() or secrets.token_hex(32)
    return unset | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def _reload_authentication() -> None:
    """Make Ray read its mode and token again. It keeps the first that a process has read, perhaps for another Ray."""
    from ray import _raylet

    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]


def _connect(address: str) -> None:
    """Connect to a running cluster."""
    import ray

    _reload_authentication()
    try:
        ray.init(address=address, **_QUIET)
    except GapsumError:
        raise
    except Exception as error:
        raise _unreachable_error(address, str(error).strip().partition("\n")[0]) from error


def _require_listener(address: str) -> None:
    """Raise if no Ray answers at the address. Ray itself would keep trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme not in ("", "ray") or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise GapsumError(
            f"--ray-address must be HOST:PORT as `ray start --head` prints it, ray://HOST:PORT or auto, not {address}."
        ) from None
    try:
        with socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("0", "false"):
                connection.sendall(_GRPC_GREETING)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != _SETTINGS_FRAME:
                    raise _unreachable_error(address, "something else listens there, perhaps the dashboard")
    except OSError as error:
        raise _unreachable_error(address, error.strerror or str(error)) from error


def _unreachable_error(address: str, reason: str) -> GapsumError:
    return GapsumError(
        f"Cannot connect to Ray at {address} ({reason}). "
        "Check the address and run this on a machine of the cluster, or leave out --ray-address to work locally."
    )


def _cluster_cpus() -> int:
    import ray

    return max(int(ray.cluster_resources().get("CPU", 0)), 1)


def cluster_gpus() -> int:
    """Return the number of GPUs of the connected Ray."""
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def _shut_down(started: set[psutil.Process]) -> None:
    """Disconnect from Ray, and kill the processes that it started together with their descendants.

    Ray forgets its processes if it is interrupted while it starts, and does not wait for its workers.
    """
    processes = set(started)
    for process in started:
        with contextlib.suppress(psutil.Error):
            processes.update(process.children(recursive=True))
    try:
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            sys.modules["ray"].shutdown()
            _reload_authentication()
    finally:
        kill(processes, children=started)


def kill(processes: Iterable[psutil.Process], children: Iterable[psutil.Process]) -> None:
    """Kill the processes, and wait for those that are this process's `children`."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(children, timeout=5)


def _python_environment() -> dict[str, str]:
    """Return the variables that let Ray's processes find the same packages from another folder and HOME."""
    paths = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return {"PYTHONSAFEPATH": "1", "PYTHONUSERBASE": site.getuserbase(), "PYTHONPATH": os.pathsep.join(paths)}


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables for the block. None unsets one."""
    before = {name: os.environ.get(name) for name in values}
    _set_variables(values)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
