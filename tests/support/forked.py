"""Real gapsum processes that start in a moment, since they are forks of one that has imported torch and DeepSpeed.

The launcher is the product's own, and its ranks are its children. Only `exec` is left out.
"""

import contextlib
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import psutil
import pytest

_PRELOADED = ["deepspeed", "gapsum.training.rank", "pretrain.training.task", "tensorboard.summary.writer.record_writer"]
_CONTEXT = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def fork_server():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}.items():
            patch.setenv(name, value)
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        multiprocessing.forkserver.ensure_running()
        try:
            yield
        finally:
            for job in Job.started:
                job.end()
            multiprocessing.forkserver._forkserver._stop()


class Job:
    """`gapsum ARGUMENTS`. Each rank first calls `hook`, a (module, function, *arguments), with its number in front."""

    started = []  # noqa: RUF012

    def __init__(self, arguments, hook=None):
        self._folder = tempfile.TemporaryDirectory()
        given = ([str(argument) for argument in arguments], hook, self._folder.name, dict(os.environ))
        self._process = _CONTEXT.Process(target=_launcher, args=given)
        self._process.start()
        self.started.append(self)

    @property
    def code(self):
        return self._process.exitcode

    @property
    def said(self):
        return Path(self._folder.name, "said").read_text()

    def wait(self, expect=None):
        """Until the launcher and every rank have ended by themselves."""
        try:
            wait_until(lambda: self.code is not None and not self._living_ranks(), lambda: self.said)
        finally:
            self.end()
        assert "Traceback" not in self.said, self.said
        assert expect in (None, self.code), self.said
        return self

    def end(self):
        self._process.kill()
        for rank in self._living_ranks():
            rank.kill()

    def _living_ranks(self):
        ranks = []
        for note in Path(self._folder.name).glob("rank-*"):
            _, pid, began = note.name.split("-")
            with contextlib.suppress(psutil.Error):
                rank = psutil.Process(int(pid))
                if abs(rank.create_time() - float(began)) < 1 and rank.status() != psutil.STATUS_ZOMBIE:
                    ranks.append(rank)
        return ranks


def wait_until(condition, explanation=lambda: "It did not come about."):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, explanation()
        time.sleep(0.02)


def _launcher(arguments, hook, folder, environment):
    class ForkedRank(subprocess.Popen):
        def _execute_child(self, command, executable, preexec, close_fds, pass_fds, cwd, env, *rest):
            if command[1:4] != ["-P", "-m", "gapsum"]:
                return super()._execute_child(command, executable, preexec, close_fds, pass_fds, cwd, env, *rest)
            self.pid, self._child_created = os.fork(), True
            if self.pid == 0:
                os.environ.update(env)
                Path(folder, f"rank-{os.getpid()}-{psutil.Process().create_time()}").touch()
                _run(command[4:], hook)
            return None

    os.environ.clear()
    os.environ.update(environment | {"TMPDIR": folder})
    tempfile.tempdir = None
    os.chdir(folder)
    log = os.open("said", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    subprocess.Popen = ForkedRank
    _run(arguments, hook if "--processes=1" in arguments else None)


def _run(arguments, hook):
    from gapsum.cli import main

    try:
        if hook:
            getattr(importlib.import_module(hook[0]), hook[1])(int(os.environ.get("RANK", 0)), *hook[2:])
        code = main(arguments)
        threading._shutdown()  # As the interpreter does, so that a thread that never ends shows.
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stderr.flush()
    os._exit(code)
