"""Runs `gapsum serve`: starts a private Ray and the replicas, and answers requests until a signal comes."""

import contextlib
import dataclasses
import signal
import socket

from cluster.ray_data.session import ray_session, shielded_from_sigterm
from finetune.summarizing.serving.settings import ServeSettings
from finetune.summarizing.summarizer import backend_for_checks, create_backend
from gapsum.commands.command import Command
from gapsum.io.models.model_source import saved_model_folder
from gapsum.runtime.errors import GapsumError, require_extra
from gapsum.runtime.machine import usable_cpus
from gapsum.runtime.progress import say
from gapsum.runtime.signals import handling_signals


def _serve(settings: ServeSettings) -> None:
    """Load the model in each replica, and answer HTTP requests until SIGTERM or Ctrl-C."""
    require_extra("fastapi", "serve", "gapsum serve")
    backend = create_backend(settings)
    _listen(settings).close()  # A port that is taken is refused before the model is loaded.
    backend.weight_bytes()  # This downloads the weights once, for all replicas.
    backend.print_settings()

    # With a device such as cuda:1, Ray is given no GPUs to assign, and every replica uses that one.
    names_one_gpu = settings.device is not None and ":" in settings.device
    gpus = 0 if names_one_gpu else backend.local_gpus()
    replica_count = max(gpus, 1) if settings.replicas is None else settings.replicas
    # A replica that starts later, or starts again, must not depend on a checkpoint that its run may have removed,
    # nor take a checkpoint of a finished run that is being extended by then.
    model = backend.model.written_folder or saved_model_folder(backend.model.canonical_name)
    settings = dataclasses.replace(settings, model=model, replicas=replica_count)
    # A core is left to Ray and HTTP. One thread that must share its core holds up all others at every matmul.
    threads = max((usable_cpus() - 1) // replica_count, 1)
    with contextlib.ExitStack() as stack:
        with shielded_from_sigterm():
            stack.enter_context(ray_session(None, gpus=gpus))
        from finetune.summarizing.serving.http_server import http_server
        from finetune.summarizing.serving.replicas import deploy_replicas

        replicas = stack.enter_context(deploy_replicas(settings, threads=threads, gpus=gpus))
        server = http_server(settings, replicas)
        # uvicorn handles both signals while it runs, and raises them again when it has answered all requests.
        with handling_signals(server.handle_exit, signal.SIGINT, signal.SIGTERM), _listen(settings) as listener:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            say(f"Serving at http://{host}:{settings.port}/summarize. Ctrl-C stops it.")
            server.run([listener])


def _listen(settings: ServeSettings) -> socket.socket:
    """Open the HTTP port. `--host` applies only to this port, and not to those of Ray."""
    host = settings.host
    port = settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise GapsumError(f"Cannot listen on {host}, port {port} ({reason}). Give another --port or --host.") from error


COMMAND = Command(
    ServeSettings,
    _serve,
    check=backend_for_checks,
    fetch=ServeSettings._fetch_models,
    kind="model",
)
