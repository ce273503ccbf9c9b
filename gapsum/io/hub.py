"""Requests through the Hugging Face hub's client, for models, data sets and corpora alike."""

import socket
import threading
from collections.abc import Callable
from typing import TypeVar

from gapsum.io.retries import retrying, root_cause
from gapsum.io.services import hub_session
from gapsum.runtime.errors import GapsumError, JobFailedError

T = TypeVar("T")

_has_answered = threading.Event()


def ask_hub(action: Callable[[], T], repository: str, failure: str, remedy: str) -> T:
    """Run `action` with retries. Its error is told between `failure` and `remedy`."""

    def attempt() -> T:
        hub_session()  # Each time, since the client drops its session after a failed connection.
        try:
            result = action()
        except Exception as error:
            if _is_without_internet(root_cause(error)):
                raise GapsumError("this machine cannot look up its address") from error
            raise
        _has_answered.set()
        return result

    try:
        return retrying(attempt, f"hf://{repository}")
    except JobFailedError as error:
        raise JobFailedError(f"{failure} ({error}). Run the command again later. {remedy}") from error
    except (GapsumError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise GapsumError(f"{failure} ({reason}). {remedy}") from error


def _is_without_internet(cause: BaseException) -> bool:
    """That does not pass, and a mistyped folder, which is taken for a model's name, must be refused at once."""
    return not _has_answered.is_set() and any(isinstance(it, socket.gaierror) for it in (cause, *cause.args))
