"""Calls Ray's Jobs API over HTTP.

Ray's own `JobSubmissionClient` is not used, because in Ray 2.61 it breaks what `gapsum submit ray` promises:

- It lets RAY_API_SERVER_ADDRESS and RAY_ADDRESS override the address that it is given. A job and the token could then
  go to another cluster than --address names, and `gapsum status` could ask another than the job runs on.
- It sends requests for a loopback address through HTTP_PROXY, and with them the token and the job's variables.
- When it is redirected to another host, it sends that host every header but `Authorization`. Behind a proxy, the
  token is in one of those.
- It has no timeout, so `gapsum status` would hang on a cluster that does not answer.
- It needs `import ray`, which `submit`, `status`, `logs` and `cancel` otherwise do without.
"""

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

_DASHBOARD_PORT = 8265
_TIMEOUT_SECONDS = 30
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")


def dashboard_address(given: str | None) -> str:
    """Return the dashboard's URL, from --address, or else from Ray's variables, or else for this machine."""
    dashboard = given or os.environ.get("RAY_API_SERVER_ADDRESS")
    address = dashboard or os.environ.get("RAY_ADDRESS") or "auto"
    refusal = GapsumError(
        f"--address must be that of Ray's dashboard, such as http://HOST:{_DASHBOARD_PORT}, not {address}."
    )
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise refusal from None
    if not host or port == 0:
        raise refusal
    if parts.scheme in ("http", "https"):
        return address.rstrip("/")

    if address == "auto":
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
    if not dashboard:  # The port in RAY_ADDRESS is that of another of Ray's servers.
        return f"http://{host}:{_DASHBOARD_PORT}"
    if parts.scheme:
        raise refusal
    return f"http://{host}:{port or _DASHBOARD_PORT}{parts.path.rstrip('/')}"


def submit_job(address: str, name: str, entrypoint: str, environment: Mapping[str, str]) -> None:
    """Start a job that runs the shell command `entrypoint` on the head node."""
    job = {"submission_id": name, "entrypoint": entrypoint, "runtime_env": {"env_vars": dict(environment)}}
    if _request(address, "/api/jobs/", job) is None:
        raise _unreachable_error(address, "the server there has no Jobs API")


def job_details(address: str, name: str) -> dict[str, Any] | None:
    """Return Ray's record of a job, with its `status` and `message`, or None if the cluster does not know the job."""
    return _request(address, f"/api/jobs/{name}")


def _request(address: str, path: str, body: Any = None) -> Any:
    """Send a GET, or with a `body` a POST, and return the JSON answer. Return None if the server has no such path."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(address + path, data)
    for name, value in _headers().items():
        request.add_unredirected_header(name, value)
    if urllib.parse.urlsplit(address).hostname in _LOOPBACK_HOSTS:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # This turns proxies off.
    else:
        opener = urllib.request.build_opener()
    try:
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        if error.code in (404, 405):
            return None
        if error.code in (401, 403):
            raise _authentication_error(address, error.code) from error
        last_line = error.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise JobFailedError(f"Ray at {address} answered {error.code}: {last_line[:300]}") from error
    except OSError as error:
        reason = getattr(error, "reason", error)
        raise _unreachable_error(address, getattr(reason, "strerror", None) or str(reason)) from error
    except (http.client.HTTPException, ValueError) as error:
        raise _unreachable_error(address, "the server there is not the dashboard") from error


def _headers() -> dict[str, str]:
    """Return the user's RAY_JOB_HEADERS, with the content type and the token added."""
    try:
        user_headers = json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")
        headers = {name.lower(): str(value) for name, value in user_headers.items()}
    except (ValueError, AttributeError):
        raise GapsumError("RAY_JOB_HEADERS must be a JSON object of header names and values.") from None
    if token := _find_token():
        # A proxy in front of the dashboard may need `Authorization` itself. Ray then reads its token from another.
        token_header = "x-ray-authorization" if "authorization" in headers else "authorization"
        headers.setdefault(token_header, f"Bearer {token}")
    return {"content-type": "application/json"} | headers


def _find_token() -> str | None:
    """Return the cluster's token from the places where Ray looks for it, in Ray's order."""
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    path = os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not path:
        path = os.path.expanduser("~/.ray/auth_token")
        if not storage.exists(path):
            return None
    return storage.read_bytes(path).decode(errors="replace").strip() or None


def _authentication_error(address: str, status: int) -> GapsumError:
    sent_token = _find_token() is not None
    if sent_token and status == 401:
        return GapsumError(f"Ray at {address} takes no token. If it runs without one, set RAY_AUTH_MODE=disabled.")
    problem = "refuses this token" if sent_token else "wants a token"
    return GapsumError(
        f"Ray at {address} {problem}. Run `ray get-auth-token` on its head node, "
        "and put the result in RAY_AUTH_TOKEN or ~/.ray/auth_token."
    )


def _unreachable_error(address: str, reason: str) -> GapsumError:
    return GapsumError(
        f"Cannot reach Ray's dashboard at {address} ({reason}). "
        f"Check that the cluster runs, and give its dashboard as --address http://HOST:{_DASHBOARD_PORT}."
    )
