"""Defines the flags of every command that works on Ray."""

from dataclasses import dataclass

from gapsum.commands.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class RayWorkerSettings(Settings):
    """Holds the number of Ray workers, where they run, and when a stalled one is replaced."""

    workers: int | None = setting(
        "number of Ray workers (default: one for each CPU)", None, minimum=1, may_change=True, topic="Resources"
    )
    ray_address: str | None = setting(
        "address of a running Ray cluster, as HOST:PORT or auto (default: a private Ray on this machine)",
        None,
        metavar="ADDRESS",
        may_change=True,
    )
    stall_minutes: float | None = setting(
        "replace a worker that does nothing for this many minutes; 0 turns this off "
        "(default: 5, or three times the longest task so far)",
        None,
        minimum=0,
        metavar="M",
        may_change=True,
    )
