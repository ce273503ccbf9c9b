"""Keeps a pool of Ray actors, replaces those that die or stall, and repeats their calls. Use it in one event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray import exceptions

from cluster.ray_data.session import restore_home
from cluster.ray_data.stalls import ActorLocation, StalledError, StallWatch, locate_this_actor
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.progress import say, warn

MAX_ATTEMPTS = 4
_SLOW_START_SECONDS = 60
_ACTOR_FAILURES = (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.NodeDiedError, StalledError)


class Host:
    """Runs in a Ray actor, and holds the function that does the work."""

    def __init__(self) -> None:
        restore_home()

    def start(self, make_function: Callable[[], Callable[..., Any]]) -> None:
        """Build the function, which may load a tokenizer or a model."""
        self._function = make_function()

    def call(self, *arguments: Any) -> Any:
        """Call the function."""
        return self._function(*arguments)

    def location(self) -> ActorLocation:
        """Return this actor's node and process."""
        return locate_this_actor()


_RemoteHost = ray.remote(Host)


class ActorPool:
    """Runs calls on up to `size` actors, which start as the calls need them. A call must be safe to repeat.

    An actor gets work only once it runs, so one that waits for a CPU holds nothing up. Ray's own restarts would leave
    the calls of a lost machine queued until the cluster has room again.
    """

    def __init__(
        self,
        role: str,
        make_function: Callable[[], Callable[..., Any]],
        watch: StallWatch,
        *,
        size: int,
        cpus: int,
        gpus: int = 0,
    ) -> None:
        self._role = role
        self._make_function = make_function
        self._watch = watch
        self._size = size
        self._cpus = cpus
        self._gpus = gpus
        self._actors: set[Any] = set()
        self._locations: dict[Any, ActorLocation] = {}
        self._starting: set[asyncio.Task[None]] = set()
        # This holds the actors that wait for a call, or the error that kept one from starting.
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._open_calls = self._actor_count = 0

    def grow_to(self, count: int) -> None:
        """Start actors until there are `count` of them, or the pool is full."""
        while self._actor_count < min(count, self._size):
            self._actor_count += 1
            self._start_one()

    async def call(self, *arguments: Any, returns: int = 1) -> tuple[Any, ...]:
        """Call the function on an idle actor, and again on another if that one dies or stalls.

        Return the function's first result, and then references to its others, which stay on the actor's node.
        """
        self._open_calls += 1
        self.grow_to(self._open_calls)
        try:
            for attempt in range(1, MAX_ATTEMPTS + 1):
                actor = await self._take_idle_actor(must_answer=attempt > 1)
                results = actor.call.options(num_returns=returns).remote(*arguments)
                first, *others = results if returns > 1 else [results]
                try:
                    with _unwrapping_errors():
                        value = await self._await_result(actor, first, attempt)
                except _ACTOR_FAILURES as error:
                    self._replace(actor)
                    self._warn_or_give_up(attempt, error)
                except Exception:
                    self._idle.put_nowait(actor)
                    raise
                else:
                    self._idle.put_nowait(actor)
                    break
            return value, *others
        finally:
            self._open_calls -= 1

    def close(self) -> None:
        """Kill all actors."""
        for task in self._starting:
            task.cancel()
        while self._actors:
            ray.kill(self._actors.pop())

    async def _take_idle_actor(self, *, must_answer: bool) -> Any:
        """Wait for an idle actor.

        With `must_answer` the actor is asked first whether it is alive. That keeps a call from using up its attempts on
        idle actors that died with the same machine.
        """
        while True:
            actor = await self._idle.get()
            if isinstance(actor, Exception):
                raise actor
            try:
                if must_answer:
                    await self._await_result(actor, actor.location.remote())
                return actor
            except _ACTOR_FAILURES:
                self._replace(actor)

    async def _await_result(self, actor: Any, result: Any, attempt: int = 1) -> Any:
        """Return the result of an actor's call, or raise StalledError."""
        return await self._watch.result(result, self._role, self._locations[actor], attempt)

    def _replace(self, actor: Any) -> None:
        self._discard(actor)
        self._start_one()

    def _discard(self, actor: Any) -> None:
        self._actors.discard(actor)
        self._locations.pop(actor, None)
        ray.kill(actor)  # An actor that is only out of reach must not keep working beside its replacement.

    def _start_one(self) -> None:
        task = asyncio.create_task(self._start())
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    async def _start(self) -> None:
        """Start one actor and put it into the idle queue. If it cannot start, put the error there instead."""
        try:
            for attempt in range(1, MAX_ATTEMPTS + 1):
                nodes = None if self._cpus else _nodes_with_cpus_selector()
                actor = _RemoteHost.options(num_cpus=self._cpus, num_gpus=self._gpus, label_selector=nodes).remote()
                self._actors.add(actor)
                try:
                    located = asyncio.ensure_future(actor.location.remote())
                    if len(self._actors) == 1:
                        await self._report_if_slow(located)
                    self._locations[actor] = await located
                    with _unwrapping_errors():
                        await self._await_result(actor, actor.start.remote(self._make_function), attempt)
                    self._idle.put_nowait(actor)
                    return
                except _ACTOR_FAILURES as error:
                    self._discard(actor)
                    self._warn_or_give_up(attempt, error)
        except Exception as error:
            self._idle.put_nowait(error)

    async def _report_if_slow(self, located: "asyncio.Future[Any]") -> None:
        """Tell the user if Ray takes long to find a place for the first actor."""
        done, _ = await asyncio.wait([located], timeout=_SLOW_START_SECONDS)
        if not done:
            needed = "GPU" if self._gpus else "CPU"
            say(f"Waiting for Ray to start a {self._role}. Does the cluster have a free {needed}?")

    def _warn_or_give_up(self, attempt: int, error: Exception) -> None:
        """Warn that an actor died or stalled, or raise if that was the last attempt."""
        if isinstance(error, StalledError):
            if attempt == MAX_ATTEMPTS:
                raise JobFailedError(
                    f"{error} That work was tried {MAX_ATTEMPTS} times. If it only waits for something slow, "
                    "raise --stall-minutes; the same command continues the work."
                ) from error
            warn(f"{error} Another takes over its work.")
            return
        if attempt == MAX_ATTEMPTS:
            reason = " ".join(str(error).split())[-400:]
            raise JobFailedError(
                f"A {self._role} died {MAX_ATTEMPTS} times at the same work. If memory ran out, use fewer --workers; "
                f"the same command continues the work. Ray says: {reason}"
            ) from error
        warn(f"A {self._role} died. Another takes over its work.")


def _nodes_with_cpus_selector() -> dict[str, str] | None:
    """Return the label selector that keeps an actor off the nodes without CPUs, or None if there are none.

    A node is given no CPUs to keep work off it, as KubeRay's head is. An actor that needs no CPU would go there.
    """
    nodes_without_cpus = [node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")]
    return {"ray.io/node-id": f"!in({','.join(nodes_without_cpus)})"} if nodes_without_cpus else None


@contextlib.contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """Raise an actor's message for the user as it was raised there, without Ray's traceback around it."""
    try:
        yield
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, GapsumError | OSError | exceptions.ObjectLostError):
            raise error.cause from None
        raise
