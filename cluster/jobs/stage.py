"""Defines `Stage`, the unit of work that executors run, and checks and prepares lists of stages."""

import dataclasses
import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cluster.jobs.pruning import reason_for_pruning
from cluster.jobs.resources import Resources
from gapsum.commands.command import Command, JobProgress, Kind
from gapsum.commands.table import command_name, load, parse
from gapsum.io import storage
from gapsum.model.checkpoints.copies import keep_copy
from gapsum.runtime.credentials import redact
from gapsum.runtime.errors import GapsumError, MissingInputError


@dataclass(frozen=True)
class Stage:
    """Holds one gapsum command line, with the stages that it waits for and the resources that it asks for."""

    name: str
    # The words that follow `gapsum` on the command line.
    arguments: tuple[str, ...]
    # The names of the earlier stages that must succeed before this one starts.
    after: tuple[str, ...] = ()
    resources: Resources = Resources()
    # If true, the stage starts once those stages have ended, even if they failed.
    despite_failures: bool = False
    # Neighbouring stages of one family differ only in their arguments, as a sweep's cells do. They may share a job
    # array, and --at-once limits how many of them run.
    family: str | None = None

    @classmethod
    def of(cls, words: Sequence[str]) -> "Stage":
        """Return the stage for a command line, with or without its `gapsum`. It is named after its command."""
        arguments = tuple(words)
        if arguments[:1] == ("gapsum",):
            arguments = arguments[1:]
        return cls(arguments[0] if arguments else "", arguments)

    @functools.cached_property
    def parsed(self) -> tuple[Command[Any], Any]:
        """Return the command and its checked settings."""
        try:
            return parse(self.arguments)
        except SystemExit:
            raise GapsumError("A stage cannot have --help. Take it out of the command line.") from None

    @property
    def command(self) -> Command[Any]:
        """Return the command, without parsing its settings."""
        if name := command_name(self.arguments):
            return load(name)
        command, _ = self.parsed  # This raises the error for an unknown command.
        return command

    @property
    def settings(self) -> Any:
        """Return the command's checked settings."""
        _, settings = self.parsed
        return settings

    @property
    def kind(self) -> Kind:
        """Return what the command can use of a cluster."""
        return self.command.kind_for(self.settings)

    @property
    def folder(self) -> str | None:
        """Return the folder that the command owns, if it has one."""
        return self.command.folder_for(self.settings)

    @property
    def ranks_per_node(self) -> int:
        """Return the processes on each node: for training its --processes or one for each GPU, and otherwise one."""
        if self.kind != "ranks":
            return 1
        return self.settings.processes or self.resources.gpus or 1

    @property
    def uses_gpus(self) -> bool:
        """Return whether the command would use GPUs if it were given some."""
        return self.kind in ("ranks", "model") or self.command.workers_take_gpus

    @property
    def is_check(self) -> bool:
        """Return whether the stage's failure is a finding, which a restart would only repeat.

        `doctor` fails for the problems that it finds, and a sweep's last stage for the cells that failed before it.
        """
        return self.despite_failures or command_name(self.arguments) == "doctor"

    def is_finished(self) -> bool:
        """Return whether running the command would do nothing."""
        command, settings = self.parsed
        try:
            return command.finished is not None and command.finished(settings)
        except GapsumError:  # Its inputs are not there yet, or it will refuse its folder and say why.
            return False

    def reason_to_skip(self) -> str | None:
        """Return why the stage has been pruned, or None if it is to run."""
        try:
            return reason_for_pruning(self.folder)
        except (GapsumError, OSError):  # The command itself reports a folder that cannot be read.
            return None

    def progress(self) -> JobProgress:
        """Ask the command how far it has come in its folder."""
        if self.folder is None or self.command.progress is None:
            return JobProgress()
        return self.command.progress(self.folder)


def check_stages(stages: Sequence[Stage], *, inputs: bool = True, made_in: str | None = None) -> None:
    """Raise for whatever can be refused before any work is done. Without `inputs`, check only the command lines.

    The inputs of a stage that waits for others are checked only if `made_in` names the folder that the earlier stages
    write to. An input that is missing from that folder is then no error, and ends the check of that stage.
    """
    earlier_names: set[str] = set()
    for stage in stages:
        if stage.name in earlier_names:
            raise GapsumError(f"Two stages are named {stage.name}. Give each its own name.")
        if unknown := [name for name in stage.after if name not in earlier_names]:
            raise GapsumError(f"{stage.name} waits for {unknown[0]}, which is not an earlier stage.")
        earlier_names.add(stage.name)
        try:
            command, settings = stage.parsed
            if inputs and command.check and (made_in or not stage.after):
                command.check(settings)
        except GapsumError as error:
            if stage.after and made_in and _is_missing_input_in(made_in, error):
                continue
            raise type(error)(f"{stage.name}: {error}") from error


