"""One start of a training stage on Ray Train.

Each node has one worker, which holds the node's GPUs and starts a rank for each. With a worker for each rank, Ray could
only pack or spread them, and not keep to the layout that was asked for.
"""

import functools
import socket
import time

import ray
import ray.train
from ray.train.collective import broadcast_from_rank_zero
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from cluster.ray_jobs.folder import Ending
from cluster.ray_jobs.node import REPORTING_SECONDS, Launch, run_on_node, worst
from gapsum.runtime.errors import StoppedError

_ASK_AGAIN_SECONDS = 30


class _NodeEndedError(Exception):
    """Its argument is the `Ending`. Only an exception makes Ray Train end the workers of the other nodes."""


def train(launch: Launch) -> Ending:
    """Restarts are left to the schedule, since Ray Train cannot tell bad input from a failure."""
    work = launch.work
    while True:
        trainer = DataParallelTrainer(
            functools.partial(_as_worker, launch),
            scaling_config=ray.train.ScalingConfig(
                num_workers=work.nodes,
                use_gpu="GPU" in work.resources,
                resources_per_worker=work.resources,
                placement_strategy="STRICT_SPREAD",
            ),
            run_config=ray.train.RunConfig(
                name="train",
                storage_path=launch.start.path,
                failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
            ),
        )
        try:
            trainer.fit()
            return Ending(0)
        except ray.train.PreemptionError:
            return Ending(StoppedError.exit_code, "a node was preempted")
        except ray.train.WorkerGroupError as error:
            return worst([_ending_of(failure) for failure in error.worker_failures.values() or [error]])
        except ray.train.ControllerError as error:
            # It does not wait for more than the cluster can grow to, but a lost node may come back.
            if type(error.controller_failure).__name__ != "InsufficientClusterResourcesError":
                raise
            time.sleep(_ASK_AGAIN_SECONDS)


def _ending_of(failure: Exception) -> Ending:
    if isinstance(failure, _NodeEndedError):
        return failure.args[0]
    if (death := getattr(failure, "health_check_failure", None)) is None:
        return Ending(None, f"{type(failure).__name__}: {failure}")
    if getattr(death, "preempted", False):
        return Ending(StoppedError.exit_code, "a node was preempted")
    return Ending(None, "Ray lost a worker or its node")


def _as_worker(launch: Launch) -> None:
    node, master = ray.train.get_context().get_world_rank(), None
    if launch.work.nodes > 1:
        master = broadcast_from_rank_zero(_free_address() if node == 0 else None)
    ending = run_on_node(launch, node, master)
    if ending.code != 0:
        time.sleep(REPORTING_SECONDS if master else 0)
        raise _NodeEndedError(ending)


def _free_address() -> tuple[str, int]:
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]
