"""The one policy for remote faults: which may pass, how long to wait for them, and when to give up."""

import contextlib
import email.utils
import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from gapsum.io import services
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import duration, warn
from gapsum.runtime.pulse import PULSE

T = TypeVar("T")

LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError)
_RETRY_WAITS = (0.5, 1, 2, 4, 8, 16)
# A public service that throttles is waited for much longer: the hub counts requests over five minutes, and
# Common Crawl may refuse most of them for as long as anyone overloads it.
_THROTTLED_WAITS, _THROTTLED_SECONDS = (1, 2, 4), 15 * 60.0
# From this try on, or before a wait this long, the user hears of the fault: it may be a wrong address.
_TOLD_TRY, _TOLD_SECONDS = 3, 10
# When each store last outlasted all retries. A job that is ending for that must not wait them out for every file.
_given_up: dict[str, float] = {}
_GIVEN_UP_SECONDS = 60.0


class _Answer(NamedTuple):
    """What the server said, as far as an error tells."""

    status: int | None = None
    asked_wait: float | None = None


def retrying(action: Callable[[], T], path: str) -> T:
    """Run `action`; on a remote store, try again after faults that may pass, and then raise JobFailedError."""
    if not services.is_remote(path):
        return action()
    try:
        return _with_retries(action, path)
    except (GapsumError, OSError) as error:
        if has_credentials(path):  # A traceback would print the client's errors, which name the whole URL.
            error.__suppress_context__, error.__cause__ = True, None
        raise


def _with_retries(action: Callable[[], T], path: str) -> T:
    store = "/".join(path.split("/")[:3])
    schedule, tries, told = _Schedule(), 0, False
    while True:
        tries += 1
        try:
            result = action()
        except GapsumError:
            raise
        except Exception as error:  # Each store's client has its own exception classes.
            answer = _answer(error)
            throttled = _is_throttled(answer, path)
            if not throttled:
                _raise_if_lasting(error, answer.status, path)
            reason = _reason(error, answer, path)
            is_down = store in _given_up and time.monotonic() - _given_up[store] < _GIVEN_UP_SECONDS
            if is_down or (wait := schedule.next_wait(throttled, answer.asked_wait)) is None:
                if not is_down:
                    _given_up[store] = time.monotonic()
                count = f"{tries} times" if tries > 1 else "again" if is_down else "once"
                raise JobFailedError(f"{path} failed {count}, last with: {reason}") from error
            if not told and (tries >= _TOLD_TRY or wait >= _TOLD_SECONDS):
                warn(f"{path} is {'throttled' if throttled else 'failing'}, and is tried again: {reason}")
                told = True
            _sleep(wait)
        else:
            _given_up.pop(store, None)
            return result


class _Schedule:
    """The waits between the tries of one request."""

    def __init__(self) -> None:
        self._after_faults = iter(_RETRY_WAITS)
        self._when_throttled = itertools.chain(_THROTTLED_WAITS, itertools.repeat(_THROTTLED_WAITS[-1]))
        self._patience = _THROTTLED_SECONDS

    def next_wait(self, throttled: bool, asked: float | None) -> float | None:
        """None when it is time to give up."""
        if (own := next(self._when_throttled if throttled else self._after_faults, None)) is None:
            return None
        # Ranks that were throttled together must not return together.
        wait = (asked or 0) + own * random.SystemRandom().uniform(1, 1.5)
        self._patience -= wait
        return wait if self._patience > 0 else None


def _sleep(seconds: float) -> None:
    """In short naps, since a process that does not stir for minutes is taken for stalled."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, 1))
        PULSE.beat()


def _is_throttled(answer: _Answer, path: str) -> bool:
    if answer.asked_wait is not None:
        return answer.status in (403, 429, 503)
    if answer.status == 403:  # On S3 itself, it does mean credentials.
        return services.is_http(path) and services.is_common_crawl(path)
    return answer.status in (429, 503) and (_is_web(path) or services.is_common_crawl(path))


def _is_web(path: str) -> bool:
    stored_at = path.rpartition("::")[2]  # As in zip://*.jsonl::https://...
    return services.is_http(stored_at) or services.is_hub(stored_at)


def _raise_if_lasting(error: Exception, status: int | None, path: str) -> None:
    """The web's clients report any failure as a missing file, a refused connection included. The cause tells."""
    if not _is_web(path):
        if isinstance(error, LASTING_ERRORS):
            raise error
    elif status is None:
        root = root_cause(error)
        if isinstance(root, LASTING_ERRORS):
            raise root
        if isinstance(root, ValueError | NotImplementedError):  # A malformed address, or a false certificate.
            raise GapsumError(f"Cannot read {path}: {_first_line(root)}.") from error
        if services.is_hub(path) and services.hub_is_offline():
            raise GapsumError(f"Cannot read {path} while HF_HUB_OFFLINE is set.") from error
    elif status in (404, 410):
        raise FileNotFoundError(f"HTTP status {status}") from error
    elif status == 401 and services.is_hub(path):  # The hub does not tell a missing repository from a private one.
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else PermissionError
        raise kind("HTTP status 401: it does not exist, or needs an HF_TOKEN") from error
    elif status in (401, 403, 407):
        raise PermissionError(f"HTTP status {status}") from error
    elif status < 500 and status not in (408, 425):
        raise GapsumError(f"Cannot read {path}: HTTP status {status}. Check the address.") from error


def _reason(error: Exception, answer: _Answer, path: str) -> str:
    reason = f"HTTP status {answer.status}" if answer.status else _first_line(root_cause(error))
    asked = f", with a request to wait {duration(answer.asked_wait)}" if answer.asked_wait else ""
    return (reason if _is_web(path) else str(error)) + asked


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def http_status(error: Exception) -> int | None:
    """Return the status of the server's reply that led to the error, if there was one."""
    return _answer(error).status


def root_cause(error: BaseException) -> BaseException:
    return list(_causes(error))[-1]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer(error: Exception) -> _Answer:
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
            return _Answer(status, _asked_wait(headers.get("retry-after", ""), headers.get("ratelimit", "")))
    return _Answer()


def _asked_wait(retry_after: str, rate_limit: str) -> float | None:
    """Retry-After has seconds or a date. The hub's RateLimit has the requests left, and the seconds until more."""
    if retry_after.isdecimal():
        return float(retry_after)
    with contextlib.suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    used_up = re.search(r"\br=0\s*;\s*t=(\d+)", rate_limit)
    return float(used_up[1]) if used_up else None
