"""`gapsum serve`: starts a private Ray and the replicas, and answers requests until a signal comes."""

import contextlib
import dataclasses
import signal
import socket

from cluster.ray_data.session import ray_session, shielded_from_sigterm
from finetune.summarizing.serving.settings import ServeSettings
from finetune.summarizing.summarizer import backend_of
from gapsum.commands.command import Command
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.runtime.machine import usable_cpus
from gapsum.runtime.progress import say
from gapsum.runtime.signals import on_signals


def _serve(settings: ServeSettings) -> None:
    require_extra("fastapi", "serve", "gapsum serve")
    backend = backend_of(settings)
    _listen(settings).close()  # A port that is taken is refused before the model is loaded.
    backend.weight_bytes()  # One download serves all replicas.
    backend.introduce()
    gpus = backend.local_gpus() if ":" not in (settings.device or "") else 0
    replicas = settings.replicas or gpus or 1
    settings = dataclasses.replace(settings, model=backend.model.canonical_name, replicas=replicas)
    # A core is left to Ray and HTTP. One thread that must share its core holds up all others at every product.
    threads = max((usable_cpus() - 1) // replicas, 1)
    with contextlib.ExitStack() as stack:
        with shielded_from_sigterm():
            stack.enter_context(ray_session(None, gpus=gpus))
        from finetune.summarizing.serving.front import http_server
        from finetune.summarizing.serving.replicas import deployed

        server = http_server(settings, stack.enter_context(deployed(settings, threads=threads, gpus=gpus)))
        # uvicorn handles both signals while it runs, and raises them again when it has answered all requests.
        with on_signals(server.handle_exit, signal.SIGINT, signal.SIGTERM), _listen(settings) as listener:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            say(f"Serving at http://{host}:{settings.port}/summarize. Ctrl-C stops it.")
            server.run([listener])


def _listen(settings: ServeSettings) -> socket.socket:
    """Open the HTTP port, which is the only one that --host moves."""
    host, port = settings.host, settings.port
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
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
