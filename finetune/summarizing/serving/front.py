"""The HTTP side of `gapsum serve`, which checks requests and hands their documents to the replicas.

It runs in the command's own process and not behind Ray Serve's proxy, so it answers whatever becomes of a replica.
"""

import asyncio
from typing import Any

import orjson
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from finetune.data.rows import PROBLEM_FIELD
from finetune.models.summary import HIT_LENGTH_LIMIT, SHARE_READ, Summary
from finetune.summarizing.serving.replicas import NO_REPLICA, Replicas, UnavailableError
from finetune.summarizing.serving.settings import ServeSettings
from gapsum.runtime.errors import GapsumError

_METHODS = {"/summarize": "POST", "/health": "GET"}
_FORM = 'Send {"documents": ["text", ...]}.'
# Longer than load balancers keep an idle connection, or they would send requests into one that is closing.
_KEEP_ALIVE_SECONDS = 90


def http_server(settings: ServeSettings, replicas: Replicas) -> uvicorn.Server:
    """Return a server that runs until SIGTERM or Ctrl-C, and then until it has answered every request under way."""
    config = uvicorn.Config(
        Front(settings, replicas),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=None,
    )
    return uvicorn.Server(config)


class _RefusedError(Exception):
    def __init__(self, status: int, cause: str, **headers: str) -> None:
        self.response = JSONResponse({"error": cause}, status, {k.replace("_", "-"): v for k, v in headers.items()})


class Front:
    """The ASGI application."""

    def __init__(self, settings: ServeSettings, replicas: Replicas) -> None:
        self._settings, self._replicas = settings, replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Request(scope, receive))
        except _RefusedError as refused:
            response = refused.response
        except asyncio.CancelledError:  # By a second Ctrl-C.
            response = JSONResponse({"error": "The server was stopped."}, 503)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> JSONResponse:
        if not (method := _METHODS.get(request.url.path)):
            raise _RefusedError(404, "There are only POST /summarize and GET /health.")
        if request.method != method:
            raise _RefusedError(405, f"{request.url.path} takes {method}.", allow=method)
        if method == "GET":
            return self._health()
        documents = self._documents(await self._body(request))
        summaries = await self._summaries(documents, request) if documents else []
        return JSONResponse(_reply(summaries))

    def _health(self) -> JSONResponse:
        ready, wanted = self._replicas.count_ready(), self._replicas.wanted
        if not ready:
            return JSONResponse({"status": "unavailable", "error": NO_REPLICA}, 503, {"retry-after": "1"})
        if ready < wanted:
            return JSONResponse({"status": "degraded", "ready": ready, "replicas": wanted})
        return JSONResponse({"status": "ok"})

    async def _summaries(self, documents: list[str], request: Request) -> list[Summary]:
        """Wait for the replicas' answer. A client that hangs up gives back its place in the queue."""
        work = asyncio.ensure_future(self._replicas.summarize(documents))
        hang_up = asyncio.ensure_future(request.receive())  # After the body, a disconnect is the only message.
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        except UnavailableError as error:
            raise _RefusedError(503, str(error), retry_after="1") from None
        except GapsumError as error:
            raise _RefusedError(500, str(error)) from None
        finally:
            work.cancel()
            hang_up.cancel()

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


def _reply(summaries: list[Summary]) -> dict[str, Any]:
    """Return the body of a successful reply."""
    reply: dict[str, Any] = {
        "summaries": [summary.text for summary in summaries],
        SHARE_READ: [summary.share_read for summary in summaries],
        HIT_LENGTH_LIMIT: [summary.hit_length_limit for summary in summaries],
    }
    if any(problems := [summary.details.get(PROBLEM_FIELD) for summary in summaries]):
        reply["problems"] = problems
    return reply
