"""The unit of work that executors run: one gapsum command line."""

import dataclasses
import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.resources import Resources
from gapsum.commands.command import Command
from gapsum.commands.table import parse
from gapsum.io import storage
from gapsum.runtime.credentials import redacted
from gapsum.runtime.errors import GapsumError, MissingInputError


@dataclass(frozen=True)
class Stage:
    name: str
    # What follows `gapsum` on the command line.
    arguments: tuple[str, ...]
    # Earlier stages, by name, that must succeed before this one starts.
    after: tuple[str, ...] = ()
    resources: Resources = Resources()
    # It starts when those stages have ended, however they ended.
    despite_failures: bool = False
    # Neighbours of one family differ in their arguments alone, as a sweep's cells do, and may share a job array.
    family: str | None = None

    @classmethod
    def of(cls, words: Sequence[str]) -> "Stage":
        """A command line, with or without its `gapsum`, named after its command."""
        arguments = tuple(words[1:] if words and words[0] == "gapsum" else words)
        return cls(arguments[0] if arguments else "", arguments)

    @functools.cached_property
    def parsed(self) -> tuple[Command[Any], Any]:
        try:
            return parse(self.arguments)
        except SystemExit:
            raise GapsumError("--help is not something to run.") from None

    @property
    def kind(self) -> str:
        return self.parsed[0].kind_for(self.parsed[1])

    @property
    def uses_gpus(self) -> bool:
        return self.kind in ("ranks", "model") or self.parsed[0].workers_take_gpus

    @property
    def folder(self) -> str | None:
        """The folder that the command owns, if it has one."""
        command, settings = self.parsed
        return command.folder_for(settings)

    @property
    def is_check(self) -> bool:
        """It fails for what it found, or for what failed before it: an answer, which a restart would only repeat."""
        return self.despite_failures or self.arguments[:1] == ("doctor",)

    def is_finished(self) -> bool:
        command, settings = self.parsed
        try:
            return command.finished is not None and command.finished(settings)
        except GapsumError:  # Its inputs are not there yet, or it will refuse its folder and say why.
            return False


def check_stages(stages: Sequence[Stage], *, inputs: bool = True, made_in: str | None = None) -> None:
    """Refuse what can be refused before any work is done; without `inputs`, by the command lines alone.

    A stage that waits is checked too, up to the first input that it misses in the folder `made_in`.
    """
    earlier: set[str] = set()
    for stage in stages:
        if stage.name in earlier:
            raise GapsumError(f"Two stages are named {stage.name}. Give each its own name.")
        if unknown := [name for name in stage.after if name not in earlier]:
            raise GapsumError(f"{stage.name} waits for {unknown[0]}, which is not an earlier stage.")
        earlier.add(stage.name)
        try:
            command, settings = stage.parsed
            if inputs and command.check and (made_in or not stage.after):
                command.check(settings)
        except GapsumError as error:
            if not (stage.after and made_in and _misses_input_in(made_in, error)):
                raise type(error)(f"{stage.name}: {error}") from error


def _misses_input_in(folder: str, error: BaseException | None) -> bool:
    """Its causes count too, since a sweep puts the name of a cell before that cell's error."""
    if isinstance(error, MissingInputError) and error.path:
        return f"{storage.absolute(error.path)}/".startswith(f"{folder}/")
    return isinstance(error, GapsumError) and _misses_input_in(folder, error.__cause__)


def check_ranks(stages: Sequence[Stage]) -> None:
    for stage in stages:
        if 0 < (gpus := stage.resources.gpus or 0) < ranks_on_each_node(stage):
            raise GapsumError(f"{stage.name}: --processes is more than the {gpus} GPU(s) on each node. Leave it out.")


def fetch_inputs(stages: Sequence[Stage]) -> None:
    """Downloads the hub's data sets and models that they name."""
    for stage in stages:
        command, settings = stage.parsed
        try:
            if command.fetch:
                command.fetch(settings)
        except GapsumError as error:
            raise type(error)(f"{stage.name}: {error}") from error


def print_stages(stages: Sequence[Stage]) -> None:
    for stage in stages:
        after = f", after {', '.join(stage.after)}" if stage.after else ""
        print(f"# {stage.name}{after}\ngapsum {shlex.join(map(redacted, stage.arguments))}")


def unfinished(stages: Sequence[Stage]) -> list[Stage]:
    """The stages that are still to run, each waiting only for others of them."""
    left: dict[str, Stage] = {}
    for stage in stages:
        after = tuple(name for name in stage.after if name in left)
        if after or not stage.is_finished():
            left[stage.name] = dataclasses.replace(stage, after=after)
    return list(left.values())


def expanded(stages: Sequence[Stage], *, record: bool) -> list[Stage]:
    """Each sweep or recipe is replaced by its own stages. With `record`, it may write down its plan."""
    result: list[Stage] = []
    ends: dict[str, tuple[str, ...]] = {}
    for stage in stages:
        after = tuple(end for name in stage.after for end in ends[name])
        command, settings = stage.parsed
        if command.stages is None or not (parts := command.stages(settings, record)):
            result.append(dataclasses.replace(stage, after=after))
            ends[stage.name] = (stage.name,)
            continue
        prefix = f"{stage.name}/" if len(stages) > 1 else ""
        parts = expanded(parts, record=record)
        result += [
            dataclasses.replace(
                part,
                name=prefix + part.name,
                after=tuple(prefix + name for name in part.after) or after,
                resources=part.resources._over(stage.resources),
                family=part.family and prefix + part.family,
            )
            for part in parts
        ]
        awaited = {name for part in parts for name in part.after}
        ends[stage.name] = tuple(prefix + part.name for part in parts if part.name not in awaited)
    return result


def with_resources(stage: Stage, defaults: Resources) -> Stage:
    """`nodes` and `gpus` become numbers, and a command gets neither where it cannot use them."""
    given = stage.resources._over(defaults)
    nodes = (given.nodes or 1) if stage.kind in ("ranks", "ray") else 1
    gpus = (given.gpus or 0) if stage.uses_gpus else 0
    return dataclasses.replace(stage, resources=dataclasses.replace(given, nodes=nodes, gpus=gpus))


def ranks_on_each_node(stage: Stage) -> int:
    """Training has its --processes, or else one for each GPU. Any other command is one process."""
    return int(stage.parsed[1].processes or stage.resources.gpus or 1) if stage.kind == "ranks" else 1
