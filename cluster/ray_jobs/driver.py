"""The Ray job that `submit ray` starts. It stays on the head node and runs each start of a stage as a Ray task."""

import dataclasses
import os
import sys
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.ray_data.session import ray_session
from cluster.ray_jobs.folder import Ending, JobFolder, JobPlan, Start, Work
from cluster.ray_jobs.node import Launch, run_on_node
from cluster.ray_jobs.schedule import Schedule
from gapsum.io.folder import owned
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.runtime.signals import handling_stop_signals

_ROUND_SECONDS = 0.5


# A worker serves one call, so that nothing of a stage is left in it.
@ray.remote(max_retries=0, max_calls=1)
def gapsum_stage(launch: Launch, *, on_train: bool) -> Ending:
    if not on_train:
        return run_on_node(launch)
    from cluster.ray_jobs.train import train

    return train(launch)


class RayCluster:
    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._context = ray.get_runtime_context()
        self._environment = {name: os.environ.get(name, "") for name in plan.variables}
        self.look()

    def look(self) -> None:
        self._nodes: list[dict[str, float]] = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def launch(self, work: Work, start: Start) -> Any:
        # Ray Train keeps several processes on the head node for each run: too much for a sweep's many small cells.
        on_train = work.kind == "ranks" and (work.family is None or work.nodes > 1)
        if on_train or work.kind == "ray":  # This task only directs others, and must outlive their nodes.
            here = NodeAffinitySchedulingStrategy(self._context.get_node_id(), soft=False)
            options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": here}
        else:
            others = dict(work.resources)
            options = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0)}
            options |= {"memory": others.pop("memory", None), "resources": others}
        if work.kind == "ray":
            work = self._with_workers(work)
        launch = Launch(work, start, self._plan.working_folder, self._context.gcs_address, self._environment)
        return gapsum_stage.options(name=work.name, **options).remote(launch, on_train=on_train)

    def _with_workers(self, work: Work) -> Work:
        """Without --cpus, a node stands for all CPUs of the largest."""
        if any(argument.startswith("--workers=") for argument in work.arguments):
            return work
        workers = work.nodes * max(1, *(int(node.get("CPU", 0)) for node in self._nodes))
        return dataclasses.replace(work, arguments=[work.arguments[0], f"--workers={workers}", *work.arguments[1:]])

    def ending(self, ticket: Any) -> Ending | None:
        if not ray.wait([ticket], timeout=0)[0]:
            return None
        try:
            return ray.get(ticket)
        except ray.exceptions.RayTaskError as error:
            return Ending(None, f"{type(error.cause).__name__}: {error.cause}")
        except ray.exceptions.OutOfMemoryError:
            return Ending(None, "Ray ended it, because its node ran out of memory")
        except ray.exceptions.RayError as error:
            return Ending(None, f"Ray lost its worker or its node: {type(error).__name__}")

    def withdraw(self, ticket: Any) -> None:
        ray.cancel(ticket, force=True)

    def shortage(self, work: Work) -> str | None:
        needs = work.resources.items()
        fitting = sum(all(node.get(name, 0) >= amount for name, amount in needs) for node in self._nodes)
        if work.kind == "ray" or fitting >= work.nodes:
            return None
        return f"Waiting for {work.needs()}. The cluster has {fitting} such: add nodes, or cancel and ask for less."


def drive(folder: JobFolder) -> int:
    plan = folder.plan()
    with owned(folder.path), ray_session("auto"):
        cluster = RayCluster(plan)
        schedule = Schedule(folder, plan, cluster)
        with handling_stop_signals(lambda _: schedule.cancel_all()):  # From `ray job stop`.
            while schedule.advance():
                time.sleep(_ROUND_SECONDS)
                if "waiting" in schedule.states:
                    cluster.look()
    return int(any(state != "finished" for state in schedule.states))


if __name__ == "__main__":
    try:
        sys.exit(drive(JobFolder(sys.argv[1])))
    except GapsumError as error:
        say(f"gapsum: {error}")
        sys.exit(error.exit_code)
