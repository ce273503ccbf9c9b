"""Defines the flags with which a command that consists of stages hands them to a scheduler."""

from dataclasses import dataclass
from typing import Literal

from gapsum.commands.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Placement(Settings):
    """Says where a command's stages run."""

    on: Literal["local", "slurm", "ray"] = setting(
        "run on this machine, or submit to Slurm or to a Ray cluster", "local", may_change=True
    )
    profile: str | None = setting(
        "the site's profile for --on, as in `gapsum submit`", None, metavar="FILE.toml", may_change=True
    )
