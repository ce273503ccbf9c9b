"""Answers the HTTP requests of `gapsum serve`: checks each one, and hands its documents to the replicas.

This runs in the command's own process and not behind Ray Serve's proxy, so it answers whatever becomes of a replica.
"""

import asyncio
import codecs
from typing import Any

import orjson
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from finetune.models.summary import HIT_LENGTH_LIMIT, SHARE_READ, Summary
from finetune.summarizing.serving.replicas import NO_REPLICA, Replicas, UnavailableError
from finetune.summarizing.serving.settings import ServeSettings
from gapsum.labelled.rows import PROBLEM_FIELD
from gapsum.runtime.errors import GapsumError

_METHOD_BY_PATH = {"/summarize": "POST", "/health": "GET"}
_RETRY_SOON = {"retry-after": "1"}
_FORMAT_HINT = 'Send {"documents": ["text", ...]}.'
# Longer than load balancers keep an idle connection, or they would send requests into one that is closing.
_KEEP_ALIVE_SECONDS = 90


def http_server(settings: ServeSettings, replicas: Replicas) -> uvicorn.Server:
    """Return a server that runs until SIGTERM or Ctrl-C, and then until it has answered every request under way."""
    config = uvicorn.Config(
        _HttpApp(settings, replicas),
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=None,
    )
    return uvicorn.Server(config)


class _HttpError(Exception):
    """Ends a request with an error response."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.response = JSONResponse({"error": message}, status, headers)


class _HttpApp:
    """Serves POST /summarize and GET /health, as an ASGI application."""

    def __init__(self, settings: ServeSettings, replicas: Replicas) -> None:
        self._settings = settings
        self._replicas = replicas

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(Request(scope, receive))
        except _HttpError as error:
            response = error.response
        except asyncio.CancelledError:  # A second Ctrl-C cancels the requests under way.
            response = JSONResponse({"error": "The server was stopped."}, 503)
        except ClientDisconnect:
            return
        await response(scope, receive, send)

    async def _respond(self, request: Request) -> JSONResponse:
        """Return the response to a request, or raise `_HttpError`."""
        method = _METHOD_BY_PATH.get(request.url.path)
        if method is None:
            raise _HttpError(404, "There are only POST /summarize and GET /health.")
        if request.method != method:
            raise _HttpError(405, f"{request.url.path} takes {method}.", {"allow": method})
        if method == "GET":
            return self._health()
        documents = self._parse_documents(await self._read_body(request))
        summaries = await self._wait_for_summaries(documents, request) if documents else []
        return JSONResponse(_reply_body(summaries))

    def _health(self) -> JSONResponse:
        """Return whether all, some or none of the replicas are ready."""
        ready = self._replicas.count_ready()
        wanted = self._replicas.wanted
        if not ready:
            return JSONResponse({"status": "unavailable", "error": NO_REPLICA}, 503, _RETRY_SOON)
        if ready < wanted:
            return JSONResponse({"status": "degraded", "ready": ready, "replicas": wanted})
        return JSONResponse({"status": "ok"})

    async def _wait_for_summaries(self, documents: list[str], request: Request) -> list[Summary]:
        """Wait for the replicas' answer. A client that hangs up gives back its place in the queue."""
        work = asyncio.ensure_future(self._replicas.summarize(documents))
        disconnect = asyncio.ensure_future(request.receive())  # After the body, a disconnect is the only message.
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        except UnavailableError as error:
            raise _HttpError(503, str(error), _RETRY_SOON) from None
        except GapsumError as error:
            raise _HttpError(500, str(error)) from None
        finally:
            work.cancel()
            disconnect.cancel()

    async def _read_body(self, request: Request) -> bytearray:
        """Return a request's body, and stop reading as soon as it is over `--max-request-mb`."""
        max_mb = self._settings.max_request_mb
        max_bytes = max_mb * 1e6
        too_large = _HttpError(413, f"The request is over {max_mb:g} MB, which --max-request-mb allows.")
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
        return body

    def _parse_documents(self, body: bytearray) -> list[str]:
        """Return the documents in a request's body, or raise `_HttpError` with what is wrong."""
        try:
            fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
        except orjson.JSONDecodeError as error:
            raise _HttpError(400, f"The body is not JSON in UTF-8 ({error}). {_FORMAT_HINT}") from None
        documents = fields.get("documents") if isinstance(fields, dict) else None
        if not isinstance(documents, list):
            raise _HttpError(400, f"The body has no list named documents. {_FORMAT_HINT}")
        unknown_keys = sorted(fields.keys() - {"documents"})
        if unknown_keys:
            raise _HttpError(
                400, f"'{unknown_keys[0][:50]}' is no key of a request. Settings are flags of gapsum serve."
            )
        limit = self._settings.max_documents
        if len(documents) > limit:
            raise _HttpError(413, f"There are {len(documents):,} documents, and --max-documents allows {limit:,}.")
        for index, document in enumerate(documents):
            if not isinstance(document, str):
                raise _HttpError(400, f"documents[{index}] is not a string. {_FORMAT_HINT}")
        return documents


def _reply_body(summaries: list[Summary]) -> dict[str, Any]:
    """Return the body of a successful reply."""
    reply: dict[str, Any] = {
        "summaries": [summary.text for summary in summaries],
        SHARE_READ: [summary.share_read for summary in summaries],
        HIT_LENGTH_LIMIT: [summary.hit_length_limit for summary in summaries],
    }
    problems = [summary.extra_fields.get(PROBLEM_FIELD) for summary in summaries]
    if any(problems):
        reply["problems"] = problems
    return reply
