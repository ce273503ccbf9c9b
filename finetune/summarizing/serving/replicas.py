"""Runs the replicas, which are copies of the model that Ray Serve puts behind one queue and replaces when they die."""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from typing import Any

from ray import serve
from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import BackPressureError, RayServeException, RequestCancelledError

from cluster.ray_data.session import restore_home
from finetune.models.summary import Summary
from finetune.summarizing.serving.settings import ServeSettings
from finetune.summarizing.summarizer import create_backend
from gapsum.io import storage
from gapsum.io.folder import describe_this_process, is_alive_here
from gapsum.runtime.errors import GapsumError, JobFailedError

NO_REPLICA = "No replica of the model is running. Another is being started; try again shortly."
# Little is lost by so short a wait, and under load a batch fills while the one before it runs.
_BATCH_WAIT_SECONDS = 0.01
_CHECK_SECONDS = 1.0
_QUIET_LOGGING = {"enable_access_log": False, "log_level": logging.ERROR}


class UnavailableError(Exception):
    """Says that no replica can answer at present. The request may succeed if it is sent again."""


class Replica:
    """Runs one copy of the model. Once that is loaded, the replica names its process in a file of `ready_folder`."""

    def __init__(self, settings: ServeSettings, threads: int, ready_folder: str) -> None:
        _keep_grpc_on_loopback()
        restore_home()
        import torch

        torch.set_num_threads(threads)
        self._settings = settings
        self._backend = create_backend(settings)
        self._backend.load()
        self.summarize.set_max_batch_size(settings.max_batch)
        storage.write_json(os.path.join(ready_folder, f"{os.getpid()}.json"), describe_this_process())

    @serve.batch(batch_wait_timeout_s=_BATCH_WAIT_SECONDS)
    async def summarize(self, requests: list[list[str]]) -> list[list[Summary]]:
        """Summarize the documents of several requests together, and return the summaries of each request."""
        lazy_summaries = self._backend.summarize(itertools.chain.from_iterable(requests), self._settings)
        # The model runs in a thread, so that the event loop can collect the next batch meanwhile.
        summaries = iter(await asyncio.to_thread(lambda: list(lazy_summaries)))
        return [list(itertools.islice(summaries, len(documents))) for documents in requests]


def _keep_grpc_on_loopback() -> None:
    """Override the address of the gRPC server that Ray Serve opens in a replica once its constructor has returned.

    Ray hard-codes all interfaces, and that server unpickles what it receives.
    """
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")


class Replicas:
    """Sends the HTTP server's documents to the replicas, and knows how many of them are ready."""

    def __init__(self, handle: Any, wanted: int, ready_folder: str) -> None:
        self._handle = handle
        self.wanted = wanted
        self._ready_folder = ready_folder

    def count_ready(self) -> int:
        """Count the replicas that have loaded the model and are alive. Ray Serve's own status lags by seconds."""
        names = [name for name in storage.list_names(self._ready_folder) if not storage.is_partial_file(name)]
        processes = [storage.read_json(os.path.join(self._ready_folder, name)) for name in names]
        return sum(bool(is_alive_here(process)) for process in processes)

    async def summarize(self, documents: list[str]) -> list[Summary]:
        """Return a replica's summaries, or raise `UnavailableError` if none can give them now."""
        try:
            return await self._summarize_while_any_is_ready(documents)
        except BackPressureError:
            raise UnavailableError("The server is overloaded. Try again shortly.") from None
        except RayTaskError as error:
            cause = error.cause
            message = str(cause) if isinstance(cause, GapsumError) else f"{type(cause).__name__}: {cause}"
            raise JobFailedError(message) from None
        except (RayError, RayServeException):
            raise UnavailableError("The replica that had this request has died. Try again shortly.") from None

    async def _summarize_while_any_is_ready(self, documents: list[str]) -> list[Summary]:
        """Wait for the summaries, but raise `UnavailableError` once no replica is left.

        Ray Serve would keep the request in its queue until a replica comes, which may be never.
        """
        if not self.count_ready():
            raise UnavailableError(NO_REPLICA)
        response = self._handle.summarize.remote(documents)
        answer = asyncio.ensure_future(_result_of(response))
        try:
            while self.count_ready():
                await asyncio.wait([answer], timeout=_CHECK_SECONDS)
                if answer.done():
                    return answer.result()
            raise UnavailableError(NO_REPLICA)
        finally:
            if not answer.done():
                response.cancel()
                answer.cancel()


async def _result_of(response: Any) -> list[Summary]:
    """Await a replica's response. Ray reports a cancellation as an error of its own, which asyncio would log."""
    try:
        return await response
    except RequestCancelledError:
        raise asyncio.CancelledError from None


@contextlib.contextmanager
def deploy_replicas(settings: ServeSettings, *, threads: int, gpus: int) -> Iterator[Replicas]:
    """Run the replicas for the block, on the private Ray that this process is connected to."""
    count = settings.replicas or 1
    gpus_per_replica: float = 0
    if gpus:
        replicas_per_gpu = math.ceil(count / gpus)
        gpus_per_replica = 1 / replicas_per_gpu
    deployment = serve.deployment(
        Replica,
        num_replicas=count,
        max_ongoing_requests=settings.max_batch,
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=1,
        health_check_period_s=_CHECK_SECONDS,
        # The HTTP server has had all its answers before a replica is asked to end, unless that replica hangs.
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus_per_replica},
        logging_config=_QUIET_LOGGING,
    )
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_QUIET_LOGGING)
    with tempfile.TemporaryDirectory(prefix="gapsum-replicas-") as ready_folder:
        try:
            handle = serve.run(deployment.bind(settings, threads, ready_folder), route_prefix=None)
        except RuntimeError as error:  # Its text is the replica's traceback.
            last_line = str(error).strip().splitlines()[-1]
            cause = last_line.partition("Error: ")[2]
            raise GapsumError(f"{settings.model} could not be served: {cause or error}") from error
        yield Replicas(handle, count, ready_folder)
        serve.delete("default")  # `serve.shutdown` makes Ray print that it lost the controller.
