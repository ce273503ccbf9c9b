"""Implements `gapsum run` and `gapsum recipes`."""

import dataclasses
from dataclasses import dataclass

from cluster.jobs.placement import Placement
from cluster.jobs.stage import Stage, check_stages, print_stages, unfinished_stages
from cluster.jobs.submit import submit_command
from cluster.local.executor import require_no_scheduler_job, run_stages
from cluster.recipes.folder import choose_recipe, require_fitting_stages, store_recipe, submission_of_unknown_recipe
from cluster.recipes.recipe import recipe_path, recipe_stages, shipped_recipes
from gapsum.commands.command import Command, read_toml, settings_to_arguments
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import own_folder
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.output import format_table
from gapsum.runtime.progress import say


@dataclass(frozen=True, kw_only=True)
class RunSettings(Placement):
    """Holds the settings of `gapsum run`."""

    recipe: str = setting("a .toml file, or a name from `gapsum recipes`", positional=True)
    out: str = setting("the folder that the stages write to; the same command continues it", metavar="DIR")
    set: tuple[str, ...] = setting(
        "change one of the recipe's variables; may be repeated", (), repeated=True, metavar="NAME=VALUE"
    )
    scale: str | None = setting("use one of the recipe's sets of values, such as laptop", None, metavar="NAME")
    dry_run: bool = setting("check and print the stages that would run, and change nothing", False)


def run(settings: RunSettings) -> None:
    """Run the recipe's unfinished stages here, or hand them to the scheduler that `settings.on` names."""
    if settings.on != "local" and not settings.dry_run:
        arguments = settings_to_arguments(dataclasses.replace(settings, on="local"))
        submit_command(settings.on, ["run", *arguments], settings.profile)
        return
    stages, to_run = _checked_stages(settings)
    if settings.dry_run:
        print_stages(to_run)
        return
    if len(to_run) < len(stages):
        say(f"{len(stages) - len(to_run):,} of the {len(stages):,} stages are finished.")

    out = storage.absolute(settings.out)
    with own_folder(out):
        require_no_scheduler_job(out)  # A start that is refused must store no recipe.
        store_recipe(settings.recipe, out)
        failures = run_stages(out, stages, to_run)
    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise JobFailedError(f"These stages failed. The same command tries them again.{causes}")


def _read_stages(settings: RunSettings, record: bool = False) -> list[Stage]:
    """Return all stages of the recipe that the folder is to run. Nothing is written, even with `record`."""
    out = storage.absolute(settings.out)
    return recipe_stages(choose_recipe(settings.recipe, out), out, settings.set, settings.scale)


def _checked_stages(settings: RunSettings) -> tuple[list[Stage], list[Stage]]:
    """Refuse what can be refused before any work is done. Return all stages, and those that are still to run."""
    out = storage.absolute(settings.out)
    # A folder without a stored recipe may have been begun by another version of a shipped one.
    earlier = submission_of_unknown_recipe(out) if settings.recipe in shipped_recipes() else None
    try:
        stages = _read_stages(settings)
        check_stages(stages, inputs=False)
        _require_separate_folders(stages, out)
        if earlier:
            require_fitting_stages(stages, earlier)
        to_run = unfinished_stages(stages)
        check_stages(to_run, made_in=out)
    except GapsumError as error:
        if earlier is None or isinstance(error, JobFailedError):
            raise
        name = settings.recipe
        raise GapsumError(
            f"{error}\n{settings.out} stores no recipe, and `{name}` may have changed since that folder was begun. "
            f"Nothing in it has been changed. To continue it, run `gapsum recipes {name} > {name}.toml` with the "
            f"release that began it, and give this command again with {name}.toml in the place of {name}."
        ) from error
    return stages, to_run


def _require_separate_folders(stages: list[Stage], out: str) -> None:
    """Raise if two stages own the same folder, or if one owns the recipe's."""
    owners = {out: "the recipe"}
    for stage in stages:
        folder = stage.folder
        if folder in owners:
            raise GapsumError(f"{stage.name} and {owners[folder]} both write to {folder}. Give each its own --out.")
        if folder:
            owners[folder] = stage.name


def _store_submitted_recipe(settings: RunSettings) -> None:
    """Store the recipe, and those that are stages of it, whose own `gapsum run` a scheduler never starts."""
    store_recipe(settings.recipe, storage.absolute(settings.out))
    for stage in _read_stages(settings):
        if stage.command.submitted:
            stage.command.submitted(stage.settings)


@dataclass(frozen=True, kw_only=True)
class RecipesSettings(Settings):
    """Holds the settings of `gapsum recipes`."""

    name: str | None = setting("print this recipe, to copy it (default: list them all)", None, positional=True)


def _show_recipes(settings: RecipesSettings) -> None:
    if settings.name is None:
        print(format_table((name, read_toml(path)["description"]) for name, path in shipped_recipes().items()))
    else:
        print(storage.read_bytes(recipe_path(settings.name)).decode(), end="")


COMMAND = Command(
    RunSettings,
    run,
    check=_checked_stages,
    kind="stages",
    owns_folder=True,
    stages=_read_stages,
    submitted=_store_submitted_recipe,
)
RECIPES = Command(RecipesSettings, _show_recipes)
