"""A pool of Ray actors that replaces the dead and the stalled, and repeats their calls. Use it in one event loop."""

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

ATTEMPTS = 4
_PATIENCE_SECONDS = 60
_LOSSES = (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.NodeDiedError, StalledError)


class Host:
    """The actor. It holds the function that `make` returns."""

    def __init__(self) -> None:
        restore_home()

    def start(self, make: Callable[[], Callable[..., Any]]) -> None:
        self._function = make()

    def call(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def place(self) -> ActorLocation:
        return locate_this_actor()


_RemoteHost = ray.remote(Host)


class ActorPool:
    """Up to `size` actors, started as the calls need them. A call must be safe to repeat.

    An actor gets work only once it runs, so one that waits for a CPU holds nothing up. Ray's own restarts would leave
    the calls of a lost machine queued until the cluster has room again.
    """

    def __init__(
        self,
        role: str,
        make: Callable[[], Callable[..., Any]],
        watch: StallWatch,
        *,
        size: int,
        cpus: int,
        gpus: int = 0,
    ) -> None:
        self._role, self._make, self._watch, self._size, self._cpus = role, make, watch, size, cpus
        self._gpus = gpus
        self._actors: set[Any] = set()
        self._places: dict[Any, ActorLocation] = {}
        self._starting: set[asyncio.Task[None]] = set()
        # Actors that wait for a call, or the error that kept one from starting.
        self._idle: asyncio.Queue[Any] = asyncio.Queue()
        self._calls = self._wanted = 0

    def grow_to(self, count: int) -> None:
        while self._wanted < min(count, self._size):
            self._wanted += 1
            self._start_one()

    async def call(self, *arguments: Any, returns: int = 1) -> tuple[Any, ...]:
        """The function's first result, then references to its others, which stay where they were made."""
        self._calls += 1
        self.grow_to(self._calls)
        try:
            for attempt in range(1, ATTEMPTS + 1):
                actor = await self._take(proven=attempt > 1)
                results = actor.call.options(num_returns=returns).remote(*arguments)
                first, *others = results if returns > 1 else [results]
                try:
                    with _plain_errors():
                        value = await self._answer(actor, first, attempt)
                except _LOSSES as error:
                    self._replace(actor)
                    self._after_loss(attempt, error)
                except Exception:
                    self._idle.put_nowait(actor)
                    raise
                else:
                    self._idle.put_nowait(actor)
                    break
            return value, *others
        finally:
            self._calls -= 1

    def close(self) -> None:
        for task in self._starting:
            task.cancel()
        while self._actors:
            ray.kill(self._actors.pop())

    async def _take(self, *, proven: bool) -> Any:
        """`proven` keeps a call from using up its attempts on idle actors that died with the same machine."""
        while True:
            actor = await self._idle.get()
            if isinstance(actor, Exception):
                raise actor
            try:
                if proven:
                    await self._answer(actor, actor.place.remote())
                return actor
            except _LOSSES:
                self._replace(actor)

    async def _answer(self, actor: Any, result: Any, attempt: int = 1) -> Any:
        return await self._watch.result(result, self._role, self._places[actor], attempt)

    def _replace(self, actor: Any) -> None:
        self._discard(actor)
        self._start_one()

    def _discard(self, actor: Any) -> None:
        self._actors.discard(actor)
        self._places.pop(actor, None)
        ray.kill(actor)  # One that is only out of reach must not work on beside its successor.

    def _start_one(self) -> None:
        task = asyncio.create_task(self._start())
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    async def _start(self) -> None:
        try:
            for attempt in range(1, ATTEMPTS + 1):
                nodes = None if self._cpus else _where_work_may_run()
                actor = _RemoteHost.options(num_cpus=self._cpus, num_gpus=self._gpus, label_selector=nodes).remote()
                self._actors.add(actor)
                try:
                    placed = asyncio.ensure_future(actor.place.remote())
                    if len(self._actors) == 1:
                        await self._report_if_slow(placed)
                    self._places[actor] = await placed
                    with _plain_errors():
                        await self._answer(actor, actor.start.remote(self._make), attempt)
                    self._idle.put_nowait(actor)
                    return
                except _LOSSES as error:
                    self._discard(actor)
                    self._after_loss(attempt, error)
        except Exception as error:
            self._idle.put_nowait(error)

    async def _report_if_slow(self, placed: "asyncio.Future[Any]") -> None:
        done, _ = await asyncio.wait([placed], timeout=_PATIENCE_SECONDS)
        if not done:
            needed = "GPU" if self._gpus else "CPU"
            say(f"Waiting for Ray to start a {self._role}. Does the cluster have a free {needed}?")

    def _after_loss(self, attempt: int, error: Exception) -> None:
        if isinstance(error, StalledError):
            if attempt == ATTEMPTS:
                raise JobFailedError(
                    f"{error} That work was tried {ATTEMPTS} times. If it only waits for something slow, "
                    "raise --stall-minutes; the same command continues the work."
                ) from error
            warn(f"{error} Another takes over its work.")
            return
        if attempt == ATTEMPTS:
            reason = " ".join(str(error).split())[-400:]
            raise JobFailedError(
                f"A {self._role} died {ATTEMPTS} times at the same work. If memory ran out, use fewer --workers; "
                f"the same command continues the work. Ray says: {reason}"
            ) from error
        warn(f"A {self._role} died. Another takes over its work.")


def _where_work_may_run() -> dict[str, str] | None:
    """A node is given no CPUs to keep work off it, as KubeRay's head is. An actor that needs none would go there."""
    spared = [node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")]
    return {"ray.io/node-id": f"!in({','.join(spared)})"} if spared else None


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise an actor's message for the user as it was raised there, without Ray's traceback around it."""
    try:
        yield
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, GapsumError | OSError | exceptions.ObjectLostError):
            raise error.cause from None
        raise
