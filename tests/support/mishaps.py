"""Hooks for the ranks of a `forked.Job`, and a disk that can be filled."""

import contextlib
import json
import os
import pkgutil
import resource
import shutil
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

from gapsum.io.remote import retries

PHASES = {
    "step": "gapsum.training.loop:Loop.train_step",
    "validation": "gapsum.training.loop:Loop.validate",
    "save": "gapsum.training.checkpoint.saving:CheckpointSaver.start_save",
    "flush": "gapsum.training.checkpoint.saving:_PartWriter.flush",
    "commit": "gapsum.training.checkpoint.saving:CheckpointSaver._commit",
    "restore": "gapsum.training.rank:load_checkpoint",
    "export": "gapsum.training.rank:_TrainingRank.finish",
}


def _replace(phase, replacement):
    """`replacement` gets the phase's own function before its arguments."""
    module, _, name = PHASES[phase].partition(":")
    owner, _, name = name.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: replacement(original, *arguments))


def _at_each_call(phase, action, afterwards=lambda: None):
    """Calls of Python and of C functions within the phase are the clock by which a moment is chosen."""

    def observe(frame, event, _):
        if event in ("call", "c_call") and frame.f_code is not watched.__code__:
            action(frame)

    def watched(original, *arguments):
        before = sys.getprofile()
        sys.setprofile(observe)
        try:
            return original(*arguments)
        finally:
            sys.setprofile(before)
            afterwards()

    _replace(phase, watched)


def count_calls(rank, folder):
    """Writes how many calls each phase makes, each time, into FOLDER/PHASE-RANK."""

    def count_in(phase):
        calls = []

        def note():
            with open(f"{folder}/{phase}-{rank}", "a") as file:
                print(len(calls), file=file)
            calls.clear()

        _at_each_call(phase, lambda frame: calls.append(None), note)

    for phase in PHASES:
        count_in(phase)


def kill_at(rank, chosen_rank, phase, calls, victim, note):
    """SIGKILL for the "rank" itself or its "launcher", after it has made so many calls within the phase."""
    left = [calls]

    def count(frame):
        left[0] -= 1
        if left[0] == 0:
            Path(note).write_text(json.dumps([line.name for line in traceback.extract_stack(frame)]))
            os.kill(os.getpid() if victim == "rank" else os.getppid(), signal.SIGKILL)

    if rank == chosen_rank:
        _at_each_call(phase, count)


def wait_for_file(rank, path):
    def held(original, *arguments):
        while not os.path.exists(path):
            time.sleep(0.02)
        return original(*arguments)

    _replace("step", held)


def miscompile(rank, chosen_rank):
    """The compiler is left out, and on one rank what stands in for its blocks is wrong."""
    from gapsum.model.losses import cross_entropy as loss
    from gapsum.model.packed import layers

    loss._compiled_logit_gradient = lambda: loss._logit_gradient

    def compiled(sublayer):
        def run(*given):
            residual = sublayer(*given)
            return residual._replace(stream=residual.stream.roll(int(rank == chosen_rank), 0))

        return run

    layers._compiled = compiled


def run_out_of_memory(rank, chosen_rank, from_step, most_tokens):
    """As a GPU would, with larger micro-batches. Step 0 is the trial."""
    import torch

    from gapsum.model.pegasus.network import PegasusNetwork

    steps, forward = [0], PegasusNetwork.forward

    def counted(original, loop, *arguments):
        steps.append(loop.step + 1)
        return original(loop, *arguments)

    def limited(model, batch):
        if rank == chosen_rank and steps[-1] >= from_step and batch.size > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(model, batch)

    miscompile(rank, None)
    _replace("step", counted)
    PegasusNetwork.forward = limited


def own_access_key(rank):
    os.environ["AWS_ACCESS_KEY_ID"] = f"rank{rank}"


def retry_at_once(rank):
    retries._RETRY_WAITS = (0, 0, 0)


def limit_files(rank, most_bytes):
    if most_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


class Disk:
    """A small file system. Where none may be mounted, it is a plain folder, and the writers must apply `limit`."""

    def __init__(self, path, is_mounted):
        self.path, self.is_mounted, self.limit = path, is_mounted, None

    def fill(self, leaving):
        if self.is_mounted:
            (self.path / "ballast").write_bytes(b"x" * (shutil.disk_usage(self.path).free - leaving))
        else:
            self.limit = leaving // 4

    def make_room(self):
        (self.path / "ballast").unlink(missing_ok=True)
        self.limit = None


@contextlib.contextmanager
def small_disk(folder):
    """The mount is private to a process of its own, and so goes away whatever becomes of the test."""
    folder.mkdir()
    script = 'exec unshare -rm sh -c \'mount -t tmpfs -o size=16m tmpfs "$0" && echo mounted && read end\' "$0"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["sh", "-c", script, folder], **pipes) as holder:
        inside = f"/proc/{holder.pid}/root{folder}"
        is_mounted = bool(holder.stdout.readline()) and os.access(inside, os.W_OK)
        yield Disk(Path(inside) if is_mounted else folder, is_mounted)


def slow_steps(rank, seconds):
    _replace("step", lambda original, *arguments: time.sleep(seconds) or original(*arguments))


def freeze_at(rank, chosen_rank, step, how):
    """By SIGSTOP, or by a call that never returns. A `chosen_rank` of None is all."""

    def frozen(original, loop, *arguments):
        if chosen_rank in (rank, None) and loop.step == step:
            time.sleep(3600) if how == "hang" else os.kill(os.getpid(), signal.SIGSTOP)
        return original(loop, *arguments)

    _replace("step", frozen)
