"""Two deployments: a front that checks requests and is always free to answer, and the replicas behind its queue."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import orjson
from ray import serve
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import JSONResponse

from cluster.ray_data.session import restore_home
from finetune.data.rows import PROBLEM
from finetune.decoding.summary import Summary
from finetune.inference.backends.choice import backend_of
from finetune.inference.serving.settings import ServeSettings
from gapsum.runtime.errors import GapsumError

_METHODS = {"/summarize": "POST", "/health": "GET"}
_FORM = 'Send {"documents": ["text", ...]}.'
# Little is lost by so short a wait, and under load a batch fills while the one before it runs.
_BATCH_WAIT_SECONDS = 0.01
_QUIET = {"enable_access_log": False, "log_level": logging.ERROR}


class Replica:
    def __init__(self, settings: ServeSettings, threads: int) -> None:
        restore_home()
        import torch

        torch.set_num_threads(threads)
        self._settings, self._backend = settings, backend_of(settings)
        self._backend.load()
        self.summarize.set_max_batch_size(settings.max_batch)

    @serve.batch(batch_wait_timeout_s=_BATCH_WAIT_SECONDS)
    async def summarize(self, requests: list[list[str]]) -> list[list[Summary]]:
        made = self._backend.summaries(itertools.chain.from_iterable(requests), self._settings)
        summaries = iter(await asyncio.to_thread(lambda: list(made)))
        return [list(itertools.islice(summaries, len(documents))) for documents in requests]


class _RefusedError(Exception):
    def __init__(self, status: int, cause: str, **headers: str) -> None:
        self.response = JSONResponse({"error": cause}, status, {k.replace("_", "-"): v for k, v in headers.items()})


class Front:
    def __init__(self, settings: ServeSettings, replicas: Any) -> None:
        self._settings, self._replicas = settings, replicas

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            return JSONResponse(await self._answer(request))
        except _RefusedError as refused:
            return refused.response

    async def _answer(self, request: Request) -> dict[str, Any]:
        if not (method := _METHODS.get(request.url.path)):
            raise _RefusedError(404, "There are only POST /summarize and GET /health.")
        if request.method != method:
            raise _RefusedError(405, f"{request.url.path} takes {method}.", allow=method)
        if method == "GET":
            return {"status": "ok"}
        documents = self._documents(await self._body(request))
        try:
            made = await self._replicas.summarize.remote(documents) if documents else []
        except (BackPressureError, DeploymentUnavailableError):
            raise _RefusedError(503, "The server is overloaded. Try again shortly.", retry_after="1") from None
        except GapsumError as error:
            raise _RefusedError(500, str(getattr(error, "cause", error))) from None
        problems = [summary.details.get(PROBLEM) for summary in made]
        return {"summaries": [summary.text for summary in made]} | ({"problems": problems} if any(problems) else {})

    async def _body(self, request: Request) -> bytearray:
        most, body = self._settings.max_request_mb, bytearray()
        too_large = _RefusedError(413, f"The request is over {most:g} MB, which --max-request-mb allows.")
        if int(request.headers.get("content-length", 0)) > most * 1e6:
            raise too_large
        async for chunk in request.stream():
            body += chunk
            if len(body) > most * 1e6:
                raise too_large
        return body

    def _documents(self, body: bytearray) -> list[str]:
        try:
            fields = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise _RefusedError(400, f"The body is not JSON in UTF-8 ({error}). {_FORM}") from None
        if not isinstance(fields, dict) or not isinstance(documents := fields.get("documents"), list):
            raise _RefusedError(400, f"The body has no list named documents. {_FORM}")
        if others := sorted(fields.keys() - {"documents"}):
            raise _RefusedError(400, f"'{others[0][:50]}' is no key of a request. Settings are flags of gapsum serve.")
        if len(documents) > (most := self._settings.max_documents):
            raise _RefusedError(413, f"There are {len(documents):,} documents, and --max-documents allows {most:,}.")
        for number, document in enumerate(documents):
            if not isinstance(document, str):
                raise _RefusedError(400, f"documents[{number}] is not a string. {_FORM}")
        return documents


@contextlib.contextmanager
def deployed(settings: ServeSettings, *, threads: int, gpus: int) -> Iterator[None]:
    """For the block, on the Ray that this process is connected to. Requests under way are answered before it ends."""
    count = settings.replicas or 1
    replicas = serve.deployment(
        Replica,
        num_replicas=count,
        max_ongoing_requests=settings.max_batch,
        max_queued_requests=settings.max_queue,
        max_constructor_retry_count=1,
        ray_actor_options={"num_cpus": 0, "num_gpus": 1 / -(-count // gpus) if gpus else 0},
        logging_config=_QUIET,
    )
    # It must take more requests than can wait behind it, or they would wait before it instead.
    room = 1000 + 2 * (count * settings.max_batch + settings.max_queue)
    front = serve.deployment(Front, max_ongoing_requests=room, ray_actor_options={"num_cpus": 0}, logging_config=_QUIET)
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(http_options={"host": settings.host, "port": settings.port}, logging_config=_QUIET)
    try:
        serve.run(front.bind(settings, replicas.bind(settings, threads)))
    except RuntimeError as error:  # Its text is the replica's traceback.
        cause = str(error).strip().splitlines()[-1].partition("Error: ")[2]
        raise GapsumError(f"{settings.model} could not be served: {cause or error}") from error
    yield
    serve.delete("default")  # `serve.shutdown` makes Ray print that it lost the controller.
