"""Runs one `gapsum` command line, and turns errors into messages and exit codes.

To follow a command, look its name up in `commands/table.py`. That names a module's `Command`, whose `run` is called.
"""

import contextlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gapsum.commands.table import command_name, help_overview, parse
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import AlreadyReportedError, GapsumError
from gapsum.runtime.progress import reset_say_once, say

if TYPE_CHECKING:
    from gapsum.commands.command import Command

__all__ = ["main"]

# The exit codes that a shell reports for a process that SIGINT or SIGPIPE has ended.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    is_resumable = False
    reset_say_once()
    try:
        if _asks_for_overview(arguments):
            print(help_overview(*arguments[:1]))
        elif arguments == ["--version"]:
            from importlib.metadata import version

            print(f"gapsum {version('gapsum')}")
        else:
            try:
                command, settings = _parse(arguments)
            except SystemExit:  # argparse has printed the help.
                return 0
            # A job that works in a folder of its own continues from there. A "plain" command starts afresh.
            is_resumable = command.kind != "plain" and command.folder_for(settings) is not None
            command.run(settings)
        sys.stdout.flush()
    except AlreadyReportedError as error:
        return error.exit_code
    except GapsumError as error:
        say(f"gapsum: {error}")
        return error.exit_code
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Python would complain once more when it flushes at exit.
        with contextlib.suppress(OSError):  # A `StringIO` has no descriptor.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _EXIT_BROKEN_PIPE
    except OSError as error:
        say(f"gapsum: {error}")
        return 1
    except KeyboardInterrupt:
        say("gapsum: interrupted. The same command continues the work." if is_resumable else "gapsum: interrupted.")
        return _EXIT_INTERRUPTED
    except Exception:
        report = traceback.format_exc()
        if not has_credentials(report):
            raise
        say(report)  # `say` takes out the credentials, which Python's own traceback would show.
        return 1
    return 0


def _parse(arguments: Sequence[str]) -> tuple["Command[Any]", Any]:
    """Return the command and its settings. A command line with `--on` may also have the flags of `gapsum submit`."""
    try:
        return parse(arguments)
    except GapsumError:
        submission = pkgutil.resolve_name("cluster.jobs.placement:as_submission")(arguments)
        if submission is None:
            raise
    return parse(submission)


def _asks_for_overview(arguments: Sequence[str]) -> bool:
    """Return whether a command line is empty, or asks for help without naming a whole command."""
    if not arguments:
        return True
    return arguments[-1] in ("-h", "--help") and command_name(arguments) is None
