"""Runs the parts of the check, each as a process with a log and a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_LOG_LINES = 25


class Part:
    """Making one starts `python ARGUMENTS`. It has failed if anything is in `problems`."""

    def __init__(self, title, log, *arguments):
        print(f"{title} ...", file=sys.stderr, flush=True)
        self.title, self.log, self.problems, self.seconds = title, log, [], 0.0
        paths = [CHECKOUT, CHECKOUT / "tests" / "support", *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-P", *map(str, arguments)]
        self._began = time.monotonic()
        with open(log, "w") as file:
            # In a session of its own, so that the compiler's workers can be ended with it.
            self._process = subprocess.Popen(
                command, stdout=file, stderr=subprocess.STDOUT, cwd=CHECKOUT, env=env, start_new_session=True
            )

    def finish(self, deadline, expected_code=0):
        try:
            if (code := self._process.wait(max(deadline - time.monotonic(), 0))) != expected_code:
                self.problems.append(f"It exited with {code}.")
        except subprocess.TimeoutExpired:
            self.problems.append("Its time ran out. `MINUTES=N` gives the check more.")
        finally:
            self.kill()
        self.seconds = time.monotonic() - self._began
        return self

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def require(self, condition, problem):
        if not condition:
            self.problems.append(problem)

    def lines(self):
        return self.log.read_text(errors="replace").splitlines()

    def end_of_log(self):
        return "\n".join(self.lines()[-_LOG_LINES:])
