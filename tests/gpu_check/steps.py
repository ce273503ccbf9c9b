"""`steps.py stop STEP ARGUMENTS` runs `gapsum ARGUMENTS`, and stops it by a signal after that step.

`steps.py profile STEP FILE ARGUMENTS` runs it to its end, and writes the kernels of that step and the next as JSON.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from stopping import stopping_after
from torch.profiler import DeviceType, ProfilerActivity, profile

from gapsum.cli import main
from gapsum.training.loop import Loop

_PROFILED_STEPS = 2


@contextlib.contextmanager
def profiling(first_step, file):
    on_gpu, train_on = torch.cuda.is_available(), Loop.train_step
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])

    def train_and_profile(loop, *arguments):
        step = loop.step + 1
        if on_gpu and step in (first_step, first_step + _PROFILED_STEPS):
            torch.cuda.synchronize()  # The host is a step ahead.
        if step == first_step:
            profiler.start()
        elif step == first_step + _PROFILED_STEPS:
            profiler.stop()
            Path(file).write_text(json.dumps(slowest_kernels(profiler, on_gpu)))
        return train_on(loop, *arguments)

    with mock.patch.object(Loop, "train_step", train_and_profile):
        yield


def slowest_kernels(profiler, on_gpu):
    """Return each kernel's name, and its milliseconds and calls in one step. On a CPU they are torch's operators."""
    kernels = [
        {
            "name": event.key,
            "ms": (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000 / _PROFILED_STEPS,
            "calls": event.count / _PROFILED_STEPS,
        }
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    return sorted(kernels, key=lambda kernel: -kernel["ms"])


if __name__ == "__main__":
    mode, step, *arguments = sys.argv[1:]
    with stopping_after(int(step)) if mode == "stop" else profiling(int(step), arguments.pop(0)):
        sys.exit(main(arguments))
