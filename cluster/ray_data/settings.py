"""The flags of every command that works on Ray."""

from dataclasses import dataclass

from gapsum.commands.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class RayWorkerSettings(Settings):
    workers: int | None = setting(
        "actors that do the work (default: one for each CPU)", None, minimum=1, may_change=True, topic="Resources"
    )
    ray_address: str | None = setting(
        "a running Ray cluster, as HOST:PORT or auto (default: a private Ray on this machine)",
        None,
        metavar="ADDRESS",
        may_change=True,
    )
    stall_minutes: float | None = setting(
        "replace a worker that does nothing for this long; 0 never does "
        "(default: 5, or three times the longest task so far)",
        None,
        minimum=0,
        metavar="M",
        may_change=True,
    )
