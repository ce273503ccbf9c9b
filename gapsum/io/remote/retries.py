"""Retries remote requests. This is the one place that decides which faults may pass, and how long to wait."""

import contextlib
import email.utils
import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from gapsum.io.remote import services
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import GapsumError, JobFailedError, first_line
from gapsum.runtime.progress import format_duration, warn
from gapsum.runtime.pulse import PULSE

T = TypeVar("T")

PERMANENT_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
# The seconds to wait after each fault of a request, which is given up after the last.
_RETRY_WAITS = (0.5, 1, 2, 4, 8, 16)
# The seconds to wait after each time that a request is throttled. The last wait is repeated.
_THROTTLED_WAITS = (1, 2, 4)
# The longest wait in all. The hub counts requests over five minutes, and Common Crawl may refuse most requests for as
# long as anyone overloads it.
_THROTTLED_SECONDS = 15 * 60.0
# The user is warned at this try, or before a wait of this length, since the fault may be a wrong address.
_WARN_AT_TRY = 3
_WARN_AT_WAIT_SECONDS = 10
# The time at which a request to each store was last given up. For a while after that, requests to it are not retried,
# so that a job which is ending for that reason does not wait again for every file.
_given_up: dict[str, float] = {}
_GIVEN_UP_SECONDS = 60.0


class _Reply(NamedTuple):
    """What a server replied, as far as the client's error tells."""

    status: int | None = None
    # The seconds that the server asked the client to wait.
    retry_after: float | None = None


def with_retries(action: Callable[[], T], path: str) -> T:
    """Return the result of `action`. If `path` is remote, retry faults that may pass, then raise JobFailedError."""
    if not services.is_remote(path):
        return action()
    try:
        return _retry_loop(action, path)
    except (GapsumError, OSError) as error:
        if has_credentials(path):  # A traceback would print the client's errors, which name the whole URL.
            error.__cause__ = None
            error.__suppress_context__ = True
        raise


def _retry_loop(action: Callable[[], T], path: str) -> T:
    """Call `action` until it succeeds, fails for good, or has used up its waits."""
    store = "/".join(path.split("/")[:3])  # The scheme, with the host or the bucket.
    backoff = _Backoff()
    tries = 0
    has_warned = False
    while True:
        tries += 1
        try:
            result = action()
        except GapsumError:
            raise
        except Exception as error:  # Each store's client has its own exception classes.
            reply = _reply_in(error)
            is_throttled = _is_throttled(reply, path)
            if not is_throttled:
                _raise_if_permanent(error, reply.status, path)
            reason = _describe_fault(error, reply, path)

            if _was_given_up_lately(store):
                how_often = f"{tries} times" if tries > 1 else "again"
                raise JobFailedError(f"{path} failed {how_often}, last with: {reason}") from error
            wait = backoff.next_wait(is_throttled, reply.retry_after)
            if wait is None:
                _given_up[store] = time.monotonic()
                how_often = f"{tries} times" if tries > 1 else "once"
                raise JobFailedError(f"{path} failed {how_often}, last with: {reason}") from error

            if not has_warned and (tries >= _WARN_AT_TRY or wait >= _WARN_AT_WAIT_SECONDS):
                state = "throttled" if is_throttled else "failing"
                warn(f"{path} is {state}, and is tried again: {reason}")
                has_warned = True
            _sleep(wait)
        else:
            _given_up.pop(store, None)
            return result


def _was_given_up_lately(store: str) -> bool:
    return store in _given_up and time.monotonic() - _given_up[store] < _GIVEN_UP_SECONDS


class _Backoff:
    """Chooses the waits between the tries of one request."""

    def __init__(self) -> None:
        self._after_faults = iter(_RETRY_WAITS)
        self._when_throttled = itertools.chain(_THROTTLED_WAITS, itertools.repeat(_THROTTLED_WAITS[-1]))
        self._seconds_left = _THROTTLED_SECONDS

    def next_wait(self, is_throttled: bool, retry_after: float | None) -> float | None:
        """Return the seconds to wait before the next try, or None if it is time to give up."""
        waits = self._when_throttled if is_throttled else self._after_faults
        base_wait = next(waits, None)
        if base_wait is None:
            return None
        jitter = random.SystemRandom().uniform(1, 1.5)  # Ranks that were throttled together must not return together.
        wait = (retry_after or 0) + base_wait * jitter
        self._seconds_left -= wait
        return wait if self._seconds_left > 0 else None


