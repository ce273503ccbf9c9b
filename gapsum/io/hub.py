"""Requests through the Hugging Face hub's client, for models, data sets and corpora alike."""

from collections.abc import Callable
from typing import TypeVar

from gapsum.io.retries import retrying
from gapsum.io.services import hub_session
from gapsum.runtime.errors import GapsumError, JobFailedError

T = TypeVar("T")


def ask_hub(action: Callable[[], T], repository: str, failure: str, remedy: str) -> T:
    """Run `action` with retries. Its error is told between `failure` and `remedy`."""

    def attempt() -> T:
        hub_session()  # Each time, since the client drops its session after a failed connection.
        return action()

    try:
        return retrying(attempt, f"hf://{repository}")
    except JobFailedError as error:
        raise JobFailedError(f"{failure} ({error}). Run the command again later. {remedy}") from error
    except (GapsumError, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise GapsumError(f"{failure} ({reason}). {remedy}") from error