def _is_missing_input_in(folder: str, error: BaseException | None) -> bool:
    """Return whether the error, or one of its causes, says that an input inside `folder` is missing.

    The causes count because a sweep wraps a cell's error in one that names the cell.
    """
    while isinstance(error, GapsumError):
        if isinstance(error, MissingInputError) and error.path:
            return storage.is_within(storage.absolute(error.path), folder)
        error = error.__cause__
    return False


def check_ranks(stages: Sequence[Stage]) -> None:
    """Raise if a stage with GPUs has more ranks on a node than GPUs."""
    for stage in stages:
        gpus = stage.resources.gpus
        if gpus and stage.ranks_per_node > gpus:
            raise GapsumError(f"{stage.name}: --processes is more than the {gpus} GPU(s) on each node. Leave it out.")


def fetch_inputs(stages: Sequence[Stage]) -> None:
    """Download the data sets and models that the stages take from the hub."""
    for stage in stages:
        command, settings = stage.parsed
        try:
            if command.fetch:
                command.fetch(settings)
        except GapsumError as error:
            raise type(error)(f"{stage.name}: {error}") from error


def copy_checkpoints(stages: Sequence[Stage], outputs: Sequence[str]) -> bool:
    """Give each stage a copy of any checkpoint that it starts from, and return whether any stage has such a copy.

    A model in one of the `outputs`, the folders that the job itself writes, is left for its stage to finish.
    """
    has_copies = False
    for stage in stages:
        command, settings = stage.parsed
        if command.starting_models and (folder := stage.folder):
            for model in command.starting_models(settings):
                if not any(storage.is_within(storage.absolute(model), output) for output in outputs):
                    has_copies |= keep_copy(model, folder) != model
        elif command.stages:
            has_copies |= copy_checkpoints(command.stages(settings, False), outputs)
    return has_copies


def print_stages(stages: Sequence[Stage]) -> None:
    """Print each stage's name and command line, for a dry run."""
    for stage in stages:
        after = f", after {', '.join(stage.after)}" if stage.after else ""
        print(f"# {stage.name}{after}\ngapsum {shlex.join(map(redact, stage.arguments))}")


def unfinished_stages(stages: Sequence[Stage]) -> list[Stage]:
    """Return the stages that are not finished or wait for one that is not. They no longer wait for finished ones."""
    to_run: dict[str, Stage] = {}
    for stage in stages:
        still_awaited = tuple(name for name in stage.after if name in to_run)
        if still_awaited or not stage.is_finished():
            to_run[stage.name] = dataclasses.replace(stage, after=still_awaited)
    return list(to_run.values())


def expand_stages(stages: Sequence[Stage], *, record: bool) -> list[Stage]:
    """Replace each sweep, recipe or cross-validation by its own stages. With `record`, it may write down its plan."""
    result: list[Stage] = []
    # For each of `stages`, the names of the stages in `result` whose end is its end.
    last_stages: dict[str, tuple[str, ...]] = {}
    for stage in stages:
        after = tuple(last for name in stage.after for last in last_stages[name])
        command, settings = stage.parsed
        parts = command.stages(settings, record) if command.stages else []
        if not parts:
            result.append(dataclasses.replace(stage, after=after))
            last_stages[stage.name] = (stage.name,)
            continue
        prefix = f"{stage.name}/" if len(stages) > 1 else ""
        parts = [_nest_stage(part, prefix, after, stage.resources) for part in expand_stages(parts, record=record)]
        result += parts
        awaited = {name for part in parts for name in part.after}
        last_stages[stage.name] = tuple(part.name for part in parts if part.name not in awaited)
    return result


def _nest_stage(part: Stage, prefix: str, parent_after: tuple[str, ...], parent_resources: Resources) -> Stage:
    """Prefix the names in a part of a larger stage. A part that waits for no other part waits as its parent does."""
    return dataclasses.replace(
        part,
        name=prefix + part.name,
        after=tuple(prefix + name for name in part.after) if part.after else parent_after,
        resources=part.resources._with_defaults(parent_resources),
        family=prefix + part.family if part.family else None,
    )


def resolve_resources(stage: Stage, defaults: Resources) -> Stage:
    """Fill in the stage's resources from `defaults`. It gets one node and no GPU unless it can use more."""
    asked = stage.resources._with_defaults(defaults)
    nodes, gpus = 1, 0
    if asked.nodes and stage.kind in ("ranks", "ray"):
        nodes = asked.nodes
    if asked.gpus and stage.uses_gpus:
        gpus = asked.gpus
    return dataclasses.replace(stage, resources=dataclasses.replace(asked, nodes=nodes, gpus=gpus))