def _sleep(seconds: float) -> None:
    """Sleep, and signal progress every second, so that the watchdog does not take a long wait for a stall."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 1))
        PULSE.beat()


def _is_throttled(reply: _Reply, path: str) -> bool:
    """Return whether the server refused the request only because it gets too many."""
    if reply.retry_after is not None:
        return reply.status in (403, 429, 503)
    if reply.status == 403:  # Common Crawl's web server throttles with 403. On S3, that status means bad credentials.
        return services.is_http(path) and services.is_common_crawl(path)
    return reply.status in (429, 503) and (_is_web(path) or services.is_common_crawl(path))


def _is_web(path: str) -> bool:
    """Return whether the bytes come from a web server or the hub, and not from an object store."""
    stored_at = path.rpartition("::")[2]  # As in zip://*.jsonl::https://...
    return services.is_http(stored_at) or services.is_hub(stored_at)


def _raise_if_permanent(error: Exception, status: int | None, path: str) -> None:
    """Raise the error that the caller should see, if trying again cannot help."""
    if not _is_web(path):
        if isinstance(error, PERMANENT_ERRORS):
            raise error
        return
    # The web's clients report any failure as a missing file, even a refused connection. So the cause decides.
    if status is None:
        cause = root_cause(error)
        if isinstance(cause, PERMANENT_ERRORS):
            raise cause
        if isinstance(cause, ValueError | NotImplementedError):  # A malformed address, or a false certificate.
            raise GapsumError(f"Cannot read {path}: {first_line(cause)}.") from error
        if services.is_hub(path) and services.hub_is_offline():
            raise GapsumError(f"Cannot read {path} while HF_HUB_OFFLINE is set.") from error
    elif status in (404, 410):
        raise FileNotFoundError(f"HTTP status {status}") from error
    elif status == 401 and services.is_hub(path):  # The hub does not tell a missing repository from a private one.
        error_type = FileNotFoundError if isinstance(error, FileNotFoundError) else PermissionError
        raise error_type("HTTP status 401: it does not exist, or needs an HF_TOKEN") from error
    elif status in (401, 403, 407):
        raise PermissionError(f"HTTP status {status}") from error
    elif status < 500 and status not in (408, 425):  # "Request Timeout" and "Too Early" may pass.
        raise GapsumError(f"Cannot read {path}: HTTP status {status}. Check the address.") from error


def _describe_fault(error: Exception, reply: _Reply, path: str) -> str:
    """Return a few words about a fault, for a message."""
    if not _is_web(path):
        reason = str(error)
    elif reply.status:
        reason = f"HTTP status {reply.status}"
    else:
        reason = first_line(root_cause(error))
    if reply.retry_after:
        reason += f", with a request to wait {format_duration(reply.retry_after)}"
    return reason


def http_status(error: Exception) -> int | None:
    """Return the status of the server's reply that led to the error, if there was one."""
    return _reply_in(error).status


def root_cause(error: BaseException) -> BaseException:
    """Return the last error in the chain of an error's causes."""
    return list(_causes(error))[-1]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, its cause, the cause of that, and so on."""
    while error is not None:
        yield error
        error = error.__cause__


def _reply_in(error: Exception) -> _Reply:
    """Return the server's reply from an error of botocore, aiohttp or httpx, or from one of its causes."""
    for cause in _causes(error):
        response = getattr(cause, "response", cause)  # In aiohttp, the error itself has the status.
        if isinstance(response, dict):  # botocore
            details = response.get("ResponseMetadata", {})
            status, headers = details.get("HTTPStatusCode"), details.get("HTTPHeaders")
        else:
            status = getattr(response, "status_code", None) or getattr(response, "status", None)
            headers = getattr(response, "headers", None)
        if isinstance(status, int):
            headers = headers or {}
            return _Reply(status, _parse_retry_after(headers.get("retry-after", ""), headers.get("ratelimit", "")))
    return _Reply()


def _parse_retry_after(retry_after: str, rate_limit: str) -> float | None:
    """Return the seconds that a reply's headers ask the client to wait, or None if they ask for no wait.

    Retry-After has seconds or a date. The hub's RateLimit has the requests left (r), and the seconds until there are
    more (t).
    """
    if retry_after.isdecimal():
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", rate_limit)
    return float(used_up[1]) if used_up else None
