"""Ray's Jobs API, over HTTP. Ray's own client has no timeout, and lets RAY_ADDRESS override a given address."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any

from gapsum.io import storage
from gapsum.runtime.errors import GapsumError, JobFailedError

_PORT = 8265
_TIMEOUT_SECONDS = 30
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def dashboard_address(given: str | None) -> str:
    address = given or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or "auto"
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or parts.port == 0:
            raise ValueError
        if parts.scheme in ("http", "https"):
            return address.rstrip("/")
        host = "127.0.0.1" if address == "auto" else f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        if not given and not os.environ.get("RAY_API_SERVER_ADDRESS"):  # The port is that of another of Ray's servers.
            return f"http://{host}:{_PORT}"
        if not parts.scheme:
            return f"http://{host}:{parts.port or _PORT}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise GapsumError(f"--address must be that of Ray's dashboard, such as http://HOST:{_PORT}, not {address}.")


def submit_job(address: str, name: str, entrypoint: str, environment: Mapping[str, str]) -> None:
    job = {"submission_id": name, "entrypoint": entrypoint, "runtime_env": {"env_vars": dict(environment)}}
    if _request(address, "/api/jobs/", job) is None:
        raise _unreachable(address, "what answers there has no Jobs API")


def job_details(address: str, name: str) -> dict[str, Any] | None:
    """`status` and `message`, among others; None for a job that the cluster does not know."""
    return _request(address, f"/api/jobs/{name}")


def _request(address: str, path: str, body: Any = None) -> Any:
    request = urllib.request.Request(address + path, None if body is None else json.dumps(body).encode())
    headers = _headers()
    for name, value in headers.items():
        request.add_unredirected_header(name, value)
    direct = [urllib.request.ProxyHandler({})] if urllib.parse.urlsplit(address).hostname in _LOOPBACK else []
    try:
        with urllib.request.build_opener(*direct).open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code in (404, 405):
            return None
        if error.code in (401, 403):
            raise _refused(address, error.code, sent_token=_token() is not None) from error
        last_line = error.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise JobFailedError(f"Ray at {address} answered {error.code}: {last_line[:300]}") from error
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise _unreachable(address, getattr(reason, "strerror", None) or str(reason)) from error
    except (http.client.HTTPException, ValueError) as error:
        raise _unreachable(address, "what answers there is not the dashboard") from error


def _headers() -> dict[str, str]:
    """A proxy in front of the dashboard may need `Authorization` itself; Ray then reads its token from another."""
    try:
        given = {name.lower(): str(value) for name, value in json.loads(os.getenv("RAY_JOB_HEADERS") or "{}").items()}
    except (ValueError, AttributeError):
        raise GapsumError("RAY_JOB_HEADERS must be a JSON object of header names and values.") from None
    if token := _token():
        given.setdefault("x-ray-authorization" if "authorization" in given else "authorization", f"Bearer {token}")
    return {"content-type": "application/json"} | given


def _token() -> str | None:
    """From the places where Ray looks, in its order."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    path = os.environ.get("RAY_AUTH_TOKEN_PATH", "")
    if not path and not storage.exists(path := os.path.expanduser("~/.ray/auth_token")):
        return None
    return storage.read_bytes(path).decode(errors="replace").strip() or None


def _refused(address: str, status: int, *, sent_token: bool) -> GapsumError:
    if sent_token and status == 401:
        return GapsumError(f"Ray at {address} takes no token. If it runs without one, set RAY_AUTH_MODE=disabled.")
    return GapsumError(
        f"Ray at {address} {'refuses this token' if sent_token else 'wants a token'}. Run `ray get-auth-token` on its "
        "head node, and put the result in RAY_AUTH_TOKEN or ~/.ray/auth_token."
    )


def _unreachable(address: str, reason: str) -> GapsumError:
    return GapsumError(
        f"Cannot reach Ray's dashboard at {address} ({reason}). "
        f"Check that the cluster runs, and give its dashboard as --address http://HOST:{_PORT}."
    )
