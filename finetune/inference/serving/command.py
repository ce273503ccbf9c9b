"""`gapsum serve`: starts Ray and the deployments, and waits for a signal."""

import dataclasses
import signal
import socket
import threading

from cluster.ray_data.session import ray_session
from finetune.inference.backends.choice import backend_of
from finetune.inference.serving.settings import ServeSettings
from gapsum.commands.command import Command
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.runtime.machine import usable_cpus
from gapsum.runtime.progress import say
from gapsum.runtime.signals import on_signals


def _serve(settings: ServeSettings) -> None:
    require_extra("fastapi", "serve", "gapsum serve")
    backend = backend_of(settings)
    _require_free(settings.host, settings.port)
    backend.weight_bytes()  # One download serves all replicas.
    backend.introduce()
    gpus = backend.local_gpus() if ":" not in (settings.device or "") else 0
    replicas = settings.replicas or gpus or 1
    settings = dataclasses.replace(settings, model=backend.lasting_name(), replicas=replicas)
    with ray_session(None, gpus=gpus):
        from finetune.inference.serving.deployments import deployed

        # A core is left to Ray and HTTP. One thread that must share its core holds up all others at every product.
        stop, threads = threading.Event(), max((usable_cpus() - 1) // replicas, 1)
        with (
            deployed(settings, threads=threads, gpus=gpus),
            on_signals(lambda *_: stop.set(), signal.SIGINT, signal.SIGTERM),
        ):
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            say(f"Serving at http://{host}:{settings.port}/summarize. Ctrl-C stops it.")
            while not stop.wait(0.2):  # A signal that goes to one of Ray's threads would not end an endless wait.
                pass


def _require_free(host: str, port: int) -> None:
    """Ray Serve would try for minutes."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise GapsumError(f"Cannot listen on {host}, port {port} ({reason}). Give another --port or --host.") from error


COMMAND = Command(
    ServeSettings,
    _serve,
    check=backend_of,
    fetch=ServeSettings._fetch_models,
    kind="model",
)
