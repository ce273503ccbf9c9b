"""Defines the flags with which a command that consists of stages hands them to a scheduler."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cluster.jobs.executor import EXECUTORS, executor_class
from gapsum.commands.settings import Settings, SettingSpec, setting, setting_specs
from gapsum.commands.table import command_name, load
from gapsum.runtime.errors import GapsumError


@dataclass(frozen=True, kw_only=True)
class Placement(Settings):
    """Says where a command's stages run."""

    on: Literal["local", "slurm", "ray"] = setting(
        "run on this machine, or submit to Slurm or to a Ray cluster; the flags of `gapsum submit` then work too",
        "local",
        may_change=True,
    )
    profile: str | None = setting(
        "the site's profile for --on, as in `gapsum submit`", None, metavar="FILE.toml", may_change=True
    )


def as_submission(arguments: Sequence[str]) -> list[str] | None:
    """Return `submit slurm --gpus=1 -- sweep ...` for `sweep ... --on slurm --gpus 1`.

    The result is None unless the command trains and is given a flag that only `gapsum submit` has.
    """
    name = command_name(arguments)
    if name is None or load(name).kind not in ("ranks", "stages"):
        return None
    own_flags = {spec.label for spec in setting_specs(load(name).settings)}
    flags_by_executor = {executor: _flags_of(executor) for executor in EXECUTORS}
    given = [word.partition("=")[0] for word in arguments]
    submit_flags = {flag for flags in flags_by_executor.values() for flag in flags}
    foreign = [flag for flag in given if flag in submit_flags - own_flags]
    if not foreign:
        return None

    on, rest = _take_flags(arguments, {"--on": False})
    executor = on[-1].partition("=")[2] if on and "--on" in own_flags else None
    for flag in foreign:
        if flag not in flags_by_executor.get(executor or "", ()):
            fitting = [other for other, flags in flags_by_executor.items() if flag in flags]
            if "--on" in own_flags:
                remedy = f"Give it with --on {' or --on '.join(fitting)}."
            else:
                remedy = f"Give it to that: `gapsum submit {fitting[0]} {flag} ... -- {name} ...`."
            raise GapsumError(f"{flag} is a flag of `gapsum submit`. {remedy}")
    assert executor
    is_switch = {flag: spec.kind is bool for flag, spec in flags_by_executor[executor].items()}
    taken, command = _take_flags(rest, is_switch)
    return ["submit", executor, *taken, "--", *command]


def _flags_of(executor: str) -> dict[str, SettingSpec]:
    specs = setting_specs(executor_class(executor).Settings)
    return {spec.label: spec for spec in specs if not spec.rules.positional}


def _take_flags(arguments: Sequence[str], is_switch: dict[str, bool]) -> tuple[list[str], list[str]]:
    """Return the flags named in `is_switch`, each as one word, and the rest of the command line."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for flag, switch in is_switch.items():
        if switch:
            parser.add_argument(flag, dest=flag, action="append_const", const=None, default=[])
        else:  # A missing value is left for the command's own parser to refuse.
            parser.add_argument(flag, dest=flag, action="append", nargs="?", default=[])
    try:
        parsed, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise GapsumError(f"{str(error).capitalize()}.") from error
    taken = [flag if value is None else f"{flag}={value}" for flag, values in vars(parsed).items() for value in values]
    return taken, rest
