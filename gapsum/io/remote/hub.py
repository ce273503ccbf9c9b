"""Makes requests through the Hugging Face hub's client, with retries, for models, data sets and corpora alike."""

import socket
import threading
from collections.abc import Callable
from typing import TypeVar

from gapsum.io.remote.retries import root_cause, with_retries
from gapsum.io.remote.services import hub_session
from gapsum.runtime.errors import GapsumError, JobFailedError

T = TypeVar("T")

# Is set once the hub has answered any request of this process.
_has_answered = threading.Event()


def ask_hub(action: Callable[[], T], repository: str, failure: str, remedy: str) -> T:
    """Return the result of `action`, which asks the hub about `repository`, and retry faults that may pass.

    The message of an error consists of `failure`, the cause in parentheses, and `remedy`.
    """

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
        return with_retries(attempt, f"hf://{repository}")
    except JobFailedError as error:
        raise JobFailedError(f"{failure} ({error}). Run the command again later. {remedy}") from error
    except (GapsumError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise GapsumError(f"{failure} ({reason}). {remedy}") from error


def _is_without_internet(cause: BaseException) -> bool:
    """Return whether the hub's address cannot be looked up, and the hub has never answered this process.

    Such a fault is not retried: a mistyped folder is taken for the name of a model, and must be refused at once.
    """
    if _has_answered.is_set():
        return False
    return any(isinstance(error, socket.gaierror) for error in (cause, *cause.args))
