"""Tells a stalled actor from a slow one.

Time alone cannot: the last merge of a crawl takes hours, and a throttled reader waits for minutes. So when a call is
late, a task on the actor's node probes the thread that does the work. If that thread never runs, the actor has
stalled.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections import defaultdict
from typing import Any, NamedTuple

import psutil

from gapsum.runtime.progress import format_duration, warn

_DEFAULT_LIMIT_SECONDS, _LIMIT_PER_LONGEST_CALL = 300.0, 3
_PROBES_PER_LIMIT = 4
# A probe may have to wait for a new process on a busy node.
_PROBE_TIMEOUT_SECONDS = 60.0
# A call that lasts this many limits gets a warning even if its actor is active, since it may be in an endless loop.
_WARN_AFTER_LIMITS = 6


class ActorLocation(NamedTuple):
    """Names the node and the process of an actor."""

    node_id: str
    node: str
    pid: int


class StalledError(Exception):
    """Says that an actor has done nothing for longer than the limit."""


def locate_this_actor() -> ActorLocation:
    """Return the location of the actor that calls this."""
    import ray

    node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
    return ActorLocation(ray.get_runtime_context().get_node_id(), node, os.getpid())


class StallWatch:
    """Waits for the calls of one job, inside one event loop, and notices when an actor has stalled."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes, self._longest_call_seconds = minutes, 0.0
        self._probe_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def result(self, reference: Any, role: str, location: ActorLocation, attempt: int) -> Any:
        """Return a call's result, or raise StalledError. Each further attempt at the same work gets twice the time."""
        if self._minutes == 0:
            return await reference
        call = asyncio.ensure_future(reference)
        actor_name = f"The {role} with process {location.pid} on {location.node}"
        call_seconds = idle_seconds = 0.0
        last_activity = None
        has_warned = False
        try:
            while True:
                limit = self._limit_seconds() * 2 ** (attempt - 1)
                waited = await _wait_awake(call, limit / _PROBES_PER_LIMIT)
                call_seconds += waited
                activity = None if call.done() else await self._probe(location, call)
                if call.done():
                    self._longest_call_seconds = max(self._longest_call_seconds, call_seconds)
                    return call.result()

                if activity is None or activity == last_activity:
                    idle_seconds += waited
                else:
                    idle_seconds = 0
                    last_activity = activity
                if idle_seconds >= limit:
                    raise StalledError(f"{actor_name} has stalled: it did nothing for {format_duration(idle_seconds)}.")
                if not has_warned and call_seconds >= _WARN_AFTER_LIMITS * limit:
                    warn(f"{actor_name} has been busy with one task for {format_duration(call_seconds)}.")
                    has_warned = True
        finally:
            call.cancel()

    def _limit_seconds(self) -> float:
        """Return how long an actor may do nothing."""
        if self._minutes:
            return 60 * self._minutes
        return max(_DEFAULT_LIMIT_SECONDS, _LIMIT_PER_LONGEST_CALL * self._longest_call_seconds)

    async def _probe(self, location: ActorLocation, call: "asyncio.Future[Any]") -> tuple[float, ...] | None:
        """Return the actor's activity counters, or None if its node does not answer.

        A probe that fails is no sign of a stall, so it returns a value that counts as a change.
        """
        import ray

        async with self._probe_locks[location.node_id]:  # Otherwise Ray would start a process for each probe.
            on_actors_node = {"ray.io/node-id": location.node_id}
            task = ray.remote(num_cpus=0, max_retries=0, label_selector=on_actors_node)(_read_activity)
            probe = asyncio.ensure_future(task.remote(location.pid))
            try:
                await _wait_awake(probe, _PROBE_TIMEOUT_SECONDS, call)
                if not probe.done():
                    return None
                return (time.monotonic(),) if probe.exception() else probe.result()
            finally:
                probe.cancel()


async def _wait_awake(future: "asyncio.Future[Any]", seconds: float, *others: "asyncio.Future[Any]") -> float:
    """Wait until any of the futures is done or the time is over, and return the seconds waited.

    The time is counted in short ticks, so a suspension of this process counts as only one tick.
    """
    tick, waited = min(seconds, 1.0), 0.0
    while waited < seconds:
        done, _ = await asyncio.wait([future, *others], timeout=tick, return_when=asyncio.FIRST_COMPLETED)
        if done:
            break
        waited += tick
    return waited


def _read_activity(pid: int) -> tuple[float, ...]:
    """Return counters that change whenever a process's main thread or one of its child processes runs.

    The other threads do not count, since Ray's own threads keep running in a process that hangs.
    """
    process = psutil.Process(pid)
    main_thread = min(process.threads(), key=lambda thread: thread.id != pid)
    child_seconds = 0.0
    for child in process.children(recursive=True):  # A user's scorer may leave its work to other programs.
        with contextlib.suppress(psutil.Error):
            child_seconds += sum(child.cpu_times()[:2])
    return main_thread.user_time + main_thread.system_time, sum(process.num_ctx_switches()), child_seconds
