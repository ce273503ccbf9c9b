"""`gapsum run` and `gapsum recipes`."""

import contextlib
import dataclasses
from dataclasses import dataclass

from cluster.jobs.placement import Placement
from cluster.jobs.stage import Stage, check_stages, print_stages, unfinished
from cluster.jobs.submission import Submission
from cluster.jobs.submit import submit_command
from cluster.local.executor import run_stages
from cluster.recipes.recipe import earlier_editions, recipe_path, recipe_stages, shipped_recipes
from gapsum.commands.command import Command, as_arguments, read_toml
from gapsum.commands.settings import Settings, setting
from gapsum.io import storage
from gapsum.io.folder import owned
from gapsum.runtime.errors import GapsumError, JobFailedError
from gapsum.runtime.output import table_text
from gapsum.runtime.progress import say


@dataclass(frozen=True, kw_only=True)
class RunSettings(Placement):
    """The settings of `gapsum run`."""

    recipe: str = setting("a .toml file, or a name from `gapsum recipes`", positional=True)
    out: str = setting("the recipe's {out}; the same command continues it", metavar="DIR")
    set: tuple[str, ...] = setting("change a variable; may be repeated", (), repeated=True, metavar="NAME=VALUE")
    scale: str | None = setting("one of the recipe's sets of values, such as laptop", None, metavar="NAME")
    dry_run: bool = setting("check and print the stages that would run", False)


def run(settings: RunSettings) -> None:
    """Run the recipe's unfinished stages here, or hand them to the scheduler that `settings.on` names."""
    if settings.on != "local" and not settings.dry_run:
        arguments = as_arguments(dataclasses.replace(settings, on="local"))
        submit_command(settings.on, ["run", *arguments], settings.profile)
        return
    stages, to_run = _stages(settings), _checked(settings)
    if settings.dry_run:
        print_stages(to_run)
        return
    if skipped := len(stages) - len(to_run):
        say(f"{skipped:,} of the {len(stages):,} stages are finished.")
    with owned(settings.out):
        failures = run_stages(settings.out, stages, to_run)
    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise JobFailedError(f"These stages failed. The same command tries them again.{causes}")


def _stages(settings: RunSettings, record: bool = False) -> list[Stage]:
    """A folder that an earlier edition of a shipped recipe began goes on with that edition."""
    out = storage.absolute(settings.out)
    editions = [recipe_stages(settings.recipe, out, settings.set, settings.scale)]
    if not (begun := Submission.read(out)):
        return editions[0]
    for path in earlier_editions(settings.recipe):
        with contextlib.suppress(GapsumError):  # A variable or a scale that only a later edition has.
            editions.append(recipe_stages(path, out, settings.set, settings.scale))
    names = {entry.name.partition("/")[0] for entry in begun.entries}  # A scheduler gets a sweep as STAGE/CELL.
    return next((stages for stages in editions if {stage.name for stage in stages} == names), editions[0])


def _checked(settings: RunSettings) -> list[Stage]:
    stages = _stages(settings)
    check_stages(stages, inputs=False)
    owners: dict[str | None, str] = {storage.absolute(settings.out): "the recipe"}
    for stage in stages:
        if stage.folder and (owner := owners.setdefault(stage.folder, stage.name)) != stage.name:
            raise GapsumError(f"{stage.name} and {owner} both write to {stage.folder}. Give each stage its own --out.")
    to_run = unfinished(stages)
    check_stages(to_run, made_in=storage.absolute(settings.out))
    return to_run


@dataclass(frozen=True, kw_only=True)
class RecipesSettings(Settings):
    name: str | None = setting("print this recipe, to copy it (default: list them all)", None, positional=True)


def _show_recipes(settings: RecipesSettings) -> None:
    if settings.name is not None:
        print(storage.read_bytes(recipe_path(settings.name)).decode(), end="")
        return
    print(table_text((name, read_toml(path)["description"]) for name, path in shipped_recipes().items()))


COMMAND = Command(RunSettings, run, check=_checked, kind="stages", owns_folder=True, stages=_stages)
RECIPES = Command(RecipesSettings, _show_recipes)
