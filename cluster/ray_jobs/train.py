"""Runs one attempt at a training stage through Ray Train.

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

from cluster.ray_jobs.folder import AttemptResult
from cluster.ray_jobs.node import Launch, root_cause, run_on_node
from gapsum.runtime.errors import StoppedError
from gapsum.training.distributed.processes import GRACE_SECONDS

# How long to wait before asking again for nodes that the cluster lacks.
_RETRY_SECONDS = 30
_PREEMPTED = AttemptResult(StoppedError.exit_code, "a node was preempted")


class _NodeFailedError(Exception):
    """Carries a node's `AttemptResult`. Only an exception makes Ray Train end the workers of the other nodes."""


def run_with_ray_train(launch: Launch) -> AttemptResult:
    """Run the attempt on all its nodes. The driver restarts it, since Ray Train cannot tell bad input from a crash."""
    while True:
        trainer = _make_trainer(launch)
        try:
            trainer.fit()
            return AttemptResult(0)
        except ray.train.PreemptionError:
            return _PREEMPTED
        except ray.train.WorkerGroupError as error:
            failures = list(error.worker_failures.values()) or [error]
            return root_cause([_result_of_failure(failure) for failure in failures])
        except ray.train.ControllerError as error:
            # Ray Train does not wait for more than the cluster can grow to, but a lost node may come back.
            if type(error.controller_failure).__name__ != "InsufficientClusterResourcesError":
                raise
            time.sleep(_RETRY_SECONDS)


def _make_trainer(launch: Launch) -> DataParallelTrainer:
    stage = launch.stage
    return DataParallelTrainer(
        functools.partial(_run_worker, launch),
        scaling_config=ray.train.ScalingConfig(
            num_workers=stage.nodes,
            use_gpu="GPU" in stage.reserved,
            resources_per_worker=stage.reserved,
            placement_strategy="STRICT_SPREAD",
        ),
        run_config=ray.train.RunConfig(
            name="train",
            storage_path=launch.attempt_folder.path,
            failure_config=ray.train.FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    )


def _result_of_failure(failure: Exception) -> AttemptResult:
    """Translate the exception that Ray Train reports for one worker."""
    if isinstance(failure, _NodeFailedError):
        return failure.args[0]
    worker_death = getattr(failure, "health_check_failure", None)
    if worker_death is None:
        return AttemptResult(None, f"{type(failure).__name__}: {failure}")
    if getattr(worker_death, "preempted", False):
        return _PREEMPTED
    return AttemptResult(None, "Ray lost a worker or its node")


def _run_worker(launch: Launch) -> None:
    """Agree with the other workers on where the ranks meet, and run this node's ranks."""
    node = ray.train.get_context().get_world_rank()
    master = None
    if launch.stage.nodes > 1:
        master = broadcast_from_rank_zero(_free_address() if node == 0 else None)
    result = run_on_node(launch, node, master)
    if result.exit_code != 0:
        if master:  # The ranks of the other nodes may still be printing the cause.
            time.sleep(GRACE_SECONDS)
        raise _NodeFailedError(result)


def _free_address() -> tuple[str, int]:
    """Return this node's address and a port that is free on it."""
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]
