"""Tells a stalled actor from a slow one.

Time alone cannot: the last merge of a crawl takes hours, and a throttled reader waits for minutes. So when a call is
late, a task on the actor's node looks at the thread that does the work. If that never runs, the actor has stalled.
"""

import asyncio
import contextlib
import os
import socket
import time
from collections import defaultdict
from typing import Any, NamedTuple

import psutil

from gapsum.runtime.progress import duration, warn

_USUAL_SECONDS, _TIMES_THE_LONGEST = 300.0, 3
_LOOKS_IN_A_LIMIT = 4
# A look may have to wait for a new process on a busy node.
_LOOK_SECONDS = 60.0
# A call that lasts this many limits is named, though its actor stirs: it may be going round in circles.
_NAMED_AFTER_LIMITS = 6


class ActorLocation(NamedTuple):
    node_id: str
    node: str
    pid: int


class StalledError(Exception):
    pass


def locate_this_actor() -> ActorLocation:
    import ray

    node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
    return ActorLocation(ray.get_runtime_context().get_node_id(), node, os.getpid())


class StallWatch:
    """For the calls of one job, inside one event loop."""

    def __init__(self, minutes: float | None) -> None:
        self._minutes, self._longest = minutes, 0.0
        self._one_look_on_node: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def result(self, reference: Any, role: str, place: ActorLocation, attempt: int) -> Any:
        """The call's result, or StalledError. Each further attempt at the same work is given twice the time."""
        if self._minutes == 0:
            return await reference
        call, who = asyncio.ensure_future(reference), f"The {role} with process {place.pid} on {place.node}"
        seconds, still_seconds, last_seen, named = 0.0, 0.0, None, False
        try:
            while True:
                limit = self._limit() * 2 ** (attempt - 1)
                waited = await _wait_awake(call, limit / _LOOKS_IN_A_LIMIT)
                seconds += waited
                seen = None if call.done() else await self._look(place, call)
                if call.done():
                    self._longest = max(self._longest, seconds)
                    return call.result()
                still_seconds = still_seconds + waited if seen in (last_seen, None) else 0
                last_seen = seen or last_seen
                if still_seconds >= limit:
                    raise StalledError(f"{who} has stalled: it did nothing for {duration(still_seconds)}.")
                if not named and seconds >= _NAMED_AFTER_LIMITS * limit:
                    warn(f"{who} has been busy with one task for {duration(seconds)}.")
                    named = True
        finally:
            call.cancel()

    def _limit(self) -> float:
        return 60 * self._minutes if self._minutes else max(_USUAL_SECONDS, _TIMES_THE_LONGEST * self._longest)

    async def _look(self, place: ActorLocation, call: "asyncio.Future[Any]") -> tuple[float, ...] | None:
        """None if the node does not answer. A look that fails is no sign of a stall, and so counts as a change."""
        import ray

        async with self._one_look_on_node[place.node_id]:  # Or Ray would start a process for each.
            task = ray.remote(num_cpus=0, max_retries=0, label_selector={"ray.io/node-id": place.node_id})(_activity)
            look = asyncio.ensure_future(task.remote(place.pid))
            try:
                await _wait_awake(look, _LOOK_SECONDS, call)
                if not look.done():
                    return None
                return (time.monotonic(),) if look.exception() else look.result()
            finally:
                look.cancel()


async def _wait_awake(future: "asyncio.Future[Any]", seconds: float, *others: "asyncio.Future[Any]") -> float:
    """Until one is done or the time has passed, which is returned. A suspension of this process counts as one tick."""
    tick, waited = min(seconds, 1.0), 0.0
    while waited < seconds:
        done, _ = await asyncio.wait([future, *others], timeout=tick, return_when=asyncio.FIRST_COMPLETED)
        if done:
            break
        waited += tick
    return waited


def _activity(pid: int) -> tuple[float, ...]:
    """Numbers that change whenever the main thread runs. Ray's own threads go on in a process that hangs."""
    process = psutil.Process(pid)
    main = min(process.threads(), key=lambda thread: thread.id != pid)
    children = 0.0
    for child in process.children(recursive=True):  # A user's scorer may leave its work to other programs.
        with contextlib.suppress(psutil.Error):
            children += sum(child.cpu_times()[:2])
    return main.user_time + main.system_time, sum(process.num_ctx_switches()), children
