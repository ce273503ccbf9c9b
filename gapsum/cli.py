"""The `gapsum` command: it runs one command line, and turns errors into messages and exit codes."""

import contextlib
import os
import sys
import traceback
from collections.abc import Sequence

from gapsum.commands.table import command_name, overview, parse
from gapsum.runtime.credentials import has_credentials
from gapsum.runtime.errors import AlreadyReportedError, GapsumError
from gapsum.runtime.progress import forget_said, say

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit code."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    continues = False
    forget_said()
    try:
        if not arguments or (arguments[-1] in ("-h", "--help") and command_name(arguments) is None):
            print(overview(*arguments[:1]))
        elif arguments == ["--version"]:
            from importlib.metadata import version

            print(f"gapsum {version('gapsum')}")
        else:
            try:
                command, settings = parse(arguments)
            except SystemExit:  # argparse has printed the help.
                return 0
            continues = command.kind != "plain" and command.folder_for(settings) is not None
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
        return 141
    except OSError as error:
        say(f"gapsum: {error}")
        return 1
    except KeyboardInterrupt:
        say("gapsum: interrupted." + (" The same command continues the work." if continues else ""))
        return 130
    except Exception:
        if not has_credentials(report := traceback.format_exc()):
            raise
        say(report)  # Python's own report would show them.
        return 1
    return 0
