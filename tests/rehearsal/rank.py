"""`rank.py RANKS STEPS ARGUMENTS`: runs `gapsum ARGUMENTS` on the null GPU as the first rank, and stops it by SIGTERM
after so many steps. Its last line of output is what a steady step took, as JSON.
"""

import collections
import contextlib
import copy
import dataclasses
import importlib
import itertools
import json
import os
import signal
import statistics
import sys
import time

import constants
import names
import runtime
import torch
import traffic
from peers import Peers
from torch._dynamo.utils import counters

from gapsum.cli import main
from gapsum.training.loop import Loop

_WARM_UP_STEPS = 2


class Watch:
    def __init__(self, ranks, steps):
        self._peers, self._steps = Peers(ranks), steps
        self._loop, self._marks, self._within = None, [], collections.Counter()
        self.figures = {}
        train_step = getattr(Loop, names.TRAIN_STEP)

        def watched(loop, *given):
            if loop is not self._loop:  # A run that ran out of memory has a second one.
                self._loop, self._marks = loop, []
                for method, phase in names.ENGINE_PHASES.items():
                    self._count_within(loop.engine, method, phase)
            self._marks.append(self._totals())
            if len(self._marks) == steps + 1:
                self.figures = self._figures(loop, names.batch_of(given[0]))
                os.kill(os.getpid(), signal.SIGTERM)
            return train_step(loop, *given)

        setattr(Loop, names.TRAIN_STEP, watched)

    def _count_within(self, engine, method, phase):
        real = getattr(engine, method)

        def counting(*given, **named):
            before = runtime.counts()
            result = real(*given, **named)
            self._within.update({f"{phase} {name}": n - before[name] for name, n in runtime.counts().items()})
            self._within[phase] += 1
            return result

        setattr(engine, method, counting)

    def _totals(self):
        totals = runtime.counts()
        return collections.Counter(totals | self._within) + collections.Counter(
            exchanges=self._peers.blocking_exchanges,
            graphs=counters["stats"]["unique_graphs"] + totals["graph_captures"],
            seconds=time.process_time(),
        )

    def _figures(self, loop, work):
        """Counts are the highest of any steady step, logging steps included."""
        marks, engine = self._marks, loop.engine
        steady = [after - before for before, after in itertools.pairwise(marks[_WARM_UP_STEPS:])]

        steady = [step for step in steady if not step["graphs"]]  # Those count as late graphs.

        def most(*names):
            return max(sum(step[name] for name in names) for step in steady)

        return {
            "ranks": engine.world.size,
            "zero_stage": engine.layout.zero_stage,
            "passes": statistics.median_low(step["accumulate"] for step in steady),
            "syncs": most("syncs"),
            "syncs_in_passes": most("accumulate syncs"),
            "launches_in_passes": most("accumulate kernels", "accumulate products", "accumulate graph_launches"),
            "optimizer_kernels": most("step kernels") + _more_kernels_elsewhere(engine),
            "sent_gb": round(most("sent_bytes") / 1e9, 3),
            "gradient_gb": round(most("reduced_bytes") / 1e9, 3),
            "gathered_gb": round(most("gathered_bytes") / 1e9, 3),
            "optimizer_products": most("step products"),
            "optimizer_sent_gb": round(most("step sent_bytes") / 1e9, 4),
            "exchanges_in_passes": most("accumulate collectives"),
            "graph_nodes": marks[-1]["graph_nodes"],
            "graph_signals": marks[-1]["graph_signals"],
            "graph_waits": marks[-1]["graph_waits"],
            "misaligned_collectives": most("misaligned_collectives"),
            "blocking_host_exchanges": most("exchanges"),
            "late_graphs": marks[-1]["graphs"] - marks[_WARM_UP_STEPS]["graphs"],
            "untried_graphs": marks[-1]["graphs"] - marks[0]["graphs"],
            "graph_breaks": sum(counters["graph_break"].values()),
            "bad_launches": marks[-1]["bad_launches"] + marks[-1]["off_stream_launches"],
            "cudnn_launches": marks[-1]["cudnn_launches"],
            "host_ms": round(1000 * statistics.mean(step["seconds"] for step in steady), 1),
            "peak_gb": round(torch.cuda.max_memory_allocated() / 1e9, 2),
            "reserved_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
            "timeout_minutes": _shortest_timeout(),
        } | _pass_figures(engine, work)


def _more_kernels_elsewhere(engine):
    """How many more the update rules launch on the slices of the rank that needs most."""
    if engine.layout.zero_stage not in (1, 2):
        return 0
    kernels, world = collections.Counter(), copy.copy(engine.world)
    for partition, rule in zip(engine.partitions, names.optimizers_of(engine), strict=True):
        for rank in range(world.size):
            world.rank = rank
            other = type(rule)(dataclasses.replace(partition, slices=partition.slices_of(world.rank)), world, 0)
            gradients = torch.empty_like(partition.weights, device=partition.weights.device)
            before = runtime.counts()["kernels"]
            other.update(gradients, names.OptimizerStep(0.01, 1))
            kernels[world.rank] += runtime.counts()["kernels"] - before
    return max(kernels.values()) - kernels[0]


def _pass_figures(engine, work):
    """Of one more pass, outside any CUDA graph."""
    batch = work.micro_batches[0]
    if not hasattr(batch, "masked_labels"):
        return {}
    engine.graph = None  # There may be no room for another pass beside its memory. The run is about to stop.
    torch.cuda.empty_cache()
    with traffic.counted() as totals:
        getattr(engine, names.FORWARD_BACKWARD)(batch.to(engine.world.device), 0.0, last=False)
    sides = [len(batch.source.tokens), len(batch.labels)]
    return {
        "micro_batch": sides,
        "element_wise_kb_by_token": round(totals.total() / sum(sides) / 1e3),
        "largest_kernels": {name: round(size / sum(sides) / 1e3) for name, size in totals.most_common(20)},
    }


def _shortest_timeout():
    groups = torch.distributed.distributed_c10d._world.pg_map
    return groups and min(
        group._get_backend(torch.device("cuda")).options._timeout.total_seconds() / 60 for group in groups
    )


if __name__ == "__main__":
    fault = os.environ.get("REHEARSED_FAULT")
    constants.fold_on_the_cpu()
    watch = Watch(int(sys.argv[1]), int(sys.argv[2]))
    with getattr(importlib.import_module("faults"), fault)() if fault else contextlib.nullcontext():
        code = main(sys.argv[3:])
    print(json.dumps(watch.figures), flush=True)
    os._exit(0 if watch.figures and code in (0, 75) else code or 1)  # NCCL's own ending waits for peers.
