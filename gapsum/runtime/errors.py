"""Defines the errors that reach the user as one message and an exit code, without a traceback."""

import importlib.util

from gapsum.runtime.credentials import redact


class GapsumError(Exception):
    """The input is bad. The message names the file, line or setting, and the remedy.

    The other errors derive from this one. No message keeps the credentials of a URL.
    """

    exit_code = 2

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))


class MissingInputError(GapsumError):
    """An input does not exist, or is not finished. In a recipe, an earlier stage may have yet to make it."""

    def __init__(self, message: str, path: str = "") -> None:  # With the default, it can be unpickled.
        super().__init__(message)
        self.path = path


class JobFailedError(GapsumError):
    """The input was fine, but the work could not be finished."""

    exit_code = 1


class StoppedError(GapsumError):
    """The job saved its work on a signal; the same command continues it."""

    exit_code = 75  # EX_TEMPFAIL


class AlreadyReportedError(GapsumError):
    """Another process of this job has printed the cause."""

    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class DivergedError(JobFailedError):
    """A loss, gradient or weight is not finite."""


def require_extra(module: str, extra: str, needed_by: str) -> None:
    """Raise if an optional module is not installed, and name the extra that installs it."""
    if not importlib.util.find_spec(module):
        raise GapsumError(f"{needed_by} needs {module}. In gapsum's folder, run: pip install '.[{extra}]'")


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message without its full stop, or its class's name if it has no message."""
    line = str(error).strip().partition("\n")[0].rstrip(". ")
    return line or type(error).__name__
