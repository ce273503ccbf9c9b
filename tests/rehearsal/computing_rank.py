"""`computing_rank.py MEETING PLAN`: one rank that runs `gapsum` commands on the null GPU, with real values.

PLAN is a JSON list. Each entry has the `arguments`, and may have a `stop_after` step and a `fault` to plant.
The last line of output is a JSON list of what each command did.
"""

import contextlib
import io
import json
import os
import sys

import computing
import constants
import faults
import host_device
import torch.distributed as dist
from stopping import stopping_after

from gapsum.cli import main
from gapsum.model.memory import LOGITS_PER_CHUNK
from gapsum.training.engines import buckets


def run(arguments, stop_after=None, fault=None):
    host_device.counts.clear()
    planted = getattr(faults, fault)() if fault else contextlib.nullcontext()
    with (
        planted,
        stopping_after(stop_after),
        computing.random_first_weights(),
        contextlib.redirect_stderr(io.StringIO()) as said,
        host_device.HostDevice(),
    ):
        code = main(arguments)
    return {"code": code, "said": said.getvalue(), **host_device.counts}


if __name__ == "__main__":
    meeting, plan = sys.argv[1], json.loads(sys.argv[2])
    dist.init_process_group("gloo", meeting, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    constants.fold_on_the_cpu()
    host_device.install()
    # So that a small model has several buckets, and its loss several chunks.
    buckets.gradient_bucket_size = lambda ranks: 60_000
    LOGITS_PER_CHUNK["cuda"] = int(os.environ["LOGITS_PER_CHUNK"])
    print(json.dumps([run(**command) for command in plan]), flush=True)
