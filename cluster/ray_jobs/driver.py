"""Runs as the Ray job that `submit ray` starts. It stays on the head node, and starts a Ray task for each attempt.

Queued jobs start this module by its name, as `python -m cluster.ray_jobs.driver JOB_FOLDER`.
"""

import dataclasses
import os
import sys
import time
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.ray_data.session import ray_session
from cluster.ray_jobs.folder import AttemptFolder, AttemptResult, JobFolder, JobPlan, RayStage
from cluster.ray_jobs.node import Launch, run_on_node
from cluster.ray_jobs.schedule import StageScheduler
from gapsum.io.folder import own_folder
from gapsum.runtime.errors import GapsumError
from gapsum.runtime.progress import say
from gapsum.runtime.signals import handling_stop_signals

_POLL_SECONDS = 0.5


# A worker serves one call, so that nothing of a stage is left in it.
@ray.remote(max_retries=0, max_calls=1)
def gapsum_stage(launch: Launch, *, use_ray_train: bool) -> AttemptResult:
    """Run one attempt at a stage, on this task's node or through Ray Train."""
    if not use_ray_train:
        return run_on_node(launch)
    from cluster.ray_jobs.train import run_with_ray_train

    return run_with_ray_train(launch)


class RayTaskRunner:
    """Runs attempts as Ray tasks. This is the `StageRunner` of a real cluster."""

    def __init__(self, plan: JobPlan) -> None:
        self._plan = plan
        self._context = ray.get_runtime_context()
        self._job_environment = {name: os.environ.get(name, "") for name in plan.variables}
        self.refresh_nodes()

    def refresh_nodes(self) -> None:
        """Ask Ray which nodes are alive, and what resources they have."""
        self._node_resources: list[dict[str, float]] = [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def launch(self, stage: RayStage, attempt_folder: AttemptFolder) -> Any:
        """Queue a Ray task for the attempt, and return its reference."""
        # Ray Train keeps several processes on the head node for each run, which is too many for a sweep's small cells.
        use_ray_train = stage.kind == "ranks" and (stage.family is None or stage.nodes > 1)
        if use_ray_train or stage.kind == "ray":
            # The task only directs workers elsewhere. It stays on the head node so that it outlives their nodes.
            on_head_node = NodeAffinitySchedulingStrategy(self._context.get_node_id(), soft=False)
            options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": on_head_node}
        else:
            options = _task_options(stage.reserved)
        if stage.kind == "ray":
            stage = self._with_default_workers(stage)
        launch = Launch(
            stage, attempt_folder, self._plan.working_folder, self._context.gcs_address, self._job_environment
        )
        return gapsum_stage.options(name=stage.name, **options).remote(launch, use_ray_train=use_ray_train)

    def _with_default_workers(self, stage: RayStage) -> RayStage:
        """Add --workers if the stage has none. Each of its nodes then counts for all CPUs of the largest node."""
        if any(argument.startswith("--workers=") for argument in stage.arguments):
            return stage
        largest_node_cpus = max(int(resources.get("CPU", 0)) for resources in self._node_resources)
        workers = stage.nodes * max(largest_node_cpus, 1)
        command_word, *other_words = stage.arguments
        return dataclasses.replace(stage, arguments=(command_word, f"--workers={workers}", *other_words))

    def result(self, task: Any) -> AttemptResult | None:
        """Return how the task ended, or None if it has not."""
        ended, _ = ray.wait([task], timeout=0)
        if not ended:
            return None
        try:
            return ray.get(task)
        except ray.exceptions.RayTaskError as error:
            return AttemptResult(None, f"{type(error.cause).__name__}: {error.cause}")
        except ray.exceptions.OutOfMemoryError:
            return AttemptResult(None, "Ray ended it, because its node ran out of memory")
        except ray.exceptions.RayError as error:
            return AttemptResult(None, f"Ray lost its worker or its node: {type(error).__name__}")

    def withdraw(self, task: Any) -> None:
        """Cancel a task whose command has not begun."""
        ray.cancel(task, force=True)

    def shortage(self, stage: RayStage) -> str | None:
        """Return a message if the cluster has too few nodes that are large enough for the stage."""
        large_enough = sum(_has_all(resources, stage.reserved) for resources in self._node_resources)
        if stage.kind == "ray" or large_enough >= stage.nodes:
            return None
        return (
            f"Waiting for {stage.describe_needs()}. "
            f"The cluster has {large_enough} such: add nodes, or cancel and ask for less."
        )


def _task_options(reserved: dict[str, float]) -> dict[str, Any]:
    """Return the options with which a Ray task reserves these resources."""
    custom = {name: amount for name, amount in reserved.items() if name not in ("CPU", "GPU", "memory")}
    return {
        "num_cpus": reserved["CPU"],
        "num_gpus": reserved.get("GPU", 0),
        "memory": reserved.get("memory"),
        "resources": custom,
    }


def _has_all(available: dict[str, float], needed: dict[str, float]) -> bool:
    return all(available.get(name, 0) >= amount for name, amount in needed.items())


def run_job(folder: JobFolder) -> int:
    """Run the plan in `folder` to its end. Return 0 if every stage has finished, and otherwise 1."""
    plan = folder.plan()
    with own_folder(folder.path), ray_session("auto"):
        runner = RayTaskRunner(plan)
        schedule = StageScheduler(folder, plan, runner)
        with handling_stop_signals(lambda _: schedule.cancel_all()):  # `ray job stop` sends such a signal.
            while schedule.advance():
                time.sleep(_POLL_SECONDS)
                if "waiting" in schedule.states:
                    runner.refresh_nodes()
    return 0 if all(state == "finished" for state in schedule.states) else 1


if __name__ == "__main__":
    try:
        sys.exit(run_job(JobFolder(sys.argv[1])))
    except GapsumError as error:
        say(f"gapsum: {error}")
        sys.exit(error.exit_code)
